"""`attention` against `jax.nn.dot_product_attention`, and on a CPU against PyTorch if installed."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxops
from benchmarks.ops import attention_operations, check_equal, with_gradients
from benchmarks.timing import compile_timed, time_interleaved

Shape = tuple[int, int, int, int]  # Batch, tokens, heads, head size.

_ON_CPU = [(1, tokens, 12, 64) for tokens in (1, 16, 64, 256, 2048, 4096)]
_ELSEWHERE = [(8, 256, 12, 64), (2, 2048, 16, 128), (2, 8192, 16, 128)]
_ROUNDS = {256: 75, 2048: 11}  # Up to so many tokens; a longer call is steady after five.
_PYTORCH_ROUNDS = 7  # It is timed apart and less often, since each turn waits for its threads.


def run(shapes: Sequence[Shape] | None = None, dtype: str | None = None) -> list[dict[str, object]]:
    """Four rows a shape: causal and not, forward and with gradients."""
    on_cpu = jax.default_backend() == "cpu"
    dtype = dtype or ("float32" if on_cpu else "bfloat16")
    rows = []
    for shape in shapes or (_ON_CPU if on_cpu else _ELSEWHERE):
        arrays = [jax.random.normal(jax.random.key(seed), shape, dtype) for seed in range(4)]
        for is_causal in (True, False):
            rows += [_compare(arrays, is_causal, gradients) for gradients in (False, True)]
    return rows


def _compare(arrays: list[jax.Array], is_causal: bool, gradients: bool) -> dict[str, object]:
    """`arrays` are a cotangent, then query, key and value."""
    _, tokens, _, _ = shape = arrays[0].shape
    arguments = arrays if gradients else arrays[1:]

    def whole(op: Callable[..., Any]) -> Callable[..., Any]:
        op = functools.partial(op, is_causal=is_causal)
        return with_gradients(op, masked=False) if gradients else op

    ours = whole(jaxops.attention)
    compiled, compile_seconds = compile_timed(ours, *arguments)
    plain, _ = compile_timed(whole(jax.nn.dot_product_attention), *arguments)
    contenders = {
        "jaxops": functools.partial(compiled, *arguments),
        "jax.nn": functools.partial(plain, *arguments),
    }
    _check_agreement(f"jax.nn at {shape}", contenders["jaxops"](), contenders["jax.nn"](), tokens)
    rounds = next((count for longest, count in _ROUNDS.items() if tokens <= longest), 5)
    seconds = time_interleaved(contenders, rounds)

    against_pytorch = {}
    if jax.default_backend() == "cpu" and importlib.util.find_spec("torch"):
        pair = {"jaxops": contenders["jaxops"], "PyTorch": _pytorch(arrays, is_causal, gradients)}
        _check_agreement(f"PyTorch at {shape}", pair["jaxops"](), pair["PyTorch"](), tokens)
        settled = time_interleaved(pair, _PYTORCH_ROUNDS, settle=True)
        against_pytorch["PyTorch ms"] = settled["PyTorch"] * 1e3
        against_pytorch["jaxops ms beside it"] = settled["jaxops"] * 1e3
        against_pytorch["speedup on PyTorch"] = settled["PyTorch"] / settled["jaxops"]

    operations = attention_operations(shape, is_causal, gradients)
    implementations = (group.implementation for group in jaxops.explain(ours, *arguments).groups)
    return {
        "shape": "x".join(map(str, shape)),
        "dtype": arrays[0].dtype.name,
        "mask": "causal" if is_causal else "none",
        "pass": "gradient" if gradients else "forward",
        "runs as": "+".join(dict.fromkeys(implementations)),
        **{f"{name} ms": each * 1e3 for name, each in seconds.items()},
        "speedup on jax.nn": seconds["jax.nn"] / seconds["jaxops"],
        **against_pytorch,
        "jaxops TFLOP/s": operations / seconds["jaxops"] / 1e12,
        "jaxops temp MB": compiled.memory_analysis().temp_size_in_bytes / 1e6,
        "jax.nn temp MB": plain.memory_analysis().temp_size_in_bytes / 1e6,
        "jaxops compile s": compile_seconds,
    }


def _check_agreement(name: str, ours: Any, theirs: Any, tokens: int) -> None:
    def as_array(x: Any) -> np.ndarray:
        return np.asarray(x) if isinstance(x, jax.Array) else x.detach().float().numpy()

    ours, theirs = jax.tree.leaves(ours), list(map(as_array, jax.tree.leaves(theirs)))
    if tokens == 1:  # The gradients of query and key are zero, and have no relative error.
        ours, theirs = [ours[0], ours[-1]], [theirs[0], theirs[-1]]
    check_equal(name, ours, theirs)


def _pytorch(arrays: list[jax.Array], is_causal: bool, gradients: bool) -> Callable[[], Any]:
    """The same call on the same memory layout, which PyTorch takes as a transposed view."""
    import torch

    dtype = getattr(torch, arrays[0].dtype.name)
    cotangent, *inputs = (torch.tensor(np.asarray(x, np.float32), dtype=dtype) for x in arrays)
    inputs = [x.requires_grad_(gradients) for x in inputs]

    def call() -> Any:
        output = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in inputs), is_causal=is_causal
        ).transpose(1, 2)
        return (output, torch.autograd.grad(output, inputs, cotangent)) if gradients else output

    return call
