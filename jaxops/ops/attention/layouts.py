"""What both fused implementations, the Mosaic kernels and cuDNN, need done to their operands."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import Operands
from jaxops.ops.attention.blocks import Block
from jaxops.ops.attention.options import INPUTS, AttentionOptions, lengths_of
from jaxops.ops.attention.visibility import Visibility, seen_keys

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
