"""WordLevel: a piece is a token, or it is unknown."""

import jax.numpy as jnp

from jaxops.text.core.stream import NO_TOKEN, Stream
from jaxops.text.core.struct import static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.models.pieces import PieceLookup, Pieces
from jaxops.text.stages.models.vocab import Model, read_vocab, unknown_id


@struct
class WordLevel:
    lookup: PieceLookup
    unknown: int = static()

    def __call__(self, stream: Stream) -> Stream:
        first, last = stream.piece_edges()
        tokens = self.lookup.apply(stream.data, Pieces(first, last), stream.tokens)
        return stream.replace(tokens=jnp.where(first & (tokens == NO_TOKEN), self.unknown, tokens))


def load(spec: Spec, byte_level: bool) -> Model:
    vocab = read_vocab(spec["vocab"])
    lookup = PieceLookup.build(
        {word.encode(): id_ for word, id_ in vocab.items()}, include_long=True
    )
    return Model(WordLevel(lookup, unknown_id(spec, vocab)), vocab, len(vocab))
