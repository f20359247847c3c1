"""Unigram: the split of each piece whose tokens cost least in sum, found by Viterbi's algorithm."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import on_cpu, once, put, take
from jaxops.text.core.scans import last_marked
from jaxops.text.core.stream import NO_TOKEN, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.stages.models import float64
from jaxops.text.stages.models.distinct import each_distinct_once
from jaxops.text.stages.models.float64 import Bits
from jaxops.text.stages.models.pieces import Bucket, Pieces
from jaxops.text.stages.models.whole_pieces import WholePieces
from jaxops.text.tables.character_table import CharacterTable
from jaxops.text.tables.trie import DEAD, NO_VALUE, ROOT, Trie

# A choice of token is its id above its size in bytes. That of an unknown character has no size.
SIZE_BITS = 9
MAX_TOKEN_BYTES = (1 << SIZE_BITS) - 1


@struct
class Unigram:
    words: WholePieces
    labels: CharacterTable  # Each character's label in the trie; 0 if no token has it.
    trie: Trie  # Of the tokens spelled backwards. Every single label is a key.
    costs: Array  # uint32[nodes * 2]: the negated score of each key, as the halves of a float64
    fallback: Array | None  # int32[256]: the tokens that spell unknown text
    longest: int = static()  # The most characters in a token.
    unknown: int = static()
    no_entry: int = static()  # The id for text that is not even the unknown token's own spelling.

    def __call__(self, stream: Stream) -> Stream:
        pieces = Pieces(*stream.piece_edges())
        tokens = self.words.look_up(stream.data, pieces, stream.tokens)
        split = functools.partial(self._split, stream.data, self.labels.of_bytes(stream.data))
        rest, choices = pieces.lacking(tokens), jnp.zeros_like(tokens)
        if on_cpu():
            tokens, _ = each_distinct_once(stream.data, rest, (tokens, choices), split, split)
        else:
            buckets = Bucket(128, 16, split), Bucket(None, 128, split)
            tokens, _ = rest.side_by_side(buckets, (tokens, choices))
        if self.fallback is None:
            return stream.replace(tokens=jnp.where(tokens == self.no_entry, self.unknown, tokens))
        is_unknown = stream.is_text & (
            take(tokens, last_marked(tokens != NO_TOKEN)) == self.no_entry
        )
        spelled = take(self.fallback, stream.data.astype(jnp.int32))
        return stream.replace(tokens=jnp.where(is_unknown, spelled, tokens))

    def _split(
        self,
        data: jax.Array,
        labels: jax.Array,
        starts: jax.Array,
        lengths: jax.Array,
        state: tuple[jax.Array, jax.Array],
    ) -> tuple[jax.Array, jax.Array]:
        """Tokenize one piece a lane. `choices` gets the best last token at each character's end."""
        tokens, choices = state
        stops = starts + lengths
        ring = 1 << (self.longest - 1).bit_length()

        def add_character(carry: tuple) -> tuple:
            step, at, cost, history, choices = carry
            label = jnp.where(at < stops, take(labels, at), 0)
            entry = label.astype(jnp.uint32), *cost
            history = tuple(
                put(rows, step & ring - 1, row) for rows, row in zip(history, entry, strict=True)
            )
            cost, node = self._best_ending(step, history, jnp.where(at < stops, ROOT, DEAD))
            choice, size = take(self.trie.values, node), utf8.character_size(take(data, at))
            choice = jnp.where(choice & MAX_TOKEN_BYTES == 0, choice | size, choice)
            return (
                step + 1,
                at + size,
                cost,
                history,
                put(choices, at + size - 1, choice, at < stops),
            )

        zero = jnp.zeros(starts.shape, jnp.uint32)
        history = (jnp.zeros((ring, *starts.shape), jnp.uint32),) * 3
        carry = jnp.int32(0), starts, Bits(zero, zero), history, choices
        choices = lax.while_loop(lambda c: (c[1] < stops).any(), add_character, carry)[-1]

        def step_back(carry: tuple) -> tuple:
            end, before_unknown, tokens = carry
            choice, active = take(choices, end - 1), end > starts
            token, start = choice >> SIZE_BITS, end - (choice & MAX_TOKEN_BYTES)
            is_unknown = (token == self.unknown) | (token == self.no_entry)
            fuses = active & is_unknown & before_unknown
            tokens = put(tokens, end, NO_TOKEN, where=fuses)
            tokens = put(tokens, start, jnp.where(fuses, self.no_entry, token), where=active)
            return jnp.where(active, start, end), is_unknown, tokens

        back = stops, jnp.zeros(starts.shape, bool), tokens
        return lax.while_loop(lambda c: (c[0] > starts).any(), step_back, back)[-1], choices

    def _best_ending(
        self, step: jax.Array, history: tuple[jax.Array, ...], roots: jax.Array
    ) -> tuple[Bits, jax.Array]:
        """The least cost up to character `step`, and the node of the last token on that path.

        `history` is a ring of each recent character's label and the least cost before it. Of equal
        paths the one with the longer last token wins, as in the reference.
        """

        def extend(carry: tuple) -> tuple:
            index, nodes, best, best_node = carry
            label, *before = (take(rows, index & len(rows) - 1) for rows in history)
            nodes = once(self.trie.step(nodes, label))
            own = Bits(take(self.costs, 2 * nodes), take(self.costs, 2 * nodes + 1))
            is_token, own = once((take(self.trie.values, nodes) != NO_VALUE, own))
            total = once(float64.add(Bits(*before), own))
            better = is_token & float64.at_most(total, best)
            return (
                index - 1,
                nodes,
                float64.where(better, total, best),
                jnp.where(better, nodes, best_node),
            )

        def can_extend(carry: tuple) -> jax.Array:
            return (carry[0] >= 0) & (carry[1].max() != DEAD)

        worst = jnp.full(roots.shape, 0x7FF00000, jnp.uint32)
        return lax.while_loop(can_extend, extend, (step, roots, Bits(worst, worst), roots))[2:]
