"""The forward kernel: an online softmax that runs while the tensor cores multiply.

A step starts two products, its own scores and the step before's weights times their values, and
takes the softmax of the first during the second.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pipeline import Consumer, column_type, run_sweep
from pallas_kernels.attention.problem import FlashConfig, Problem
from pallas_kernels.attention.scores import LOG2_E, PANEL_FRAME, Scores, scale_rows, unit_of
from pallas_kernels.attention.sweep import Sweep
from pallas_kernels.mosaic import Ref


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
        _consume,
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


def _consume(consumer: Consumer) -> None:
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
