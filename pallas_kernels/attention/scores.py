"""From a tile of products to its logits and weights, in registers."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pipeline import Consumer
from pallas_kernels.attention.problem import ROWS, Problem
from pallas_kernels.mosaic import Frame

LOG2_E = math.log2(math.e)
PANEL_FRAME = Frame((ROWS, 64), plgpu.Layout.WGMMA)


def unit_of(problem: Problem) -> float:
    """What a logit in registers must be multiplied by to give the true one.

    Where a positive factor is the last step, it is left to the multiply-add before the exponential.
    """
    if problem.bias is not None:
        return 1.0
    return problem.soft_cap or (problem.scale if problem.scale > 0 else 1.0)


@dataclass(frozen=True)
class Scores:
    """A consumer's tile at one step."""

    consumer: Consumer
    step: jax.Array

    @property
    def problem(self) -> Problem:
        return self.consumer.block.place.sweep.problem

    @property
    def frame(self) -> Frame:
        return Frame((ROWS, self.consumer.block.place.sweep.config.columns), plgpu.Layout.WGMMA)

    def load(self, name: str) -> jax.Array:
        """This tile of an operand that `Sweep.like_scores` laid out."""
        place, frame = self.consumer.block.place, self.frame
        array = self.consumer.block.arrays[name]
        other_head, column = place.at(self.step)
        wanted = (
            place.batch,
            other_head if place.sweep.owns_keys else place.head,
            pl.ds(self.consumer.row, ROWS),
            pl.ds(column, frame.shape[1]),
        )
        batch, head, rows, columns = (
            index if size > 1 else 0 for index, size in zip(wanted, array.shape, strict=True)
        )
        match array.shape[2:]:
            case (1, 1):
                return frame.full(array[batch, head, 0, 0])
            case (1, _):
                return frame.spread(frame.load_vector(array.at[batch, head, 0, columns], 1), 1)
            case (_, 1):
                return frame.spread(frame.load_vector(array.at[batch, head, rows, 0], 0), 0)
        return frame.load(array.at[batch, head, rows, columns])

    def squashed(self, products: jax.Array) -> jax.Array:
        """The tanh of the soft cap, if there is one."""
        cap = self.problem.soft_cap
        return products if cap is None else jnp.tanh(products * (self.problem.scale / cap))

    def logits(self, squashed: jax.Array) -> jax.Array:
        """In units of `unit_of`, and `-inf` where hidden."""
        problem, place = self.problem, self.consumer.block.place
        factor = (problem.soft_cap or problem.scale) / unit_of(problem)
        logits = squashed if factor == 1 else squashed * factor
        if problem.bias is not None:
            bias = self.load("bias").astype(jnp.float32)
            logits = jnp.where(bias == -jnp.inf, -jnp.inf, logits + bias)  # Even if it was NaN.
        if problem.mask is not None:
            logits = jnp.where(self.load("mask") != 0, logits, -jnp.inf)
        if problem.query_segments is not None:
            logits = jnp.where(self.load("query_ids") == self.load("key_ids"), logits, -jnp.inf)

        top, (_, left), frame = self.consumer.row, place.at(self.step), self.frame

        def hide_outside_band(logits: jax.Array) -> jax.Array:
            row, column = frame.iota(0) + top, frame.iota(1) + left
            return jnp.where(place.in_band(row, row, column, column), logits, -jnp.inf)

        # Only the few tiles on an edge of the band pay for comparing positions.
        inside = place.in_band(top, top + ROWS - 1, left, left + frame.shape[1] - 1)
        return lax.cond(inside, lambda logits: logits, hide_outside_band, logits)

    def exponential(self, logits: jax.Array, shift: jax.Array) -> jax.Array:
        """`exp(logits - shift)`, where both are in units of `unit_of`."""
        if self.problem.bias is not None:  # It may be so large that only a difference is exact.
            return jnp.exp2((logits - shift) * LOG2_E)
        factor = unit_of(self.problem) * LOG2_E
        return jnp.exp2(logits * factor - shift * factor)


def scale_rows(panels: list[jax.Array], factors: jax.Array) -> list[jax.Array]:
    return [panel * PANEL_FRAME.spread(factors, 0) for panel in panels]
