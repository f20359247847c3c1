"""The arithmetic of the forward and backward kernels, as each consumer warpgroup runs it."""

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

from pallas_kernels.attention.decoding import (
    merge_splits,
    pack_like_scores,
    pack_query,
    unpack_output,
)
from pallas_kernels.attention.hidden_values import zero_hidden_values
from pallas_kernels.attention.pipeline import PANEL_FRAME, Consumer, per_query_type, run_sweep
from pallas_kernels.attention.plan import ROWS, FlashConfig, Problem
from pallas_kernels.attention.sweep import Sweep
from pallas_kernels.mosaic import Frame, Ref

LOG2_E = math.log2(math.e)


def logit_unit(problem: Problem) -> float:
    """The factor from the logits that the kernels hold to the true logits.

    Without a bias, a positive scale is deferred to the fused multiply-add before the exponential.
    """
    if problem.bias is not None:
        return 1.0
    return problem.soft_cap or (problem.scale if problem.scale > 0 else 1.0)


@dataclass(frozen=True)
class Scores:
    """A consumer's `[ROWS, columns]` tile of the score matrix at one step, in registers."""

    consumer: Consumer
    step: jax.Array

    @property
    def problem(self) -> Problem:
        return self.consumer.block.position.sweep.problem

    @property
    def frame(self) -> Frame:
        return self.consumer.frame

    def load(self, name: str) -> jax.Array:
        return self.consumer.operand(name, self.step)

    def capped(self, products: jax.Array) -> jax.Array:
        """`tanh(products * scale / soft_cap)`, or `products` if there is no cap."""
        cap = self.problem.soft_cap
        return products if cap is None else jnp.tanh(products * (self.problem.scale / cap))

    def logits(self, capped: jax.Array) -> jax.Array:
        """In units of `logit_unit`, and `-inf` where masked."""
        problem, position = self.problem, self.consumer.block.position
        factor = (problem.soft_cap or problem.scale) / logit_unit(problem)
        logits = capped if factor == 1 else capped * factor
        self.consumer.wait_for_operands(self.step)
        if problem.bias is not None:
            bias = self.load("bias").astype(jnp.float32)
            logits = jnp.where(bias == -jnp.inf, -jnp.inf, logits + bias)  # Even if it was NaN.
        if problem.mask is not None:
            logits = jnp.where(self.load("mask") != 0, logits, -jnp.inf)
        if problem.query_segments is not None:
            logits = jnp.where(self.load("query_ids") == self.load("key_ids"), logits, -jnp.inf)

        row, (_, left), frame = self.consumer.row, position.at(self.step), self.frame

        def mask_outside_band(logits: jax.Array) -> jax.Array:
            return jnp.where(position.band_mask(frame, row, left), logits, -jnp.inf)

        # Only the few tiles on an edge of the band pay for comparing positions.
        top, bottom = position.sweep.positions(row, ROWS)
        inside = position.in_band(top, bottom, left, left + frame.shape[1] - 1)
        return lax.cond(inside, lambda logits: logits, mask_outside_band, logits)

    def exponential(self, logits: jax.Array, shift: jax.Array) -> jax.Array:
        """`exp(logits - shift)`, where both are in units of `logit_unit`."""
        if self.problem.bias is not None:  # A huge bias would lose accuracy if scaled first.
            return jnp.exp2((logits - shift) * LOG2_E)
        factor = logit_unit(self.problem) * LOG2_E
        return jnp.exp2(logits * factor - shift * factor)


def scale_rows(panels: list[jax.Array], factors: jax.Array) -> list[jax.Array]:
    return [panel * PANEL_FRAME.spread(factors, 0) for panel in panels]


# Forward.


class _OnlineSoftmax(NamedTuple):
    """For each row, the largest logit so far, and the sum of `exp(logit - row_max)`."""

    row_max: jax.Array
    row_sum: jax.Array


# The statistics, the previous step's weights, and the output's panels so far.
_ForwardCarry = tuple[_OnlineSoftmax, jax.Array, list[jax.Array]]


def forward(
    problem: Problem, config: FlashConfig, residual: bool, interpret: bool
) -> tuple[jax.Array, ...]:
    sweep = Sweep(problem, config)
    (batch, queries, heads, _), size = problem.query.shape, problem.value.shape[3]
    sinks = problem.sinks
    query = pack_query(problem) if config.packs_heads else problem.query
    if config.splits == 1:
        types = {"output": jax.ShapeDtypeStruct((*query.shape[:3], size), query.dtype)}
        types |= {"residual": per_query_type(sweep)} if residual else {}
    else:
        shape = (batch, sweep.heads * config.splits, sweep.rows, size)
        types = {"sums": jax.ShapeDtypeStruct(shape, jnp.float32)}
        types |= dict.fromkeys(_OnlineSoftmax._fields, per_query_type(sweep))
    results = run_sweep(
        sweep,
        _consume_forward,
        name="attention",
        resident={"query": query},
        streamed={"key": problem.key, "value": problem.value},
        statistics={},
        per_query={"sinks": sinks} if sinks is not None and config.splits == 1 else {},
        results=types,
        interpret=interpret,
    )

    def by_split(name: str) -> jax.Array:
        x = results[name][:, :, : sweep.rows]
        return x.reshape(batch, sweep.heads, config.splits, *x.shape[2:])

    if config.splits == 1:
        output, log_sum_exp = results["output"], by_split("residual") if residual else None
    else:
        sums, row_max, row_sum = map(by_split, ("sums", "row_max", "row_sum"))
        if sinks is not None and config.packs_heads:
            sinks = pack_like_scores(problem, sinks[..., None])[..., 0]
        output, log_sum_exp = merge_splits(sums, row_max, row_sum, logit_unit(problem), sinks)
    if config.packs_heads or config.splits > 1:
        output = unpack_output(problem, output.astype(query.dtype))
    if log_sum_exp is None or not residual:
        return (output,)
    return output, log_sum_exp.reshape(batch, heads, queries)


def _consume_forward(consumer: Consumer) -> None:
    position = consumer.block.position
    if not position.sweep.config.overlaps:
        return _attend(consumer)
    pl.when(position.steps > 0)(lambda: _attend_overlapped(consumer))
    pl.when(position.steps == 0)(
        lambda: _write_results(consumer, _no_keys_yet(), consumer.zeros("value"))
    )


def _no_keys_yet() -> _OnlineSoftmax:
    return _OnlineSoftmax(PANEL_FRAME.full_per_row(-jnp.inf), PANEL_FRAME.full_per_row(0))


def _products(consumer: Consumer, step: jax.Array) -> jax.Array:
    """The queries times a step's keys, whose stage is then released."""

    def multiply(products: Ref) -> jax.Array:
        consumer.wait_for("key", step)
        consumer.start_scores(products, "query", "key", step)
        return products[...]

    products = pl.run_scoped(multiply, plgpu.ACC(consumer.frame.shape, jnp.float32))
    consumer.release("key", step)
    return products


def _attend(consumer: Consumer) -> None:
    position = consumer.block.position

    def take_step(step: jax.Array, carry: Any) -> tuple[_OnlineSoftmax, list[jax.Array]]:
        softmax, sums = carry
        products = _products(consumer, step)
        softmax, weights, rescale = _accumulate_tile(Scores(consumer, step), products, softmax)
        weights, sums = (
            weights.astype(position.sweep.problem.query.dtype),
            scale_rows(sums, rescale),
        )
        consumer.release_operands(step)
        consumer.wait_for("value", step)
        zero_hidden_values(consumer, step)
        sums, _ = consumer.accumulate(
            sums, lambda refs: consumer.start_weighted_sum(refs, weights, "value", step)
        )
        consumer.release("value", step)
        return softmax, sums

    initial = _no_keys_yet(), consumer.zeros("value")
    _write_results(consumer, *lax.fori_loop(0, position.steps, take_step, initial))


def _attend_overlapped(consumer: Consumer) -> None:
    """Each step starts two products: its scores, and the last step's weights times their values.

    It computes the softmax of the first while the tensor cores work on the second.
    """
    position = consumer.block.position
    problem, config = position.sweep.problem, position.sweep.config
    first, last = jnp.int32(0), position.steps - 1
    products_type = plgpu.ACC(consumer.frame.shape, jnp.float32)

    def take_step(step: jax.Array, carry: _ForwardCarry) -> _ForwardCarry:
        softmax, weights, sums = carry

        def overlap(sums: list[Ref], products: Ref) -> tuple[_OnlineSoftmax, jax.Array, jax.Array]:
            consumer.wait_for("key", step)
            with _turn(consumer):
                consumer.start_scores(products, "query", "key", step)
                consumer.start_weighted_sum(sums, weights, "value", step - 1)
            # Products finish in order: with only the sums in flight, the scores are done.
            finished = plgpu.wgmma_accumulator_load(products, wait_n=len(sums))
            consumer.release("key", step)
            accumulated = lax.optimization_barrier(
                _accumulate_tile(Scores(consumer, step), finished, softmax)
            )
            # The next step needs these values. Waiting here puts a branch after the softmax,
            # without which ptxas moves the wait for the sums ahead of it.
            consumer.wait_for("value", step)
            return accumulated

        sums, (softmax, fresh_weights, rescale) = consumer.accumulate(sums, overlap, products_type)
        consumer.release("value", step - 1)
        consumer.release_operands(step)
        carry = softmax, fresh_weights.astype(problem.query.dtype), scale_rows(sums, rescale)
        zero_hidden_values(consumer, step)
        return carry

    products = _products(consumer, first)
    softmax, weights, _ = _accumulate_tile(Scores(consumer, first), products, _no_keys_yet())
    consumer.release_operands(first)
    consumer.wait_for("value", first)
    zero_hidden_values(consumer, first)

    if config.take_turns:
        pl.when(consumer.index == 1)(lambda: _pass_turn(consumer))
    carry = (softmax, weights.astype(problem.query.dtype), consumer.zeros("value"))
    softmax, weights, sums = lax.fori_loop(1, position.steps, take_step, carry)
    if config.take_turns:  # Mosaic requires a wait for every barrier arrival.
        pl.when(consumer.index == 0)(lambda: _await_turn(consumer))

    sums, _ = consumer.accumulate(
        sums, lambda refs: consumer.start_weighted_sum(refs, weights, "value", last)
    )
    consumer.release("value", last)
    _write_results(consumer, softmax, sums)


def _accumulate_tile(
    scores: Scores, products: jax.Array, previous: _OnlineSoftmax
) -> tuple[_OnlineSoftmax, jax.Array, jax.Array]:
    """The updated statistics, the tile's weights, and the factor that rescales earlier sums."""
    logits = scores.logits(scores.capped(products))
    row_max = jnp.maximum(previous.row_max, logits.max(axis=1))
    shift = jnp.where(row_max == -jnp.inf, 0.0, row_max)  # Every key so far is masked.
    weights = scores.exponential(logits, scores.frame.spread(shift, 0))
    rescale = jnp.exp2((previous.row_max - shift) * (logit_unit(scores.problem) * LOG2_E))
    return (
        _OnlineSoftmax(row_max, previous.row_sum * rescale + weights.sum(axis=1)),
        weights,
        rescale,
    )


def _write_results(consumer: Consumer, softmax: _OnlineSoftmax, sums: list[jax.Array]) -> None:
    if "sums" in consumer.block.arrays:
        consumer.write_sums(sums)
        for name, values in softmax._asdict().items():
            consumer.write_per_query(name, values)
        return
    is_empty = PANEL_FRAME.spread(softmax.row_sum, 0) == 0
    row_max = softmax.row_max * logit_unit(consumer.block.position.sweep.problem)
    denominator = softmax.row_sum
    if "sinks" in consumer.block.arrays:
        denominator += jnp.exp2((consumer.read_per_query("sinks") - row_max) * LOG2_E)
    output = [jnp.where(is_empty, 0.0, panel) for panel in scale_rows(sums, 1 / denominator)]
    consumer.write("output", output, through="query")
    if "residual" in consumer.block.arrays:
        consumer.write_per_query("residual", row_max + jnp.log(softmax.row_sum))


@contextlib.contextmanager
def _turn(consumer: Consumer) -> Iterator[None]:
    """Hold the tensor cores while starting products, if the consumers take turns."""
    take_turns = consumer.block.position.sweep.config.take_turns
    if take_turns:
        _await_turn(consumer)
    yield
    if take_turns:
        _pass_turn(consumer)


def _await_turn(consumer: Consumer) -> None:
    plgpu.barrier_wait(consumer.block.barriers["turn"].at[consumer.index])


def _pass_turn(consumer: Consumer) -> None:
    plgpu.barrier_arrive(consumer.block.barriers["turn"].at[1 - consumer.index])


# Backward. One sweep computes the queries' gradient, and another the keys' and values'. They mirror
# each other, so one body serves both. Neither uses atomics, so the gradients are deterministic.

# The streamed array that each gradient is a weighted sum of.
_SUM_OF = {"query": "key", "key": "query", "value": "cotangent"}


def backward(
    problem: Problem,
    config: FlashConfig,
    cotangent: jax.Array,
    residual: jax.Array,
    delta: jax.Array,
    interpret: bool,
) -> tuple[jax.Array, ...]:
    by_query = {"query": problem.query, "cotangent": cotangent}
    by_key = {"key": problem.key, "value": problem.value}
    # A shift of +inf gives a fully masked query weights of zero.
    shift = jnp.where(residual == -jnp.inf, jnp.inf, residual / logit_unit(problem))
    # Delta is the mean of the weights' gradients, weighted by the weights.
    per_query = {"shift": shift, "mean": delta}

    def sweep_for(*names: str) -> dict[str, jax.Array]:
        sweep = Sweep(problem, config, owns_keys="query" not in names)
        resident, streamed = sweep.own_first(by_query, by_key)
        types = {
            f"{name}_gradient": jax.ShapeDtypeStruct(resident[name].shape, cotangent.dtype)
            for name in names
        }
        if problem.bias is not None and not sweep.owns_keys:
            types["measured_correction"] = per_query_type(sweep)
        return run_sweep(
            sweep,
            functools.partial(_consume_backward, names=names),
            name=f"attention_{'_'.join(names)}_gradient",
            resident=resident,
            streamed=streamed,
            statistics=_statistics_for(names, per_query),
            results=types,
            interpret=interpret,
        )

    results = sweep_for("query")
    if problem.bias is not None:
        per_query["correction"] = results["measured_correction"][..., : problem.query.shape[1]]
    # Registers hold two gradients of a narrow head at once, but only one of a wide one.
    most_panels = 2 if problem.loads_per_tile or problem.soft_cap is not None else 4
    if problem.panels("key") + problem.panels("value") <= most_panels:
        results |= sweep_for("key", "value")
    else:
        results |= sweep_for("key") | sweep_for("value")
    return tuple(results[f"{name}_gradient"] for name in ("query", "key", "value"))


def _statistics_for(
    names: tuple[str, ...], per_query: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    """The values' gradient needs only the weights."""
    return {name: x for name, x in per_query.items() if name != "mean" or names != ("value",)}


def _consume_backward(consumer: Consumer, names: tuple[str, ...]) -> None:
    block, sweep = consumer.block, consumer.block.position.sweep
    # With a bias such as -1e9 on a whole row, the log-sum-exp rounds to the row's maximum, and the
    # weights no longer add up to 1. The queries' sweep measures the correction for both sweeps.
    measures_row_sum = "measured_correction" in block.arrays

    def take_step(step: jax.Array, carry: Any) -> Any:
        sums, row_sum = carry
        weights, logits_gradient = _weights_and_gradient(
            Scores(consumer, step), names != ("value",)
        )
        factors = {name: weights if name == "value" else logits_gradient for name in names}
        factors = {name: x.astype(sweep.problem.query.dtype) for name, x in factors.items()}
        row_sum = row_sum + weights.sum(axis=1) if measures_row_sum else None

        def add(sums: dict[str, list[Ref]]) -> None:
            for name in names:
                consumer.start_weighted_sum(sums[name], factors[name], _SUM_OF[name], step)

        sums, _ = consumer.accumulate(sums, add)
        consumer.release_operands(step)
        for streamed in sweep.own_first(("query", "cotangent"), ("key", "value"))[1]:
            consumer.release(streamed, step)
        return sums, row_sum

    zeros = {name: consumer.zeros(name) for name in names}
    carry = (zeros, PANEL_FRAME.full_per_row(0) if measures_row_sum else None)
    sums, row_sum = lax.fori_loop(0, block.position.steps, take_step, carry)
    if measures_row_sum:
        correction = 1 / jnp.where(row_sum == 0, 1.0, row_sum)
        consumer.write_per_query("measured_correction", correction)
        sums["query"] = scale_rows(sums["query"], correction)
    for name in names:
        scale = 1.0 if name == "value" else sweep.problem.scale
        consumer.write(f"{name}_gradient", [panel * scale for panel in sums[name]], through=name)


def _weights_and_gradient(scores: Scores, needs_gradient: bool) -> tuple[jax.Array, Any]:
    """A tile's attention weights, and the gradient of its scaled products."""
    consumer, step = scores.consumer, scores.step
    own_first = consumer.block.position.sweep.own_first
    for_logits, for_weights = own_first("query", "key"), own_first("cotangent", "value")

    def multiply(products: Ref, weights_gradient: Ref | None = None) -> tuple[jax.Array, Any]:
        consumer.wait_for(for_logits[1], step)
        consumer.wait_for(for_weights[1], step)
        consumer.start_scores(products, *for_logits, step)
        if weights_gradient is not None:
            consumer.start_scores(weights_gradient, *for_weights, step)
        # Products finish in order, so the exponentials need not wait for the second.
        in_flight = 0 if weights_gradient is None else len(consumer.block.panels("value"))
        capped = scores.capped(plgpu.wgmma_accumulator_load(products, wait_n=in_flight))
        weights = scores.exponential(scores.logits(capped), scores.load("shift"))
        if "correction" in consumer.block.arrays:
            weights *= scores.load("correction")
        if weights_gradient is None:
            return weights, None
        gradient = weights * (weights_gradient[...] - scores.load("mean"))
        if scores.problem.soft_cap is not None:
            gradient *= 1 - capped * capped
        return weights, gradient

    tile = plgpu.ACC(scores.frame.shape, jnp.float32)
    return pl.run_scoped(multiply, *[tile] * (1 + needs_gradient))
