"""What `tokenize` is given: strings, bytes, or lists of words."""

import dataclasses
from typing import Any

import numpy as np

from jaxops.batching.ragged import run_indices
from jaxops.text.host.assembly import Column
from jaxops.text.host.chunks import Tokenized
from jaxops.text.host.copying import runs
from jaxops.text.host.strings import as_list, to_utf8


@dataclasses.dataclass(frozen=True)
class Input:
    """The first texts of all rows, or their second ones."""

    name: str
    texts: list[Any]  # All strings, which are left to be encoded later, or all valid UTF-8.
    word_counts: np.ndarray | None  # Of each row, if the texts are words.
    valid: np.ndarray

    @classmethod
    def read(cls, items: Any, name: str, are_words: bool) -> "Input":
        items = as_list(items, name, "lists of words" if are_words else "strings")
        if not are_words:
            if set(map(type, items)) == {str}:
                return cls(name, items, None, np.ones(len(items), bool))
            texts, valid = _valid_utf8(items, name)
            return cls(name, texts, None, valid)
        rows = [_valid_utf8(words, f"{name}[{index}]") for index, words in enumerate(items)]
        texts = [word for words, valid in rows if valid.all() for word in words]
        valid = np.array([valid.all() for _, valid in rows], bool)
        return cls(
            name, texts, np.array([len(words) for words, _ in rows], np.int64) * valid, valid
        )

    @property
    def has_strings(self) -> bool:
        return bool(self.texts) and isinstance(self.texts[0], str)

    def as_bytes(self) -> list[bytes]:
        return to_utf8(self.texts, self.name) if self.has_strings else self.texts

    def column(self, tokenized: Tokenized, first: int) -> Column:
        """This input's rows, whose texts begin at `first` in `tokenized`."""
        if self.word_counts is None:
            return Column(tokenized, first)
        words = np.arange(first, first + len(self.texts))
        starts, lengths = tokenized.starts[words], tokenized.lengths[words]
        taken = [(part, runs(starts[own], lengths[own])) for part, own in tokenized.by_part(words)]
        fields = {
            name: np.concatenate([field[:0], *(part[name][tokens] for part, tokens in taken)])
            for name, field in tokenized.parts[0].items()
        }
        fields["text"] = np.repeat(run_indices(0 * self.word_counts, self.word_counts), lengths)
        splits = np.append(0, lengths.cumsum())[np.append(0, self.word_counts.cumsum())]
        return Column(Tokenized([fields], np.zeros(1, int), splits[:-1], np.diff(splits)), 0)


def joined(inputs: list[Input]) -> list[Any]:
    """The texts of all inputs, of one type. There is at least one, to take the fields from."""
    are_strings = all(each.has_strings for each in inputs)
    lists = [each.texts if are_strings else each.as_bytes() for each in inputs]
    return [*lists[0], *(lists[1] if len(lists) > 1 else ())] or [b""]


def _valid_utf8(items: Any, name: str) -> tuple[list[bytes], np.ndarray]:
    """The items as bytes, emptied where they are not UTF-8, and which of them are."""
    items = as_list(items, name, "strings")
    texts, valid = to_utf8(items, name), np.ones(len(items), bool)
    if set(map(type, items)) != {str}:
        for index, text in enumerate(texts):
            try:
                text.decode()
            except UnicodeDecodeError:
                texts[index], valid[index] = b"", False
    return texts, valid
