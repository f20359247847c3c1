"""Scalar loops that XLA:CPU compiles to plain machine code, as a C compiler would.

Such a loop may index, update and branch, but not scatter or sort. It updates an array in place only
if every read of the old array leads to the write: pass what is read through `once`, and use it.
Every program is traced through `with_whole_loops`, which keeps XLA from splitting these or others.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jaxops import _jax_compat
from jaxops.text.core.arrays import State, on_cpu, once, take

WORD = 32  # Masks are packed in words of this many bits, so their sizes are multiples of it.
_LOOP_BODIES = {"while": "body_jaxpr", "scan": "jaxpr"}  # The parameter of each primitive.


def native_loop(count: int, body: Callable[[jax.Array, State], State], state: State) -> State:
    """`lax.fori_loop` as one function on the CPU, where otherwise each op is a call of its own.

    XLA gives the same mark to the loops that it finds small enough. Results do not depend on it.
    """
    if not on_cpu():
        return lax.fori_loop(0, count, body, state)
    trace = jax.make_jaxpr(
        lambda first: lax.fori_loop(first, count, body, state), return_shape=True
    )
    loop, shapes = trace(jnp.int32(0))

    def kernel(operands: list[jax.Array]) -> list[jax.Array]:
        # Before JAX 0.12, XLA aborts if it finds an operand unused. It cannot see that this is 0.
        mixed = sum(each.ravel()[0].astype(jnp.int32) for each in operands)
        return jax.core.eval_jaxpr(loop.jaxpr, operands, ((mixed | 1) & 1) - 1)

    results = _jax_compat.as_one_cpu_kernel(kernel, lax.optimization_barrier(list(loop.consts)))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def with_whole_loops(function: Callable[[], State]) -> State:
    """`function()`, with every loop in it in a form that XLA:CPU compiles to one kernel.

    From JAX 0.12.2 on, XLA runs a loop op by op if a body or a branch anywhere inside it has two
    independent kernels that each take 256 KiB of buffers, even if they only read one entry of a
    table. It does not apply that rule to the top level of a marked call, and the call then counts
    as a single kernel. So each such body and branch becomes a marked call, which LLVM inlines.
    """
    if not (on_cpu() and _jax_compat.splits_concurrent_loops()):
        return function()
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = jaxpr_as_fun(_mark_bodies(program, in_loop=False))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _mark_bodies(program: ClosedJaxpr, in_loop: bool) -> ClosedJaxpr:
    """`program` with each loop's body, and each branch inside a loop, as one marked call."""

    def rewrite(equation: JaxprEqn) -> JaxprEqn:
        name, params = equation.primitive.name, equation.params
        if name in _LOOP_BODIES:
            key = _LOOP_BODIES[name]
            changed: dict[str, Any] = {key: _as_small_call(_mark_bodies(params[key], True))}
        elif name == "cond":
            branches = (_mark_bodies(each, in_loop) for each in params["branches"])
            changed = {"branches": tuple(map(_as_small_call, branches) if in_loop else branches)}
        elif name == "jit":
            changed = {"jaxpr": _mark_bodies(params["jaxpr"], in_loop)}
            if changed["jaxpr"] is params["jaxpr"]:  # JAX lowers a shared function only once.
                return equation
        else:
            return equation
        return equation.replace(params=params | changed)

    equations = [rewrite(equation) for equation in program.eqns]
    if all(map(operator.is_, equations, program.eqns)):
        return program
    return ClosedJaxpr(program.jaxpr.replace(eqns=equations), program.consts)


def _as_small_call(body: ClosedJaxpr) -> ClosedJaxpr:
    """`body` as one marked call. What it only passes on goes round the call, uncopied."""
    inputs, outputs = body.jaxpr.invars, body.jaxpr.outvars
    variables = (each for each in outputs if not isinstance(each, Literal))
    computed = [each for each in dict.fromkeys(variables) if each not in inputs]
    if not computed:
        return body
    compute = jaxpr_as_fun(ClosedJaxpr(body.jaxpr.replace(outvars=computed), body.consts))

    def call(*operands: jax.Array) -> list[Any]:
        results = _jax_compat.as_one_cpu_kernel(compute, *operands)
        values = dict(zip([*inputs, *computed], [*operands, *results], strict=True))
        return [each.val if isinstance(each, Literal) else values[each] for each in outputs]

    return jax.make_jaxpr(call)(*body.in_avals)


def run_if(condition: jax.Array, change: Callable[[State], State], state: State) -> State:
    """`change(state)` if `condition`, else `state`. Unlike `lax.cond`, it copies no array."""
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.bool_(False), change(carry[1])),
        (condition, state),
    )[1]


def _lowest_bit(word: jax.Array) -> jax.Array:
    """The index of the lowest set bit of a uint32, or 32."""
    return lax.population_count(~word & (word - 1)).astype(jnp.int32)


def _for_bits_of(word: jax.Array, body: Callable[[jax.Array, State], State], state: State) -> State:
    """Run `body(index, state)` for each set bit of a uint32, lowest first."""

    def visit_lowest(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        word, state = carry
        return word & (word - 1), body(_lowest_bit(word), state)

    return lax.while_loop(lambda carry: carry[0] != 0, visit_lowest, (word, state))[1]


def for_each_bit(
    words: jax.Array, body: Callable[[jax.Array, State], State], state: State
) -> State:
    """Run `body(position, state)` for each true position of a packed mask, in order."""

    def visit_word(index: jax.Array, state: State) -> State:
        return _for_bits_of(take(words, index), lambda bit, s: body(index * WORD + bit, s), state)

    return native_loop(words.size, visit_word, state)


def for_each_run(
    firsts: jax.Array,
    lasts: jax.Array,
    body: Callable[[jax.Array, jax.Array, State], State],
    state: State,
    exact: bool = True,
) -> State:
    """Run `body(start, length, state)` from each bit of `firsts` to the next bit of `lasts`.

    Unless `exact`, no length is given as more than 33, which saves a branch.
    """

    def visit_word(index: jax.Array, state: State) -> State:
        own, following = once((take(lasts, index), take(lasts, index + 1)))

        def visit(bit: jax.Array, state: State) -> State:
            shift = bit.astype(jnp.uint32) & WORD - 1
            to_last = _lowest_bit(own >> shift | following << 1 << WORD - 1 - shift)
            if exact:
                words, word = lax.while_loop(
                    lambda carry: carry[1] == 0,
                    lambda carry: (carry[0] + 1, take(lasts, index + carry[0] + 1)),
                    (jnp.int32(1), jnp.where(to_last < WORD, jnp.uint32(1), following)),
                )
                to_last = jnp.where(to_last < WORD, to_last, words * WORD + _lowest_bit(word) - bit)
            return body(index * WORD + bit, to_last + 1, state)

        return _for_bits_of(take(firsts, index), visit, state)

    return native_loop(firsts.size, visit_word, state)
