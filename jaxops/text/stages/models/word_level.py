"""WordLevel: a piece is a token, or it is unknown."""

import jax.numpy as jnp

from jaxops.text.core.stream import NO_TOKEN, Stream
from jaxops.text.core.struct import static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.models.pieces import Pieces, WholePieces
from jaxops.text.stages.models.vocab import Model, read_vocab, unknown_id


@struct
class WordLevel:
    words: WholePieces
    unknown: int = static()

    def __call__(self, stream: Stream) -> Stream:
        first, last = stream.piece_edges()
        tokens = self.words.look_up(stream.data, Pieces(first, last), stream.tokens)
        return stream.replace(tokens=jnp.where(first & (tokens == NO_TOKEN), self.unknown, tokens))


def load(spec: Spec, byte_level: bool) -> Model:
    vocab = read_vocab(spec["vocab"])
    words = WholePieces.build({word.encode(): id_ for word, id_ in vocab.items()}, exhaustive=True)
    return Model(WordLevel(words, unknown_id(spec, vocab)), vocab, len(vocab))
