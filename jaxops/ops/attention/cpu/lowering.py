"""The forward op's lowering to XLA, which on one CPU device suits the loops to the call.

These loops have traced lengths. That is no obstacle to derivatives, which are ops of their own.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jaxops.dispatch import Call, Results, partition
from jaxops.dispatch.call import shape_of
from jaxops.ops.attention.cpu import decode, prefill
from jaxops.ops.attention.layouts import FlatOperands


def lower_forward(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Sequence[Any]:
    sizes = (size for each in ctx.avals_in for size in shape_of(each).shape)
    is_known = all(isinstance(size, int) and size for size in sizes)
    if partition.is_for_one_cpu(ctx) and is_known and call.options.fill is None:
        for form in (decode, prefill):
            if form.suits(call.options, call.named(ctx.avals_in)):
                return mlir.lower_fun(functools.partial(_run, form, call))(ctx, *operands)
    return mlir.lower_fun(call.xla)(ctx, *operands)


def _run(form: Any, call: Call, *operands: jax.Array) -> Results:
    flat = FlatOperands.of(call.options, call.vmaps_as_rows(operands))
    results = form.forward(call.options, flat.operands)[: 1 + call.options.residual]
    return tuple(map(flat.unflatten, results, ("query", "residual")))
