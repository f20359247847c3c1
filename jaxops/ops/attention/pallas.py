"""Adapters from the attention ops to the Mosaic GPU kernels.

The forward kernel ignores the values that are fully masked. The backward kernels need finite
operands even where masked, so their adapter zeroes those keys, values and queries.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch import Results
from jaxops.ops.attention.layouts import FlatOperands
from jaxops.ops.attention.options import INPUTS, AttentionOptions
from jaxops.ops.mosaic import mosaic_kernel
from pallas_kernels.attention import backward, forward


def _arguments(flat: FlatOperands) -> dict[str, Any]:
    arrays = {name: flat.merge_heads(name) for name in INPUTS if name in flat.operands}
    options = ("scale", "soft_cap", "before", "after")
    return {name: getattr(flat.options, name) for name in options} | arrays  # With traced sides.


def _forward(
    launch: Callable[..., Results], options: AttentionOptions, **operands: jax.Array
) -> Results:
    flat = FlatOperands.of(options, operands)
    arguments = _arguments(flat)
    if operands.keys() & {"bias", "mask", "query_segments"}:  # It finds the other rules' itself.
        every_key = jnp.ones((1, arguments["key"].shape[1], 1, 1), jnp.int8)
        arguments["used_keys"] = flat.zero_unused_keys(every_key)[..., 0].swapaxes(1, 2) != 0
    results = launch(**arguments, residual=options.residual)
    return tuple(map(flat.unflatten, results, ("query", "residual")))


def _backward(
    launch: Callable[..., Results], options: AttentionOptions, **operands: jax.Array
) -> Results:
    flat = FlatOperands.of(options, operands)
    zero_masked = {
        "query": flat.zero_empty_rows,
        "key": flat.zero_unused_keys,
        "value": flat.zero_unused_keys,
    }
    arguments = _arguments(flat)
    arguments |= {name: zero(arguments[name]) for name, zero in zero_masked.items()}

    cotangent = flat.zero_empty_rows(flat.merge_heads("cotangent"))
    products = cotangent.astype(jnp.float32) * flat.merge_heads("output").astype(jnp.float32)
    delta = products.sum(-1).swapaxes(1, 2)
    if "residual_cotangent" in operands:
        delta -= flat.merge_heads("residual_cotangent")
    if options.bias_gradient:  # Never reaches the kernel: `_why_no_backward` rejects the call.
        arguments["bias_gradient"] = True
    gradients = launch(**arguments, saved=(cotangent, flat.merge_heads("residual"), delta))
    return tuple(
        flat.unflatten(zero(gradient), name)
        for gradient, (name, zero) in zip(gradients, zero_masked.items(), strict=True)
    )


def _why_no_backward(device: Any, bias_gradient: bool = False, **arguments: Any) -> str | None:
    if bias_gradient:
        return "the kernels give no gradient for `bias`: if it is a constant, stop its gradient"
    return _BACKWARD.why_unsupported(device, **arguments)


FORWARD = mosaic_kernel(forward, _forward)
_BACKWARD = mosaic_kernel(backward, _backward)
BACKWARD = replace(_BACKWARD, why_unsupported=_why_no_backward)
