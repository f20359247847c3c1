"""The logits' statistics as a primitive, with two linear ops for its derivative.

The forward op's JVP binds the tangent op, and that and the backward op transpose to each other.
Higher derivatives differentiate their `xla`, whose loops have static trip counts.

Computing the gradients in the forward pass would save one product of four. But that is right only
for a scalar loss, and under `scan` it would hold a gradient of the weight for each iteration.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, mlir

from jaxops import _jax_compat
from jaxops.dispatch import Call, Op, Operands, Results, Signature, bind, partition
from jaxops.dispatch.call import shape_of
from jaxops.ops.cross_entropy import sharding, tiles, xla
from jaxops.ops.cross_entropy.xla import LossOptions

_Pass = Callable[[LossOptions, tiles.Tiling, xla.Shard, Operands], Results]

_DIFFERENTIABLE = ("x", "weight", "bias")
_COTANGENTS = ("log_sum_exp_cotangent", "target_cotangent")


def _inputs(options: LossOptions) -> dict[str, str]:
    weight = "v k" if options.transpose_weight else "k v"
    return {"x": "... k", "labels": "...", "keep": "...", "weight": weight, "bias": "v"}


def _forward_signature(options: LossOptions) -> Signature:
    return Signature(_inputs(options), ("...", "..."), ("k",))


def _tangent_signature(options: LossOptions) -> Signature:
    inputs = _inputs(options)
    tangents = {f"{name}_tangent": inputs[name] for name in _DIFFERENTIABLE}
    return Signature(inputs | {"log_sum_exp": "..."} | tangents, ("...", "..."), ("k",))


def _backward_signature(options: LossOptions) -> Signature:
    operands = _inputs(options) | dict.fromkeys(("log_sum_exp", *_COTANGENTS), "...")
    return Signature(operands, tuple(operands[name] for name in options.gradients), ("k",))


def _jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    results = bind(call.op, call.options, call.implementation, **operands)
    linear = {f"{name}_tangent": tangent for name, tangent in tangents.items()}
    saved = operands | {"log_sum_exp": results[0]}
    return results, bind(_TANGENT, call.options, call.implementation, **saved, **linear)


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[jax.Array | None]:
    """The tangent op from the backward op or the reverse, under the same `vmap`s as `call`."""
    named = call.named(operands)
    linear = [name for name in named if name.endswith("tangent")]
    known = {name: each for name, each in named.items() if name not in linear}
    if call.op is _TANGENT:
        linear = [name for name in linear if ad.is_undefined_primal(named[name])]
        op, inputs = _BACKWARD, list(_COTANGENTS)
        gradients = tuple(name.removesuffix("_tangent") for name in linear)
    else:
        op, inputs = _TANGENT, [f"{name}_tangent" for name in call.options.gradients]
        gradients = ()
    options = replace(call.options, gradients=gradients)
    given = dict(zip(inputs, map(ad.instantiate_zeros, cotangents), strict=True))
    with_results = replace(call, mapped=tuple((*names, *given) for names in call.mapped))
    results = with_results.vmapped(
        lambda each: bind(op, options, call.implementation, **each), known | given
    )

    transposed = {}
    for name, result in zip(linear, results, strict=True):
        # An operand that a `vmap` does not map is shared along it, so its cotangents add up.
        unmapped = [depth for depth, names in enumerate(call.mapped) if name not in names]
        transposed[name] = jnp.sum(result, unmapped) if unmapped else result
    return [transposed[n] if ad.is_undefined_primal(each) else None for n, each in named.items()]


def _op(name: str, signature: Callable[[LossOptions], Signature], run: _Pass, **rules: Any) -> Op:
    def differentiable(options: LossOptions, **operands: jax.Array) -> Results:
        call, values = Call.of(op, options, None, operands)
        local = functools.partial(run, options, tiles.DIFFERENTIABLE)
        return sharding.over_explicit_axes(local, call, *values)

    def lower_xla(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Sequence[Any]:
        tiling = tiles.CPU if partition.is_for_cpu(ctx) else tiles.ACCELERATOR
        local = functools.partial(run, call.options, tiling)
        if not _may_partition_while_compiling(ctx):
            typed = functools.partial(sharding.over_explicit_axes, local, call)
            return mlir.lower_fun(typed)(ctx, *operands)
        ctx = _jax_compat.with_stand_in_devices(ctx)
        with _jax_compat.keeping_executable_serializable(ctx):
            return mlir.lower_fun(sharding.over_automatic_axes(local, call, ctx))(ctx, *operands)

    op = Op(name, signature, differentiable, lower_xla=lower_xla, maps_as_rows=True, **rules)
    return op


def _may_partition_while_compiling(ctx: mlir.LoweringRuleContext) -> bool:
    return (
        partition.placement_of(ctx) is partition.Placement.AUTOMATIC
        and not ctx.module_context.lowering_parameters.for_export
        and partition.why_no_automatic_axes() is None
        and all(0 not in shape_of(each).shape for each in ctx.avals_in)
    )


_NAME = "linear_cross_entropy"
STATISTICS = _op(_NAME, _forward_signature, xla.forward, jvp=_jvp)
_TANGENT = _op(f"{_NAME}_tangent", _tangent_signature, xla.tangent, transpose_rule=_transpose)
_BACKWARD = _op(f"{_NAME}_backward", _backward_signature, xla.backward, transpose_rule=_transpose)
