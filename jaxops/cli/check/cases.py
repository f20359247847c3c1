"""What is checked: calls of the public ops that between them reach every schedule of every kernel.

Cases are sent to other processes, so they hold only functions that can be pickled.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.cli.check import references
from jaxops.cli.check.references import EPSILON, SOFTMAX_SCALE

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    """One call at one size. `function` and `reference` take the operands as keywords.

    Attributes:
        op: the op that is checked. It is the last one that `function` runs.
        operands: the axes of each, in letters that `sizes` gives values to.
        results: the axes of each result, in the same letters.
        sizes: for a GPU.
        small_sizes: for the interpreter.
        variant: what tells it from other cases of its op and size, such as "masked".
        saved: the axes of those results of a forward pass that `reference` takes too.
        sampled: for axes too long for float64, how many of their indices the reference covers.
    """

    op: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    operands: dict[str, str]
    results: tuple[str, ...]
    sizes: dict[str, int]
    small_sizes: dict[str, int]
    variant: str = ""
    saved: dict[str, str] = field(default_factory=dict)
    sampled: dict[str, int] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{'x'.join(map(str, self.sizes.values()))} {self.variant}".strip()

    @property
    def operations(self) -> int:
        """The floating-point operations of the matrix products, as is usual to count them."""
        if "weight" in self.operands:
            return 2 * math.prod(self.sizes.values())
        if "query" not in self.operands:
            return 0
        queries, keys = self.sizes["t"], self.sizes["s"]
        hidden = queries * (queries - 1) // 2 if self.variant == "causal" else 0
        products = 5 if "cotangent" in self.operands else 2
        return 2 * products * (queries * keys - hidden) * math.prod(self.shape("bhgd"))

    def shrunk(self) -> "Case":
        return replace(self, sizes=self.small_sizes)

    def shape(self, axes: str) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in axes)

    def types(self, dtype: str) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(self.shape(axes), bool if name == "mask" else dtype)
            for name, axes in self.operands.items()
        }

    def random_operands(self, dtype: str) -> Arrays:
        generator = np.random.default_rng(0)

        def operand(name: str, axes: str) -> np.ndarray:
            values = generator.standard_normal(self.shape(axes), np.float32)
            if name == "mask":
                return values < 1
            if name == "weight":
                values /= math.sqrt(self.sizes["k"])
            if name == "x":
                values += 0.5  # Or a LayerNorm that forgot the mean would be nearly right.
            return values.astype(jnp.dtype(dtype))

        return {name: operand(name, axes) for name, axes in self.operands.items()}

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
        every = self.operands | self.saved
        sampled = {name: self.sample(operands[name], axes) for name, axes in every.items()}
        wide = {name: x if x.dtype == bool else x.astype(np.float64) for name, x in sampled.items()}
        return tuple(each.astype(np.float32) for each in jax.tree.leaves(self.reference(**wide)))


def _softmax(op: Callable[..., jax.Array], x: jax.Array, mask: Any = None) -> jax.Array:
    return op(x, where=mask, scale=SOFTMAX_SCALE)


def _softmax_backward(
    op: Callable[..., jax.Array], x: jax.Array, cotangent: jax.Array, mask: Any = None
) -> jax.Array:
    return jax.vjp(lambda x: op(x, where=mask), x)[1](cotangent)[0]


def _norm_backward(
    op: Callable[..., jax.Array], x: jax.Array, scale: jax.Array, cotangent: jax.Array
) -> jax.Array:
    return jax.vjp(lambda x: op(x, scale, epsilon=EPSILON), x)[1](cotangent)[0]


def _linear(**operands: Any) -> jax.Array:
    return jaxops.linear(**operands, activation=jax.nn.silu)


def _attention(query: jax.Array, key: jax.Array, value: jax.Array, *, is_causal: bool) -> jax.Array:
    heads = query.reshape(*query.shape[:2], -1, query.shape[-1])
    offset = key.shape[1] - query.shape[1]
    output = jaxops.attention(heads, key, value, is_causal=is_causal, query_offset=offset)
    return output.reshape(query.shape)


def _attention_backward(
    query: jax.Array, key: jax.Array, value: jax.Array, cotangent: jax.Array, *, is_causal: bool
) -> tuple[jax.Array, ...]:
    forward = functools.partial(_attention, is_causal=is_causal)
    return jax.vjp(forward, query, key, value)[1](cotangent)


def rows(op: str, columns: int, *, masked: bool = False, elements: int = 2**24) -> Case:
    """A case of softmax, log-softmax, or the backward pass of one of those or of a norm."""
    forward = op.removesuffix("_backward")
    operands = {"x": "mk"} | ({"mask": "k"} if masked else {})
    function: Callable[..., jax.Array] = _softmax
    if op != forward:
        operands["cotangent"] = "mk"
        function = _softmax_backward
    if forward.endswith("norm"):
        operands["scale"] = "k"
        function = _norm_backward
    # A long row stays too long for registers, but is too short for a cluster, which the
    # interpreter does not have.
    longest_in_registers = 8192 if op == forward else 4096
    small_columns = longest_in_registers + 9 if columns > longest_in_registers else 37
    return Case(
        op,
        functools.partial(function, getattr(jaxops, forward)),
        getattr(references, op),
        operands,
        results=("mk",),
        sizes={"m": elements // columns, "k": columns},
        small_sizes={"m": 2, "k": small_columns},
        variant="masked" if masked else "",
    )


def product(op: str, m: int, k: int, n: int) -> Case:
    """A case of `linear`, with a bias, SiLU and a residual, or of a norm and then a product."""
    others = {
        "linear": {"bias": "n", "residual": "mn"},
        "layer_norm_linear": {"scale": "k", "offset": "k"},
        "rms_norm_linear": {"scale": "k"},
    }
    return Case(
        op,
        _linear if op == "linear" else functools.partial(getattr(jaxops, op), epsilon=EPSILON),
        getattr(references, op),
        {"x": "mk", "weight": "kn", **others[op]},
        results=("mn",),
        sizes={"m": m, "k": k, "n": n},
        small_sizes={"m": 3 if m <= 32 else 35, "k": 72, "n": 40},
    )


def attention(op: str, *sizes: int, is_causal: bool = True) -> Case:
    """A case of attention or its backward pass.

    Args:
        sizes: batch, queries, keys, key heads, query heads for each key head, and head size.
        is_causal: the queries are then at the last of the keys' positions.
    """
    is_backward = op == "attention_backward"
    operands = {"query": "bthgd", "key": "bshd", "value": "bshd"}
    return Case(
        op,
        functools.partial(_attention_backward if is_backward else _attention, is_causal=is_causal),
        functools.partial(getattr(references, op), is_causal=is_causal),
        operands | ({"cotangent": "bthgd"} if is_backward else {}),
        results=tuple(operands.values()) if is_backward else ("bthgd",),
        sizes=dict(zip("btshgd", sizes, strict=True)),
        small_sizes=dict(zip("btshgd", (1, 21, 70, 1, 2, 64), strict=True)),
        variant="causal" if is_causal else "",
        saved={"output": "bthgd"} if is_backward else {},
    )


def _products(op: str, few_rows: int) -> list[Case]:
    """The wide tiles, the narrow ones, and the transposed product for small M."""
    return [product(op, m, 1000, 3048) for m in (4001, 50, few_rows)]


def _attentions(op: str) -> list[Case]:
    return [
        attention(op, 1, 1501, 2003, 4, 4, 128),
        attention(op, 2, 1502, 1502, 3, 2, 64),  # With no offset, cuDNN takes it too.
        attention(op, 2, 37, 2003, 2, 2, 256),  # The schedules with one consumer.
    ]


# No size is a multiple of a tile. A mask that rows share keeps a kernel from realigning its loads
# on rows of odd length, so those are checked both with one and without.
CASES: dict[str, list[Case]] = {
    "softmax": [rows("softmax", 2001, masked=True), rows("softmax", 197), rows("softmax", 4099)],
    "softmax_long_rows": [rows("softmax", 50257, masked=True), rows("softmax", 50257)],
    "log_softmax": [rows("log_softmax", 151936, masked=True), rows("log_softmax", 2051)],
    "softmax_backward": [
        rows("softmax_backward", 2001, masked=True),
        rows("softmax_backward", 32003),
    ],
    "log_softmax_backward": [
        rows("log_softmax_backward", 50257, masked=True),
        rows("log_softmax_backward", 2051),
    ],
    "layer_norm_backward": [rows("layer_norm_backward", k) for k in (1000, 12289)],
    "rms_norm_backward": [rows("rms_norm_backward", k) for k in (1000, 12296)],
    "linear": _products("linear", 27),
    "layer_norm_linear": _products("layer_norm_linear", 13),
    "rms_norm_linear": _products("rms_norm_linear", 3),
    "attention": _attentions("attention"),
    "attention_backward": _attentions("attention_backward"),
}
