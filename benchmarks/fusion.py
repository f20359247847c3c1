"""`fuse` on a Flax transformer block, and what rewriting costs as a model gets deeper."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

import jaxops
from benchmarks.ops import check_equal
from benchmarks.timing import compile_timed, time_interleaved


class Transformer(linen.Module):
    """Causal pre-norm blocks, made of Flax's own layers."""

    depth: int
    heads: int
    dtype: Any

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = functools.partial(linen.LayerNorm, dtype=self.dtype)
        dense = functools.partial(linen.Dense, dtype=self.dtype)
        mask, width = linen.make_causal_mask(x[..., 0]), x.shape[-1]
        for _ in range(self.depth):
            x += linen.MultiHeadAttention(self.heads, dtype=self.dtype)(norm()(x), mask=mask)
            x += dense(width)(linen.gelu(dense(4 * width)(norm()(x))))
        return x


def run(
    tokens: int = 2048,
    width: int = 768,
    depths: Sequence[int] = (12, 24, 48),
    dtype: str | None = None,
) -> list[dict[str, object]]:
    """Two rows for one block, forward and with gradients, and then a row for each depth."""
    dtype = dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    x = jax.random.normal(jax.random.key(0), (1, tokens, width), dtype)
    model = functools.partial(Transformer, heads=max(width // 64, 1), dtype=dtype)
    block = model(1)
    params = jax.jit(block.init)(jax.random.key(1), x[:, :1])
    rows = [_block(block.apply, params, x, gradients) for gradients in (False, True)]
    return rows + [_rewriting(model(depth), x) for depth in depths]


def _block(apply: Any, params: Any, x: jax.Array, gradients: bool) -> dict[str, object]:
    def whole(function: Callable[..., jax.Array]) -> Callable[..., Any]:
        def loss(params: Any, x: jax.Array) -> jax.Array:
            return jnp.square(function(params, x).astype(jnp.float32)).mean()

        return jax.grad(loss, (0, 1)) if gradients else function

    functions = {"Flax": whole(apply), "fused": whole(jaxops.fuse(apply))}
    compiled = {name: compile_timed(each, params, x)[0] for name, each in functions.items()}
    contenders = {name: functools.partial(each, params, x) for name, each in compiled.items()}
    # Of the gradients, that of `x` has been through every op.
    check_equal(
        "the block", *([jax.tree.leaves(contender())[-1]] for contender in contenders.values())
    )
    seconds = time_interleaved(contenders, rounds=3 if gradients else 7)
    memory = {name: each.memory_analysis().temp_size_in_bytes for name, each in compiled.items()}
    return {
        "case": f"block of {'x'.join(map(str, x.shape))}, {'gradient' if gradients else 'forward'}",
        **{f"{name} ms": each * 1e3 for name, each in seconds.items()},
        "speedup": seconds["Flax"] / seconds["fused"],
        **{f"{name} temp MB": each / 1e6 for name, each in memory.items()},
    }


def _rewriting(model: Transformer, x: jax.Array) -> dict[str, object]:
    """Rewriting is what tracing the fused model takes beyond tracing the model."""
    params = jax.eval_shape(model.init, jax.random.key(0), x)

    def seconds_to_trace(wrap: Callable[..., Any]) -> float:
        jax.clear_caches()
        start = time.process_time()
        jax.make_jaxpr(wrap(lambda params, x: model.apply(params, x)))(params, x)
        return time.process_time() - start

    rounds = [(seconds_to_trace(jax.jit), seconds_to_trace(jaxops.fuse)) for _ in range(2)]
    trace, with_rewrite = map(min, zip(*rounds, strict=True))
    return {
        "case": f"{model.depth} layers",
        "trace ms": trace * 1e3,
        "rewrite ms": (with_rewrite - trace) * 1e3,
        "rewrite in traces": with_rewrite / trace - 1,
    }
