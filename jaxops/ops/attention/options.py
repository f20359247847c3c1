"""What the attention ops share: their static arguments, and the axes of their operands.

Throughout this package `t` indexes queries, `s` keys, `d` the head size and `e` that of the values.
The query heads are split into `k` groups of `g`, one group for each key head. "Residual" is
`jax.nn`'s name for the log-sum-exp of each query's logits.
"""

from dataclasses import dataclass

import jax

from jaxops.dispatch import Operands

QUERY_AXES, KEY_AXES = "... t k g d", "... s k d"
OUTPUT_AXES, VALUE_AXES = "... t k g e", "... s k e"
SCORE_AXES, ROW_AXES = "... k g t s", "... k g t"

# The operands of every attention op. Only the first three are always present. The key and the
# value may each have a narrower dtype than the query.
INPUTS = {
    "query": QUERY_AXES,
    "key": KEY_AXES,
    "value": VALUE_AXES,
    "bias": SCORE_AXES,
    "mask": SCORE_AXES,
    "query_offset": "...",
    "query_lengths": "...",
    "key_lengths": "...",
    "query_segments": "... t",
    "key_segments": "... s",
    "sinks": ROW_AXES,  # Of size 1 along `t`, in the residual's dtype. See `sinks.py`.
    "before": "...",  # The traced sides of a window, which are not negative. See `window`.
    "after": "...",
}
UNSHARDED_AXES = ("t", "s", "d", "e")  # A kernel needs all of these on one device.

WindowSide = int | jax.Array | None  # Static, traced as `int32[batch or 1]`, or unlimited.


@dataclass(frozen=True)
class AttentionOptions:
    """The static arguments.

    Attributes:
        scale: multiplies the products of queries and keys.
        soft_cap: the bound on the scaled products, if any.
        before: how many keys before its own position a query attends to. None for all, or if that
            is traced, and so an operand.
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


def window(options: AttentionOptions, operands: Operands) -> tuple[WindowSide, WindowSide]:
    """How many keys a query attends to before and after its position."""
    return operands.get("before", options.before), operands.get("after", options.after)


def sequence_lengths(operands: Operands) -> tuple[int, int]:
    """The number of queries and of keys. In an export they may be symbolic."""
    return operands["query"].shape[-4], operands["key"].shape[-3]
