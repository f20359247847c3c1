"""The three attention ops, their derivative rules, and their sample inputs for autotuning.

The forward op's JVP binds the tangent op, whose transpose binds the backward op. Both derivatives
recompute the attention weights from the log-sum-exp, so the scores are never saved.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxops.dispatch import Call, Kernel, Op, Operands, Results, Signature, bind, sample_mask
from jaxops.dispatch.autotuning.choice import declined
from jaxops.ops.attention import cudnn, masked_fill, pallas, sinks, xla
from jaxops.ops.attention.cpu.lowering import lower_forward
from jaxops.ops.attention.layouts import FlatOperands
from jaxops.ops.attention.options import (
    INPUTS,
    OUTPUT_AXES,
    ROW_AXES,
    UNSHARDED_AXES,
    AttentionOptions,
    sequence_lengths,
)

_GRADIENTS = ("query", "key", "value", "bias")  # The results of the backward op.
_REVERSE_MODE_ONLY = (
    "the attention kernels give first derivatives in reverse mode only; for forward mode or second "
    'derivatives, pass implementation="xla"'
)
_SAVED = {"output": OUTPUT_AXES, "residual": ROW_AXES}


def _forward_signature(options: AttentionOptions) -> Signature:
    return Signature(INPUTS, (OUTPUT_AXES, ROW_AXES)[: 1 + options.residual], UNSHARDED_AXES)


def _tangent_signature(options: AttentionOptions) -> Signature:
    tangents = {f"{name}_tangent": INPUTS[name] for name in (*_GRADIENTS, "sinks")}
    return Signature(INPUTS | _SAVED | tangents, (OUTPUT_AXES, ROW_AXES), UNSHARDED_AXES)


def _backward_signature(options: AttentionOptions) -> Signature:
    cotangents = {"cotangent": OUTPUT_AXES, "residual_cotangent": ROW_AXES}
    results = tuple(INPUTS[name] for name in _GRADIENTS[: 3 + options.bias_gradient])
    return Signature(INPUTS | _SAVED | cotangents, results, (*UNSHARDED_AXES, "g"))


def check_interpreter(
    options: AttentionOptions, implementation: str | None, operands: Operands
) -> None:
    """Raise early on an old interpreter, whose `wgmma` fails at run time on register operands."""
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


def _xla_tangent(options: AttentionOptions, **operands: jax.Array) -> Results:
    of_output, of_residual = xla.tangent(options, **operands)
    if "sinks" in operands:
        of_output = sinks.output_tangent(of_output, operands)
    return of_output, of_residual


def _jvp_of_backward(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    if call.op.kernel_for(call.implementation):
        raise declined(call, [operands[name] for name in call.names], _REVERSE_MODE_ONLY)

    def backward(varied: Operands) -> Results:
        return xla.backward(call.options, **(operands | varied))

    return jax.jvp(backward, ({name: operands[name] for name in tangents},), (tangents,))


def _unsupported_for_tangents(kernel: Kernel) -> Kernel:
    """A placeholder that supports no call. Without it, asking for `kernel` would run XLA."""
    return replace(
        kernel,
        adapt=lambda launch, options, **operands: launch(),
        why_unsupported=lambda device: _REVERSE_MODE_ONLY,
    )


def _bind_backward(call: Call, known: Operands, cotangents: Iterable[jax.Array | None]) -> Operands:
    """The cotangent of each `*_tangent` operand, from those of the output and the log-sum-exp."""
    options = replace(call.options, bias_gradient="bias_tangent" in call.names)
    of_output, of_residual = cotangents
    of_output = jnp.zeros_like(known["output"]) if of_output is None else of_output
    known, gradients = dict(known), {}
    if "sinks_tangent" in call.names:
        gradients["sinks"] = sinks.gradient(of_output, known)
    if "sinks" in known:
        of_output = sinks.times_share_of_keys(of_output, known["residual"], known.pop("sinks"))
    results = bind(
        _BACKWARD,
        options,
        call.implementation,
        **known,
        cotangent=of_output,
        residual_cotangent=of_residual,
    )
    gradients |= dict(zip(_GRADIENTS, results, strict=False))
    return {f"{name}_tangent": gradient for name, gradient in gradients.items()}


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], *operands: Any, call: Call
) -> list[jax.Array | None]:
    """The tangent op's transpose: the backward op, under the same `vmap`s as `call`."""
    named = call.named(operands)
    known = {name: each for name, each in named.items() if not name.endswith("_tangent")}
    present = [None if isinstance(each, ad.Zero) else each for each in cotangents]
    with_results = replace(call, mapped=tuple((*names, "results") for names in call.mapped))
    gradients = with_results.vmapped(
        lambda known, results: _bind_backward(call, known, results["results"]),
        known,
        {"results": present},  # type: ignore[dict-item]
    )

    def summed(name: str) -> jax.Array:
        """An operand that a `vmap` does not map is shared along it, so its gradients add up."""
        unmapped = [depth for depth, names in enumerate(call.mapped) if name not in names]
        return gradients[name].sum(unmapped) if unmapped else gradients[name]

    return [summed(name) if ad.is_undefined_primal(each) else None for name, each in named.items()]


def _transpose_in_values(
    cotangents: Sequence[jax.Array | ad.Zero], *operands: Any, call: Call
) -> list[jax.Array | None]:
    """The output is linear in the values, so its transpose is their gradient at any point."""
    named = call.named(operands)
    linear = [name for name, each in named.items() if ad.is_undefined_primal(each)]
    if linear != ["value"] or not all(isinstance(each, ad.Zero) for each in cotangents[1:]):
        raise NotImplementedError("attention can be transposed only from its output to `value`")

    def attend(value: jax.Array) -> jax.Array:
        return call.vmapped(
            lambda each: bind(ATTENTION, call.options, call.implementation, **each)[0],
            named | {"value": value},
        )

    _, pull_back = jax.vjp(attend, ad.instantiate_zeros(ad.Zero(named["value"].aval)))
    (gradient,) = pull_back(ad.instantiate_zeros(cotangents[0]))
    return [gradient if name == "value" else None for name in named]


# Three packed sequences and padding. The ids are equal in their low bits, so a kernel that compares
# them in a narrower type fails autotuning.
_SEGMENT_IDS = (5, 5 + 2**8, 5 + 2**16, -1)
_SEGMENT_ENDS = (0.3, 0.55, 0.9)


def _sample(options: AttentionOptions, key: jax.Array, operands: Operands) -> Operands:
    """Random operands for autotuning, which cannot see the caller's lengths or segments.

    Most of each sequence is unmasked. Lengths, offsets and windows differ between rows, so that a
    kernel that reads the wrong row's is caught.
    """
    queries, keys = sequence_lengths(operands)
    least_offset = max(keys - queries - keys // 8, 1)
    ranges = {
        "query_offset": (least_offset, least_offset + keys // 8),
        "query_lengths": (queries - queries // 4, queries - queries // 16),
        "key_lengths": (keys - keys // 4, keys - keys // 16),
        "before": (keys // 4, keys // 2),
        "after": (keys // 4, keys // 2),
    }
    operands = dict(operands)
    for index, (name, each) in enumerate(operands.items()):
        own_key = jax.random.fold_in(key, index)
        if name in ranges:
            least, most = ranges[name]
            operands[name] = jax.random.randint(own_key, each.shape, least, most + 1, each.dtype)
        elif name == "mask":
            operands[name] = sample_mask(own_key, each)
        elif name == "sinks":  # About as heavy as all the keys, or ignoring them would not show.
            operands[name] = each + math.log(max(keys, 1))
        elif name.endswith("_segments"):
            length = each.shape[-1]
            ends = [math.ceil(end * length) for end in _SEGMENT_ENDS]
            ids = np.repeat(_SEGMENT_IDS, np.diff([0, *ends, length]))
            operands[name] = jnp.broadcast_to(ids.astype(each.dtype), each.shape)
    # Shrink the queries if needed, so that the logits have a spread of about 1 at any scale.
    spread = abs(options.scale) * operands["query"].shape[-1] ** 0.5
    operands["query"] /= max(spread, 1)
    return operands | _saved_results(options, operands) if "output" in operands else operands


def _saved_results(options: AttentionOptions, operands: Operands) -> Operands:
    """The `output` and `residual` operands of the backward op, computed from the other samples."""
    leading = operands["output"].shape[:-4]
    inputs = {}
    for name in INPUTS.keys() & operands.keys():
        # Under `vmap` only the results are sure to have every mapped axis. Where an input has some
        # but not all, shapes do not say which, and these results may not match the inputs. cuDNN,
        # which recomputes them, may then fail autotuning's accuracy check.
        x, rank = operands[name], len(INPUTS[name].split()) - 1
        own = x.shape[: x.ndim - rank]
        if len(own) != len(leading):
            x = x[(0,) * (len(own) - 1) + (None,) * (len(leading) - 1)]
        inputs[name] = x
    inputs["query"] = jnp.broadcast_to(inputs["query"], leading + inputs["query"].shape[-4:])
    flat = FlatOperands.of(options, inputs)
    output, residual = xla.forward(options, **flat.operands)
    return {
        "output": flat.unflatten(output, "query"),
        "residual": flat.unflatten(residual, "residual"),
    }


def _compared(results: Results) -> Results:
    """What autotuning compares: the output, and `exp(residual)`, the softmax's denominator.

    The backward pass divides by that denominator, so its relative error is what matters.
    """
    output, *residual = results
    return (output, *map(jnp.exp, residual))


def _with_kernels(op: Op, *kernels: Kernel) -> Op:
    return replace(op, kernels=kernels, sample=_sample)


ATTENTION = _with_kernels(
    Op(
        "attention",
        _forward_signature,
        xla.forward,
        _jvp,
        transpose_rule=_transpose_in_values,
        compared=_compared,
        lower_xla=lower_forward,
    ),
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
    _xla_tangent,
    transpose_rule=_transpose,
    kernels=tuple(_unsupported_for_tangents(kernel) for kernel in ATTENTION.kernels),
)
