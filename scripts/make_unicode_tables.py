# /// script
# requires-python = ">=3.12"
# dependencies = ["tokenizers==0.23.3", "regex==2025.11.3"]
# ///
"""Write jaxops/text/unicode/*.json by asking `tokenizers` about every code point.

    uv run scripts/make_unicode_tables.py

The reference's components follow different versions of Unicode, none of them Python's, so they
are probed instead of looked up. Grapheme classes cannot be probed: they come from the release of
`regex` that follows the same version as the reference's segmenter.
"""

import json
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import regex
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

FOLDER = Path(__file__).parents[1] / "jaxops" / "text" / "unicode"
CHARACTERS = [chr(point) for point in range(0x110000) if not 0xD800 <= point <= 0xDFFF]
EVERYTHING = "".join(CHARACTERS)

CATEGORIES = """L Lu Ll Lt Lm Lo M Mn Mc Me N Nd Nl No P Pc Pd Ps Pe Pi Pf Po S Sm Sc Sk So
Z Zs Zl Zp C Cc Cf Co Cn"""
SCRIPTS = "Arabic Cyrillic Devanagari Greek Han Hangul Hebrew Hiragana Katakana Latin Thai"
GRAPHEME_BREAKS = "CR LF Control Extend ZWJ SpacingMark Prepend L V T LV LVT"


def ranges(characters: Iterable[str]) -> list[int]:
    """The code points at which membership changes, starting outside."""
    edges: list[int] = []
    for point in sorted(map(ord, characters)):
        if edges and edges[-1] == point:
            edges[-1] += 1
        else:
            edges += [point, point + 1]
    return edges


def matched_by(pattern: str) -> list[int]:
    split = pre_tokenizers.Split(Regex(f"(?:{pattern})+"), "removed", invert=True)
    return ranges("".join(piece for piece, _ in split.pre_tokenize_str(EVERYTHING)))


def with_piece_count(pre_tokenizer: Any, count: int) -> list[int]:
    """The characters that make `count` pieces when put between two letters."""
    return ranges(c for c in CHARACTERS if len(pre_tokenizer.pre_tokenize_str(f"a{c}a")) == count)


def changes(normalizer: Any) -> dict[str, str]:
    return {c: new for c in CHARACTERS if (new := normalizer.normalize_str(c)) != c}


def bert(**options: bool) -> dict[str, str]:
    steps = ("clean_text", "handle_chinese_chars", "strip_accents", "lowercase")
    return changes(normalizers.BertNormalizer(**dict.fromkeys(steps, False) | options))


def classes() -> dict[str, list[int]]:
    patterns = [rf"\p{{{name}}}" for name in (CATEGORIES + " " + SCRIPTS).split()]
    # Oniguruma's \w takes a few more Latin-1 characters on its own than inside brackets.
    found = {pattern: matched_by(pattern) for pattern in [*patterns, r"\s", r"\d", r"\w", r"[\w]"]}
    decomposable = changes(normalizers.NFD())
    found |= {
        "whitespace": with_piece_count(pre_tokenizers.WhitespaceSplit(), 2),
        "word": with_piece_count(pre_tokenizers.Whitespace(), 1),
        "numeric": with_piece_count(pre_tokenizers.Digits(), 3),
        "punctuation": with_piece_count(pre_tokenizers.Punctuation(), 3),
        "cased": matched_by(r"\p{Changes_When_Casemapped}"),
        "mark": ranges(changes(normalizers.StripAccents())),
        "bert_control": ranges(c for c, new in bert(clean_text=True).items() if not new),
        "bert_chinese": ranges(bert(handle_chinese_chars=True)),
        "bert_accent": ranges(bert(strip_accents=True).keys() - decomposable.keys()),
    }
    properties = [f"GCB={name}" for name in GRAPHEME_BREAKS.split()]
    properties += ["Extended_Pictographic", "InCB=Consonant", "InCB=Extend", "InCB=Linker"]
    return found | {
        name: ranges(regex.findall(rf"\p{{{name}}}", EVERYTHING)) for name in properties
    }


def mappings() -> dict[str, Any]:
    nfd, nfc = normalizers.NFD(), normalizers.NFC()
    canonical = changes(nfd)

    def is_reordered(mark: str) -> bool:  # Between the highest combining class and the lowest.
        return nfd.normalize_str(f"\u0345{mark}\u0334") != f"\u0345{mark}\u0334"

    # Combining classes and decompositions never change, so Python's serve for the known marks.
    combining = {
        c: unicodedata.combining(c)
        for c in CHARACTERS
        if unicodedata.combining(c) and c not in canonical and is_reordered(c)
    }
    pairs = {
        "".join(chr(int(point, 16)) for point in unicodedata.decomposition(c).split()): c
        for c in canonical
    }
    return {
        "lowercase": changes(normalizers.Lowercase()),
        # Hangul syllables come apart and together by arithmetic.
        "canonical": {c: new for c, new in canonical.items() if not "\uac00" <= c <= "\ud7a3"},
        "compatible": {
            c: new for c, new in changes(normalizers.NFKD()).items() if canonical.get(c) != new
        },
        "combining_class": combining,
        "composition": {
            pair: c for pair, c in pairs.items() if len(pair) == 2 and nfc.normalize_str(pair) == c
        },
    }


def write(name: str, tables: dict[str, Any]) -> None:
    about = {
        "made_by": "scripts/make_unicode_tables.py",
        "follows": f"tokenizers {tokenizers.__version__}",
    }
    lines = [
        f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}"
        for key, value in (about | tables).items()
    ]
    (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write("classes.json", classes())
    write("mappings.json", mappings())
