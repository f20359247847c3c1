"""WordPiece: the longest token that fits, again and again; if none does, the word is unknown."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.text.core.arrays import lane_count, put, take
from jaxops.text.core.scans import running_count
from jaxops.text.core.stream import NO_TOKEN, Stream
from jaxops.text.core.struct import static, struct
from jaxops.text.files.spec import Spec
from jaxops.text.models.pieces import Bucket, SortedPieces, list_pieces
from jaxops.text.models.vocab import Model, read_vocab, unknown_id
from jaxops.text.models.whole_pieces import WholePieces
from jaxops.text.tables.trie import NO_VALUE, ROOT, Trie


@struct
class WordPiece:
    words: WholePieces
    trie: Trie
    continuation: int = static()  # The node that the prefix of continuing tokens leads to.
    unknown: int = static()
    max_characters: int = static()

    def __call__(self, stream: Stream) -> Stream:
        pieces = list_pieces(*stream.piece_edges())
        pieces, tokens = self.words.look_up(stream.data, pieces, stream.tokens)
        characters = running_count(stream.is_lead)

        def split_words(starts: jax.Array, lengths: jax.Array, tokens: jax.Array) -> jax.Array:
            stops = starts + lengths
            too_long = take(characters, stops - 1) - take(characters, starts) >= self.max_characters

            def next_token(carry: tuple) -> tuple:
                active, at, tokens = carry
                root = jnp.where(at == starts, ROOT, self.continuation)
                found, ends = self.trie.longest_match(
                    stream.data, at, jnp.where(active, stops, 0), root
                )
                active = found != NO_VALUE
                return active & (ends < stops), ends, put(tokens, at, found, where=active)

            carry = (lengths > 0) & ~too_long, starts, tokens
            _, reached, tokens = lax.while_loop(lambda c: c[0].any(), next_token, carry)

            failed = reached < stops
            written = jnp.where(failed, reached - starts, 0)

            def erase(offset: jax.Array, tokens: jax.Array) -> jax.Array:
                return put(tokens, starts + offset, NO_TOKEN, where=offset < written)

            return put(lax.fori_loop(1, written.max(), erase, tokens), starts, self.unknown, failed)

        bucket = Bucket(None, lane_count(256, stream.size, share=16), split_words)
        return stream.replace(tokens=SortedPieces.of(pieces).for_each([bucket], tokens))


def load(spec: Spec, byte_level: bool) -> Model:
    vocab = read_vocab(spec["vocab"])
    max_characters = spec.count("max_input_chars_per_word", (1 << 31) - 1, default=100)
    ids = {token.encode(): id_ for token, id_ in vocab.items() if token}
    words = {token.encode(): id_ for token, id_ in vocab.items() if len(token) <= max_characters}
    trie = Trie.of_bytes(list(ids), list(ids.values()))
    continuation = ROOT
    for byte in spec.get("continuing_subword_prefix", str, "##").encode():
        continuation = int(trie.step_on_host(continuation, byte))
    unknown = unknown_id(spec, vocab)
    stage = WordPiece(WholePieces.build(words), trie, continuation, unknown, max_characters)
    return Model(stage, vocab, len(vocab))
