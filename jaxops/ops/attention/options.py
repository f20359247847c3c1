"""What the attention ops share: their static arguments, and the axes of their operands.

Throughout this package `t` indexes queries, `s` keys and `d` the head size. The query heads are
split into `k` groups of `g`, one group for each key head. "Residual" is `jax.nn`'s name for the
log-sum-exp of each query's logits.
"""

from dataclasses import dataclass

import jax

from jaxops.dispatch import Operands

QUERY_AXES, KEY_AXES = "... t k g d", "... s k d"
SCORE_AXES, ROW_AXES = "... k g t s", "... k g t"

# The operands of every attention op. Only the first three are always present.
INPUTS = {
    "query": QUERY_AXES,
    "key": KEY_AXES,
    "value": KEY_AXES,
    "bias": SCORE_AXES,
    "mask": SCORE_AXES,
    "query_offset": "...",
    "query_lengths": "...",
    "key_lengths": "...",
    "query_segments": "... t",
    "key_segments": "... s",
}
UNSHARDED_AXES = ("t", "s", "d")  # A kernel needs all of these on one device.


@dataclass(frozen=True)
class AttentionOptions:
    """The static arguments.

    Attributes:
        scale: multiplies the products of queries and keys.
        soft_cap: the bound on the scaled products, if any.
        before: how many keys before its own position a query attends to; None for all.
        after: how many keys after it. Causal attention has 0.
        precision: of every matrix product.
        residual: whether the forward op returns the log-sum-exp too.
        bias_gradient: whether the backward op returns the gradient of the bias too.
    """

    scale: float
    soft_cap: float | None
    before: int | None
    after: int | None
    precision: jax.lax.PrecisionLike
    residual: bool = False
    bias_gradient: bool = False

    @property
    def fill(self) -> float | None:
        """The logit that masked keys get, or None if they are left out of the softmax."""
        return None

    def add_bias(self, logits: jax.Array, bias: jax.Array) -> jax.Array:
        return logits + bias


def sequence_lengths(operands: Operands) -> tuple[int, int]:
    """The number of queries and of keys. In an export they may be symbolic."""
    return operands["query"].shape[-4], operands["key"].shape[-3]
