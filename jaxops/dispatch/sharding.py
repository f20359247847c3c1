"""Shardings that are part of an array's type: explicit mesh axes, and those of `shard_map`."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops.dispatch.call import Call, Labels
from jaxops.dispatch.op import ArrayType, Op, Operands

Splits = dict[str | None, tuple[str, ...]]  # The mesh axes that split the axes of each label.


def align(op: Op, options: Hashable, **operands: jax.Array | None) -> Operands:
    """The operands that are present, sharded so that they agree with one another.

    If two operands use one mesh axis for different labels, the earlier keeps it. So a weight that
    is split over the batch's mesh axis (FSDP) is gathered. Inside `shard_map`, each is marked as
    varying over every manual axis that any of them varies over.
    """
    call, values = Call.of(op, options, None, operands)
    if all(
        jax.typeof(value).sharding.mesh.empty for value in values
    ):  # The usual case, made quick.
        return call.named(values)
    aligned = align_labelled(call.named(values), call.labels(values)[0], call.signature.reduced)
    return vary_alike(aligned)


def align_labelled(
    operands: Operands, labels: Sequence[Labels], reduced: Sequence[str] = ()
) -> Operands:
    """The resharding of `align`, given each operand's labels. An axis of None is gathered."""
    types = [jax.typeof(value) for value in operands.values()]
    if all(each.sharding.mesh.empty for each in types):
        return operands

    splits = _splits(types, labels, reduced)
    specs = [spec_for(each, splits) for each in labels]
    moves = tuple(
        (name, NamedSharding(mesh_of(types), spec))
        for name, each, spec in zip(operands, types, specs, strict=True)
        if mesh_axes_by_axis(spec) != mesh_axes_by_axis(each.sharding.spec)
    )
    return operands | _resharded(operands, moves) if moves else operands


def broadcast_alike(*arrays: jax.Array) -> list[jax.Array]:
    """The arrays, broadcast to one shape and resharded to match.

    JAX's own broadcasting matches their shardings only under `jax.set_mesh`.
    """
    shape = jnp.broadcast_shapes(*(each.shape for each in arrays))
    whole = {str(index): jnp.broadcast_to(each, shape) for index, each in enumerate(arrays)}
    labels = [tuple(map(str, range(len(shape))))] * len(whole)
    return list(align_labelled(whole, labels).values())


def vary_alike(operands: Operands) -> Operands:
    """Marked as varying over the same manual axes, as JAX's own functions do for themselves."""
    types = map(jax.typeof, operands.values())
    varying = frozenset().union(*(each.manual_axis_type.varying for each in types))
    return {name: vary_over(operand, varying) for name, operand in operands.items()}


@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
def _resharded(operands: Operands, moves: tuple[tuple[str, NamedSharding], ...]) -> Operands:
    """Needs no mesh in context, because one of the operands brings its devices to the `jit`."""
    return {name: jax.reshard(operands[name], sharding) for name, sharding in moves}


def vary_over(x: jax.Array, mesh_axes: frozenset[str]) -> jax.Array:
    """`x` marked as varying over these manual axes too."""
    missing = mesh_axes - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def splits_of(call: Call, types: Sequence[ArrayType]) -> Splits:
    """How explicit mesh axes split each label, with earlier operands taking precedence."""
    return _splits(types, call.labels(types)[0], call.signature.reduced)


def _splits(
    types: Sequence[ArrayType], of_operands: Sequence[Labels], reduced: Sequence[str]
) -> Splits:
    splits: Splits = {}
    for index, (each, labels) in enumerate(zip(types, of_operands, strict=True)):
        for label, mesh_axes in zip(labels, mesh_axes_by_axis(each.sharding.spec), strict=True):
            taken = any(set(mesh_axes) & set(other) for other in splits.values())
            # Splitting a reduction costs an all-reduce of the result: only the input may do it.
            allowed = label is not None and (index == 0 or label not in reduced)
            if mesh_axes and allowed and not taken:
                splits.setdefault(label, mesh_axes)
    return splits


def spec_for(labels: Labels, splits: Splits) -> PartitionSpec:
    return PartitionSpec(*(splits.get(label) for label in labels))


def mesh_axes_by_axis(spec: PartitionSpec) -> list[tuple[str, ...]]:
    """Each entry of `spec` as a tuple, whether it was None, a name or a tuple."""
    entries = (spec[axis] for axis in range(len(spec)))
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]


def mesh_of(types: Sequence[ArrayType]) -> AbstractMesh:
    """The mesh of the first operand that has one, or else the mesh in context, maybe empty."""
    meshes = (each.sharding.mesh for each in types if not each.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())
