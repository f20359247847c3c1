"""Models turn each piece into tokens."""

from collections.abc import Callable

from jaxops.text.load.spec import Spec
from jaxops.text.stages.models import bpe_loading, sentencepiece, unigram, word_level, word_piece
from jaxops.text.stages.models.vocab import Model, with_type

__all__ = ["LOADERS", "with_type"]

# The flag says that the last pre-tokenizer is ByteLevel. A model that then sets `reads_bytes` gets
# the raw bytes, and the `SpellBytes` stage is left out.
LOADERS: dict[str, Callable[[Spec, bool], Model]] = {
    "BPE": bpe_loading.load,
    "SentencePiece": sentencepiece.load,
    "Tiktoken": bpe_loading.load_tiktoken,
    "Unigram": unigram.load,
    "WordLevel": word_level.load,
    "WordPiece": word_piece.load,
}
