"""What both fused implementations, the Mosaic kernels and cuDNN, need done to their operands."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxops.dispatch import Operands
from jaxops.dispatch.sharding import mesh_axes_by_axis, mesh_of
from jaxops.ops.attention.options import INPUTS, AttentionOptions, lengths_of
from jaxops.ops.attention.tiles import Block, Visibility, seen_keys

# Between the caller's layout and the ops': grouping the heads, on any explicit sharding.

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


_BY_QUERY = ("query", "output", "cotangent")
_BY_KEY = ("key", "value")
_HEADS_FIRST = ("bias", "mask", "residual", "residual_cotangent")


@dataclass(frozen=True)
class FlatCall:
    """A call whose leading axes, one for the batch and one for each `vmap`, have become one."""

    options: AttentionOptions
    operands: Operands
    leading: tuple[int, ...]

    @classmethod
    def of(cls, options: AttentionOptions, operands: Operands) -> "FlatCall":
        leading = operands["query"].shape[:-4]

        def flatten(name: str, x: jax.Array) -> jax.Array:
            rest = x.shape[len(leading) :]
            may_broadcast = name in INPUTS and name not in _BY_QUERY + _BY_KEY
            if not (may_broadcast and math.prod(x.shape[: len(leading)]) == 1):
                x = jnp.broadcast_to(x, leading + rest)
            return x.reshape(-1, *rest)

        return cls(options, {name: flatten(name, x) for name, x in operands.items()}, leading)

    def merged(self, name: str) -> jax.Array:
        """An operand with its heads on one axis."""
        x = self.operands[name]
        if name not in _BY_QUERY + _HEADS_FIRST:
            return x
        axis = 2 if name in _BY_QUERY else 1
        return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])

    def restored(self, x: jax.Array, like: str) -> jax.Array:
        """A result in the op's layout: that of an operand, or of the "residual"."""
        queries, key_heads, group, _ = self.operands["query"].shape[1:]
        rest = (key_heads, group, queries) if like == "residual" else self.operands[like].shape[1:]
        return x.reshape(self.leading + rest)

    def without_unseen(self, by_key: jax.Array) -> jax.Array:
        """`[batch, keys, key heads, size]`, with zeros for the keys that no query sees."""
        visibility = Visibility(self.options, self.operands)
        if not visibility.may_hide_keys:
            return by_key
        # XLA fuses the mask into this reduction, and never stores it.
        visible: Any = visibility.within(*map(Block, lengths_of(self.operands)))
        return jnp.where(seen_keys(visible).transpose(0, 2, 1, 3), by_key, 0)

    def without_blind(self, by_query: jax.Array) -> jax.Array:
        """`[batch, queries, heads, ...]`, with zeros where the log-sum-exp says nothing is seen."""
        if not Visibility(self.options, self.operands).may_blind_queries:
            return by_query
        is_blind = self.merged("residual").swapaxes(1, 2) == -jnp.inf
        return jnp.where(is_blind[..., None], 0, by_query)
