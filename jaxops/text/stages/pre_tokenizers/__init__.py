"""Pre-tokenizers cut text into the pieces that a model tokenizes one by one."""

from collections.abc import Callable

from jaxops.text.core.stream import Stage
from jaxops.text.load.spec import Spec
from jaxops.text.stages.pre_tokenizers import byte_level, fixed_length, metaspace, split, words

LOADERS: dict[str, Callable[[Spec], tuple[Stage, ...]]] = {
    "BertPreTokenizer": words.load_bert,
    "ByteLevel": byte_level.load,
    "CharDelimiterSplit": split.load_char_delimiter,
    "Digits": split.load_digits,
    "FixedLength": fixed_length.load,
    "Metaspace": metaspace.load,
    "Punctuation": split.load_punctuation,
    "Split": split.load,
    "Whitespace": words.load_whitespace,
    "WhitespaceSplit": words.load_whitespace_split,
}
