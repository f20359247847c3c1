"""Tracing a user's activation into an `Activation`.

The function is traced once. Whatever does not depend on its argument is computed outside the op,
and comes in as `captured` operands. The rest, if it is all elementwise, is the `Activation`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxops.ops.arrays import with_rank
from jaxops.ops.epilogue import Activation, Atom, NotElementwise, is_plain_broadcast
from jaxops.ops.user_functions import call_activation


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
    """Those that depend on `y`, and the broadcasts that feed them, which a kernel does for free."""
    depends_on_y = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if depends_on_y.intersection(_variables(equation.invars)):
            depends_on_y.update(equation.outvars)

    def is_inside(equation: JaxprEqn) -> bool:
        free = equation.primitive.name == "pvary" or is_plain_broadcast(equation)
        return free or bool(depends_on_y.intersection(equation.outvars))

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
