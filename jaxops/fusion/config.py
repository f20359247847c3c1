"""`FusionConfig`: the switches and limits of `fuse`."""

import dataclasses
from dataclasses import dataclass

from jaxops import _checks


@dataclass(frozen=True, kw_only=True)
class FusionConfig:
    """What `fuse` may rewrite.

    The limits count arithmetic primitives as ops. Reshapes, transposes, broadcasts, casts and
    arithmetic on constants do not count. An elementwise chain that would exceed a limit is
    shortened, and any other group is left unfused.

    Attributes:
        attention: scores, scale, bias, mask, softmax and the matmul with the values.
        cross_entropy: a matmul, and a cross-entropy of its result.
        gated_linear: the two matmuls of a gated MLP, with its activation and their product.
        norm_linear: LayerNorm or RMSNorm, and the matmuls that it feeds.
        linear: a matmul, with its bias, elementwise chain and residual.
        softmax: a softmax, with its scale, bias and mask.
        elementwise: chains of elementwise ops. If false, they are not reported, and only a bias and
            a residual are fused into a matmul.
        min_ops: the fewest ops in a group. The default leaves a bare matmul alone.
        max_ops: the most ops in a group.
        max_extra_operands: the most arrays that a group may read besides `x`, weights and
            labels, or `query`, `key` and `value`.
    """

    attention: bool = True
    cross_entropy: bool = True
    gated_linear: bool = True
    norm_linear: bool = True
    linear: bool = True
    softmax: bool = True
    elementwise: bool = True
    min_ops: int = 2
    max_ops: int = 64
    max_extra_operands: int = 8

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if type(value) is not field.type:
                rule = "be True or False" if field.type is bool else "be an integer"
                raise TypeError(_checks.message("FusionConfig", field.name, f"is {value!r}", rule))
        _checks.integer("FusionConfig", "min_ops", self.min_ops, least=1)
        if self.max_ops < self.min_ops:
            found, rule = f"is {self.max_ops}", f"be at least `min_ops`, which is {self.min_ops}"
            raise ValueError(_checks.message("FusionConfig", "max_ops", found, rule))
        _checks.integer("FusionConfig", "max_extra_operands", self.max_extra_operands, least=0)
