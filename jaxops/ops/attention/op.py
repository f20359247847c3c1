"""The three attention ops: forward, its tangent, and the transpose of that, which is the backward.

Both derivatives recompute the weights from the log-sum-exp, so no score is ever saved.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxops.dispatch import Call, Kernel, Op, Operands, Results, Signature, bind
from jaxops.dispatch.autotuning.choice import declined
from jaxops.ops.attention import cudnn, masked_fill, pallas, samples, xla
from jaxops.ops.attention.options import (
    INPUTS,
    KEY_AXES,
    QUERY_AXES,
    ROW_AXES,
    SCORE_AXES,
    WHOLE_AXES,
    AttentionOptions,
)

_DIFFERENTIABLE = ("query", "key", "value", "bias")
_REVERSE_MODE_ONLY = (
    "the attention kernels give first derivatives in reverse mode only; for forward mode or second "
    'derivatives, pass implementation="xla"'
)
_SAVED = {"output": QUERY_AXES, "residual": ROW_AXES}


def _forward_signature(options: AttentionOptions) -> Signature:
    return Signature(INPUTS, (QUERY_AXES, ROW_AXES)[: 1 + options.residual], WHOLE_AXES)


def _tangent_signature(options: AttentionOptions) -> Signature:
    tangents = {f"{name}_tangent": INPUTS[name] for name in _DIFFERENTIABLE}
    return Signature(INPUTS | _SAVED | tangents, (QUERY_AXES, ROW_AXES), WHOLE_AXES)


def _backward_signature(options: AttentionOptions) -> Signature:
    cotangents = {"cotangent": QUERY_AXES, "residual_cotangent": ROW_AXES}
    results = (QUERY_AXES, KEY_AXES, KEY_AXES, SCORE_AXES)[: 3 + options.bias_gradient]
    return Signature(INPUTS | _SAVED | cotangents, results, (*WHOLE_AXES, "g"))


def check_interpreter(
    options: AttentionOptions, implementation: str | None, operands: Operands
) -> None:
    """An older interpreter cannot multiply from registers, and would fail only while running."""
    if implementation == "interpret" and jax.__version_info__ < (0, 12, 1):
        reason = f"interpreting it needs JAX 0.12.1 or later, and this is {jax.__version__}"
        raise declined(*Call.of(ATTENTION, options, implementation, operands), reason)


def _jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    options, implementation = replace(call.options, residual=True), call.implementation
    results = bind(ATTENTION, options, implementation, **operands)
    saved = dict(zip(_SAVED, results, strict=True))
    tangents = {f"{name}_tangent": tangent for name, tangent in tangents.items()}
    result_tangents = bind(_TANGENT, options, implementation, **operands, **saved, **tangents)
    count = 1 + call.options.residual
    return results[:count], result_tangents[:count]


def _jvp_of_backward(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    if call.op.kernel_for(call.implementation):
        raise declined(call, [operands[name] for name in call.names], _REVERSE_MODE_ONLY)

    def backward(varied: Operands) -> Results:
        return xla.backward(call.options, **(operands | varied))

    return jax.jvp(backward, ({name: operands[name] for name in tangents},), (tangents,))


def _refusing(kernel: Kernel) -> Kernel:
    """A stand-in that declines every call, or whoever named `kernel` would get XLA unawares."""
    return replace(
        kernel,
        adapt=lambda launch, options, **operands: launch(),
        why_unsupported=lambda device: _REVERSE_MODE_ONLY,
    )


def _pull_back(call: Call, known: Operands, cotangents: Any) -> Operands:
    """The cotangent of each tangent of an unmapped call. That of the residual is mostly None."""
    options = replace(call.options, bias_gradient="bias_tangent" in call.names)
    of_output, of_residual = cotangents
    gradients = bind(
        _BACKWARD,
        options,
        call.implementation,
        **known,
        cotangent=jnp.zeros_like(known["output"]) if of_output is None else of_output,
        residual_cotangent=of_residual,
    )
    return {f"{name}_tangent": g for name, g in zip(_DIFFERENTIABLE, gradients, strict=False)}


def _transpose(cotangents: Any, *operands: Any, call: Call) -> list[Any]:
    named = call.named(operands)
    known = {name: each for name, each in named.items() if not name.endswith("_tangent")}
    present = [None if isinstance(each, ad.Zero) else each for each in cotangents]
    with_results = replace(call, mapped=tuple((*names, "results") for names in call.mapped))
    pulled = with_results.vmapped(
        lambda known, results: _pull_back(call, known, results["results"]),
        known,
        {"results": present},  # type: ignore[dict-item]
    )

    def summed(name: str) -> jax.Array:
        unmapped = [depth for depth, names in enumerate(call.mapped) if name not in names]
        return pulled[name].sum(unmapped) if unmapped else pulled[name]

    return [summed(name) if ad.is_undefined_primal(each) else None for name, each in named.items()]


def _with_kernels(op: Op, *kernels: Kernel) -> Op:
    return replace(op, kernels=kernels, sample=samples.plausible)


ATTENTION = _with_kernels(
    Op("attention", _forward_signature, xla.forward, _jvp, compared=samples.compared),
    masked_fill.guarded_forward(pallas.FORWARD),
    masked_fill.guarded_forward(cudnn.FORWARD),
)
_BACKWARD = _with_kernels(
    Op("attention_backward", _backward_signature, xla.backward, _jvp_of_backward),
    masked_fill.guarded_backward(pallas.BACKWARD),
    masked_fill.guarded_backward(cudnn.BACKWARD),
)
_TANGENT = Op(
    "attention_tangent",
    _tangent_signature,
    xla.tangent,
    transpose_rule=_transpose,
    kernels=tuple(_refusing(kernel) for kernel in ATTENTION.kernels),
)
