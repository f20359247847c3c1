"""The arithmetic of a row kernel, apart from its schedule."""

from collections.abc import Callable
from dataclasses import dataclass

import jax

Statistics = tuple[jax.Array, ...]  # Each is float32 `[rows]`.


def add(left: Statistics, right: Statistics) -> Statistics:
    return tuple(a + b for a, b in zip(left, right, strict=True))


@dataclass(frozen=True)
class RowProgram:
    """Reduce each row to a few statistics, then compute each output from them.

    The functions get a `Tile` and, by name, that tile of each operand. Where the row stays in
    registers, the compiler computes only once what they have in common.
    """

    name: str
    summarise: Callable[..., Statistics]  # (tile, **operands)
    finish: Callable[..., jax.Array]  # (tile, statistics, **operands)
    empty: tuple[float, ...]  # The statistics of no columns.
    merge: Callable[[Statistics, Statistics], Statistics] = add  # Elementwise and associative.
