"""An op's Jacobian as a pair of linear ops, so that its derivative can have a kernel too."""

import functools
from collections.abc import Callable
from typing import Any

from jaxops.dispatch import Kernel, Op, Results, Signature


def tangent_op(
    name: str,
    signature: Callable[[Any], Signature],
    xla: Callable[..., Results],
    *,
    tangent_kernels: tuple[Kernel, ...] = (),
    backward_kernels: tuple[Kernel, ...] = (),
) -> Op:
    """The op `{name}_tangent`, for a `jvp` rule to bind. Its transpose is `{name}_backward`.

    Forward mode runs the first, and reverse mode the second.

    Args:
        name: the name of the op that is differentiated.
        signature: shared by both. They are linear in the operand `tangent`, which in the backward
            op holds the cotangent.
        xla: `(options, *, backward, **operands) -> results`, the Jacobian times `tangent`, or with
            `backward` its transpose times `tangent`.
    """
    tangent: Op = Op(
        f"{name}_tangent",
        signature,
        functools.partial(xla, backward=False),
        transpose=lambda: backward,
        linear_operand="tangent",
        kernels=tangent_kernels,
    )
    backward = Op(
        f"{name}_backward",
        signature,
        functools.partial(xla, backward=True),
        transpose=lambda: tangent,
        linear_operand="tangent",
        kernels=backward_kernels,
    )
    return tangent
