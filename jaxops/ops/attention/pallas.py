"""The Mosaic GPU attention kernels, as rivals to the XLA forms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import Results
from jaxops.ops.attention.layouts import FlatCall
from jaxops.ops.attention.options import INPUTS, AttentionOptions
from jaxops.ops.mosaic import mosaic_kernel
from pallas_kernels.attention import backward, forward


def _arguments(call: FlatCall) -> dict[str, Any]:
    arrays = {name: call.merged(name) for name in INPUTS if name in call.operands}
    options = ("scale", "soft_cap", "before", "after")
    return arrays | {name: getattr(call.options, name) for name in options}


def _forward(
    launch: Callable[..., Results], options: AttentionOptions, **operands: jax.Array
) -> Results:
    call = FlatCall.of(options, operands)
    arguments = _arguments(call)
    arguments["value"] = call.without_unseen(arguments["value"])
    results = launch(**arguments, residual=options.residual)
    return tuple(map(call.restored, results, ("query", "residual")))


def _backward(
    launch: Callable[..., Results], options: AttentionOptions, **operands: jax.Array
) -> Results:
    call = FlatCall.of(options, operands)
    cleaners = {
        "query": call.without_blind,
        "key": call.without_unseen,
        "value": call.without_unseen,
    }
    arguments = _arguments(call)
    arguments |= {name: clean(arguments[name]) for name, clean in cleaners.items()}

    cotangent = call.without_blind(call.merged("cotangent"))
    products = cotangent.astype(jnp.float32) * call.merged("output").astype(jnp.float32)
    mean = products.sum(-1).swapaxes(1, 2)
    if "residual_cotangent" in operands:
        mean -= call.merged("residual_cotangent")
    if options.bias_gradient:  # Only `_why_no_backward` sees this, and it declines.
        arguments["bias_gradient"] = True
    gradients = launch(**arguments, saved=(cotangent, call.merged("residual"), mean))
    return tuple(
        call.restored(clean(gradient), name)
        for gradient, (name, clean) in zip(gradients, cleaners.items(), strict=True)
    )


def _why_no_backward(device: Any, bias_gradient: bool = False, **arguments: Any) -> str | None:
    if bias_gradient:
        return "the kernels give no gradient for `bias`: if it is a constant, stop its gradient"
    return _BACKWARD.why_unsupported(device, **arguments)


FORWARD = mosaic_kernel(forward, _forward)
_BACKWARD = mosaic_kernel(backward, _backward)
BACKWARD = replace(_BACKWARD, why_unsupported=_why_no_backward)
