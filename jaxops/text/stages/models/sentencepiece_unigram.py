"""Unigram as `sentencepiece` 0.2.3 computes it: Viterbi over a whole text, with float32 sums.

The rounding of those sums decides between splits that nearly tie, and it depends on all the text
before. So, unlike in `unigram.py`, words can be neither looked up nor split independently.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import materialize, on_cpu, put, take
from jaxops.text.core.stream import Stream
from jaxops.text.core.struct import Array, struct
from jaxops.text.stages.models.pieces import Bucket, Pieces
from jaxops.text.stages.models.unigram import MAX_TOKEN_BYTES, SIZE_BITS, label_characters
from jaxops.text.tables.character_table import CharacterTable
from jaxops.text.tables.trie import DEAD, NO_VALUE, ROOT, Trie

_RESET_SCORE = 1e5  # Beyond this, `sentencepiece` subtracts a path's score from all that are open.

# The tokens, and at each character's last byte the best path that ends there: its score, and its
# last token as a choice, which `unigram.py` defines. Each has the stream's size.
_State = tuple[jax.Array, jax.Array, jax.Array]


@struct
class WholeTextUnigram:
    labels: CharacterTable  # Each character's label in the trie; 0 if no token has it.
    trie: Trie  # From each token to its choice. Every single label is a key.
    scores: Array  # float32[nodes]; minus infinity where no token ends

    @classmethod
    def build(
        cls, vocab: Mapping[str, int], scores: np.ndarray, unknown: int
    ) -> "WholeTextUnigram":
        """`scores` is float32[ids]. A character that is no token becomes the id `unknown`."""
        lengths = np.fromiter(map(len, vocab), np.int64)
        sizes = np.fromiter((len(token.encode()) for token in vocab), np.int64)
        if sizes.max() > MAX_TOKEN_BYTES:
            raise ValueError(f"a piece has {sizes.max()} bytes; the limit is {MAX_TOKEN_BYTES}")
        label_of, labels = label_characters(vocab)
        alphabet, ids = int(label_of.max()) + 1, np.fromiter(vocab.values(), np.int64)
        trie = Trie.build(
            np.concatenate([np.arange(alphabet), labels]),
            np.concatenate([np.ones(alphabet, np.int64), lengths]),
            np.concatenate([np.full(alphabet, unknown << SIZE_BITS), ids << SIZE_BITS | sizes]),
            alphabet,
        )
        by_node = np.where(trie.values == NO_VALUE, -np.inf, scores[trie.values >> SIZE_BITS])
        return cls(CharacterTable.build(label_of), trie, by_node.astype(np.float32))

    def __call__(self, stream: Stream) -> Stream:
        pieces = Pieces(*stream.piece_edges())
        split = functools.partial(self._split, stream.data, self.labels.of_bytes(stream.data))
        unreached = jnp.full(stream.size, -jnp.inf, jnp.float32)
        state = stream.tokens, unreached, jnp.zeros_like(stream.tokens)
        if on_cpu():
            return stream.replace(tokens=pieces.serially(split, state)[0])
        return stream.replace(tokens=pieces.in_parallel([Bucket(None, 32, split)], state)[0])

    def _split(
        self,
        data: jax.Array,
        labels: jax.Array,
        starts: jax.Array,
        lengths: jax.Array,
        state: _State,
    ) -> _State:
        """Tokenize one text in each lane."""
        tokens, best, choices = state
        stops = starts + lengths

        def extend_paths(carry: tuple) -> tuple:
            """Try every token that starts at `start`. A tie goes to the one that began earlier."""
            start, frontier, best, choices = carry
            score = materialize(jnp.where(start == starts, 0, take(best, start - 1)))
            resets = (start < stops) & (jnp.abs(score) > _RESET_SCORE)
            best = _subtract(best, score, start, jnp.where(resets, frontier, start))
            score = jnp.where(resets, 0, score)

            def try_token(carry: tuple) -> tuple:
                at, node, best, choices = carry
                is_live, end = node != DEAD, at + utf8.character_size(take(data, at))
                total = score + take(self.scores, node)
                is_better = materialize(is_live & (total > take(best, end - 1)))
                best = put(best, end - 1, total, where=is_better)
                choice = take(self.trie.values, node) & ~MAX_TOKEN_BYTES | end - start
                choices = put(choices, end - 1, choice, where=is_better)
                node = jnp.where(end < stops, self.trie.step(node, take(labels, end)), DEAD)
                return jnp.where(is_live, end, at), node, best, choices

            node = self.trie.step(jnp.where(start < stops, ROOT, DEAD), take(labels, start))
            reached, _, best, choices = lax.while_loop(
                lambda c: c[1].max() != DEAD, try_token, (start, node, best, choices)
            )
            following = jnp.minimum(start + utf8.character_size(take(data, start)), stops)
            return following, jnp.maximum(frontier, reached), best, choices

        carry = starts, starts, best, choices
        _, _, best, choices = lax.while_loop(lambda c: (c[0] < stops).any(), extend_paths, carry)

        def step_back(carry: tuple) -> tuple:
            end, tokens = carry
            choice, is_active = take(choices, end - 1), end > starts
            start = jnp.where(is_active, end - (choice & MAX_TOKEN_BYTES), end)
            return start, put(tokens, start, choice >> SIZE_BITS, where=is_active)

        _, tokens = lax.while_loop(lambda c: (c[0] > starts).any(), step_back, (stops, tokens))
        return tokens, best, choices


def _subtract(
    values: jax.Array, amounts: jax.Array, starts: jax.Array, stops: jax.Array
) -> jax.Array:
    """`values[start:stop] -= amount` in each lane."""

    def step(carry: tuple) -> tuple:
        at, values = carry
        return at + 1, put(values, at, materialize(take(values, at) - amounts), where=at < stops)

    return lax.while_loop(lambda c: (c[0] < stops).any(), step, (starts, values))[1]
