"""Scalar loops that XLA:CPU compiles to a single kernel, as a C compiler would.

Such a loop may index, update and branch, but not scatter or sort. XLA updates an array in place
only if the write depends on every earlier read of that array. So pass what is read through
`materialize`, and use it in the write. Otherwise the array is copied in every iteration.

docs/contributing/tokenizer.md says what each version of JAX does with these loops.
"""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jaxops import _jax_compat
from jaxops.text.core.arrays import State, materialize, on_cpu, take

WORD = 32  # Bits in a word of a packed mask. The size of a stream is a multiple of this.
_LOOP_BODIES = {"while": "body_jaxpr", "scan": "jaxpr"}  # The parameter that holds the body.


def native_loop(
    count: jax.Array | int, body: Callable[[jax.Array, State], State], state: State
) -> State:
    """`lax.fori_loop(0, count, body, state)`, compiled to one kernel on a CPU.

    XLA would otherwise dispatch each op of each iteration separately. The result is the same.
    """
    if not on_cpu():
        return lax.fori_loop(0, count, body, state)
    trace = jax.make_jaxpr(
        lambda first: lax.fori_loop(first, count, body, state), return_shape=True
    )
    loop, shapes = trace(jnp.int32(0))

    def kernel(operands: list[jax.Array]) -> list[jax.Array]:
        # Before JAX 0.12, XLA aborts if an operand is unused. So the loop starts from an expression
        # that uses every operand and is always 0, which XLA cannot prove.
        mixed = sum(each.ravel()[0].astype(jnp.int32) for each in operands)
        return jax.core.eval_jaxpr(loop.jaxpr, operands, ((mixed | 1) & 1) - 1)

    results = _jax_compat.as_one_cpu_kernel(kernel, lax.optimization_barrier(list(loop.consts)))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def with_whole_loops(function: Callable[[], State]) -> State:
    """`function()`, with its loops rewritten so that XLA:CPU compiles each to one kernel.

    From JAX 0.12.2 on, XLA runs a loop op by op if any body or branch inside it has two independent
    kernels that each use 256 KiB of buffers, even if they read only one entry of a table. That rule
    does not apply to the top level of an `as_one_cpu_kernel` call, and the loop around the call
    sees a single kernel. So each body and branch is wrapped in such a call, which LLVM inlines
    again.
    """
    if not (on_cpu() and _jax_compat.splits_concurrent_loops()):
        return function()
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = jaxpr_as_fun(_wrap_bodies(program, in_loop=False))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _wrap_bodies(program: ClosedJaxpr, in_loop: bool) -> ClosedJaxpr:
    """`program` with `_as_one_kernel` applied to each loop body and each branch inside a loop."""

    def rewrite(equation: JaxprEqn) -> JaxprEqn:
        name, params = equation.primitive.name, equation.params
        if name in _LOOP_BODIES:
            key = _LOOP_BODIES[name]
            changed: dict[str, object] = {key: _as_one_kernel(_wrap_bodies(params[key], True))}
        elif name == "cond":
            branches = (_wrap_bodies(each, in_loop) for each in params["branches"])
            changed = {"branches": tuple(map(_as_one_kernel, branches) if in_loop else branches)}
        elif name == "jit":
            changed = {"jaxpr": _wrap_bodies(params["jaxpr"], in_loop)}
            if changed["jaxpr"] is params["jaxpr"]:
                return equation  # Keeps the jaxpr shared, so that JAX lowers it only once.
        else:
            return equation
        return equation.replace(params=params | changed)

    equations = [rewrite(equation) for equation in program.eqns]
    if all(map(operator.is_, equations, program.eqns)):
        return program
    return ClosedJaxpr(program.jaxpr.replace(eqns=equations), program.consts)


def _as_one_kernel(body: ClosedJaxpr) -> ClosedJaxpr:
    """`body` as one kernel. Inputs that it returns unchanged bypass it, which avoids copies."""
    inputs, outputs = body.jaxpr.invars, body.jaxpr.outvars
    variables = (each for each in outputs if not isinstance(each, Literal))
    computed = [each for each in dict.fromkeys(variables) if each not in inputs]
    if not computed:
        return body
    compute = jaxpr_as_fun(ClosedJaxpr(body.jaxpr.replace(outvars=computed), body.consts))

    def call(*operands: jax.Array) -> list[jax.Array]:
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


def lowest_bit(word: jax.Array) -> jax.Array:
    """The index of the lowest set bit of a uint32, or 32 if none is set."""
    return lax.population_count(~word & (word - 1)).astype(jnp.int32)


def _for_bits_of(word: jax.Array, body: Callable[[jax.Array, State], State], state: State) -> State:
    """Run `body(index, state)` for each set bit of a uint32, lowest first."""

    def visit_lowest(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        word, state = carry
        return word & (word - 1), body(lowest_bit(word), state)

    return lax.while_loop(lambda carry: carry[0] != 0, visit_lowest, (word, state))[1]


def for_each_bit(
    words: jax.Array, body: Callable[[jax.Array, State], State], state: State
) -> State:
    """Run `body(position, state)` for each true position of a `pack_bits` mask, in order."""

    def visit_word(index: jax.Array, state: State) -> State:
        return _for_bits_of(take(words, index), lambda bit, s: body(index * WORD + bit, s), state)

    return native_loop(words.size, visit_word, state)


def for_each_run(
    firsts: jax.Array,
    lasts: jax.Array,
    body: Callable[[jax.Array, jax.Array, State], State],
    state: State,
    exact: bool = True,
    within: tuple[jax.Array, int] | None = None,
) -> State:
    """Run `body(start, length, state)` for each run of positions, in order.

    `firsts` and `lasts` are uint32[size / 32] masks from `pack_bits`. A run starts at each bit of
    `firsts` and includes the nearest bit of `lasts` at or after it. With `exact=False`, lengths
    above 33 are reported as 33, which saves a branch. `within` limits the runs to those that start
    in some of the masks' words, as the first of them and their number.
    """

    def visit_word(index: jax.Array, state: State) -> State:
        own, following = materialize((take(lasts, index), take(lasts, index + 1)))

        def visit(bit: jax.Array, state: State) -> State:
            shift = bit.astype(jnp.uint32) & WORD - 1
            # The distance to the run's end, in the 32 bits from `bit` on; 32 if it is further.
            to_last = lowest_bit(own >> shift | following << 1 << WORD - 1 - shift)
            if exact:  # Scan later words for the end of a longer run.
                rest = jnp.where(to_last < WORD, jnp.uint32(1), following)
                last = _first_set_bit(lasts, index + 1, rest)
                to_last = jnp.where(to_last < WORD, to_last, last - (index * WORD + bit))
            return body(index * WORD + bit, to_last + 1, state)

        return _for_bits_of(take(firsts, index), visit, state)

    if within is None:
        return native_loop(firsts.size, visit_word, state)
    return native_loop(within[1], lambda k, s: visit_word(within[0] + k, s), state)


def distance_to_bit(words: jax.Array, position: jax.Array) -> jax.Array:
    """How far it is from `position` to the next true one of a `pack_bits` mask, which has one."""
    index, shift = position >> 5, position.astype(jnp.uint32) & WORD - 1
    return _first_set_bit(words, index, take(words, index) >> shift << shift) - position


def _first_set_bit(words: jax.Array, index: jax.Array, word: jax.Array) -> jax.Array:
    """The position of the lowest bit of `word`, which stands in for `words[index]`.

    If `word` is 0, it is that of the first bit in the later `words`, which must have one.
    """
    index, word = lax.while_loop(
        lambda carry: carry[1] == 0,
        lambda carry: (carry[0] + 1, take(words, carry[0] + 1)),
        (index, word),
    )
    return index * WORD + lowest_bit(word)
