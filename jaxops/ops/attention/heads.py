"""Between the caller's layout and the ops': grouping the heads, on any explicit sharding."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxops.dispatch import Operands
from jaxops.dispatch.sharding import mesh_axes_by_axis, mesh_of

_QUERY_HEADS_AXIS = {"query": 2, "bias": 1, "mask": 1}


def grouped(operands: Operands) -> Operands:
    """The operands with their query heads split into a group for each key head.

    A group must lie on one device. Where there are more shards of query heads than key heads, the
    devices already hold copies of those, so each copy becomes a key head of its own.
    """
    operands = _on_one_mesh(operands)
    operands = operands | {"query": _split_by_batch_and_heads_only(operands["query"])}
    by_query_head = {name: axis for name, axis in _QUERY_HEADS_AXIS.items() if name in operands}
    key_heads = operands["key"].shape[2]
    shards = math.lcm(*(_shards(operands[name], axis) for name, axis in by_query_head.items()))
    if shards > 1 and key_heads % shards:
        copies = math.lcm(key_heads, shards) // key_heads
        query = operands["query"]
        operands |= {n: _repeat_heads(operands[n], copies, query) for n in ("key", "value")}
        key_heads *= copies

    for name, axis in by_query_head.items():
        shape = operands[name].shape
        heads = (1, 1) if shape[axis] == 1 else (key_heads, shape[axis] // (key_heads or 1))
        operands[name] = operands[name].reshape(*shape[:axis], *heads, *shape[axis + 1 :])
    return operands


def ungrouped(output: jax.Array, query: jax.Array) -> jax.Array:
    """The op's output in the shape of `query`, and split as that is if it is split at all."""
    output, sharding = output.reshape(query.shape), jax.typeof(query).sharding
    return jax.reshard(output, sharding) if any(mesh_axes_by_axis(sharding.spec)) else output


def _on_one_mesh(operands: Operands) -> Operands:
    """A loop cannot accumulate a result that has a mesh into zeros that have none."""
    mesh = mesh_of([jax.typeof(x) for x in operands.values()])
    if not mesh.explicit_axes:
        return operands
    replicated = NamedSharding(mesh, PartitionSpec())
    return {
        name: jax.reshard(x, replicated) if jax.typeof(x).sharding.mesh.empty else x
        for name, x in operands.items()
    }


def _shards(x: jax.Array, axis: int) -> int:
    sharding = jax.typeof(x).sharding
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes_by_axis(sharding.spec)[axis])


def _split_by_batch_and_heads_only(query: jax.Array) -> jax.Array:
    sharding: Any = jax.typeof(query).sharding
    batch, length, heads, features = mesh_axes_by_axis(sharding.spec)
    if not (length or features):
        return query
    spec = PartitionSpec(batch or None, None, heads or None, None)
    return jax.reshard(query, NamedSharding(sharding.mesh, spec))


def _repeat_heads(x: jax.Array, copies: int, query: jax.Array) -> jax.Array:
    batch, length, heads, features = x.shape
    if heads == 1:
        # Made in place, the copies' gradients are summed by an all-reduce, not gathered.
        sharding = jax.typeof(query).sharding
        x = jax.reshard(x, sharding.update(spec=PartitionSpec(sharding.spec[0])))
        return jnp.broadcast_to(x, (batch, length, copies, features), out_sharding=sharding)
    repeated = jnp.broadcast_to(x[:, :, :, None], (batch, length, heads, copies, features))
    return repeated.reshape(batch, length, heads * copies, features)
