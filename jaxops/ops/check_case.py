"""The calls that `jaxops check` tests kernels on. An op lists its own in its folder's `cases.py`.

Cases are sent to other processes, so their functions must be defined at the top of a module.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Arrays = dict[str, np.ndarray]
Sizes = Mapping[str, int]


@dataclass(frozen=True)
class CheckCase:
    """One call at one size. Each axis is a letter, and `sizes` gives its length.

    Attributes:
        op: the name of the `Op` whose kernels are checked. `function` must use it exactly once.
        function: computes the results from the operands, which it takes as keywords.
        reference: does the same in NumPy, on float64 operands.
        operands: the axes of each operand, such as `{"x": "mk", "weight": "kn"}`.
        results: the axes of each result.
        sizes: for a GPU. Odd ones find the mistakes at a tile's edge.
        small_sizes: for the interpreter, which is slow.
        variant: tells it from other cases of its op and size, such as "masked".
        dtypes: of the operands that are not in the floating-point dtype being checked.
        prepare: turns standard normal noise for each operand into values that suit the op.
        matmul_flops: counts the floating-point operations of its matrix products.
        saved: the axes of those results of a forward pass that `reference` takes too.
        sampled: for axes too long for NumPy, how many of their indices the reference covers.
    """

    op: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    operands: dict[str, str]
    results: tuple[str, ...]
    sizes: Sizes
    small_sizes: Sizes
    variant: str = ""
    dtypes: dict[str, str] = field(default_factory=dict)
    prepare: Callable[[Arrays], Arrays] = dict
    matmul_flops: Callable[[Sizes], int] | None = None
    saved: dict[str, str] = field(default_factory=dict)
    sampled: dict[str, int] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{'x'.join(map(str, self.sizes.values()))} {self.variant}".strip()

    @property
    def flops(self) -> int:
        return self.matmul_flops(self.sizes) if self.matmul_flops else 0

    def shrunk(self) -> "CheckCase":
        return replace(self, sizes=self.small_sizes)

    def shape(self, axes: str) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in axes)

    def types(self, dtype: str) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(self.shape(axes), self.dtypes.get(name, dtype))
            for name, axes in self.operands.items()
        }

    def random_operands(self, dtype: str) -> Arrays:
        generator, types = np.random.default_rng(0), self.types(dtype)
        noise = {name: generator.standard_normal(t.shape, np.float32) for name, t in types.items()}
        return {name: x.astype(types[name].dtype) for name, x in self.prepare(noise).items()}

    def sample(self, array: np.ndarray, axes: str) -> np.ndarray:
        """The part of an operand or a result that the reference covers."""
        array = array.reshape(self.shape(axes))
        for axis, count in self.sampled.items():
            if axis in axes and count < (size := self.sizes[axis]):
                others = np.random.default_rng(0).choice(size - 1, count - 1, replace=False)
                array = array.take([*others, size - 1], axes.index(axis))  # The last is ragged.
        return array

    def expected(self, operands: Arrays) -> tuple[np.ndarray, ...]:
        """The sampled results, computed in float64 and then rounded to float32."""

        def widened(x: np.ndarray) -> np.ndarray:
            return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x

        axes_of = self.operands | self.saved
        wide = {name: widened(self.sample(operands[name], axes)) for name, axes in axes_of.items()}
        return tuple(each.astype(np.float32) for each in jax.tree.leaves(self.reference(**wide)))


def all_cases() -> dict[str, list[CheckCase]]:
    """The `CASES` of every op's folder, by the name that `jaxops check --kernel` takes."""
    found: dict[str, list[CheckCase]] = {}
    for path in sorted(Path(__file__).parent.glob("*/cases.py")):
        found |= importlib.import_module(f"jaxops.ops.{path.parent.name}.cases").CASES
    return found


def row_sizes(columns: int, elements: int, most_in_registers: int) -> dict[str, Any]:
    """`sizes` and `small_sizes` for a row kernel, with `m` rows of `k` columns.

    In the interpreter a long row stays too long for registers, but too short for a cluster.
    """
    small_columns = most_in_registers + 9 if columns > most_in_registers else 37
    return {
        "sizes": {"m": elements // columns, "k": columns},
        "small_sizes": {"m": 2, "k": small_columns},
    }
