"""`FusionConfig`."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FusionConfig:
    """What `fuse` may rewrite.

    An op is one arithmetic primitive. Reshapes, transposes, broadcasts, casts and arithmetic on
    constants do not count. A chain that would pass a limit is cut short, and any other group that
    would is left as it is.

    Attributes:
        attention: scores, scale, bias, mask, softmax and the product with the values.
        norm_linear: LayerNorm or RMSNorm, and the matmuls that it feeds.
        linear: a matmul, with its bias, elementwise chain and residual.
        softmax: a softmax, with its scale, bias and mask.
        elementwise: chains of elementwise ops. If off, they neither join a matmul nor are reported.
        min_ops: the fewest ops in a group. The default leaves a bare matmul alone.
        max_ops: the most ops in a group.
        max_extra_operands: the most arrays that a group reads beside its main ones, which are `x`
            and `weight`, or `query`, `key` and `value`.
    """

    attention: bool = True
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
                expected = "True or False" if field.type is bool else "an integer"
                raise TypeError(
                    f"FusionConfig: `{field.name}` is {value!r}, but must be {expected}."
                )
        for name, least in (("min_ops", 1), ("max_ops", self.min_ops), ("max_extra_operands", 0)):
            if (value := getattr(self, name)) < least:
                bound = f"`min_ops`, which is {least}" if name == "max_ops" else least
                raise ValueError(
                    f"FusionConfig: `{name}` is {value}, but must be at least {bound}."
                )
