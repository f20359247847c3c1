"""cuDNN's attention, through `jax.nn`, for the calls where it gives `attention`'s results.

cuDNN has no segments, offset or soft cap. It applies a mask by adding a large negative number, so
with a mask or a bias a fully masked query would not give zeros.

`jax.nn` takes one head size, so the narrower of keys and values is padded with zeros. It has no
sinks either: they scale its output afterwards.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops import _jax_compat
from jaxops.dispatch import Kernel, Operands, Results
from jaxops.ops.attention.layouts import FlatOperands
from jaxops.ops.attention.options import AttentionOptions
from jaxops.ops.attention.sinks import times_share_of_keys
from pallas_kernels import Gpu

_QKV = ("query", "key", "value")
_LENGTHS = ("query_lengths", "key_lengths")
_UNSUPPORTED = {
    "bias": "bias",
    "mask": "mask",
    "query_offset": "query_offset",
    "query_segments": "segment_ids",
    "residual_cotangent": "gradient of the residual",
}


def _why_unsupported(device: Any, options: AttentionOptions, operands: Operands) -> str | None:
    queries, keys = operands["query"].shape[1], operands["key"].shape[1]
    for name, argument in _UNSUPPORTED.items():
        if name in operands:
            return f"cuDNN has no `{argument}` that means the same"
    if "before" in operands or "after" in operands:
        return "`local_window_size` is traced, and cuDNN takes only a static one"
    if options.soft_cap is not None:
        return "cuDNN has no `soft_cap`"
    if operands["query"].dtype not in (jnp.bfloat16, jnp.float16):
        return f"query is {operands['query'].dtype}, and cuDNN takes bfloat16 and float16"
    for name in ("key", "value"):
        if operands[name].dtype != operands["query"].dtype:
            return f"{name} is {operands[name].dtype}, and cuDNN takes only the dtype of query"
    if not all(isinstance(each, int) for name in _QKV for each in operands[name].shape):
        return "cuDNN takes no symbolic shapes"
    if options.scale <= 0:
        return f"`scale` is {options.scale}, and cuDNN needs a positive one"
    if options.after:
        return "cuDNN has no window to the right of a query"
    has_lengths = any(name in operands for name in _LENGTHS)
    if options.before is not None and (has_lengths or queries > keys):
        return "this window may leave a query with no key, for which cuDNN does not give zeros"

    if device is None:
        return "`jax.nn` asks the local GPU what cuDNN can do, and there is none"
    if _jax_compat.cudnn_version() is None:
        return "cuDNN is not installed"
    gpu = Gpu.of(device)
    if gpu.compute_capability < (8, 0):
        return f"cuDNN's attention needs compute capability 8.0 or more, and this is {gpu}"
    is_real = not _jax_compat.is_compile_only(device)  # Otherwise `jax.nn` assumes Ampere.
    max_size = 256 if is_real and gpu.compute_capability >= (9, 0) else 128
    size = _head_size(operands)
    if size % 8 or size > max_size:
        return f"the head size is {size}, and on this GPU must be a multiple of 8 up to {max_size}"
    return None


def _head_size(operands: Operands) -> int:
    return max(operands["key"].shape[-1], operands["value"].shape[-1])


def _with_one_head_size(operands: Operands) -> Operands:
    """Zero features change neither the products of queries and keys nor the other features."""
    size, padded = _head_size(operands), dict(operands)
    for name in (*_QKV, "output", "cotangent"):
        if name in operands and (missing := size - operands[name].shape[-1]):
            padded[name] = jnp.pad(operands[name], [(0, 0)] * 3 + [(0, missing)])
    return padded


def _cudnn_function(options: AttentionOptions, operands: Operands) -> Callable[..., jax.Array]:
    """`jax.nn`'s cuDNN attention with these options, as a function of query, key and value."""
    batch = len(operands["query"])

    def lengths(name: str, of: str) -> jax.Array | None:
        if name not in operands:
            return None
        # A row of length 0 gets one position, whose result `_nonempty_rows` then discards.
        return jnp.broadcast_to(jnp.clip(operands[name], 1, operands[of].shape[1]), (batch,))

    return functools.partial(
        jax.nn.dot_product_attention,
        scale=options.scale,
        is_causal=options.after == 0,
        query_seq_lengths=lengths("query_lengths", "query"),
        key_value_seq_lengths=lengths("key_lengths", "key"),
        local_window_size=None if options.before is None else (options.before, 0),
        implementation="cudnn",
    )


def _run_forward(options: AttentionOptions, operands: Operands, **config: object) -> Results:
    size, operands = operands["value"].shape[-1], _with_one_head_size(operands)
    attend, arrays = _cudnn_function(options, operands), [operands[name] for name in _QKV]
    if not options.residual:
        return (attend(*arrays)[..., :size],)
    output, pull_back = jax.vjp(attend, *arrays)
    return output[..., :size], _jax_compat.cudnn_saved_residual(pull_back, output)


def _run_backward(options: AttentionOptions, operands: Operands, **config: object) -> Results:
    sizes, operands = [operands[name].shape[-1] for name in _QKV], _with_one_head_size(operands)
    attend, arrays = _cudnn_function(options, operands), [operands[name] for name in _QKV]
    output, pull_back = jax.vjp(attend, *arrays)
    residual = jnp.where(operands["residual"] == -jnp.inf, 0, operands["residual"])
    saved = _jax_compat.with_cudnn_saved_results(pull_back, output, operands["output"], residual)
    gradients = saved(operands["cotangent"])
    return tuple(each[..., :size] for each, size in zip(gradients, sizes, strict=True))


def _nonempty_rows(operands: Operands) -> jax.Array:
    """`bool[batch or 1, queries]`. In these calls, only lengths can leave a query with no key."""
    rows = jnp.arange(operands["query"].shape[1], dtype=jnp.int32)[None]
    nonempty = jnp.ones_like(rows, bool)
    if "query_lengths" in operands:
        nonempty &= rows < operands["query_lengths"][:, None]
    if "key_lengths" in operands:
        nonempty &= operands["key_lengths"][:, None] > 0
    return nonempty


def _padding_zeroers(flat: FlatOperands) -> dict[str, Callable[[jax.Array], jax.Array]]:
    """For each of query, key and value, a function that zeroes its fully masked positions."""

    def without_padding(by_query: jax.Array) -> jax.Array:
        if not any(name in flat.operands for name in _LENGTHS):
            return by_query
        return jnp.where(_nonempty_rows(flat.operands)[:, :, None, None], by_query, 0)

    return {"query": without_padding, "key": flat.zero_unused_keys, "value": flat.zero_unused_keys}


def _with_zeroed_padding(flat: FlatOperands) -> Operands:
    operands = {name: flat.merge_heads(name) for name in flat.operands}
    return operands | {name: zero(operands[name]) for name, zero in _padding_zeroers(flat).items()}


def _forward(
    launch: Callable[..., Results], options: AttentionOptions, **operands: jax.Array
) -> Results:
    flat = FlatOperands.of(options, operands)
    needed = dataclasses.replace(options, residual=options.residual or "sinks" in operands)
    output, *residual = launch(needed, _with_zeroed_padding(flat))
    residual = [jnp.where(_nonempty_rows(flat.operands)[:, None], x, -jnp.inf) for x in residual]
    output = flat.unflatten(_padding_zeroers(flat)["query"](output), "query")
    residual = [flat.unflatten(x, "residual") for x in residual]
    if "sinks" in operands:
        output = times_share_of_keys(output, residual[0], operands["sinks"])
    return (output, *residual)[: 1 + options.residual]


def _backward(
    launch: Callable[..., Results], options: AttentionOptions, **operands: jax.Array
) -> Results:
    flat = FlatOperands.of(options, operands)
    zeroers = _padding_zeroers(flat)
    cotangent = zeroers["query"](flat.merge_heads("cotangent"))
    gradients = launch(options, _with_zeroed_padding(flat) | {"cotangent": cotangent})
    return tuple(
        flat.unflatten(zero(gradient), name)
        for gradient, (name, zero) in zip(gradients, zeroers.items(), strict=True)
    )


def _kernel(adapt: Callable[..., Results], run: Callable[..., Results]) -> Kernel:
    return Kernel(
        name="cudnn",
        platform="cuda",
        version=2,
        adapt=adapt,
        why_unsupported=_why_unsupported,
        candidates=lambda device, options, operands: ("default",),
        run=run,
        library_version=lambda: _jax_compat.cudnn_version(),
        trusted=True,
    )


FORWARD, BACKWARD = _kernel(_forward, _run_forward), _kernel(_backward, _run_backward)
