"""Building a BPE model's tables from its vocabulary and merges."""

import itertools
import operator
import reprlib
from typing import Any

import numpy as np

from jaxops.text.load.spec import Spec
from jaxops.text.stages.models.bpe import Bpe
from jaxops.text.stages.models.bpe_alphabet import (
    DROPPED,
    PAIR_BITS,
    Alphabet,
    ByteAlphabet,
    pair_hash,
)
from jaxops.text.stages.models.bpe_merge import NO_MERGE, Merges
from jaxops.text.stages.models.vocab import Model, fallback_ids, read_vocab, unknown_id
from jaxops.text.stages.models.whole_pieces import KEY_BYTES, WholePieces
from jaxops.text.tables import byte_alphabet
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.hash_table import HashTable


def load(spec: Spec, byte_level: bool) -> Model:
    if spec.get("dropout", float, 0) != 0:
        spec["dropout"].refuse("BPE dropout is not supported; set it to null")
    vocab = read_vocab(spec["vocab"])
    merges = _read_merges(spec["merges"], vocab, spec.get("continuing_subword_prefix", str, ""))
    return _build(spec, vocab, merges, np.arange(len(merges)), byte_level)


def load_tiktoken(spec: Spec, byte_level: bool) -> Model:
    """tiktoken lists no merges: any two tokens merge into a third, whose id is the rank."""
    vocab = read_vocab(spec["vocab"])
    triples = [
        (vocab[token[:cut]], vocab[token[cut:]], token_id)
        for token, token_id in vocab.items()
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    merges = np.array(triples, np.int64).reshape(-1, 3)
    return _build(spec, vocab, merges, merges[:, 2], byte_level)


def _read_merges(spec: Spec, vocab: dict[str, int], prefix: str) -> np.ndarray:
    """int64[merges, 3]: the ids of the two parts, and of the result."""
    entries = spec.expect(list)
    if len(entries) >= NO_MERGE:
        spec.refuse(f"has {len(entries)} merges; the limit is {NO_MERGE - 1}")
    if not prefix and (plain := _plain_merges(entries, vocab)) is not None:
        return plain
    ids: list[int] = []
    for index, entry in enumerate(entries):
        if type(entry) is str and entry.startswith("#version"):
            continue
        match entry.split(" ") if type(entry) is str else entry:
            case [str(left), str(right)] if left and right.startswith(prefix) and right != prefix:
                try:
                    ids += vocab[left], vocab[right], vocab[left + right[len(prefix) :]]
                    continue
                except KeyError as error:
                    reason = f"merges {left!r} and {right!r}, but {error} is not in the vocabulary"
            case _:
                reason = f"expected two tokens that can be joined, found {reprlib.repr(entry)}"
        Spec(entry, f"{spec.path}[{index}]").refuse(reason)
    return np.array(ids, np.int64).reshape(-1, 3)


def _plain_merges(entries: list[Any], vocab: dict[str, int]) -> np.ndarray | None:
    """The same without a loop in Python, if each entry is just two tokens that can be joined."""
    kinds = set(map(type, entries))
    if kinds == {str} and set(map(str.count, entries, itertools.repeat(" "))) == {1}:
        parts = " ".join(entries).split(" ")
    elif kinds == {list} and set(map(len, entries)) == {2}:
        parts = list(itertools.chain.from_iterable(entries))
    else:
        return None
    if set(map(type, parts)) != {str} or "" in parts or "#version" in "".join(parts):
        return None
    columns = parts[::2], parts[1::2], map(operator.add, parts[::2], parts[1::2])
    try:
        return np.column_stack([np.fromiter(map(vocab.__getitem__, c), np.int64) for c in columns])
    except KeyError:
        return None


def _build(
    spec: Spec, vocab: dict[str, int], merges: np.ndarray, ranks: np.ndarray, byte_level: bool
) -> Model:
    prefix = spec.get("continuing_subword_prefix", str, "")
    suffix = spec.get("end_of_word_suffix", str, "")
    fallback = fallback_ids(spec, vocab)
    if fallback is not None and (prefix or suffix):
        spec["byte_fallback"].refuse("is not supported together with a prefix or a suffix")
    reads_bytes = byte_level and fallback is None
    by_place = [(prefix, ""), ("", ""), (prefix, suffix), ("", suffix)]
    affixes = by_place if prefix or suffix else [("", "")]
    letters = [_letters(vocab, *pair, reads_bytes) for pair in affixes]
    is_complete = fallback is not None or all(table.min() >= 0 for table in letters)
    has_unknown = spec["unk_token"].value is not None and not is_complete
    unknown = unknown_id(spec, vocab) if has_unknown else None

    # Of two merges of one pair, the later counts.
    _, from_end = np.unique((merges[:, 0] << 32 | merges[:, 1])[::-1], return_index=True)
    merges, ranks = merges[::-1][from_end], ranks[::-1][from_end]
    results = np.zeros(ranks.max(initial=0) + 1, np.int32)
    results[ranks] = merges[:, 2]
    table = Merges(HashTable.build(merges[:, :2], ranks, missing=NO_MERGE), results)

    spell = byte_alphabet.to_bytes if reads_bytes else str.encode
    words = {key: token_id for token, token_id in vocab.items() if (key := spell(token))}
    ignore_merges = spec.get("ignore_merges", bool, False)
    if not ignore_merges:  # With affixes, what a piece becomes depends on where it was cut.
        words = {} if len(letters) > 1 else _reproduced(words, letters[0], table, reads_bytes)
    stand_ins = [np.array([unknown or 0] * has_unknown, int), fallback]
    symbols = np.concatenate([ids[ids >= 0] for ids in letters + stand_ins if ids is not None])
    may_join = _joinable_pairs(merges, symbols, max(vocab.values()) + 1)
    fuse_unknown, has_affixes = spec.get("fuse_unk", bool, False), len(letters) > 1
    alphabet: Alphabet | ByteAlphabet
    if reads_bytes and not has_affixes and not has_unknown:
        alphabet = ByteAlphabet.build(letters[0], may_join)
    else:
        tables = tuple(CharacterTable.build(table, marker=DROPPED) for table in letters)
        alphabet = Alphabet(tables, fallback, may_join, reads_bytes, unknown, fuse_unknown)
    whole = WholePieces.build(words, ignore_merges)
    stage = Bpe(alphabet, table, whole, ignore_merges, has_affixes)
    return Model(stage, vocab, len(vocab), reads_bytes)


def _letters(vocab: dict[str, int], prefix: str, suffix: str, reads_bytes: bool) -> np.ndarray:
    """The id of each byte, or of each code point, between these affixes."""
    if reads_bytes:
        ids = [vocab.get(prefix + letter + suffix, DROPPED) for letter in byte_alphabet.ALPHABET]
        return np.array(ids, np.int32)
    table = np.full(CODE_POINTS, DROPPED, np.int32)
    size = len(prefix) + 1 + len(suffix)
    for token, token_id in vocab.items():
        if len(token) == size and token.startswith(prefix) and token.endswith(suffix):
            table[ord(token[len(prefix)])] = token_id
    return table


def _reproduced(
    words: dict[bytes, int], letters: np.ndarray, merges: Merges, reads_bytes: bool
) -> dict[bytes, int]:
    """The short words that merging turns into their own token. Not every token is one."""
    by_length: dict[int, list[bytes]] = {}
    for word in words:
        if len(word) <= KEY_BYTES:
            by_length.setdefault(len(word if reads_bytes else word.decode()), []).append(word)

    # After a round, the words of n symbols have n - 1, and join those that began with as many.
    keys: list[bytes] = []
    owners, symbols = np.zeros(0, np.int64), np.zeros((0, KEY_BYTES), np.int32)
    for length in range(KEY_BYTES, 0, -1):
        group = by_length.get(length, [])
        text = b"".join(group).decode("latin-1" if reads_bytes else "utf-8")
        units = np.frombuffer(text.encode("utf-32-le"), "<u4").reshape(-1, length)
        owners = np.concatenate([owners, len(keys) + np.arange(len(group))])
        symbols = np.concatenate([symbols, letters[units]])
        keys += group
        if length > 1:
            ranks = merges.ranks.get_on_host(symbols[:, :-1], symbols[:, 1:])
            alive = ranks.min(axis=1) != NO_MERGE
            owners, symbols, ranks = owners[alive], symbols[alive], ranks[alive]
            at = ranks.argmin(axis=1)
            symbols = np.where(np.arange(length - 1) < at[:, None], symbols[:, :-1], symbols[:, 1:])
            symbols[np.arange(len(at)), at] = merges.results[ranks.min(axis=1)]
    merged = zip(owners.tolist(), symbols[:, 0].tolist(), strict=True)
    return {keys[owner]: token_id for owner, token_id in merged if token_id >= 0}


def _joinable_pairs(merges: np.ndarray, symbols: np.ndarray, id_count: int) -> np.ndarray:
    """Mark each pair of starting symbols that meets at the seam of some merge."""
    lefts, rights, results = merges.T

    def outer_symbol(parts: np.ndarray) -> np.ndarray | None:
        outer = np.arange(id_count)
        outer[results] = parts
        for _ in range(id_count.bit_length()):
            outer = outer[outer]
        consistent = (outer[results] == outer[parts]).all() and (outer[symbols] == symbols).all()
        return outer if consistent else None

    firsts, lasts = outer_symbol(lefts), outer_symbol(rights)
    if firsts is None or lasts is None:  # A token can be made from different symbols: never cut.
        return np.ones(1 << PAIR_BITS, bool)
    may_join = np.zeros(1 << PAIR_BITS, bool)
    may_join[pair_hash(lasts[lefts], firsts[rights])] = True
    return may_join
