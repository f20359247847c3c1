"""Unicode data as `tokenizers` 0.23 has it, read from the JSON files in this folder.

`scripts/make_unicode_tables.py` writes those. `tokenizers` mixes Unicode versions, and so do they;
docs/tokenizers.md lists the versions.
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
    """A class as sorted code points: it holds `range(edges[0], edges[1])`, and so on in pairs."""
    return _read("classes.json")[name]


def members(name: str) -> np.ndarray:
    """bool[CODE_POINTS]: which code points are in a class, such as "whitespace" or "mark"."""
    runs = np.diff([0, *edges(name), CODE_POINTS])
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def characters(name: str) -> list[str]:
    return [chr(point) for point in np.flatnonzero(members(name))]


def lowercase() -> dict[str, str]:
    return _read("mappings.json")["lowercase"]


def combining_classes() -> dict[str, int]:
    """The canonical combining class of each fully decomposed character, unless it is 0."""
    return _read("mappings.json")["combining_class"]


def compositions() -> dict[str, str]:
    """Each pair of characters that NFC composes, and the result."""
    joined = dict(_read("mappings.json")["composition"])
    for syllable, jamo in _hangul().items():
        first = jamo[0] if len(jamo) == 2 else joined[jamo[:2]]
        joined[first + jamo[-1]] = syllable
    return joined


def decompositions(compatible: bool) -> dict[str, str]:
    """The full decomposition of each character that NFD changes, or NFKD if `compatible`."""
    mappings = _read("mappings.json")
    return mappings["canonical"] | _hangul() | (mappings["compatible"] if compatible else {})


@functools.cache
def _hangul() -> dict[str, str]:
    """The decomposition of each Hangul syllable, which Unicode defines by arithmetic."""
    jamo = [
        chr(0x1100 + lead) + chr(0x1161 + vowel) + (chr(0x11A7 + tail) if tail else "")
        for lead in range(_LEADS)
        for vowel in range(_VOWELS)
        for tail in range(_TAILS)
    ]
    return {chr(_FIRST_SYLLABLE + index): parts for index, parts in enumerate(jamo)}
