"""A traced activation, as the epilogue of a matmul.

An `Activation` is a list of elementwise primitives with no shapes in them. So the same object runs
on a whole array in XLA, on a shard, and on one tile inside a kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from jaxops.dispatch import vary_over

Atom = Var | Literal

# A kernel sees one tile at a time, so any other primitive would silently give a wrong result.
ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not or pow
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square sub tan tanh xor
    """.split()  # noqa: SIM905
)
_IDENTITIES = frozenset({"copy", "copy_p", "name", "pvary", "stop_gradient"})
_CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})


class NotElementwise(Exception):
    """The activation cannot be an epilogue. The message names what it uses, such as a primitive."""


@dataclass(frozen=True)
class _Constant:
    text: str  # Compared in place of the value, so that NaN equals itself and -0.0 is not 0.0.
    value: np.ndarray = field(compare=False, repr=False)  # A scalar.


_Sources = dict[Var, int | _Constant]


@dataclass(frozen=True)
class _Step:
    """One primitive. An integer input is an index into `[y, *captured, *results of the steps]`."""

    primitive: Primitive
    inputs: tuple[int | _Constant, ...]
    params: tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class Activation:
    """An elementwise function `(y, *captured)`. Two are equal if they compute the same values.

    Attributes:
        steps: its primitives, with no shapes in them.
        result: the value that it returns, given as a step's input is.
        as_traced: the same function with its custom derivatives intact, which works only on the
            types that it was traced with.
    """

    steps: tuple[_Step, ...]
    result: int | _Constant
    as_traced: Callable[..., jax.Array] = field(compare=False, repr=False)

    @classmethod
    def of(
        cls,
        equations: Sequence[JaxprEqn],
        inputs: Sequence[Var],
        result: Atom,
        as_traced: Callable[..., jax.Array],
    ) -> "Activation":
        """Translate the equations that compute `result` from `inputs`, which are `[y, *captured]`.

        Raises:
            NotElementwise: if an equation is not elementwise.
        """
        sources: _Sources = {variable: index for index, variable in enumerate(inputs)}
        steps: list[_Step] = []
        _append_steps(steps, equations, sources, first=len(inputs))
        return cls(tuple(steps), _source(result, sources), as_traced)

    def __call__(
        self, y: jax.Array, *captured: jax.Array, bind: Callable[..., jax.Array] = Primitive.bind
    ) -> jax.Array:
        """Apply it to `y` of any shape, to which `captured` broadcast.

        Args:
            bind: `(primitive, *inputs, **params) -> result` runs one step. A kernel passes its own,
                to rewrite the primitives that its compiler lacks.
        """
        varying = jax.typeof(y).manual_axis_type.varying
        values = [y, *(vary_over(jnp.broadcast_arrays(y, each)[1], varying) for each in captured)]

        def read(source: int | _Constant) -> jax.Array:
            if isinstance(source, int):
                return values[source]
            return jax.lax.full_like(y, source.value, source.value.dtype)

        for step in self.steps:
            values.append(bind(step.primitive, *map(read, step.inputs), **dict(step.params)))
        return read(self.result)


def is_plain_broadcast(equation: JaxprEqn) -> bool:
    """Whether it is a broadcast that lines axes up from the right, as NumPy does."""
    if equation.primitive.name != "broadcast_in_dim":
        return False
    axes, rank = tuple(equation.params["broadcast_dimensions"]), len(equation.params["shape"])
    return axes == tuple(range(rank - len(axes), rank))


def _append_steps(
    steps: list[_Step], equations: Sequence[JaxprEqn], sources: _Sources, first: int
) -> None:
    """Translate `equations`, and record in `sources` the index or constant of each variable.

    `first` is the index of the first step's result.
    """
    for equation in equations:
        name, params = equation.primitive.name, equation.params
        inputs = [_source(atom, sources) for atom in equation.invars]
        if name in _IDENTITIES or is_plain_broadcast(equation):
            outputs = inputs
        elif name in _CUSTOM_DERIVATIVES and not params["call_jaxpr"].consts:
            body = params["call_jaxpr"].jaxpr
            sources.update(zip(body.invars, inputs, strict=True))
            _append_steps(steps, body.eqns, sources, first)
            outputs = [_source(atom, sources) for atom in body.outvars]
        elif name in ELEMENTWISE:
            shapeless = params | {"sharding": None} if "sharding" in params else params
            steps.append(_Step(equation.primitive, tuple(inputs), tuple(shapeless.items())))
            outputs = [first + len(steps) - 1]
        else:
            raise NotElementwise(name)
        sources.update(zip(equation.outvars, outputs, strict=True))


def _source(atom: Atom, sources: _Sources) -> int | _Constant:
    if not isinstance(atom, Literal):
        return sources[atom]
    aval: Any = atom.aval
    if aval.shape:
        raise NotElementwise("an array that is not an operand")
    value = np.asarray(atom.val, aval.dtype)[()]
    return _Constant(f"{value.dtype}({value.item()!r})", value)
