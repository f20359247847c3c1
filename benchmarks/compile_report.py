"""What the kernels and their plain JAX equivalents compile to for a GPU, which need not be there.

These are compile-time figures: nothing is run, and XLA's choices are not autotuned.
Run as `python -m benchmarks.compile_report`.
"""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.timing import table
from pallas_kernels import Gpu
from pallas_kernels.matmul import linear, norm_linear
from pallas_kernels.matmul.activation import Gelu
from pallas_kernels.rows import norm_backward, softmax, softmax_backward
from tests import absent_gpu

EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of a kernel, and the plain JAX function of the same operands."""

    name: str
    kernel: ModuleType
    plain: Callable[..., jax.Array]
    operands: Sequence[jax.ShapeDtypeStruct]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


def shaped(*shape: int, dtype: DTypeLike = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def plain_softmax(x: jax.Array, mask: jax.Array | None = None, *, log: bool = False) -> jax.Array:
    function = jax.nn.log_softmax if log else jax.nn.softmax
    return function(x.astype(jnp.float32), where=mask).astype(x.dtype)


def plain_softmax_backward(y: jax.Array, cotangent: jax.Array) -> jax.Array:
    product = y.astype(jnp.float32) * cotangent
    return (product - y * product.sum(axis=-1, keepdims=True)).astype(y.dtype)


def plain_norm_backward(
    x: jax.Array, mean: jax.Array, rstd: jax.Array, scale: jax.Array, cotangent: jax.Array
) -> jax.Array:
    normalized = (x - mean[:, None]) * rstd[:, None]
    scaled = cotangent.astype(jnp.float32) * scale
    along_row = normalized * (scaled * normalized).mean(axis=-1, keepdims=True)
    projected = scaled - scaled.mean(axis=-1, keepdims=True) - along_row
    return (projected * rstd[:, None]).astype(x.dtype)


def plain_linear(
    x: jax.Array, weight: jax.Array, bias: jax.Array, residual: jax.Array | None = None
) -> jax.Array:
    y = jax.nn.gelu(x @ weight + bias)
    return y if residual is None else y + residual


def plain_norm_linear(
    x: jax.Array, scale: jax.Array, offset: jax.Array, weight: jax.Array, bias: jax.Array
) -> jax.Array:
    normalized = jax.nn.standardize(x.astype(jnp.float32), epsilon=EPSILON, algorithm="stable")
    return plain_linear((normalized * scale + offset).astype(x.dtype), weight, bias)


def cases() -> Iterator[Case]:
    for shape in ((8192, 2048), (256, 50257)):
        yield Case("softmax", softmax, plain_softmax, [shaped(*shape)])
    padding = shaped(64, 1, 1, 197, dtype=jnp.bool_)
    yield Case("masked softmax", softmax, plain_softmax, [shaped(64, 12, 197, 197), padding])
    plain_log_softmax = functools.partial(plain_softmax, log=True)
    yield Case("log_softmax", softmax, plain_log_softmax, [shaped(256, 151936)], {"log": True})
    yield Case(
        "softmax backward", softmax_backward, plain_softmax_backward, [shaped(256, 50257)] * 2
    )

    x, statistic = shaped(16384, 1024), shaped(16384, dtype=jnp.float32)
    operands = [x, statistic, statistic, shaped(1024), x]
    yield Case("layer_norm backward", norm_backward, plain_norm_backward, operands)

    gelu = {"activation": Gelu.TANH}
    operands = [x, shaped(1024, 3072), shaped(3072), shaped(16384, 3072)]
    yield Case("linear + gelu + residual", linear, plain_linear, operands, gelu)
    layer_norm = {"subtract_mean": True, "epsilon": EPSILON, **gelu}
    for m, k, n in ((16384, 1024, 3072), (999, 1000, 1512), (3, 2048, 5632), (1, 4096, 1024)):
        operands = [shaped(m, k), shaped(k), shaped(k), shaped(k, n), shaped(n)]
        yield Case("layer_norm_linear + gelu", norm_linear, plain_norm_linear, operands, layer_norm)


def measure(case: Case, card: str) -> dict[str, Any]:
    """The figures of the plain JAX function and of every candidate, best guess first."""
    plain = absent_gpu.report(card, case.plain, *case.operands)
    xla = {
        "launches": plain.launches,
        "registers": absent_gpu.xla_registers(card, case.plain, *case.operands),
        "temp_bytes": plain.temp_bytes,
    }
    candidates, gpu = [], Gpu.of(absent_gpu.devices(card)[0])
    for config in case.kernel.candidates(*case.operands, **case.options, gpu=gpu):
        call = functools.partial(case.kernel.run, **case.options, config=config)
        report = absent_gpu.report(card, call, *case.operands)
        candidates.append(
            {
                "config": dataclasses.asdict(config),
                "launches": report.launches,
                "registers": report.registers,
                "spill_bytes": report.spill_bytes,
                "temp_bytes": report.temp_bytes,
            }
        )
    shape = case.operands[0].shape
    if case.kernel in (linear, norm_linear):
        shape = (*shape, jax.eval_shape(case.plain, *case.operands).shape[-1])
    return {"call": case.name, "shape": shape, "xla": xla, "candidates": candidates}


def summary(result: dict[str, Any]) -> dict[str, object]:
    """A line of the table. Where candidates could differ, it has the worst of them."""
    xla, candidates = result["xla"], result["candidates"]
    return {
        "call": result["call"],
        "shape": "×".join(map(str, result["shape"])),
        "launches": max(len(each["launches"]) for each in candidates),
        "XLA launches": len(xla["launches"]),
        "temp bytes": max(each["temp_bytes"] for each in candidates),
        "XLA temp bytes": xla["temp_bytes"],
        "registers, by candidate": ", ".join(str(max(each["registers"])) for each in candidates),
        "XLA registers, most": max(xla["registers"], default=None),
        "spill bytes": max(each["spill_bytes"] for each in candidates),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compile_report", description=__doc__)
    parser.add_argument(
        "--json", type=Path, help="also write each candidate's figures to this file"
    )
    parser.add_argument("--card", choices=absent_gpu.CARDS, default="h100")
    parser.add_argument("--only", default="", help="only the calls with this in their name")
    arguments = parser.parse_args()
    name = absent_gpu.CARDS[arguments.card].name
    if not (chosen := [case for case in cases() if arguments.only in case.name]):
        parser.error(f"no call has {arguments.only!r} in its name")
    if reason := absent_gpu.why_no_cross_compiler():
        parser.exit(1, f"Cannot compile for the {name}: {reason}.\n")
    jax.config.update("jax_platforms", "cpu")  # The CUDA plugin must not look for a driver.

    versions = {name: importlib.metadata.version(name) for name in ("jax", "nvidia-cuda-nvcc")}
    results = [measure(case, arguments.card) for case in chosen]
    print(f"Compile-time figures for the {name}, in bfloat16; nothing was run.")
    print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n")
    print(table([summary(result) for result in results]))
    if arguments.json:
        arguments.json.write_text(json.dumps({"versions": versions, "results": results}, indent=2))


if __name__ == "__main__":
    main()
