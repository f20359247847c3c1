"""Scalar loops that XLA:CPU compiles to plain machine code, as a C compiler would.

Such a loop may index, update and branch, but not scatter or sort. It updates an array in place only
if every read of the old array leads to the write: pass what is read through `once`, and use it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxops.text.core.arrays import State, on_cpu, once, take

WORD = 32  # Masks are packed in words of this many bits, so their sizes are multiples of it.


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

    @jax.jit
    def kernel(operands: list[jax.Array]) -> list[jax.Array]:
        # Before JAX 0.12, XLA aborts if it finds an operand unused. It cannot see that this is 0.
        mixed = sum(each.ravel()[0].astype(jnp.int32) for each in operands)
        return jax.core.eval_jaxpr(loop.jaxpr, operands, ((mixed | 1) & 1) - 1)

    results = kernel(lax.optimization_barrier(list(loop.consts)))
    results = set_xla_metadata(results, xla_cpu_small_call=True, inlineable=False)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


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
