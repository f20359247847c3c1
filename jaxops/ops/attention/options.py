"""What the attention ops share: their static arguments, and the axes of their operands.

Inside the ops, query heads are split into `k` groups of `g`, one group for each key head.
"""

import math
from dataclasses import dataclass
from typing import Any

from jaxops.dispatch import Operands

QUERY_AXES, KEY_AXES = "... t k g d", "... s k d"
SCORE_AXES, ROW_AXES = "... k g t s", "... k g t"

# The operands of every attention op. Only the first three are always there.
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
WHOLE_AXES = ("t", "s", "d")


@dataclass(frozen=True)
class AttentionOptions:
    """The static arguments.

    Attributes:
        scale: of the products of queries and keys.
        soft_cap: the bound on the scaled products, if any.
        before: how many keys before its own position a query sees; None for all.
        after: the same after it. Causal attention has 0.
        precision: of every matrix product.
        residual: whether the forward op returns the log-sum-exp too.
        bias_gradient: whether the backward op returns the gradient of the bias too.
    """

    scale: float
    soft_cap: float | None
    before: int | None
    after: int | None
    precision: Any
    residual: bool = False
    bias_gradient: bool = False

    @property
    def fill(self) -> float | None:
        return None


@dataclass(frozen=True)
class FilledOptions(AttentionOptions):
    """Attention as written by hand, `softmax(where(visible, logits, fill)) @ value`, for `fuse`.

    A hidden key keeps whatever weight `fill` earns it, and a bias of `-inf` is only added.

    Attributes:
        bias_sum_dtype: the half-precision dtype in which the bias is added, if it is.
    """

    hidden_logit: float = -math.inf
    bias_sum_dtype: Any = None

    @property
    def fill(self) -> float:
        return self.hidden_logit


def lengths_of(operands: Operands) -> tuple[Any, Any]:
    """The number of queries and of keys."""
    return operands["query"].shape[-4], operands["key"].shape[-3]
