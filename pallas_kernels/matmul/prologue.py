"""What a consumer does to a stage in shared memory before the product reads it: tf32 and the norm.

The tensor cores ignore the last 13 bits of a float32. That truncates both factors towards zero, and
would shrink every product by about 7e-4. Rounding to nearest leaves errors that cancel in a sum.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul import cluster
from pallas_kernels.matmul.block import Block, Index, Tile
from pallas_kernels.matmul.plan import steps_per_share
from pallas_kernels.mosaic import Frame, Ref, row_layout, store

_DROPPED_BITS = 13
_ROWS_AT_ONCE = 32  # Eight registers per thread, which even the widest accumulator leaves free.

Statistics = dict[str, jax.Array]  # Float32 `[rows]`: "rstd", and for LayerNorm "mean".
Moments = tuple[jax.Array, jax.Array]  # A mean, and the sum of squares around it.


def prepare_stage(
    block: Block, statistics: Statistics | None, consumer: Index, slot: jax.Array, step: jax.Array
) -> None:
    """Normalise and round, as far as the call needs either."""
    if statistics:
        _normalize_stage(block, statistics, consumer, slot, step)
    if block.rounds_to_tf32:
        _round_stage(block, consumer, slot)


def round_to_tf32(x: jax.Array) -> jax.Array:
    """The nearest float32 with 10 bits of mantissa. Ties go away from zero, as in `cvt.rna`."""
    bits = lax.bitcast_convert_type(x, jnp.int32) + (1 << (_DROPPED_BITS - 1))
    rounded = lax.bitcast_convert_type(bits & -(1 << _DROPPED_BITS), jnp.float32)
    # The carry would turn the NaN that a GPU produces, with every mantissa bit set, into zero.
    return jnp.where(x == x, rounded, jnp.nan)


def _round_stage(block: Block, consumer: Index, slot: jax.Array) -> None:
    """Round, in shared memory, the factors of a stage that are not rounded elsewhere.

    The norm rounds `x` as it writes it, and an `[in, out]` weight is rounded as it is transposed.
    """
    problem, config = block.problem, block.config
    rows_per_consumer = {}
    if not problem.norm:
        rows_per_consumer["x"] = config.rows
    if problem.transpose_weight:
        rows_per_consumer |= dict.fromkeys(problem.weights, config.columns // config.consumers)
    if not rows_per_consumer:
        return
    for panel in range(config.panels):
        for name, rows in rows_per_consumer.items():
            index = (slot, panel) if name == "x" else (slot, panel, 0)
            _round_rows(block.shared[name].at[index], consumer * rows, rows)
    plgpu.commit_smem()  # Without this fence, `wgmma` might read the old values.
    if "weight_rounded" in block.barriers:  # Each consumer multiplies by the other's share too.
        plgpu.barrier_arrive(block.barriers["weight_rounded"])
        plgpu.barrier_wait(block.barriers["weight_rounded"])


def _round_rows(panel: Ref, first: Index, count: int) -> None:
    """Round `count` rows of a `float32[rows, 32]`, using every thread."""
    rows = min(count, _ROWS_AT_ONCE)
    layout = row_layout(16, 8, 4) if rows >= 16 else row_layout(8, 16, 2)
    for start in range(0, count, rows):
        piece = panel.at[pl.ds(first + start, rows)]
        store(piece, round_to_tf32(Frame(piece.shape, layout).load(piece)))


def row_statistics(
    block: Block, consumer: Index, scan_x: Callable[..., Moments], tile: Tile
) -> Statistics:
    """The statistics of this consumer's rows, from one pass over `x` by a main loop's `scan_x`.

    Each stage's squares are taken around its own mean, and merged by the parallel form of Welford's
    algorithm (Chan, Golub and LeVeque). So a large mean costs no precision.
    """
    problem, config, norm = block.problem, block.config, block.problem.norm
    assert norm is not None
    depth = problem.panel * config.panels
    frame = block.frame(depth)

    def accumulate_stage(step: jax.Array, slot: jax.Array, moments: Moments) -> Moments:
        panels = [_load_own_rows(block, consumer, slot, panel) for panel in range(config.panels)]
        x = lax.concatenate(panels, dimension=1).astype(jnp.float32)
        if not norm.subtract_mean:
            return moments[0], moments[1] + (x * x).sum(axis=1)
        seen = ((step - block.statistics_steps.first) * depth).astype(jnp.float32)
        count = jnp.minimum(problem.k - step * depth, depth).astype(jnp.float32)
        mean = x.sum(axis=1) / (count if problem.k % depth else depth)
        centred = _zero_past_k(block, x - frame.spread(mean, axis=0), step * depth)
        return _merge(moments, seen, (mean, (centred * centred).sum(axis=1)), count)

    zeros = frame.full_per_row(0.0)
    moments = scan_x(block, tile, accumulate_stage, (zeros, zeros))
    if config.in_cluster:
        share = steps_per_share(problem, config) * depth
        moments, *others = cluster.gather_moments(block, *moments)
        for seen, other in zip(range(share, problem.k, share), others, strict=True):
            moments = _merge(moments, seen, other, min(share, problem.k - seen))
    mean, rstd = moments[0], lax.rsqrt(moments[1] / problem.k + norm.epsilon)
    statistics = {"mean": mean, "rstd": rstd} if norm.subtract_mean else {"rstd": rstd}

    if norm.return_statistics:
        rows = pl.ds(tile.row + consumer * config.rows, config.rows)

        @pl.when(tile.column + block.share == 0)  # All blocks in these rows have the same.
        def _() -> None:
            for name, values in statistics.items():
                store(block.arrays[name].at[rows], values)

    return statistics


def _merge(first: Moments, seen: Index, second: Moments, count: Index) -> Moments:
    """The moments of `seen` values and of `count` more."""
    delta, fraction = second[0] - first[0], count / (seen + count)
    return first[0] + delta * fraction, first[1] + second[1] + delta * delta * (seen * fraction)


def _normalize_stage(
    block: Block, statistics: Statistics, consumer: Index, slot: jax.Array, step: jax.Array
) -> None:
    """Overwrite this consumer's rows of a stage with their normalised values."""
    width = block.problem.panel
    frame = block.frame(width)
    for panel in range(block.config.panels):
        x = _load_own_rows(block, consumer, slot, panel).astype(jnp.float32)
        if "mean" in statistics:
            x -= frame.spread(statistics["mean"], axis=0)
        x *= frame.spread(statistics["rstd"], axis=0)
        for name, combine in (("scale", lax.mul), ("offset", lax.add)):
            if name in block.shared:
                vector = frame.load_vector(block.shared[name].at[slot, panel, :width], axis=1)
                x = combine(x, frame.spread(vector.astype(jnp.float32), axis=1))
        # Past K the weight is zero, but `-mean * rstd` can overflow float16: inf * 0 is NaN.
        x = _zero_past_k(block, x, block.k_start(step, panel))
        if block.rounds_to_tf32:
            x = round_to_tf32(x)
        store(_own_rows(block, consumer, slot, panel), x)
    if block.config.instruction != "mma":  # That one takes its factors from ordinary loads.
        plgpu.commit_smem()  # Without this fence, the tensor cores might read the old values.


def _load_own_rows(block: Block, consumer: Index, slot: jax.Array, panel: int) -> jax.Array:
    frame = block.frame(block.problem.panel)
    if block.config.is_skinny:
        return frame.load(_own_rows(block, consumer, slot, panel))
    # Loading through the tiled view takes a quarter of the instructions.
    rows = pl.ds(consumer * block.config.rows, block.config.rows)
    return plgpu.load(block.tiled["x"].at[slot, panel, rows], layout=frame.layout)


def _own_rows(block: Block, consumer: Index, slot: jax.Array, panel: int) -> Ref:
    rows = block.config.rows
    return block.shared["x"].at[slot, panel, pl.ds(consumer * rows, rows)]


def _zero_past_k(block: Block, values: jax.Array, start: jax.Array) -> jax.Array:
    if block.problem.k % (block.problem.panel * block.config.panels) == 0:
        return values
    columns = block.frame(values.shape[1]).iota(axis=1)
    return jnp.where(columns < block.problem.k - start, values, 0.0)
