"""Running a pass on each device's own rows and slice of the vocabulary.

Left alone, XLA would gather both, because the loops slice them. Here the devices exchange only
statistics and gradients. Where the same devices split both, they pass the weight a block at a time.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Sharding

from jaxops import _jax_compat
from jaxops.dispatch import Call, Operands, Results, vary_over
from jaxops.dispatch.call import Labels, is_own_row
from jaxops.dispatch.op import ArrayType
from jaxops.dispatch.partition import Arrays, sharding_rule
from jaxops.dispatch.sharding import Splits, mesh_axes_by_axis, mesh_of, spec_for, splits_of
from jaxops.ops.cross_entropy.xla import Peers, Shard

Pass = Callable[[Shard, Operands], Results]

VOCABULARY = "v"  # Its label in the ops' signatures.
_DEVICES = "jaxops_devices"
_VERSION = 3  # Raise it when the passes or their tiles change, so that cached programs are rebuilt.


def over_explicit_axes(local: Pass, call: Call, *operands: jax.Array) -> Results:
    """`local` in a `shard_map` over the explicit axes that split it."""
    types = [jax.typeof(operand) for operand in operands]
    mesh, splits = mesh_of(types), splits_of(call, types)
    if not splits:
        with jax.sharding.use_abstract_mesh(mesh):
            return _run(local, Shard(), call, operands)
    rows = tuple(axis for label, axes in splits.items() if is_own_row(label) for axis in axes)
    lenders = () if VOCABULARY in splits else _lenders(call, types, splits)
    if lenders:
        splits[VOCABULARY] = lenders
    vocabulary = splits.get(VOCABULARY, ())
    # No names means every axis that a `vmap` has not taken. Automatic axes are the compiler's.
    axis_names = set().union(*splits.values()) if mesh.auto_axes else set()

    def per_shard(*shards: jax.Array) -> Results:
        index = jax.lax.axis_index(vocabulary) if vocabulary else 0
        shard = Shard(Peers(rows), Peers(vocabulary), index)
        if lenders:
            shard = Shard(Peers(rows), Peers(), index, Peers(lenders), jax.lax.axis_size(lenders))
        return _run(local, shard, call, shards)

    in_specs, out_specs = (
        tuple(spec_for(labels, splits) for labels in group) for group in call.labels(types)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.shard_map(
            per_shard,
            mesh=mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=axis_names,
            check_vma=False,
        )(*jax.reshard(operands, in_specs))
        return tuple(vary_over(each, types[0].manual_axis_type.varying) for each in results)


def _lenders(call: Call, types: Sequence[ArrayType], splits: Splits) -> tuple[str, ...]:
    """The mesh axes of the weight's vocabulary, unless `splits` has one for other than rows."""
    at = call.names.index("weight")
    spec = mesh_axes_by_axis(types[at].sharding.spec)
    axes = spec[call.labels(types)[0][at].index(VOCABULARY)]
    taken = {axis for label, each in splits.items() if not is_own_row(label) for axis in each}
    return () if taken & set(axes) else axes


def over_automatic_axes(
    local: Pass, call: Call, ctx: mlir.LoweringRuleContext
) -> Callable[..., Results]:
    """`local` on the shards that the compiler picks. `ctx` is from `with_stand_in_devices`."""
    operand_labels, result_labels = call.labels(ctx.avals_in)
    axis_context: Any = ctx.module_context.axis_context
    devices, x64 = axis_context.device_assignment, jax.enable_x64.value

    def partition(_: object, operands: Arrays, results: object) -> object:
        layout = _Layout(devices)
        for operand, labels in zip(operands, operand_labels, strict=True):
            layout.adopt(operand, labels, whole=call.signature.reduced)
        rows = layout.peers([label for label in layout.indices if is_own_row(label)])

        # If rows took the devices that split the vocabulary, the weights keep their own layout.
        of_weights = layout
        if VOCABULARY not in layout.indices and all(map(is_own_row, layout.indices)):
            of_weights, at = _Layout(devices), call.names.index("weight")
            only_vocabulary = [each if each == VOCABULARY else None for each in operand_labels[at]]
            of_weights.adopt(operands[at], tuple(only_vocabulary), whole=())

        def per_shard(*shards: jax.Array) -> Results:
            # Compiling may happen under another mesh, or another x64 setting, than lowering did.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.enable_x64(x64):
                shard = Shard(rows)
                if VOCABULARY in of_weights.indices:
                    indices, peers = of_weights.indices[VOCABULARY], of_weights.peers([VOCABULARY])
                    index = jnp.asarray(indices)[jax.lax.axis_index(_DEVICES)]
                    shard = Shard(rows, peers, index)
                    if of_weights is not layout:
                        shard = Shard(rows, Peers(), index, peers, of_weights.count(VOCABULARY))
                return _run(local, shard, call, shards)

        def sharding(labels: Labels) -> Sharding:
            return (of_weights if VOCABULARY in labels else layout).sharding(labels)

        of_operands, of_results = (
            tuple(map(sharding, group)) for group in (operand_labels, result_labels)
        )
        return AbstractMesh((len(devices),), (_DEVICES,)), per_shard, of_results, of_operands

    # Only the types of this function matter: `per_shard` replaces it.
    partitioned = custom_partitioning(
        lambda *_: tuple(jnp.zeros(each.shape, each.dtype) for each in ctx.avals_out)
    )
    rule = sharding_rule(call, ctx.avals_in)
    partitioned.def_partition(partition, sharding_rule=rule, decode_shardings=False)

    def function(*operands: jax.Array) -> Results:
        # The loops are not in the program until it is compiled, so tell JAX's cache what they are.
        with _jax_compat.tagging_operations(jaxops_key=f"{call.op.name} {_VERSION} {call}"):
            return partitioned(*operands)

    return function


def _run(local: Pass, shard: Shard, call: Call, operands: Sequence[jax.Array]) -> Results:
    return call.vmapped(functools.partial(local, shard), call.named(operands))


class _Layout:
    """Which slice of each labelled axis every device holds."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._devices = devices
        self.indices: dict[str | None, np.ndarray] = {}  # For each label, `int32[devices]`.

    def adopt(self, operand: jax.ShapeDtypeStruct, labels: Labels, whole: Sequence[str]) -> None:
        """Take over each even split of `operand` that is independent of those taken before."""
        grid = _jax_compat.device_grid(operand.sharding, operand.ndim, len(self._devices))
        positions = np.unravel_index(np.argsort(grid.ravel()), grid.shape)
        for label, size, count, index in zip(
            labels, operand.shape, grid.shape, positions, strict=False
        ):
            if count == 1 or size % count or label in (None, *whole, *self.indices):
                continue
            held = np.bincount(self._shard_numbers(self.indices) * count + index)
            if len(held) == math.prod(map(self.count, self.indices)) * count and not np.ptp(held):
                self.indices[label] = index.astype(np.int32)

    def sharding(self, labels: Labels) -> Sharding:
        order = np.argsort(self._shard_numbers(labels), kind="stable")
        return _jax_compat.sharding_from_grid(order, list(map(self.count, labels)), self._devices)

    def peers(self, labels: Sequence[str | None]) -> Peers:
        """Groups of devices that hold every slice of these axes once, and agree on the others."""
        if not labels:
            return Peers()
        others = [label for label in self.indices if label not in labels]
        order = np.argsort(self._shard_numbers([*others, *labels]), kind="stable")
        outer, inner = (math.prod(map(self.count, group)) for group in (others, labels))
        groups = order.reshape(outer, inner, -1).swapaxes(1, 2)  # The last axis was the replicas.
        return Peers(_DEVICES, groups.reshape(-1, inner).tolist())

    def count(self, label: str | None) -> int:
        return int(self.indices[label].max()) + 1 if label in self.indices else 1

    def _shard_numbers(self, labels: Iterable[str | None]) -> np.ndarray:
        """For each device, the row-major number of its shard of an array with these axes."""
        numbers = np.zeros(len(self._devices), np.int64)
        for label in labels:
            numbers = numbers * self.count(label) + self.indices.get(label, 0)
        return numbers
