"""The three attention ops: forward, its tangent, and the transpose of that, which is the backward.

Both derivatives recompute the weights from the log-sum-exp, so no score is ever saved.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxops.dispatch import Call, Kernel, Op, Operands, Results, Signature, bind, sample_mask
from jaxops.dispatch.autotuning.choice import declined
from jaxops.ops.attention import cudnn, masked_fill, pallas, xla
from jaxops.ops.attention.layouts import FlatCall
from jaxops.ops.attention.options import (
    INPUTS,
    KEY_AXES,
    QUERY_AXES,
    ROW_AXES,
    SCORE_AXES,
    WHOLE_AXES,
    AttentionOptions,
    lengths_of,
)

# What a trial runs attention on. It cannot see the caller's lengths or segments.

# Packed sequences, the last of them padding. The ids differ only in bits that a narrow type drops.
_SEGMENT_IDS = (5, 5 + 2**8, 5 + 2**16, -1)
_SEGMENT_ENDS = (0.3, 0.55, 0.9)


def plausible(options: AttentionOptions, key: jax.Array, operands: Operands) -> Operands:
    """Noise, with most of each sequence in use and saved results that belong to the inputs.

    Lengths and offsets differ between rows, so that a kernel must read each row's own.
    """
    queries, keys = lengths_of(operands)
    least_offset = max(keys - queries - keys // 8, 1)
    ranges = {
        "query_offset": (least_offset, least_offset + keys // 8),
        "query_lengths": (queries - queries // 4, queries - queries // 16),
        "key_lengths": (keys - keys // 4, keys - keys // 16),
    }
    operands = dict(operands)
    for at, (name, each) in enumerate(operands.items()):
        own_key = jax.random.fold_in(key, at)
        if name in ranges:
            least, most = ranges[name]
            operands[name] = jax.random.randint(own_key, each.shape, least, most + 1, each.dtype)
        elif name == "mask":
            operands[name] = sample_mask(own_key, each)
        elif name.endswith("_segments"):
            length = each.shape[-1]
            ends = [math.ceil(end * length) for end in _SEGMENT_ENDS]
            ids = np.repeat(_SEGMENT_IDS, np.diff([0, *ends, length]))
            operands[name] = jnp.broadcast_to(ids.astype(each.dtype), each.shape)
    # The default scale keeps the logits of noise near 1. Any other is undone, for the same effect.
    spread = abs(options.scale) * operands["query"].shape[-1] ** 0.5
    operands["query"] /= max(spread, 1)
    return operands | _saved_results(options, operands) if "output" in operands else operands


def _saved_results(options: AttentionOptions, operands: Operands) -> Operands:
    leading = operands["output"].shape[:-4]
    inputs = {}
    for name in INPUTS.keys() & operands.keys():
        # Under `vmap` only the results are sure to have every mapped axis. Where an input has some
        # but not all, a trial cannot tell which, and these results may not fit the inputs. That
        # costs cuDNN, which recomputes them, its chance.
        x, rank = operands[name], len(INPUTS[name].split()) - 1
        own = x.shape[: x.ndim - rank]
        if len(own) != len(leading):
            x = x[(0,) * (len(own) - 1) + (None,) * (len(leading) - 1)]
        inputs[name] = x
    inputs["query"] = jnp.broadcast_to(inputs["query"], operands["output"].shape)
    call = FlatCall.of(options, inputs)
    output, residual = xla.forward(options, **call.operands)
    return {
        "output": call.restored(output, "query"),
        "residual": call.restored(residual, "residual"),
    }


def compared(results: Results) -> Results:
    """The output, and the sum that the residual is the logarithm of.

    The gradient's weights are divided by that sum, so it is its relative error that counts.
    """
    output, *residual = results
    return (output, *map(jnp.exp, residual))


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
    return replace(op, kernels=kernels, sample=plausible)


ATTENTION = _with_kernels(
    Op("attention", _forward_signature, xla.forward, _jvp, compared=compared),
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
