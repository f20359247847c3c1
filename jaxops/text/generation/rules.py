"""`Constraint` and `StopStrings`: the tables and the functions that run inside `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import _checks
from jaxops.text.core.struct import Array, static, struct

# The first states of every automaton. No byte leaves any of them but `START`.
FAILED, DONE, DONE_AFTER_FAILING, START = range(4)
NO_BYTE = 256  # The column of `transitions` that leaves each state as it is.

# Most tokens take one pass of the loop over bytes, and a GPU waits for the host after each.
_BYTES_A_PASS = 16


@struct
class TokenAutomaton:
    """An automaton over bytes that reads a token at a time."""

    transitions: Array  # int16[states, 257]
    pool: Array  # uint8: the bytes of all tokens
    spans: Array  # int32[vocab_size, 2]: an address in the pool, and a size

    def read(self, state: jax.Array, ids: jax.Array) -> jax.Array:
        """The states after the bytes of `ids`. An id of -1 has none."""
        span = _lookup(self.spans, ids)
        start, size = span[..., 0], jnp.where(ids >= 0, span[..., 1], 0)

        def read_bytes(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            state, address, left = carry
            for at in range(_BYTES_A_PASS):
                byte = _lookup(self.pool, address + at).astype(np.int32)
                cell = state * (NO_BYTE + 1) + jnp.where(at < left, byte, NO_BYTE)
                state = _lookup(self.transitions.ravel(), cell).astype(np.int32)
            return state, address + _BYTES_A_PASS, left - _BYTES_A_PASS

        # Inside `shard_map`, the state has to vary over the same axes as the ids from the start.
        carry: tuple[jax.Array, ...] = (state + 0 * size, start, size)
        return jax.lax.while_loop(lambda carry: (carry[2] > 0).any(), read_bytes, carry)[0]


@struct
class Constraint:
    """What `constrain` returns: a pytree that says which tokens may come next.

    Pass it to a jitted function as an argument. A state is `int32[batch]`, or any other shape.
    """

    _automaton: TokenAutomaton
    _masks: Array  # uint8[masks, vocab_size / 8]: one bit for each token
    _mask_of_state: Array  # int16[states]
    _is_end: Array  # bool[vocab_size]

    @property
    def vocab_size(self) -> int:
        """The width of `allowed`."""
        return len(self._is_end)

    def start(self, batch_size: int) -> jax.Array:
        """The state of rows that have no token yet."""
        return _start("Constraint", batch_size)

    def allowed(self, state: ArrayLike) -> jax.Array:
        """`bool[batch, vocab_size]`. A row that is done, or has failed, allows only the end."""
        state = _integers("Constraint.allowed", "state", state)
        packed = _lookup(self._masks, _lookup(self._mask_of_state, state))
        bits = (1 << np.arange(8, dtype=np.uint8)).reshape(*[1] * packed.ndim, 8)
        padded = (packed[..., None] & bits != 0).reshape(*state.shape, 8 * packed.shape[-1])
        return padded[..., : self.vocab_size]

    def advance(self, state: ArrayLike, ids: ArrayLike) -> jax.Array:
        """The state after one more token in each row. A row that is done ignores its token."""
        state, ids = _state_and_ids("Constraint.advance", state, ids, self.vocab_size)
        mask = _lookup(self._mask_of_state, state).astype(np.int32)
        bits = _lookup(self._masks.ravel(), mask * self._masks.shape[1] + ids // 8).astype(np.int32)
        is_known = ids >= 0
        is_allowed = is_known & (bits >> (ids % 8) & 1 == 1)
        ended = jnp.where(is_allowed & (state != FAILED), DONE, DONE_AFTER_FAILING)
        following = jnp.where(is_allowed, self._automaton.read(state, ids), FAILED)
        following = jnp.where(is_known & _lookup(self._is_end, ids), ended, following)
        return jnp.where(self.is_done(state), state, following)

    def is_done(self, state: ArrayLike) -> jax.Array:
        """`bool[batch]`: whether a row has had its end token."""
        state = _integers("Constraint.is_done", "state", state)
        return (state == DONE) | (state == DONE_AFTER_FAILING)

    def has_failed(self, state: ArrayLike) -> jax.Array:
        """`bool[batch]`: whether a row was ever advanced by a token that was not allowed."""
        state = _integers("Constraint.has_failed", "state", state)
        return (state == FAILED) | (state == DONE_AFTER_FAILING)


@struct
class StopStrings:
    """What `stop_at` returns: a pytree with the same methods as a `Constraint`.

    Attributes:
        vocab_size: the width of `allowed`.
    """

    _automaton: TokenAutomaton
    vocab_size: int = static()

    def start(self, batch_size: int) -> jax.Array:
        """The state of rows that have no token yet."""
        return _start("StopStrings", batch_size)

    def allowed(self, state: ArrayLike) -> jax.Array:
        """`bool[batch, vocab_size]`, all true."""
        state = _integers("StopStrings.allowed", "state", state)
        return jnp.broadcast_to((state >= 0)[..., None], (*state.shape, self.vocab_size))

    def advance(self, state: ArrayLike, ids: ArrayLike) -> jax.Array:
        """The state after one more token in each row. An id that has no token is skipped."""
        return self._automaton.read(
            *_state_and_ids("StopStrings.advance", state, ids, self.vocab_size)
        )

    def is_done(self, state: ArrayLike) -> jax.Array:
        """`bool[batch]`: whether a row's bytes hold one of the strings."""
        return _integers("StopStrings.is_done", "state", state) == DONE

    def has_failed(self, state: ArrayLike) -> jax.Array:
        """`bool[batch]`, all false."""
        return _integers("StopStrings.has_failed", "state", state) == FAILED


def _start(name: str, batch_size: int) -> jax.Array:
    if not jax.export.is_symbolic_dim(batch_size):
        batch_size = _checks.integer(f"{name}.start", "batch_size", batch_size, least=0)
    return jnp.full((batch_size,), START, np.int32)


def _integers(function: str, name: str, value: ArrayLike) -> jax.Array:
    array = _checks.array(function, name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(_checks.message(function, name, f"has dtype {array.dtype}", "be integers"))
    return array


def _state_and_ids(
    function: str, state: ArrayLike, ids: ArrayLike, vocab_size: int
) -> tuple[jax.Array, jax.Array]:
    """Both as int32, with -1 for an id outside the vocabulary."""
    state, ids = _integers(function, "state", state), _integers(function, "ids", ids)
    if ids.shape != state.shape:
        rule = f"have the shape of `state`, {state.shape}: one token for each row"
        raise ValueError(_checks.message(function, "ids", f"has shape {ids.shape}", rule))
    ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
    is_known = (ids >= 0) & (ids < vocab_size)
    return state.astype(np.int32), jnp.where(is_known, ids.astype(np.int32), -1)


def _lookup(table: Array, indices: jax.Array) -> jax.Array:
    """`table[indices]`, sharded as the indices are, which are clipped to its length."""
    sharding = jax.typeof(indices).sharding
    rows = jnp.asarray(table).at[indices]
    options = {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
    return rows.get(mode="clip", wrap_negative_indices=False, **options)
