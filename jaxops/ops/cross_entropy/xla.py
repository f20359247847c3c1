"""Two statistics of each row of logits, and their derivatives, a tile at a time on one device.

    log_sum_exp = log(sum(exp(z)))
    target      = label_share * z[label] + uniform_share * sum(z)

The loss is made of these. Both are 0 in a row that is left out. The outer loop is over the
vocabulary, so only one block of the weight's gradient is ever held in float32.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.dispatch import Operands, Results, vary_over
from jaxops.ops import cpu
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.cross_entropy.tiles import (
    Index,
    KeptRows,
    Step,
    T,
    Tiling,
    add,
    over_columns,
    put,
    take,
)

Pair = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class LossOptions:
    """The static arguments. `gradients` names the operands that the backward op has results for."""

    label_share: float
    uniform_share: float
    soft_cap: float | None
    transpose_weight: bool
    precision: jax.lax.PrecisionLike
    compute_dtype: np.dtype
    gradients: tuple[str, ...] = ()

    @property
    def vocabulary_axis(self) -> int:
        return 0 if self.transpose_weight else 1


@dataclass(frozen=True)
class Peers:
    """The devices that an axis is split among, as JAX's collectives name them. By default, none."""

    axis_name: Hashable = ()
    groups: list[list[int]] | None = None

    def sum(self, x: jax.Array) -> jax.Array:
        if self.axis_name == ():
            return x
        return jax.lax.psum(x, self.axis_name, axis_index_groups=self.groups)

    def concatenate(self, x: jax.Array, axis: int) -> jax.Array:
        if self.axis_name == ():
            return x
        groups = self.groups
        return jax.lax.all_gather(
            x, self.axis_name, axis_index_groups=groups, axis=axis, tiled=True
        )

    def log_sum_exp(self, x: jax.Array) -> jax.Array:
        if self.axis_name == ():
            return x
        constant = jax.lax.stop_gradient(x)
        largest = jax.lax.pmax(constant, self.axis_name, axis_index_groups=self.groups)
        return largest + jnp.log(self.sum(jnp.exp(x - largest)))


@dataclass(frozen=True)
class Shard:
    """One device's place among those that share a call.

    Attributes:
        rows: the devices that have the other rows.
        vocabulary: those that have these rows, and compute their other logits.
        vocabulary_index: which slice of the vocabulary this device holds.
        lenders: those that hold the other slices but have other rows, as in FSDP. This device
            then computes all its logits itself, on blocks with a few columns from each lender.
        slices: how many lenders there are, this device included.
    """

    rows: Peers = Peers()
    vocabulary: Peers = Peers()
    vocabulary_index: int | jax.Array = 0
    lenders: Peers = Peers()
    slices: int = 1


class _Logits:
    """The packed operands, and the arithmetic on a tile that all three passes share."""

    def __init__(
        self, options: LossOptions, tiling: Tiling, shard: Shard, operands: Operands
    ) -> None:
        self.options, self.shard, self.operands = options, shard, operands
        self._tiling = replace(tiling, columns=max(tiling.columns // shard.slices, 1))
        self.dtype = accumulator_dtype(options.compute_dtype)
        self.columns = operands["weight"].shape[options.vocabulary_axis]
        self.rows = KeptRows(tiling, operands["keep"])
        self.x = self.rows.pack(cast(operands["x"], options.compute_dtype))
        first = shard.vocabulary_index * self.columns if shard.slices == 1 else 0
        labels = self.rows.pack(operands["labels"]) - first
        self._label_slices, self._label_columns = jnp.divmod(labels, self.columns)
        if "log_sum_exp" in operands:  # The infinity gives padding probabilities of 0.
            self.log_sum_exp = self.rows.pack(operands["log_sum_exp"], fill=np.inf)

    def full(
        self, shape: tuple[int, ...], value: float, dtype: np.dtype | None = None
    ) -> jax.Array:
        """The start of a loop's carry, which inside `shard_map` must vary as its updates do."""
        array = jnp.full(shape, value, self.dtype if dtype is None else dtype)
        return vary_over(array, jax.typeof(self.x).manual_axis_type.varying)

    def over_columns(self, step: Step[T], carry: T) -> T:
        return over_columns(self._tiling, self.columns, step, carry)

    def block(self, column: Index, width: int) -> Operands:
        """These columns of each lender's weight, bias and tangents, side by side."""
        block, lenders, axis = {}, self.shard.lenders, self.options.vocabulary_axis
        for name, operand in self.operands.items():
            if name.startswith("weight"):
                part = cast(take(operand, column, width, axis), self.options.compute_dtype)
                block[name] = lenders.concatenate(part, axis)
            elif name.startswith("bias"):
                part = cast(take(operand, column, width), self.dtype)
                block[name] = lenders.concatenate(part, 0)[None]
        return block

    def dot(self, a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
        """Contracts the last axis of `a`. XLA:CPU has a fast product only for that layout."""
        if self._tiling.on_cpu and self.options.precision is None:
            a, b = (cast(each, cpu.product_dtype(each.dtype)) for each in (a, b))
        dimensions = (((1,), (b_axis,)), ((), ()))
        return jax.lax.dot_general(a, b, dimensions, self.options.precision, self.dtype)

    def project(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return self.dot(x, weight, 1 - self.options.vocabulary_axis)

    def tile(self, block: Operands, row: Index, height: int) -> jax.Array:
        z = self.project(take(self.x, row, height), block["weight"])
        if "bias" in block:
            z += block["bias"]
        cap = self.options.soft_cap
        return z if cap is None else cap * jnp.tanh(z / cap)

    def times_slope(self, values: jax.Array, z: jax.Array) -> jax.Array:
        """`values` times the derivative of the soft cap, where it gave `z`."""
        cap = self.options.soft_cap
        return values if cap is None else values * (1 - jnp.square(z / cap))

    def probabilities(self, z: jax.Array, row: Index) -> jax.Array:
        return jnp.exp(z - take(self.log_sum_exp, row, len(z))[:, None])

    def label_positions(self, z: jax.Array, row: Index, column: Index) -> jax.Array:
        """Each row's label as a column of the tile `z`. It is out of range if it is elsewhere."""
        width = z.shape[1] // self.shard.slices
        at = take(self._label_columns, row, len(z)) - column
        start = take(self._label_slices, row, len(z)) * width
        return jnp.where((at >= 0) & (at < width), start + at, -1)

    def target(self, z: jax.Array, row: Index, column: Index) -> jax.Array:
        """This tile's part of each row's `target`."""
        at = self.label_positions(z, row, column)
        picked = jnp.take_along_axis(z, at[:, None], 1, mode="clip")[:, 0]
        target = self.options.label_share * jnp.where((at >= 0) & (at < z.shape[1]), picked, 0)
        share = self.options.uniform_share
        return target + share * z.sum(1) if share else target


def forward(options: LossOptions, tiling: Tiling, shard: Shard, operands: Operands) -> Results:
    logits = _Logits(options, tiling, shard, operands)
    lowest = float(jnp.finfo(logits.dtype).min)  # Finite, since a bias may make a whole tile -inf.

    def by_columns(column: Index, width: int, carry: Results) -> Results:
        block = logits.block(column, width)

        def by_rows(row: Index, height: int, carry: Results) -> Results:
            maxima, sums, targets = carry
            z = logits.tile(block, row, height)
            old_max = take(maxima, row, height)
            row_max = jnp.maximum(old_max, z.max(1))
            row_sum = take(sums, row, height) * jnp.exp(old_max - row_max)
            row_sum += jnp.exp(z - row_max[:, None]).sum(1)
            targets = add(targets, logits.target(z, row, column), row)
            return put(maxima, row_max, row), put(sums, row_sum, row), targets

        return logits.rows.loop(by_rows, carry)

    start = tuple(logits.full((logits.rows.size,), value) for value in (lowest, 0, 0))
    maxima, sums, targets = map(logits.rows.unpack, logits.over_columns(by_columns, start))
    log_sum_exp = shard.vocabulary.log_sum_exp(
        maxima + jnp.log(jnp.where(operands["keep"], sums, 1))
    )
    return jnp.where(operands["keep"], log_sum_exp, 0), shard.vocabulary.sum(targets)


def tangent(options: LossOptions, tiling: Tiling, shard: Shard, operands: Operands) -> Results:
    """The statistics' tangents, from any of `x_tangent`, `weight_tangent` and `bias_tangent`."""
    logits = _Logits(options, tiling, shard, operands)
    x_tangent = None
    if "x_tangent" in operands:
        x_tangent = logits.rows.pack(cast(operands["x_tangent"], options.compute_dtype))

    def by_columns(column: Index, width: int, carry: Pair) -> Pair:
        block = logits.block(column, width)

        def by_rows(row: Index, height: int, carry: Pair) -> Pair:
            z = logits.tile(block, row, height)
            dz = jnp.zeros_like(z)
            if x_tangent is not None:
                dz += logits.project(take(x_tangent, row, height), block["weight"])
            if "weight_tangent" in block:
                dz += logits.project(take(logits.x, row, height), block["weight_tangent"])
            if "bias_tangent" in block:
                dz += block["bias_tangent"]
            dz = logits.times_slope(dz, z)
            return (
                add(carry[0], (logits.probabilities(z, row) * dz).sum(1), row),
                add(carry[1], logits.target(dz, row, column), row),
            )

        return logits.rows.loop(by_rows, carry)

    zeros = logits.full((logits.rows.size,), 0)
    tangents = logits.over_columns(by_columns, (zeros, zeros))
    return tuple(shard.vocabulary.sum(logits.rows.unpack(each)) for each in tangents)


def backward(options: LossOptions, tiling: Tiling, shard: Shard, operands: Operands) -> Results:
    """The gradients that `options.gradients` names, from the statistics' cotangents."""
    logits = _Logits(options, tiling, shard, operands)
    of_log_sum_exp = logits.rows.pack(operands["log_sum_exp_cotangent"])[:, None]
    of_target = logits.rows.pack(operands["target_cotangent"])[:, None]
    scale = _loss_scale(options, of_log_sum_exp, of_target)
    of_log_sum_exp, of_target = of_log_sum_exp * scale, of_target * scale
    # The barrier keeps XLA from folding this transpose back into the product.
    features, x_transposed = logits.x.shape[1], jax.lax.optimization_barrier(logits.x.T)

    def by_columns(column: Index, width: int, gradients: Operands) -> Operands:
        block = logits.block(column, width)

        def by_rows(row: Index, height: int, sums: Operands) -> Operands:
            z = logits.tile(block, row, height)
            at = logits.label_positions(z, row, column)
            is_label = at[:, None] == jnp.arange(z.shape[1], dtype=at.dtype)[None]
            shares = is_label.astype(z.dtype) * options.label_share + options.uniform_share
            dz = take(of_log_sum_exp, row, height) * logits.probabilities(z, row)
            dz = logits.times_slope(dz + take(of_target, row, height) * shares, z)
            rounded, sums = cast(dz, options.compute_dtype), dict(sums)
            if "x" in sums:
                dx = logits.dot(rounded, block["weight"], options.vocabulary_axis)
                sums["x"] = add(sums["x"], dx, row)
            if "weight" in sums:
                sums["weight"] += logits.dot(take(x_transposed, row, height, 1), rounded, 0)
            if "bias" in sums:
                sums["bias"] += dz.sum(0)
            return sums

        shapes = {"weight": (features, width * shard.slices), "bias": (width * shard.slices,)}
        zeros = {name: logits.full(shapes[name], 0) for name in gradients if name != "x"}
        sums = logits.rows.loop(by_rows, gradients | zeros)
        for name in zeros:
            part = cast(shard.rows.sum(sums[name] / scale), gradients[name].dtype)
            if shard.slices > 1:
                part = take(part, jnp.asarray(shard.vocabulary_index) * width, width, part.ndim - 1)
            axis = options.vocabulary_axis if name == "weight" else 0
            sums[name] = put(gradients[name], part if axis else part.T, column, axis)
        return sums

    start = {
        name: logits.full(logits.x.shape, 0)
        if name == "x"
        else logits.full(operands[name].shape, 0, operands[name].dtype)
        for name in options.gradients
    }
    gradients = logits.over_columns(by_columns, start)
    if "x" in gradients:
        dx = shard.vocabulary.sum(logits.rows.unpack(gradients["x"] / scale))
        gradients["x"] = cast(dx, operands["x"].dtype)
    return tuple(gradients[name] for name in options.gradients)


def _loss_scale(options: LossOptions, *cotangents: jax.Array) -> jax.Array | float:
    """A factor for the logits' gradient: a probability over a token count underflows float16."""
    if options.compute_dtype != np.float16:
        return 1.0
    largest = jax.lax.stop_gradient(jnp.abs(jnp.stack(cotangents)).max(initial=0))
    return 2.0**12 / jnp.where(largest > 2.0**-100, largest, 2.0**12)
