"""From a tile of products to its logits and weights, in registers."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pipeline import Consumer, column_type, run_sweep
from pallas_kernels.attention.plan import ROWS, FlashConfig, Problem
from pallas_kernels.attention.sweep import Sweep
from pallas_kernels.mosaic import Frame, Ref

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


# The forward kernel: an online softmax that runs while the tensor cores multiply.
#
# A step starts two products, its own scores and the step before's weights times their values, and
# takes the softmax of the first during the second.


class _Softmax(NamedTuple):
    """For each row, the largest logit so far, and the total weight relative to it."""

    peak: jax.Array
    total: jax.Array


def forward(
    problem: Problem, config: FlashConfig, residual: bool, interpret: bool
) -> tuple[jax.Array, ...]:
    sweep = Sweep(problem, config)
    types = {"output": jax.ShapeDtypeStruct(problem.query.shape, problem.query.dtype)}
    results = run_sweep(
        sweep,
        _consume_forward,
        name="attention",
        resident={"query": problem.query},
        streamed={"key": problem.key, "value": problem.value},
        others={},
        results=types | ({"residual": column_type(sweep)} if residual else {}),
        interpret=interpret,
    )
    if not residual:
        return (results["output"],)
    return results["output"], results["residual"][..., : problem.query.shape[1]]


def _consume_forward(consumer: Consumer) -> None:
    place = consumer.block.place
    problem, config = place.sweep.problem, place.sweep.config
    first, last = jnp.int32(0), place.steps - 1
    products_type = plgpu.ACC(Scores(consumer, first).frame.shape, jnp.float32)

    def first_products(products: Ref) -> jax.Array:
        consumer.wait_for("key", first)
        consumer.start_matching(products, "query", "key", first)
        return products[...]

    def take_step(step: jax.Array, carry: Any) -> Any:
        softmax, weights, sums = carry

        def overlap(sums: list[Ref], products: Ref) -> Any:
            consumer.wait_for("key", step)
            with _turn(consumer):
                consumer.start_matching(products, "query", "key", step)
                consumer.start_summing(sums, weights, "value", step - 1)
            # Products finish in order: with only the sums in flight, the scores are done.
            finished = plgpu.wgmma_accumulator_load(products, wait_n=len(sums))
            consumer.release("key", step)
            absorbed = lax.optimization_barrier(_absorb(Scores(consumer, step), finished, softmax))
            # The next step needs these values. Waiting here puts a branch after the softmax,
            # without which ptxas moves the wait for the sums ahead of it.
            consumer.wait_for("value", step)
            return absorbed

        sums, (softmax, fresh_weights, decay) = consumer.add_to(sums, overlap, products_type)
        consumer.release("value", step - 1)
        return softmax, fresh_weights.astype(problem.query.dtype), scale_rows(sums, decay)

    products = pl.run_scoped(first_products, products_type)
    consumer.release("key", first)
    nothing = _Softmax(PANEL_FRAME.full_per_row(-jnp.inf), PANEL_FRAME.full_per_row(0))
    softmax, weights, _ = _absorb(Scores(consumer, first), products, nothing)
    consumer.wait_for("value", first)

    if config.take_turns:
        pl.when(consumer.index == 1)(lambda: _pass_turn(consumer))
    carry = (softmax, weights.astype(problem.query.dtype), consumer.zeros())
    softmax, weights, sums = lax.fori_loop(1, place.steps, take_step, carry)
    if config.take_turns:  # Mosaic wants every arrival awaited.
        pl.when(consumer.index == 0)(lambda: _await_turn(consumer))

    sums, _ = consumer.add_to(
        sums, lambda refs: consumer.start_summing(refs, weights, "value", last)
    )
    consumer.release("value", last)
    _finish(consumer, softmax, sums)


def _absorb(
    scores: Scores, products: jax.Array, so_far: _Softmax
) -> tuple[_Softmax, jax.Array, jax.Array]:
    """The softmax with this tile in it, the tile's weights, and the factor for earlier sums."""
    logits = scores.logits(scores.squashed(products))
    peak = jnp.maximum(so_far.peak, logits.max(axis=1))
    shift = jnp.where(peak == -jnp.inf, 0.0, peak)  # Nothing has been seen yet.
    weights = scores.exponential(logits, scores.frame.spread(shift, 0))
    decay = jnp.exp2((so_far.peak - shift) * (unit_of(scores.problem) * LOG2_E))
    return _Softmax(peak, so_far.total * decay + weights.sum(axis=1)), weights, decay


def _finish(consumer: Consumer, softmax: _Softmax, sums: list[jax.Array]) -> None:
    is_blind = PANEL_FRAME.spread(softmax.total, 0) == 0
    output = [jnp.where(is_blind, 0.0, panel) for panel in scale_rows(sums, 1 / softmax.total)]
    consumer.write("output", output, through="query")
    if "residual" in consumer.block.arrays:
        peak = softmax.peak * unit_of(consumer.block.place.sweep.problem)
        consumer.write_column("residual", peak + jnp.log(softmax.total))


@contextlib.contextmanager
def _turn(consumer: Consumer) -> Iterator[None]:
    """Hold the tensor cores while starting products, if the consumers take turns."""
    take_turns = consumer.block.place.sweep.config.take_turns
    if take_turns:
        _await_turn(consumer)
    yield
    if take_turns:
        _pass_turn(consumer)


def _await_turn(consumer: Consumer) -> None:
    plgpu.barrier_wait(consumer.block.barriers["turn"].at[consumer.index])


def _pass_turn(consumer: Consumer) -> None:
    plgpu.barrier_arrive(consumer.block.barriers["turn"].at[1 - consumer.index])


# The backward kernels: one sweep for the queries' gradient, and one for the keys' and values'.
#
# The two are mirror images, so one body serves both. Neither needs an atomic add, so the gradients
# are the same from run to run.

# The streamed array that each gradient is a weighted sum of.
_SUM_OF = {"query": "key", "key": "query", "value": "cotangent"}


def backward(
    problem: Problem,
    config: FlashConfig,
    cotangent: jax.Array,
    residual: jax.Array,
    mean: jax.Array,
    interpret: bool,
) -> tuple[jax.Array, ...]:
    by_query = {"query": problem.query, "cotangent": cotangent}
    by_key = {"key": problem.key, "value": problem.value}
    # Less +inf, every logit of a query that sees nothing gives a weight of zero.
    shift = jnp.where(residual == -jnp.inf, jnp.inf, residual / unit_of(problem))
    columns = {"shift": shift, "mean": mean}

    def sweep_for(*names: str) -> dict[str, jax.Array]:
        sweep = Sweep(problem, config, owns_keys="query" not in names)
        resident, streamed = sweep.own_first(by_query, by_key)
        types = {
            f"{name}_gradient": jax.ShapeDtypeStruct(resident[name].shape, cotangent.dtype)
            for name in names
        }
        if problem.bias is not None and not sweep.owns_keys:
            types["measured_correction"] = column_type(sweep)
        return run_sweep(
            sweep,
            functools.partial(_consume_backward, names=names),
            name=f"attention_{'_'.join(names)}_gradient",
            resident=resident,
            streamed=streamed,
            others={name: sweep.like_scores(x[..., None]) for name, x in columns.items()},
            results=types,
            interpret=interpret,
        )

    results = sweep_for("query")
    if problem.bias is not None:
        columns["correction"] = results["measured_correction"][..., : problem.query.shape[1]]
    # Registers hold two gradients of a narrow head at once, but only one of a wide one.
    if problem.panels + (problem.reads_rules or problem.soft_cap is not None) <= 2:
        results |= sweep_for("key", "value")
    else:
        results |= sweep_for("key") | sweep_for("value")
    return tuple(results[f"{name}_gradient"] for name in ("query", "key", "value"))


def _consume_backward(consumer: Consumer, names: tuple[str, ...]) -> None:
    block, sweep = consumer.block, consumer.block.place.sweep
    # Under a bias such as -1e9 on all that a query sees, the log of the sum is lost in rounding,
    # and the weights no longer add up to 1. The queries' sweep measures that for the keys'.
    measures = "measured_correction" in block.arrays

    def take_step(step: jax.Array, carry: Any) -> Any:
        sums, total = carry
        weights, of_logits = _weights_and_gradient(Scores(consumer, step), names != ("value",))
        factors = {name: weights if name == "value" else of_logits for name in names}
        factors = {name: x.astype(sweep.problem.query.dtype) for name, x in factors.items()}
        total = total + weights.sum(axis=1) if measures else None

        def add(sums: dict[str, list[Ref]]) -> None:
            for name in names:
                consumer.start_summing(sums[name], factors[name], _SUM_OF[name], step)

        sums, _ = consumer.add_to(sums, add)
        for streamed in sweep.own_first(("query", "cotangent"), ("key", "value"))[1]:
            consumer.release(streamed, step)
        return sums, total

    zeros = {name: consumer.zeros() for name in names}
    carry = (zeros, PANEL_FRAME.full_per_row(0) if measures else None)
    sums, total = lax.fori_loop(0, block.place.steps, take_step, carry)
    if measures:
        correction = 1 / jnp.where(total == 0, 1.0, total)
        consumer.write_column("measured_correction", correction)
        sums["query"] = scale_rows(sums["query"], correction)
    for name in names:
        scale = 1.0 if name == "value" else sweep.problem.scale
        consumer.write(f"{name}_gradient", [panel * scale for panel in sums[name]], through=name)


def _weights_and_gradient(scores: Scores, needs_gradient: bool) -> tuple[jax.Array, Any]:
    """A tile's attention weights, and the gradient of its scaled products."""
    consumer, step = scores.consumer, scores.step
    own_first = consumer.block.place.sweep.own_first
    for_logits, for_weights = own_first("query", "key"), own_first("cotangent", "value")

    def multiply(products: Ref, of_weights: Ref | None = None) -> tuple[jax.Array, Any]:
        consumer.wait_for(for_logits[1], step)
        consumer.wait_for(for_weights[1], step)
        consumer.start_matching(products, *for_logits, step)
        if of_weights is not None:
            consumer.start_matching(of_weights, *for_weights, step)
        # Products finish in order, so the exponentials need not wait for the second.
        in_flight = 0 if of_weights is None else len(consumer.block.panels)
        squashed = scores.squashed(plgpu.wgmma_accumulator_load(products, wait_n=in_flight))
        weights = scores.exponential(scores.logits(squashed), scores.load("shift"))
        if "correction" in consumer.block.arrays:
            weights *= scores.load("correction")
        if of_weights is None:
            return weights, None
        gradient = weights * (of_weights[...] - scores.load("mean"))
        if scores.problem.soft_cap is not None:
            gradient *= 1 - squashed * squashed
        return weights, gradient

    tile = plgpu.ACC(scores.frame.shape, jnp.float32)
    return pl.run_scoped(multiply, *[tile] * (1 + needs_gradient))
