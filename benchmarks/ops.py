"""Each op against what one would write with `jax.nn` and `jax.numpy`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.timing import compile_timed, time_on_device

# Of the whole array's norm. The plain versions round every intermediate, which the ops do not.
_TOLERANCE = {"float32": 2e-3, "bfloat16": 3e-2, "float16": 5e-3}


@dataclass(frozen=True)
class Case:
    """Two functions of the same arrays. The last of `shapes` is a mask if `masked`."""

    op: str
    size: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    ours: Callable[..., jax.Array]
    plain: Callable[..., jax.Array]
    masked: bool = False


def _layer_norm(x: jax.Array, scale: jax.Array, offset: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    normalized = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    return normalized.astype(x.dtype) * scale[None] + offset[None]


def _rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normalized = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)
    return normalized.astype(x.dtype) * scale[None]


def softmax_cases(rows: int, columns: int) -> Iterator[Case]:
    size = (rows, columns)
    for name in ("softmax", "log_softmax"):
        ours, plain = getattr(jaxops, name), getattr(jax.nn, name)
        yield Case(name, size, (size,), ours, plain)
        yield Case(f"{name}, masked", size, (size, size), _masked(ours), _masked(plain), True)


def _masked(softmax: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, mask: softmax(x, where=mask)


def norm_cases(rows: int, features: int) -> Iterator[Case]:
    size, vector = (rows, features), (features,)
    yield Case("layer_norm", size, (size, vector, vector), jaxops.layer_norm, _layer_norm)
    yield Case("rms_norm", size, (size, vector), jaxops.rms_norm, _rms_norm)


def linear_cases(m: int, k: int, n: int) -> Iterator[Case]:
    size = (m, k, n)
    yield Case(
        "linear, gelu, residual",
        size,
        ((m, k), (k, n), (n,), (m, n)),
        lambda x, w, b, r: jaxops.linear(x, w, b, activation=jax.nn.gelu, residual=r),
        lambda x, w, b, r: jax.nn.gelu(x @ w + b[None]) + r,
    )
    yield Case(
        "layer_norm_linear",
        size,
        ((m, k), (k,), (k,), (k, n), (n,)),
        jaxops.layer_norm_linear,
        lambda x, scale, offset, w, b: _layer_norm(x, scale, offset) @ w + b[None],
    )
    yield Case(
        "rms_norm_linear",
        size,
        ((m, k), (k,), (k, n)),
        jaxops.rms_norm_linear,
        lambda x, scale, w: _rms_norm(x, scale) @ w,
    )


def cases(on_cpu: bool) -> list[Case]:
    """Attention scores and a vocabulary's logits; a layer in training and one in decoding."""
    if on_cpu:
        softmaxes, norms = [(24576, 512), (256, 50257)], [(4096, 1024)]
        linears = [(1024, 768, 3072), (16, 2048, 2048)]
    else:
        softmaxes, norms = [(65536, 1024), (4096, 50257), (1024, 131072)], [(16384, 4096)]
        linears = [(8192, 1024, 1024), (16384, 1024, 3072), (16, 4096, 4096)]
    return [
        *(case for size in softmaxes for case in softmax_cases(*size)),
        *(case for size in norms for case in norm_cases(*size)),
        *(case for size in linears for case in linear_cases(*size)),
    ]


def run(selected: list[Case] | None = None, dtype: str | None = None) -> list[dict[str, object]]:
    """Two rows a case, forward and with gradients. `dtype` is by default the device's usual one."""
    on_cpu = jax.default_backend() == "cpu"
    dtype = dtype or ("float32" if on_cpu else "bfloat16")
    rows = []
    for case in cases(on_cpu) if selected is None else selected:
        arrays = random_arrays(case, dtype)
        rows.append(_compare(case, "forward", case.ours, case.plain, arrays))
        cotangent = random_cotangent(case, arrays)
        ours, plain = (with_gradients(f, case.masked) for f in (case.ours, case.plain))
        rows.append(_compare(case, "gradient", ours, plain, [cotangent, *arrays]))
    return rows


def random_arrays(case: Case, dtype: str) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), len(case.shapes))
    arrays = [
        jax.random.normal(k, shape, dtype) for k, shape in zip(keys, case.shapes, strict=True)
    ]
    if case.masked:
        arrays[-1] = arrays[-1] < 1
    if len(case.size) == 3:  # Keeps the product near one, as it is in a model.
        arrays[0] *= case.size[1] ** -0.5
    return arrays


def random_cotangent(case: Case, arrays: list[jax.Array]) -> jax.Array:
    result = jax.eval_shape(case.plain, *arrays)
    return jax.random.normal(jax.random.key(1), result.shape, result.dtype)


def attention_operations(shape: tuple[int, ...], is_causal: bool, gradients: bool) -> int:
    """Two products forward and five more for the gradients, over the scores that are visible."""
    batch, tokens, heads, size = shape
    scores = tokens * (tokens + 1) // 2 if is_causal else tokens * tokens
    return (7 if gradients else 2) * 2 * batch * heads * scores * size


def with_gradients(function: Callable[..., jax.Array], masked: bool) -> Callable[..., Any]:
    def both(cotangent: jax.Array, *arrays: jax.Array) -> Any:
        floats, mask = (arrays[:-1], arrays[-1:]) if masked else (arrays, ())
        y, pull_back = jax.vjp(lambda *floats: function(*floats, *mask), *floats)
        return y, pull_back(cotangent)

    return both


def _compare(
    case: Case,
    direction: str,
    ours: Callable[..., Any],
    plain: Callable[..., Any],
    arrays: list[jax.Array],
) -> dict[str, object]:
    compiled_ours, our_compile_seconds = compile_timed(ours, *arrays)
    compiled_plain, plain_compile_seconds = compile_timed(plain, *arrays)
    check_equal(f"{case.op} {case.size}", compiled_ours(*arrays), compiled_plain(*arrays))
    seconds = time_on_device({"ours": ours, "plain": plain}, arrays)
    implementations = (group.implementation for group in jaxops.explain(ours, *arrays).groups)
    return {
        "op": case.op,
        "shape": "x".join(map(str, case.size)),
        "dtype": arrays[0].dtype.name,
        "pass": direction,
        "runs as": "+".join(dict.fromkeys(implementations)),
        "jaxops ms": seconds["ours"] * 1e3,
        "plain ms": seconds["plain"] * 1e3,
        "speedup": seconds["plain"] / seconds["ours"],
        "jaxops compile s": our_compile_seconds,
        "plain compile s": plain_compile_seconds,
    }


def check_equal(name: str, ours: Any, plain: Any) -> None:
    for got, want in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        if not (error := float(_error(got, want))) <= _TOLERANCE[got.dtype.name]:
            raise AssertionError(f"{name}: jaxops and the plain form differ, by {error:.1e}")


@jax.jit
def _error(got: jax.Array, want: jax.Array) -> jax.Array:
    """Relative to the norm of what is finite. An infinity must be matched exactly."""
    got, want = got.astype(jnp.float32).ravel(), want.astype(jnp.float32).ravel()
    differences, finite = jnp.where(got == want, 0, got - want), jnp.where(jnp.isinf(want), 0, want)
    return jnp.linalg.norm(differences) / jnp.linalg.norm(finite)
