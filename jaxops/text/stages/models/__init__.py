"""Models turn each piece into tokens."""

from collections.abc import Callable

from jaxops.text.load.spec import Spec
from jaxops.text.stages.models import bpe_tables, unigram_tables, word_level, word_piece
from jaxops.text.stages.models.vocab import Model

# The flag says that the last pre-tokenizer is ByteLevel, which a model may take upon itself.
LOADERS: dict[str, Callable[[Spec, bool], Model]] = {
    "BPE": bpe_tables.load,
    "Tiktoken": bpe_tables.load_tiktoken,
    "Unigram": unigram_tables.load,
    "WordLevel": word_level.load,
    "WordPiece": word_piece.load,
}


def with_type(spec: Spec) -> Spec:
    """Old files give their model no `type`; its fields tell."""
    if spec["type"].value is not None:
        return spec
    if spec["merges"].value is not None:
        name = "BPE"
    elif spec["max_input_chars_per_word"].value is not None:
        name = "WordPiece"
    else:
        name = "Unigram" if isinstance(spec["vocab"].value, list) else "WordLevel"
    return Spec(spec.value | {"type": name}, spec.path)
