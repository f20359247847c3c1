"""Apply `jaxops.fuse` to an unmodified Flax transformer block, and print the report and timings.

python examples/fuse_flax.py --tokens 2048
"""

import argparse
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxops

try:
    from flax import linen as nn
except ModuleNotFoundError:
    sys.exit(f"This example needs Flax: {sys.executable} -m pip install flax")

HEAD_SIZE = 64
ROUNDS = 5


class Block(nn.Module):
    dtype: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        attend = nn.MultiHeadAttention(width // HEAD_SIZE, dtype=self.dtype)
        x += attend(nn.LayerNorm(dtype=self.dtype)(x), mask=nn.make_causal_mask(x[..., 0]))
        hidden = nn.Dense(4 * width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
        return x + nn.Dense(width, dtype=self.dtype)(nn.gelu(hidden))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Time a Flax block before and after jaxops.fuse.")
    parser.add_argument("--tokens", type=int, default=2048, help="default: %(default)s")
    parser.add_argument("--width", type=int, default=768, help="default: %(default)s")
    parser.add_argument(
        "--draw", choices=["graphviz", "mermaid"], help="print only the graph, in this language"
    )
    args = parser.parse_args(argv)
    if args.tokens < 1:
        parser.error(f"--tokens is {args.tokens}, but must be at least 1")
    if args.width < 1 or args.width % HEAD_SIZE:
        parser.error(f"--width is {args.width}, but must be a positive multiple of {HEAD_SIZE}")

    block = Block("float32" if jax.default_backend() == "cpu" else "bfloat16")
    random = np.random.default_rng(0)
    x = jnp.asarray(random.normal(size=(1, args.tokens, args.width)), block.dtype)
    params = jax.tree.map(  # Random weights take as long to run as trained ones.
        lambda like: jnp.asarray(random.normal(0, args.width**-0.5, like.shape), like.dtype),
        jax.eval_shape(lambda: block.init(jax.random.key(0), x)),
    )

    fused = jaxops.fuse(block.apply)  # This is the only change to the model.

    report = jaxops.explain(fused, params, x)
    if args.draw:
        print(report.draw(args.draw))
        return
    print(report, end="\n\n")

    versions = {"before": block.apply, "after": fused}
    compiled = {name: jax.jit(fn).lower(params, x).compile() for name, fn in versions.items()}
    before, after = (np.asarray(run(params, x), np.float32) for run in compiled.values())
    print(f"Largest difference: {abs(after - before).max():.1e}")

    seconds: dict[str, list[float]] = {name: [] for name in compiled}
    for _ in range(ROUNDS):  # Interleaved, so that a busy machine slows both equally.
        for name, run in compiled.items():
            start = time.perf_counter()
            run(params, x).block_until_ready()
            seconds[name].append(time.perf_counter() - start)
    for name, run in compiled.items():
        milliseconds = statistics.median(seconds[name]) * 1e3
        megabytes = run.memory_analysis().temp_size_in_bytes / 1e6
        print(f"{name:6} {milliseconds:8.2f} ms, {megabytes:6.1f} MB of temporary memory")


if __name__ == "__main__":
    main()
