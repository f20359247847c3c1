"""Each kernel on a GPU: against plain JAX, against the default, and against what bounds it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

import jaxops
from benchmarks import ops
from benchmarks.timing import time_on_device


@dataclass(frozen=True)
class Race:
    """`bound` takes the same arrays and does the part of the work that nothing can save."""

    case: ops.Case
    gradients: bool = False
    bound: Callable[..., jax.Array] | None = None
    operations: int | None = None


def _softmax(columns: int) -> Iterator[Race]:
    case, *_ = ops.softmax_cases(2**27 // columns, columns)
    yield Race(case, bound=lambda x: -x)
    if columns in (4096, 50257):
        yield Race(case, gradients=True)


def _products(m: int, k: int, n: int) -> Iterator[Race]:
    for case in ops.linear_cases(m, k, n):
        weight = case.shapes.index((k, n), 1)
        yield Race(case, bound=lambda *arrays, at=weight: arrays[0] @ arrays[at])


def _attention(batch: int, tokens: int, heads: int, size: int) -> Iterator[Race]:
    """Its plain form is cuDNN's. `--only attention` has the one that builds all the scores."""
    shape = batch, tokens, heads, size
    for is_causal in (False, True):
        ours = functools.partial(jaxops.attention, is_causal=is_causal)
        cudnn = functools.partial(
            jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn"
        )
        case = ops.Case("attention" + ", causal" * is_causal, shape, (shape,) * 3, ours, cudnn)
        for gradients in (False, True):
            yield Race(case, gradients, None, ops.attention_operations(shape, is_causal, gradients))


def races() -> list[Race]:
    widths = 1024, 4096, 16384, 32768, 50257, 131072
    products = (8192, 1024, 1024), (16384, 1024, 3072), (16, 4096, 4096)
    layer_norm, _ = ops.norm_cases(16384, 4096)
    return [
        *(race for columns in widths for race in _softmax(columns)),
        Race(layer_norm, gradients=True),
        *(race for size in products for race in _products(*size)),
        *(race for size in [(2, 8192, 16, 128), (8, 1024, 12, 64)] for race in _attention(*size)),
    ]


def compare(race: Race, dtype: str, kernel: str = "pallas") -> dict[str, object]:
    case, arrays = race.case, ops.random_arrays(race.case, dtype)
    default, plain = case.ours, case.plain
    if race.gradients:
        arrays = [ops.random_cotangent(case, arrays), *arrays]
        default, plain = (ops.with_gradients(each, case.masked) for each in (default, plain))

    def named(*arrays: jax.Array) -> Any:
        with jaxops.use_implementation(kernel):
            return default(*arrays)

    groups = jaxops.tune(default, *arrays).groups  # The named kernel then has its best schedule.
    rivals = {"plain": plain, "kernel": named, "default": default}
    expected = jax.jit(plain)(*arrays)
    for name in ("kernel", "default"):
        ops.check_equal(f"{case.op} {case.size}", jax.jit(rivals[name])(*arrays), expected)
    seconds = time_on_device(rivals | ({"bound": race.bound} if race.bound else {}), arrays)
    return {
        "op": case.op,
        "shape": "x".join(map(str, case.size)),
        "pass": "gradient" if race.gradients else "forward",
        **{f"{name} us": each * 1e6 for name, each in seconds.items()},
        "default runs as": "+".join(group.implementation for group in groups),
        "kernel TFLOP/s": race.operations and race.operations / seconds["kernel"] / 1e12,
    }


def run(dtype: str | None = None) -> list[dict[str, object]]:
    return [compare(race, dtype or "bfloat16") for race in races()]
