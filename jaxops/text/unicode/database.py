"""Unicode as `tokenizers` 0.23 sees it. `scripts/make_unicode_tables.py` writes the data.

The reference mixes versions, and so do these tables; docs/tokenizers.md lists them.
"""

import functools
import json
from importlib import resources
from typing import Any

import numpy as np

from jaxops.text.tables.character_table import CODE_POINTS

_FIRST_SYLLABLE, _LEADS, _VOWELS, _TAILS = 0xAC00, 19, 21, 28


@functools.cache
def _read(name: str) -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath(name).read_bytes())


def has_class(name: str) -> bool:
    return isinstance(_read("classes.json").get(name), list)


def edges(name: str) -> list[int]:
    """The code points at which membership of a class changes, starting outside it."""
    return _read("classes.json")[name]


def members(name: str) -> np.ndarray:
    """bool[CODE_POINTS] for a class, such as `"whitespace"` or `r"\\p{L}"`."""
    runs = np.diff([0, *edges(name), CODE_POINTS])
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def characters(name: str) -> list[str]:
    return [chr(point) for point in np.flatnonzero(members(name))]


def lowercase() -> dict[str, str]:
    return _read("mappings.json")["lowercase"]


def combining_classes() -> dict[str, int]:
    """Of the fully decomposed characters whose class is not zero."""
    return _read("mappings.json")["combining_class"]


def compositions() -> dict[str, str]:
    """Each pair of characters that NFC joins, and what it becomes."""
    joined = dict(_read("mappings.json")["composition"])
    for syllable, jamo in _hangul().items():
        first = jamo[0] if len(jamo) == 2 else joined[jamo[:2]]
        joined[first + jamo[-1]] = syllable
    return joined


def decompositions(compatible: bool) -> dict[str, str]:
    """Each character that NFD (or NFKD) changes, and all that it becomes."""
    mappings = _read("mappings.json")
    return mappings["canonical"] | _hangul() | (mappings["compatible"] if compatible else {})


@functools.cache
def _hangul() -> dict[str, str]:
    jamo = [
        chr(0x1100 + lead) + chr(0x1161 + vowel) + (chr(0x11A7 + tail) if tail else "")
        for lead in range(_LEADS)
        for vowel in range(_VOWELS)
        for tail in range(_TAILS)
    ]
    return {chr(_FIRST_SYLLABLE + index): parts for index, parts in enumerate(jamo)}
