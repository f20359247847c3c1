"""Conversions between the three layouts of attention's operands.

- The caller's: queries are `[batch, t, heads, d]`.
- The ops': queries are `[..., t, k, g, d]`, with one more leading axis for each `vmap`.
- The kernels' and cuDNN's: like the caller's, with all the leading axes flattened into the batch.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxops.dispatch import Operands
from jaxops.dispatch.sharding import mesh_axes_by_axis, mesh_of
from jaxops.ops.attention.options import INPUTS, AttentionOptions, sequence_lengths
from jaxops.ops.attention.tiles import Block, Visibility, used_keys

_QUERY_HEADS_AXIS = {"query": 2, "bias": 1, "mask": 1, "sinks": 1}

# The operands, by which axes follow the batch.
_BY_QUERY = ("query", "output", "cotangent")  # t, k, g
_BY_KEY = ("key", "value")  # s, k
_HEADS_FIRST = ("bias", "mask", "sinks", "residual", "residual_cotangent")  # k, g, t


def group_heads(operands: Operands) -> Operands:
    """The operands with their axis of query heads split into `k, g`: a group for each key head.

    A group must lie on one device. Where there are more shards of query heads than key heads, the
    devices already hold copies of those, so each copy becomes a key head of its own.
    """
    operands = _on_one_mesh(operands)
    operands = operands | {"query": _shard_by_batch_and_heads_only(operands["query"])}
    by_query_head = {name: axis for name, axis in _QUERY_HEADS_AXIS.items() if name in operands}
    key_heads = operands["key"].shape[2]
    shards = math.lcm(*(_shard_count(operands[name], axis) for name, axis in by_query_head.items()))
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


def ungroup_heads(output: jax.Array, query: jax.Array) -> jax.Array:
    """The op's output with the heads of `query`, and with its sharding if `query` is sharded."""
    output = output.reshape(*query.shape[:3], output.shape[-1])
    sharding = jax.typeof(query).sharding
    if output.shape != query.shape:  # The devices may not divide the values' head size.
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[:3], None))
    return jax.reshard(output, sharding) if any(mesh_axes_by_axis(sharding.spec)) else output


def _on_one_mesh(operands: Operands) -> Operands:
    """Replicate operands that have no mesh on the others' mesh, as a loop's carry requires."""
    mesh = mesh_of([jax.typeof(x) for x in operands.values()])
    if not mesh.explicit_axes:
        return operands
    replicated = NamedSharding(mesh, PartitionSpec())
    return {
        name: jax.reshard(x, replicated) if jax.typeof(x).sharding.mesh.empty else x
        for name, x in operands.items()
    }


def _shard_count(x: jax.Array, axis: int) -> int:
    sharding = jax.typeof(x).sharding
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes_by_axis(sharding.spec)[axis])


def _shard_by_batch_and_heads_only(query: jax.Array) -> jax.Array:
    sharding = jax.typeof(query).sharding
    batch, length, heads, features = mesh_axes_by_axis(sharding.spec)
    if not (length or features):
        return query
    spec = PartitionSpec(batch or None, None, heads or None, None)
    return jax.reshard(query, NamedSharding(sharding.mesh, spec))


def _repeat_heads(x: jax.Array, copies: int, query: jax.Array) -> jax.Array:
    """`[batch, s, heads, d]` to `[batch, s, heads * copies, d]`."""
    batch, length, heads, features = x.shape
    if heads == 1:
        # Each device makes its own copies, so their gradients need an all-reduce but no gather.
        sharding = jax.typeof(query).sharding
        x = jax.reshard(x, sharding.update(spec=PartitionSpec(sharding.spec[0])))
        return jnp.broadcast_to(x, (batch, length, copies, features), out_sharding=sharding)
    repeated = jnp.broadcast_to(x[:, :, :, None], (batch, length, heads, copies, features))
    return repeated.reshape(batch, length, heads * copies, features)


@dataclass(frozen=True)
class FlatOperands:
    """A call's operands with their leading axes, the batch and each `vmap`, flattened into one.

    Attributes:
        leading: the sizes of those axes before flattening.
    """

    options: AttentionOptions
    operands: Operands
    leading: tuple[int, ...]

    @classmethod
    def of(cls, options: AttentionOptions, operands: Operands) -> "FlatOperands":
        leading = operands["query"].shape[:-4]

        def flatten(name: str, x: jax.Array) -> jax.Array:
            rest = x.shape[len(leading) :]
            may_broadcast = name in INPUTS and name not in _BY_QUERY + _BY_KEY
            if not (may_broadcast and math.prod(x.shape[: len(leading)]) == 1):
                x = jnp.broadcast_to(x, leading + rest)
            return x.reshape(-1, *rest)

        return cls(options, {name: flatten(name, x) for name, x in operands.items()}, leading)

    def merge_heads(self, name: str) -> jax.Array:
        """An operand with its `k` and `g` axes merged into one axis of heads."""
        x = self.operands[name]
        if name not in _BY_QUERY + _HEADS_FIRST:
            return x
        axis = 2 if name in _BY_QUERY else 1
        return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])

    def unflatten(self, x: jax.Array, like: str) -> jax.Array:
        """A kernel's result in the op's layout. `like` is the name of an operand, or "residual".

        The last axis stays as it is, so the output is like "query" whatever the values' head size.
        """
        key_heads_and_group = self.operands["query"].shape[2:4]
        middle = key_heads_and_group if like == "residual" else self.operands[like].shape[1:-1]
        return x.reshape(*self.leading, *middle, x.shape[-1])

    def zero_unused_keys(self, by_key: jax.Array) -> jax.Array:
        """`[batch, s, k, d]`, with zeros at the keys that are masked for every query."""
        visibility = Visibility(self.options, self.operands)
        if not visibility.may_have_unused_keys:
            return by_key
        # XLA fuses the mask into this reduction, and never stores it.
        visible = visibility.mask(*map(Block, sequence_lengths(self.operands)))
        assert visible is not None
        return jnp.where(used_keys(visible).transpose(0, 2, 1, 3), by_key, 0)

    def zero_empty_rows(self, by_query: jax.Array) -> jax.Array:
        """`[batch, t, heads, d]`, with zeros at fully masked queries, whose log-sum-exp is -inf."""
        if not Visibility(self.options, self.operands).may_have_empty_rows:
            return by_query
        is_empty = self.merge_heads("residual").swapaxes(1, 2) == -jnp.inf
        return jnp.where(is_empty[..., None], 0, by_query)
