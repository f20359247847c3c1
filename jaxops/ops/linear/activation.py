"""Turning a Python callable into an epilogue that a kernel can run on any tile.

The callable is traced once. Whatever does not depend on its argument is computed outside the op,
and comes in as `captured` operands. The rest, if it is all elementwise, is the `Activation`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive

from jaxops.dispatch import vary_over
from jaxops.ops.arguments import with_rank

_ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not or pow
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square sub tan tanh xor
    """.split()  # noqa: SIM905
)
_UNCHANGED_VALUE = frozenset({"copy", "copy_p", "name", "pvary", "stop_gradient"})
_CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})


class NotElementwise(Exception):
    """The activation uses the primitive of this name, which no epilogue can."""


@dataclass(frozen=True)
class _Constant:
    text: str  # Compared in place of the value, so that NaN equals itself and -0.0 is not 0.0.
    value: Any = field(compare=False, repr=False)


@dataclass(frozen=True)
class _Step:
    """One primitive. An integer input counts through `y`, the captured values, then the steps."""

    primitive: Primitive
    inputs: tuple[int | _Constant, ...]
    params: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Activation:
    """An elementwise function `(y, *captured)`. Two are equal if they compute the same values.

    Attributes:
      steps: its primitives, with no shapes in them.
      result: which value it returns.
      as_traced: the same function with its custom derivatives intact, which works only on the
        types that it was traced with.
    """

    steps: tuple[_Step, ...]
    result: int | _Constant
    as_traced: Callable[..., jax.Array] = field(compare=False, repr=False)

    def __call__(self, y: jax.Array, *captured: jax.Array) -> jax.Array:
        """Apply it to `y` of any shape, to which `captured` broadcast."""
        varying = jax.typeof(y).manual_axis_type.varying
        values = [y, *(vary_over(jnp.broadcast_arrays(y, each)[1], varying) for each in captured)]

        def read(source: int | _Constant) -> jax.Array:
            if isinstance(source, int):
                return values[source]
            return jax.lax.full_like(y, source.value, source.value.dtype)

        for step in self.steps:
            values.append(step.primitive.bind(*map(read, step.inputs), **dict(step.params)))
        return read(self.result)


def apply(function: Callable[..., Any], *values: jax.Array) -> Any:
    """Call a user's function, which cannot know that it gets float32, nor with how many axes."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return function(*values)


def check_callable(op: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"{op}: `activation` is {function!r}, but must be a function, such as jax.nn.gelu."
        )


def trace(op: str, function: Callable[..., Any], y_type: Any) -> tuple[Activation, list[jax.Array]]:
    """Split `function` into an `Activation` and its captured operands, each of `y`'s rank.

    Raises:
      NotElementwise: if it has the right result but cannot be an epilogue.
    """

    def inlined(y: jax.Array) -> Any:
        with jax.disable_jit():
            return checked_result(op, apply(function, y), y)

    traced = jax.make_jaxpr(inlined)(y_type)
    jaxpr: Any = traced.jaxpr
    (y_variable,), (result,) = jaxpr.invars, jaxpr.outvars
    if jaxpr.effects:
        raise NotElementwise("a side effect")
    varies_more = result.aval.manual_axis_type.varying - y_type.manual_axis_type.varying
    if varies_more or result.aval.sharding.spec != y_type.sharding.spec:
        raise NotElementwise("a value that is split across devices where its argument is not")

    inner = _equations_of_the_epilogue(jaxpr)
    captured_variables = _free_variables(inner, [result], {y_variable})
    outer = _equations_behind(jaxpr.eqns, captured_variables)
    constants = dict(zip(jaxpr.constvars, traced.consts, strict=True))

    sources: dict[Any, Any] = {v: i for i, v in enumerate([y_variable, *captured_variables])}
    steps: list[_Step] = []
    _append_steps(steps, inner, sources, first=len(sources))
    source_of_result = _source(result, sources)

    def as_traced(y: jax.Array, *captured: jax.Array) -> jax.Array:
        values = {
            v: c.reshape(v.aval.shape) for v, c in zip(captured_variables, captured, strict=True)
        }
        return jnp.asarray(_evaluate(inner, values | {y_variable: y}, [result])[0])

    captured = _evaluate(outer, constants, captured_variables)
    activation = Activation(tuple(steps), source_of_result, as_traced)
    return activation, [with_rank(jnp.asarray(each), y_type.ndim) for each in captured]


def checked_result(op: str, result: Any, y: jax.Array) -> jax.Array:
    if getattr(result, "shape", None) != y.shape:
        came = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
        raise ValueError(
            f"{op}: `activation` must be elementwise, but it turned shape {y.shape} into {came}. "
            "Apply a function that changes the shape, such as jax.nn.glu, to the op's result."
        )
    return result


def _equations_of_the_epilogue(jaxpr: Any) -> list[Any]:
    """Those that depend on `y`, and the broadcasts that feed them, which a kernel does for free."""
    depends_on_y = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if depends_on_y.intersection(_variables(equation.invars)):
            depends_on_y.update(equation.outvars)

    def is_inside(equation: Any) -> bool:
        free = equation.primitive.name == "pvary" or _is_plain_broadcast(equation)
        return free or bool(depends_on_y.intersection(equation.outvars))

    return _equations_behind(list(filter(is_inside, jaxpr.eqns)), jaxpr.outvars)


def _is_plain_broadcast(equation: Any) -> bool:
    """Whether it lines axes up from the right, as NumPy does."""
    if equation.primitive.name != "broadcast_in_dim":
        return False
    rank_before, rank = equation.invars[0].aval.ndim, equation.outvars[0].aval.ndim
    return tuple(equation.params["broadcast_dimensions"]) == tuple(range(rank - rank_before, rank))


def _equations_behind(equations: Sequence[Any], results: Iterable[Any]) -> list[Any]:
    """Those of `equations` that `results` need, in order."""
    needed, kept = set(_variables(results)), []
    for equation in reversed(equations):
        if needed.intersection(equation.outvars):
            needed.update(_variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def _free_variables(equations: Sequence[Any], results: Sequence[Any], bound: set[Any]) -> list[Any]:
    defined = bound.union(*(equation.outvars for equation in equations))
    used = _variables([*(atom for equation in equations for atom in equation.invars), *results])
    return list(dict.fromkeys(variable for variable in used if variable not in defined))


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _append_steps(steps: list[_Step], equations: Any, sources: dict[Any, Any], first: int) -> None:
    """Translate `equations`, recording in `sources` where each variable's value is to be found."""
    for equation in equations:
        name, params = equation.primitive.name, equation.params
        inputs = [_source(atom, sources) for atom in equation.invars]
        if name in _UNCHANGED_VALUE or _is_plain_broadcast(equation):
            outputs = inputs
        elif name in _CUSTOM_DERIVATIVES and not params["call_jaxpr"].consts:
            body = params["call_jaxpr"].jaxpr
            sources.update(zip(body.invars, inputs, strict=True))
            _append_steps(steps, body.eqns, sources, first)
            outputs = [_source(atom, sources) for atom in body.outvars]
        elif name in _ELEMENTWISE:
            shapeless = params | {"sharding": None} if "sharding" in params else params
            steps.append(_Step(equation.primitive, tuple(inputs), tuple(shapeless.items())))
            outputs = [first + len(steps) - 1]
        else:
            raise NotElementwise(name)
        sources.update(zip(equation.outvars, outputs, strict=True))


def _source(atom: Any, sources: dict[Any, Any]) -> int | _Constant:
    if not isinstance(atom, Literal):
        return sources[atom]
    aval: Any = atom.aval
    if aval.shape:
        raise NotElementwise("an array that is not an operand")
    value = np.asarray(atom.val, aval.dtype)[()]
    return _Constant(f"{value.dtype}({value.item()!r})", value)


def _evaluate(equations: Sequence[Any], values: dict[Any, Any], results: Any) -> list[Any]:
    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in equations:
        primitive = equation.primitive
        with equation.ctx.manager:
            params = primitive.get_bind_params(equation.params)
            outputs = primitive.bind(*map(read, equation.invars), **params)
        outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, results))
