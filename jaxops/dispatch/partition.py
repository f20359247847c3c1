"""Running a kernel on each device's own shard.

Left alone, XLA gathers a kernel's operands onto every device, or on explicit axes refuses them.
"""

import contextlib
import enum
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jaxops import _jax_compat
from jaxops.dispatch.call import Call, Labels, is_row
from jaxops.dispatch.op import ArrayType, Results
from jaxops.dispatch.sharding import Splits, mesh_of, spec_for, splits_of

Arrays = Sequence[jax.ShapeDtypeStruct]  # As the compiler describes them, with their shardings.


class Placement(enum.Enum):
    """What a lowering rule can know about the shard that each device holds."""

    LOCAL = enum.auto()  # The operands are one device's already.
    TYPED = enum.auto()  # Their types say how they are split.
    AUTOMATIC = enum.auto()  # The compiler will decide.
    MIXED = enum.auto()  # Automatic axes beside explicit or manual ones.


def placement_of(ctx: mlir.LoweringRuleContext) -> Placement:
    mesh = _mesh_of(ctx)
    if mesh.explicit_axes or mesh.manual_axes:
        if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            return Placement.MIXED
        return Placement.LOCAL if mesh.are_all_axes_manual else Placement.TYPED
    is_local = _jax_compat.device_count(ctx) == 1 or _jax_compat.is_for_one_shard(ctx)
    return Placement.LOCAL if is_local else Placement.AUTOMATIC


def is_for_cpu(ctx: mlir.LoweringRuleContext) -> bool:
    return tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)


def is_for_one_cpu(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the operands are one CPU device's own, so that a loop over them gathers nothing."""
    return is_for_cpu(ctx) and placement_of(ctx) is Placement.LOCAL


def why_no_automatic_axes() -> str | None:
    """Why no kernel can be partitioned over automatic mesh axes, if none can."""
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return "kernels on automatic mesh axes need the Shardy partitioner, which is switched off"
    return _jax_compat.why_shardings_are_unreadable()


def _mesh_of(ctx: mlir.LoweringRuleContext) -> AbstractMesh:
    in_context = jax.sharding.get_abstract_mesh()
    return mesh_of(ctx.avals_in) if in_context.empty else in_context


def splits_a_reduction(call: Call, types: Sequence[ArrayType]) -> bool:
    mesh = mesh_of(types)
    if not mesh.explicit_axes:
        return False
    splits, reduced = splits_of(call, types), call.signature.reduced
    return any(mesh.shape[axis] > 1 for label in reduced for axis in splits.get(label, ()))


def shard_types(call: Call, types: Sequence[ArrayType]) -> list[jax.ShapeDtypeStruct]:
    """What one device's kernel receives, as far as the types tell."""
    mesh, splits = mesh_of(types), _kernel_splits(call, types)

    def shard(each: ArrayType, labels: Labels) -> jax.ShapeDtypeStruct:
        counts = [math.prod(mesh.shape[axis] for axis in splits.get(label, ())) for label in labels]
        shape = [size // count for size, count in zip(each.shape, counts, strict=True)]
        return jax.ShapeDtypeStruct(shape, each.dtype)

    return list(map(shard, types, call.labels(types)[0]))


def smallest_shard_types(call: Call, types: Sequence[ArrayType]) -> list[jax.ShapeDtypeStruct]:
    """The operands of one row, which a kernel may support where the whole arrays are too large."""

    def one_row(each: ArrayType, labels: Labels) -> jax.ShapeDtypeStruct:
        shape = [1 if is_row(label) else n for label, n in zip(labels, each.shape, strict=True)]
        return jax.ShapeDtypeStruct(shape, each.dtype)

    return list(map(one_row, types, call.labels(types)[0]))


def _kernel_splits(call: Call, types: Sequence[ArrayType]) -> Splits:
    reduced = call.signature.reduced
    return {label: axes for label, axes in splits_of(call, types).items() if label not in reduced}


def over_typed_shards(
    function: Callable[..., Results], call: Call, ctx: mlir.LoweringRuleContext
) -> Callable[..., Results]:
    """`function` inside a `shard_map`. An operand that is split along a reduction is gathered."""
    mesh, splits = _mesh_of(ctx), _kernel_splits(call, ctx.avals_in)
    in_specs, out_specs = (
        tuple(spec_for(labels, splits) for labels in group) for group in call.labels(ctx.avals_in)
    )
    per_shard = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )

    def sharded(*operands: jax.Array) -> Results:
        with jax.sharding.use_abstract_mesh(mesh):
            shardings = tuple(NamedSharding(mesh, spec) for spec in in_specs)
            results = per_shard(*jax.reshard(operands, shardings))
            return jax.reshard(results, tuple(each.sharding.spec for each in ctx.avals_out))

    return sharded


def over_automatic_shards(
    kernel_for: Callable[[Sequence[ArrayType], bool], Callable[..., Results] | None],
    call: Call,
    ctx: mlir.LoweringRuleContext,
    cache_key: str,
) -> Callable[..., Results]:
    """`call` with a kernel that is chosen while compiling, when the shards are known.

    The program holds both a `custom_partitioning` call and the XLA implementation, and selects
    between them by a constant that the first returns. XLA then removes the other. So where no
    kernel is chosen, XLA partitions and fuses its own code as if nothing else had been there.

    Args:
        kernel_for: `(types of a shard, whether a reduction is split) -> the kernel, or None`.
        call: one that names its kernel gets no XLA implementation beside it.
        ctx: from `_jax_compat.with_stand_in_devices`.
        cache_key: goes into the program, where the kernel is not until it has been compiled.
    """
    operand_labels, result_labels = call.labels(ctx.avals_in)
    axis_context: Any = ctx.module_context.axis_context
    count, devices = axis_context.num_devices, axis_context.device_assignment

    x64 = jax.enable_x64.value

    @contextlib.contextmanager
    def settings_for_a_shard() -> Iterator[None]:
        """Compiling may happen under another mesh, or another x64 setting, than lowering did."""
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.enable_x64(x64):
            yield

    def per_shard(function: Callable[..., Results], has_kernel: bool) -> Callable[..., object]:
        def traced_while_compiling(*shards: jax.Array) -> tuple[Results, jax.Array]:
            with settings_for_a_shard():
                return function(*shards), jnp.array(has_kernel)

        return traced_while_compiling

    def zeros(types: Sequence[ArrayType]) -> Callable[..., Results]:
        return lambda *_: tuple(jnp.zeros(each.shape, each.dtype) for each in types)

    def shard_types_of(arrays: Arrays, shardings: Sequence[Sharding]) -> list[jax.ShapeDtypeStruct]:
        return [_shard_type(*pair, count) for pair in zip(arrays, shardings, strict=True)]

    def partition(mesh: Mesh, operands: Arrays, offered: tuple[Arrays, object]) -> object:
        # The compiler may propose to shard a reduced axis, whatever the sharding rule says. So take
        # the first result's sharding, replicate its reduced axes, and derive all others from it.
        results, _ = offered
        grid, grid_labels = _device_grid(results[0], result_labels[0], count)
        kept = [None if label in call.signature.reduced else label for label in grid_labels]
        of_operands, of_results = (
            tuple(_sharding_over(grid, kept, labels, devices) for labels in group)
            for group in (operand_labels, result_labels)
        )
        replicated = _jax_compat.sharding_from_grid(grid, [], devices)

        shards = shard_types_of(operands, of_operands)
        with settings_for_a_shard():
            kernel = kernel_for(shards, _reduces_across_devices(call, operands, results, count))
        if kernel is not None:
            return mesh, per_shard(kernel, True), (of_results, replicated), of_operands
        of_operands, of_results = (tuple(x.sharding for x in xs) for xs in (operands, results))
        function = per_shard(zeros(shard_types_of(results, of_results)), False)
        return mesh, function, (of_results, replicated), of_operands

    partitioned = custom_partitioning(lambda *_: (zeros(ctx.avals_out)(), jnp.array(False)))
    rule = sharding_rule(call, ctx.avals_in, scalar_results=1)  # Whether a kernel was chosen.
    partitioned.def_partition(partition, sharding_rule=rule, decode_shardings=False)

    def function(*operands: jax.Array) -> Results:
        with _jax_compat.tagging_operations(jaxops_key=cache_key):
            results, has_kernel = partitioned(*operands)
        if call.op.kernel_for(call.implementation):
            return results
        pairs = zip(results, call.xla(*operands), strict=True)
        return tuple(jax.lax.select(has_kernel, ours, xla) for ours, xla in pairs)

    return function


def _reduces_across_devices(call: Call, operands: Arrays, results: Arrays, count: int) -> bool:
    """Whether XLA would compute partial results on each device, where a kernel must gather.

    That is so if an operand with rows is split along a reduced axis. It is so for a weight too,
    unless the split follows that of the rows (FSDP), in which case XLA gathers it as well.
    """
    operand_labels, result_labels = call.labels(operands)
    reduced = call.signature.reduced

    def tiles(
        array: jax.ShapeDtypeStruct, labels: Labels, wanted: Callable[[str], bool]
    ) -> list[tuple[int, ...]]:
        """For each device, which tile of `array` it holds along the `wanted` axes."""
        grid, grid_labels = _device_grid(array, labels, count)
        axes = [axis for axis, label in enumerate(grid_labels) if label and wanted(label)]
        positions = dict(zip(grid.ravel(), np.ndindex(grid.shape), strict=True))
        return [tuple(positions[device][axis] for axis in axes) for device in range(count)]

    of_rows = tiles(results[0], result_labels[0], is_row)
    for at, (operand, labels) in enumerate(zip(operands, operand_labels, strict=True)):
        parts = tiles(operand, labels, lambda label: label in reduced)
        if at in call.weight_positions:
            # A scale or an offset is small enough to gather, however it is split.
            is_matrix = len(call.signature.of(call.names[at])) > 1
            if is_matrix and len(set(zip(of_rows, parts, strict=True))) > len(set(of_rows)):
                return True
        elif len(set(parts)) > 1:
            return True
    return False


def _shard_type(
    array: jax.ShapeDtypeStruct, sharding: Sharding, device_count: int
) -> jax.ShapeDtypeStruct:
    """Where the devices do not divide an axis, XLA pads it."""
    counts = _jax_compat.device_grid(sharding, array.ndim, device_count).shape
    shape = [-(-size // count) for size, count in zip(array.shape, counts, strict=False)]
    return jax.ShapeDtypeStruct(shape, array.dtype)


def sharding_rule(
    call: Call, types: Sequence[ArrayType], scalar_results: int = 0
) -> SdyShardingRule:
    """Shardings spread between axes of one label, except along reductions and broadcasts."""
    unrelated = (f"whole{number}" for number in itertools.count())
    whole = (None, *call.signature.reduced)

    def mapping(labels: Labels) -> ArrayMapping:
        factors = (next(unrelated) if label in whole else str(label) for label in labels)
        return ArrayMapping(*(factor.replace(" ", "_") for factor in factors))

    of_operands, of_results = call.labels(types)
    of_results += [()] * scalar_results
    return SdyShardingRule(tuple(map(mapping, of_operands)), tuple(map(mapping, of_results)))


def _device_grid(
    array: jax.ShapeDtypeStruct, labels: Labels, count: int
) -> tuple[np.ndarray, Labels]:
    """Device numbers laid out as `array`'s shards are, with its copies along a last axis."""
    return _jax_compat.device_grid(array.sharding, array.ndim, count), (*labels, None)


def _sharding_over(
    grid: np.ndarray,
    grid_labels: Sequence[str | None],
    labels: Labels,
    devices: Sequence[jax.Device],
) -> Sharding:
    """The sharding that splits an array as `grid` does where labels match, and copies elsewhere."""
    axes = [
        grid_labels.index(label) if label and label in grid_labels else None for label in labels
    ]
    counts = [1 if axis is None else grid.shape[axis] for axis in axes]
    splitting = [axis for axis in axes if axis is not None]
    order = np.moveaxis(grid, splitting, range(len(splitting)))
    return _jax_compat.sharding_from_grid(order, counts, devices)
