"""A traced activation, as the epilogue of a matmul.

An `Activation` is a list of elementwise primitives with no shapes in them. So the same object runs
on a whole array in XLA, on a shard, and on one tile inside a kernel.

`trace` makes one from a user's function. Whatever does not depend on the function's argument is
computed outside the op, and comes in as `captured` operands.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from jaxops.dispatch import vary_over
from jaxops.ops.arrays import with_rank
from jaxops.ops.user_functions import call_activation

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

    @classmethod
    def of(cls, value: object, dtype: np.dtype) -> "_Constant":
        scalar = np.asarray(value).astype(dtype)[()]
        return cls(f"{scalar.dtype}({scalar.item()!r})", scalar)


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
            value = _canonical(source.value)
            return jax.lax.full_like(y, value, value.dtype)

        for step in self.steps:
            values.append(bind(step.primitive, *map(read, step.inputs), **dict(step.params)))
        return read(self.result)


def _canonical(constant: np.ndarray) -> np.ndarray:
    """A constant in 32 bits if x64 is off, as it is in a kernel even if it was on when tracing.

    Raises:
        NotImplementedError: if that would change it by more than rounding.
    """
    dtype = jax.dtypes.canonicalize_dtype(constant.dtype)
    if dtype == constant.dtype:
        return constant
    with np.errstate(over="ignore", under="ignore"):
        narrow = constant.astype(dtype)
    if not np.isclose(narrow, constant, rtol=2**-23, atol=0, equal_nan=True):
        raise NotImplementedError(f"the {constant.dtype} constant {constant}")
    return narrow


def _is_plain_broadcast(equation: JaxprEqn) -> bool:
    """Whether it is a broadcast that lines axes up from the right, as NumPy does."""
    axes = equation.params.get("broadcast_dimensions")
    if equation.primitive.name != "broadcast_in_dim" or axes is None:
        return False
    result: Any = equation.outvars[0].aval
    return tuple(axes) == tuple(range(result.ndim - len(axes), result.ndim))


def _append_steps(
    steps: list[_Step], equations: Sequence[JaxprEqn], sources: _Sources, first: int
) -> None:
    """Translate `equations`, and record in `sources` the index or constant of each variable.

    `first` is the index of the first step's result.
    """
    for equation in equations:
        name, params = equation.primitive.name, equation.params
        inputs = [_source(atom, sources) for atom in equation.invars]
        if name in _IDENTITIES or _is_plain_broadcast(equation):
            outputs = inputs
        elif name == "convert_element_type" and isinstance(inputs[0], _Constant):
            outputs = [_Constant.of(inputs[0].value, params["new_dtype"])]
        elif (
            name in _CUSTOM_DERIVATIVES
            and "call_jaxpr" in params
            and not params["call_jaxpr"].consts
        ):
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
    return _Constant.of(atom.val, aval.dtype)


def trace(
    op: str, function: Callable[..., object], y_type: jax.core.ShapedArray
) -> tuple[Activation, list[jax.Array]]:
    """Split `function` into an `Activation` and its captured operands, each of `y`'s rank.

    Args:
        op: the name of the op, for errors.
        y_type: the type of the function's argument, `[..., out]`.

    Raises:
        NotElementwise: if it keeps the shape but cannot be an epilogue.
    """

    def inlined(y: jax.Array) -> object:
        with jax.disable_jit():  # Inlines the `jit`s in functions such as `jax.nn.silu`.
            return call_activation(op, function, y)

    traced = jax.make_jaxpr(inlined)(y_type)
    jaxpr: Any = traced.jaxpr
    (y_variable,), (result,) = jaxpr.invars, jaxpr.outvars
    if jaxpr.effects:
        raise NotElementwise("a side effect")
    varies_more = result.aval.manual_axis_type.varying - y_type.manual_axis_type.varying
    if varies_more or result.aval.sharding.spec != y_type.sharding.spec:
        raise NotElementwise("a value that is sharded where its argument is not")

    inner = _equations_of_the_epilogue(jaxpr)
    captured_variables: list[Any] = _free_variables(inner, [result], {y_variable})
    outer = _needed_equations(jaxpr.eqns, captured_variables)
    constants = dict(zip(jaxpr.constvars, traced.consts, strict=True))

    def as_traced(y: jax.Array, *captured: jax.Array) -> jax.Array:
        values = {
            v: c.reshape(v.aval.shape) for v, c in zip(captured_variables, captured, strict=True)
        }
        return jnp.asarray(_evaluate(inner, values | {y_variable: y}, [result])[0])

    activation = Activation.of(inner, [y_variable, *captured_variables], result, as_traced)
    captured = _evaluate(outer, constants, captured_variables)
    return activation, [with_rank(jnp.asarray(each), y_type.ndim) for each in captured]


def _equations_of_the_epilogue(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Those that depend on `y`, and the broadcasts and constants that feed them, which are free."""
    depends_on_y, constants = set(jaxpr.invars), set[Var]()
    for equation in jaxpr.eqns:
        inputs = _variables(equation.invars)
        if depends_on_y.intersection(inputs):
            depends_on_y.update(equation.outvars)
        # In `shard_map` a literal passes through `pvary`, so JAX cannot fold its conversion.
        is_cast = equation.primitive.name in ("pvary", "convert_element_type")
        if is_cast and constants.issuperset(inputs):
            constants.update(equation.outvars)
    inside = depends_on_y | constants

    def is_inside(equation: JaxprEqn) -> bool:
        free = equation.primitive.name == "pvary" or _is_plain_broadcast(equation)
        return free or bool(inside.intersection(equation.outvars))

    return _needed_equations(list(filter(is_inside, jaxpr.eqns)), jaxpr.outvars)


def _needed_equations(equations: Sequence[JaxprEqn], results: Iterable[Atom]) -> list[JaxprEqn]:
    """Those of `equations` that `results` need, in order."""
    needed, kept = set(_variables(results)), []
    for equation in reversed(equations):
        if needed.intersection(equation.outvars):
            needed.update(_variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def _free_variables(
    equations: Sequence[JaxprEqn], results: Sequence[Atom], bound: set[Var]
) -> list[Var]:
    """The variables that are read but are neither computed by `equations` nor in `bound`."""
    defined = bound.union(*(equation.outvars for equation in equations))
    used = _variables([*(atom for equation in equations for atom in equation.invars), *results])
    return list(dict.fromkeys(variable for variable in used if variable not in defined))


def _variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _evaluate(
    equations: Sequence[JaxprEqn], values: dict[Var, jax.Array], results: Sequence[Atom]
) -> list[jax.Array]:
    def read(atom: Atom) -> jax.Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in equations:
        primitive = equation.primitive
        with equation.ctx.manager:
            params = primitive.get_bind_params(equation.params)
            outputs = primitive.bind(*map(read, equation.invars), **params)
        outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, results))
