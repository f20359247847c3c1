"""Running a kernel on each device's own shard.

Left alone, XLA gathers a kernel's operands onto every device, or on explicit axes refuses them.
"""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.extend import sharding as xla_sharding
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jaxops.dispatch.call import Call, Labels
from jaxops.dispatch.op import Results
from jaxops.dispatch.sharding import Splits, mesh_of, spec_for, splits_of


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
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    return Placement.LOCAL if devices == 1 else Placement.AUTOMATIC


def _mesh_of(ctx: mlir.LoweringRuleContext) -> Any:
    in_context = jax.sharding.get_abstract_mesh()
    return mesh_of(ctx.avals_in) if in_context.empty else in_context


def splits_a_reduction(call: Call, types: Sequence[Any]) -> bool:
    mesh, splits = mesh_of(types), splits_of(call, types)
    reduced = call.signature.reduced
    return any(mesh.shape[axis] > 1 for label in reduced for axis in splits.get(label, ()))


def shard_types(call: Call, types: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """What one device's kernel receives, as far as the types tell."""
    mesh, splits = mesh_of(types), _kernel_splits(call, types)

    def shard(each: Any, labels: Labels) -> jax.ShapeDtypeStruct:
        counts = [math.prod(mesh.shape[axis] for axis in splits.get(label, ())) for label in labels]
        shape = [size // count for size, count in zip(each.shape, counts, strict=True)]
        return jax.ShapeDtypeStruct(shape, each.dtype)

    return list(map(shard, types, call.labels(types)[0]))


def _kernel_splits(call: Call, types: Sequence[Any]) -> Splits:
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


def with_stand_in_devices(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """A context in which `custom_partitioning` lowers: ours, or the one inside cuDNN's calls.

    It wants devices, which JAX withholds from a lowering rule. Only their number matters.
    """
    axis_context = ctx.module_context.axis_context
    if not isinstance(axis_context, mlir.ShardingContext):  # Inside `shard_map` it needs none.
        return ctx
    count = axis_context.num_devices
    stand_ins = mlir.ShardingContext(count, (jax.local_devices()[0],) * count)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=stand_ins))


def over_automatic_shards(
    function: Callable[..., Results], call: Call, ctx: mlir.LoweringRuleContext
) -> Callable[..., Results]:
    """`function` under `custom_partitioning`, for a context from `with_stand_in_devices`.

    `function` is traced again while compiling, on the shapes of a shard.
    """
    operand_labels, result_labels = call.labels(ctx.avals_in)
    axis_context: Any = ctx.module_context.axis_context
    count, devices = axis_context.num_devices, axis_context.device_assignment

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        # The compiler may offer a split reduction whatever the rule says, so every sharding is
        # derived here from the first result's, less any such split.
        grid, grid_labels = _device_grid(results[0], result_labels[0], count)
        kept = [None if label in call.signature.reduced else label for label in grid_labels]

        def shardings(group: Sequence[Labels]) -> tuple[Any, ...]:
            return tuple(_sharding_over(grid, kept, labels, devices) for labels in group)

        return mesh, function, shardings(result_labels), shardings(operand_labels)

    partitioned = custom_partitioning(lambda *operands: function(*operands))
    partitioned.def_partition(partition, sharding_rule=_sharding_rule(call, ctx.avals_in))
    return partitioned


def _sharding_rule(call: Call, types: Sequence[Any]) -> SdyShardingRule:
    """Shardings spread between axes of one label, except along reductions and broadcasts."""
    unrelated = (f"whole{number}" for number in itertools.count())
    whole = (None, *call.signature.reduced)

    def mapping(labels: Labels) -> ArrayMapping:
        return ArrayMapping(*(next(unrelated) if label in whole else label for label in labels))

    of_operands, of_results = call.labels(types)
    return SdyShardingRule(tuple(map(mapping, of_operands)), tuple(map(mapping, of_results)))


def _device_grid(array: Any, labels: Labels, count: int) -> tuple[np.ndarray, Labels]:
    """Device numbers laid out as `array`'s shards are, with its copies along a last axis."""
    tiling = array.sharding._to_xla_hlo_sharding(array.ndim)
    if not tiling.is_tiled():
        return np.arange(count), (None,)
    shape = (*tiling.tile_assignment_dimensions()[: array.ndim], -1)
    return np.reshape(tiling.tile_assignment_devices(), shape), (*labels, None)


def _sharding_over(
    grid: np.ndarray, grid_labels: Sequence[str | None], labels: Labels, devices: Sequence[Any]
) -> Any:
    """The sharding that splits an array as `grid` does where labels match, and copies elsewhere."""
    axes = [
        grid_labels.index(label) if label and label in grid_labels else None for label in labels
    ]
    counts = [1 if axis is None else grid.shape[axis] for axis in axes]
    if math.prod(counts) == 1:
        return xla_sharding.GSPMDSharding.get_replicated(devices)

    splitting = [axis for axis in axes if axis is not None]
    copies = grid.size // math.prod(counts)
    proto = xla_sharding.get_op_sharding_from_serialized_proto(b"")
    proto.type = type(proto).Type.OTHER
    proto.replicate_on_last_tile_dim = copies > 1
    proto.tile_assignment_dimensions = [*counts, copies] if copies > 1 else counts
    proto.tile_assignment_devices = (
        np.moveaxis(grid, splitting, range(len(splitting))).ravel().tolist()
    )
    return xla_sharding.GSPMDSharding(devices, proto)
