"""`linear_cross_entropy` with its gradients, against plain JAX: time and temporary memory.

python -m benchmarks.cross_entropy [--size ROWS FEATURES VOCABULARY] [--rounds N]
"""

import argparse
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.timing import table, time_interleaved

SIZE = 2048, 576, 49152  # SmolLM2-135M's output layer.
# The dtype, the share of labels that is left out, and the speed-up to reach on a CPU at `SIZE`.
# The bfloat16 target assumes a processor with bfloat16 instructions.
CASES = ("float32", 0.0, 1.0), ("bfloat16", 0.0, 1.4), ("float32", 0.5, 1.8)


def plain_loss(x: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    logits = jnp.dot(x, weight, preferred_element_type=jnp.float32)
    picked = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[:, None], 1)[:, 0]
    return jnp.mean(jax.nn.logsumexp(logits, 1) - picked, where=labels >= 0)


def run(size: Sequence[int] = SIZE, rounds: int = 3) -> list[dict[str, object]]:
    return [_compare(size, rounds, *case) for case in CASES]


def _compare(
    size: Sequence[int], rounds: int, dtype: str, left_out: float, target: float
) -> dict[str, object]:
    rows, features, vocabulary = size
    random = np.random.default_rng(0)
    x = jnp.asarray(random.standard_normal((rows, features), np.float32), dtype)
    weight = random.standard_normal((features, vocabulary), np.float32) / features**0.5
    labels = random.integers(vocabulary, size=rows, dtype=np.int32)
    labels[random.permutation(rows) < left_out * rows] = -100
    arrays = x, jnp.asarray(weight, dtype), jnp.asarray(labels)

    programs = {
        name: jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile()
        for name, loss in {"plain": plain_loss, "jaxops": jaxops.linear_cross_entropy}.items()
    }
    calls = {name: functools.partial(program, *arrays) for name, program in programs.items()}
    seconds = time_interleaved(calls, rounds)
    row: dict[str, object] = {"dtype": dtype, "left out": f"{left_out:.0%}"}
    for name, program in programs.items():
        memory = program.memory_analysis()
        row[f"{name} ms"] = seconds[name] * 1e3
        row[f"{name} MB"] = memory and memory.temp_size_in_bytes / 1e6
    return row | {"speed-up": seconds["plain"] / seconds["jaxops"], "CPU target": target}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cross_entropy", description=__doc__)
    parser.add_argument("--size", type=int, nargs=3, default=SIZE, metavar="N")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(table(run(args.size, args.rounds)))
