"""Compare jaxops with its reference on any tokenizer and text. Exits with 1 if a row differs.

The reference is `sentencepiece` for its models, `mistral-common` for tekken.json, and otherwise
`tokenizers` 0.23.

python -m scripts.compare_tokenizers google-t5/t5-small book.txt --random 20000 --offsets
"""

import argparse
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from benchmarks.documents import read_documents
from jaxops import text
from jaxops.text.load.sentencepiece import is_model
from jaxops.text.load.source import locate

# Characters and strings at which tokenizers tend to go wrong, by kind.
AWKWARD = [
    [*"abestdmlrvST", "the", "ing", " the", "ll", "re", "Hello", "tion"],
    [*"      \n\n\t\r\x0b\x0c\x1c\x85\xa0\u2003\u2028\u3000", "\r\n", "  ", "    "],
    [*"''..,!?-_/#$<>\"’”…▁Ġ", "'s", "'ll", "'S", "##", "<0x41>"],
    [*"0123456789²½Ⅷ٤४", "2024"],
    [*"\x00\x01\x7f\xad\u200b\u200c\u200d\ufeff\ufffd\ufe0f\u0600\U000e0001\U0010ffff"],
    [*"\u0301\u0307\u0308\u0316\u0323\u0334\u0344\u0345\u034f\u0f73\U0001d165\U0001d16d\U0001d15e"],
    [*"éÅÅñǖṩſKßẞİıΣσςǅﬁﬃª™¨ﷺ㌀Ａｶﾞ"],
    [*"中文日本語。の\uf900\U00020000\U0002b820"],
    [*"가각한\u1100\u1161\u11a8\u3131"],
    [*"कषिी़्\u0958\u0b47\u0b3eกำ่да"],
    [*"👩🌾🏾©❤🇫🇷\u200d"],
]


def random_strings(count: int, extra: Sequence[str] = (), seed: int = 0) -> list[str]:
    """Short strings that each mix a few awkward kinds, `extra` and the rest of Unicode."""
    rng = random.Random(seed)

    def one() -> str:
        anything = [rng.randrange(0x80, rng.choice([0x3400, 0x20000, 0x110000])) for _ in range(4)]
        others = [chr(point) for point in anything if not 0xD800 <= point <= 0xDFFF] or ["x"]
        kinds = [*AWKWARD[:2], *rng.sample([*AWKWARD, others, list(extra) or others], 3)]
        kinds = rng.sample(kinds, rng.randint(1, 5))
        return "".join(rng.choice(rng.choice(kinds)) for _ in range(rng.randint(0, 24)))

    return [one() for _ in range(count)]


def load_reference(source: str | Path) -> tokenizers.Tokenizer:
    reference = tokenizers.Tokenizer.from_file(str(locate(source, None)[0]))
    reference.no_padding()
    reference.no_truncation()
    return reference


def fields_of(encoding: tokenizers.Encoding, offsets: bool) -> dict[str, list[Any]]:
    """One of the reference's encodings, in the terms of jaxops."""
    fields = {"ids": encoding.ids, "type_ids": encoding.type_ids}
    if offsets:
        fields["offsets"] = [list(span) for span in encoding.offsets]
        for name in ("word_ids", "sequence_ids"):
            fields[name] = [-1 if value is None else value for value in getattr(encoding, name)]
    return fields


def differences(
    ours: text.Tokenizer,
    reference: tokenizers.Tokenizer,
    strings: list[str],
    offsets: bool = False,
    decode: bool = True,
) -> Iterator[str]:
    """A description of each row that differs in ids, in decoded text or, if asked, in offsets."""
    expected = reference.encode_batch(strings)
    found = text.tokenize_ragged(ours, strings, return_offsets=offsets)
    for row, encoding in enumerate(expected):
        for name, wanted in fields_of(encoding, offsets).items():
            if (got := getattr(found, name)[row].tolist()) != wanted:
                yield _describe(f"{name} of {strings[row]!a}", got, wanted)
                break
    ids = [encoding.ids for encoding in expected]
    for skip in (True, False) if decode else ():
        decoded = text.detokenize(ours, ids, skip_special_tokens=skip)
        for row, wanted_text in enumerate(reference.decode_batch(ids, skip_special_tokens=skip)):
            if decoded[row] != wanted_text:
                yield _describe(f"text of {ids[row]}", decoded[row], wanted_text)


class PlainReference(NamedTuple):
    """A library that adds no tokens, and finds no special ones in text."""

    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    special: list[str]


def load_plain_reference(path: Path) -> PlainReference | None:
    """The reference for a SentencePiece model or a tekken.json, or None for another file."""
    if is_model(path.read_bytes()):
        from sentencepiece import SentencePieceProcessor

        model = SentencePieceProcessor(model_file=str(path))
        pieces = model.id_to_piece(list(range(model.get_piece_size())))
        special = [piece for piece in pieces if piece[0] in "<[" and len(piece) > 2]
        return PlainReference(model.encode, model.decode, special)
    if "tekken" in path.name:
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer

        tekken = Tekkenizer.from_file(path)
        special = list(map(tekken.id_to_piece, range(tekken.num_special_tokens)))
        return PlainReference(lambda s: tekken.encode(s, False, False), tekken.decode, special)
    return None


def plain_differences(
    ours: text.Tokenizer, reference: PlainReference, strings: list[str], decode: bool = True
) -> Iterator[str]:
    """A description of each row that differs in ids or in decoded text."""
    expected = list(map(reference.encode, strings))
    found = text.tokenize_ragged(ours, strings, add_special_tokens=False).ids
    for row, wanted in enumerate(expected):
        if (got := found[row].tolist()) != wanted:
            yield _describe(f"ids of {strings[row]!a}", got, wanted)
    if decode:
        yield from text_differences(ours, reference, expected)


def text_differences(
    ours: text.Tokenizer, reference: PlainReference, rows: list[list[int]]
) -> Iterator[str]:
    for ids, found in zip(rows, text.detokenize(ours, rows), strict=True):
        if found != (wanted := reference.decode(ids) if ids else ""):
            yield _describe(f"text of {ids}", found, wanted)


def _describe(what: str, found: object, expected: object) -> str:
    return f"{what}:\n  jaxops    {found!a}\n  reference {expected!a}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokenizer", help="a Hub name, a folder or a tokenizer's file")
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8 text")
    parser.add_argument("--random", type=int, default=2000, metavar="N", help="random strings")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--offsets", action="store_true", help="compare offsets and word ids too")
    args = parser.parse_args(argv)

    strings = [document for path in args.files for document in read_documents(path)]
    path = Path(args.tokenizer)
    if path.is_file() and (plain := load_plain_reference(path)):
        if args.offsets:
            parser.error("--offsets needs a tokenizer.json")
        with tempfile.TemporaryDirectory() as folder:  # The reference reads no config beside it.
            ours = text.load_tokenizer(shutil.copy(path, folder))
        strings += random_strings(args.random, plain.special, args.seed)
        found = list(plain_differences(ours, plain, strings))
    else:
        ours, reference = text.load_tokenizer(args.tokenizer), load_reference(args.tokenizer)
        added = [token.content for token in reference.get_added_tokens_decoder().values()]
        strings += random_strings(args.random, added, args.seed)
        found = list(differences(ours, reference, strings, args.offsets))
    for description in sorted(found, key=len)[:5]:
        print(description)
    print(f"{args.tokenizer}: {len(found)} differences in {len(strings)} rows")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
