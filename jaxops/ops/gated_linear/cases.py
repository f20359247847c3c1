"""What `jaxops check` runs the kernel on, and the right answer in NumPy."""

import math

import numpy as np

from jaxops.ops.check_case import Arrays, CheckCase, Sizes
from jaxops.ops.gated_linear.api import gated_linear


def _reference(x: np.ndarray, gate_weight: np.ndarray, up_weight: np.ndarray) -> np.ndarray:
    gate = x @ gate_weight
    return gate / (1 + np.exp(-gate)) * (x @ up_weight)


def _prepare(noise: Arrays) -> Arrays:
    return noise | {"x": noise["x"] / math.sqrt(noise["x"].shape[-1])}


def _flops(sizes: Sizes) -> int:
    return 4 * sizes["m"] * sizes["k"] * sizes["n"]


def case(m: int, k: int, n: int) -> CheckCase:
    return CheckCase(
        "gated_linear",
        gated_linear,
        _reference,
        operands={"x": "mk", "gate_weight": "kn", "up_weight": "kn"},
        results=("mn",),
        sizes={"m": m, "k": k, "n": n},
        small_sizes={"m": 3 if m <= 32 else 35, "k": 72, "n": 40},
        prepare=_prepare,
        matmul_flops=_flops,
    )


# The three values of M take the wide tiles, the narrow ones and the skinny ones, which split K.
CASES = {"gated_linear": [case(m, 1000, 3048) for m in (4001, 50, 5)]}
