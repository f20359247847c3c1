"""The backward kernels: one sweep for the queries' gradient, and one for the keys' and values'.

The two are mirror images, so one body serves both. Neither needs an atomic add, so the gradients
are the same from run to run.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pipeline import Consumer, column_type, run_sweep
from pallas_kernels.attention.problem import FlashConfig, Problem
from pallas_kernels.attention.scores import PANEL_FRAME, Scores, scale_rows, unit_of
from pallas_kernels.attention.sweep import Sweep
from pallas_kernels.mosaic import Ref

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
            functools.partial(_consume, names=names),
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


def _consume(consumer: Consumer, names: tuple[str, ...]) -> None:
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
