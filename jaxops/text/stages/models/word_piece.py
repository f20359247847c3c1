"""WordPiece: repeatedly take the longest matching token. If none matches, the word is unknown."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import neighbours, on_cpu, put, take
from jaxops.text.core.stream import NO_TOKEN, Stream
from jaxops.text.core.struct import static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.models.pieces import Bucket, PieceLookup, Pieces, tokenize_deduplicated
from jaxops.text.stages.models.vocab import Model, read_vocab, unknown_id
from jaxops.text.tables.trie import NO_VALUE, ROOT, Trie


@struct
class WordPiece:
    lookup: PieceLookup
    trie: Trie
    continuation: int = static()  # The trie node after the subword prefix, usually "##".
    unknown: int = static()
    max_characters: int = static()

    def __call__(self, stream: Stream) -> Stream:
        pieces = Pieces(*stream.piece_edges())
        tokens = self.lookup.apply(stream.data, pieces, stream.tokens)
        # A single character that the look-up missed is unknown. In Chinese, most misses are such.
        last, size = neighbours(pieces.last, False), utf8.character_size(stream.data)
        is_lone = pieces.first & (last(0) | last(1) & (size == 2) | last(2) & (size == 3))
        tokens = jnp.where(is_lone & (tokens == NO_TOKEN), self.unknown, tokens)
        split, rest = functools.partial(self._split, stream.data), pieces.without_tokens(tokens)
        if on_cpu():
            tokens, _ = tokenize_deduplicated(stream.data, rest, (tokens, ()), split, split)
        else:
            tokens, _ = rest.in_parallel([Bucket(None, 32, split)], (tokens, ()))
        return stream.replace(tokens=tokens)

    def _split(
        self, data: jax.Array, starts: jax.Array, lengths: jax.Array, state: tuple
    ) -> tuple[jax.Array, tuple]:
        """Tokenize one piece in each lane. A piece that fails has its tokens erased again."""
        tokens, stops = state[0], starts + lengths

        def count_character(carry: tuple) -> tuple:
            at, count = carry
            return at + utf8.character_size(take(data, at)), count + 1

        # Only a word with more bytes than the limit can have more characters.
        past_limit, _ = lax.while_loop(
            lambda c: (c[0] < stops).any() & (c[1] < self.max_characters),
            count_character,
            (jnp.where(lengths > self.max_characters, starts, stops), jnp.int32(0)),
        )

        def next_token(carry: tuple) -> tuple:
            active, at, tokens = carry
            root = jnp.where(at == starts, ROOT, self.continuation)
            found, ends = self.trie.longest_match(data, at, jnp.where(active, stops, 0), root)
            active = found != NO_VALUE
            return active & (ends < stops), ends, put(tokens, at, found, where=active)

        carry = (lengths > 0) & (past_limit >= stops), starts, tokens
        _, reached, tokens = lax.while_loop(lambda c: c[0].any(), next_token, carry)

        failed = reached < stops
        written = jnp.where(failed, reached - starts, 0)

        def erase(offset: jax.Array, tokens: jax.Array) -> jax.Array:
            return put(tokens, starts + offset, NO_TOKEN, where=offset < written)

        return put(lax.fori_loop(1, written.max(), erase, tokens), starts, self.unknown, failed), ()


def load(spec: Spec, byte_level: bool) -> Model:
    vocab = read_vocab(spec["vocab"])
    max_characters = spec.count("max_input_chars_per_word", (1 << 31) - 1, default=100)
    ids = {token.encode(): id_ for token, id_ in vocab.items() if token}
    words = {token.encode(): id_ for token, id_ in vocab.items() if len(token) <= max_characters}
    trie = Trie.of_bytes(list(ids), list(ids.values()))
    continuation = ROOT
    for byte in spec.get("continuing_subword_prefix", str, "##").encode():
        continuation = int(trie.step_numpy(continuation, byte))
    unknown = unknown_id(spec, vocab)
    stage = WordPiece(PieceLookup.build(words), trie, continuation, unknown, max_characters)
    return Model(stage, vocab, len(vocab))
