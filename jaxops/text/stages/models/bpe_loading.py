"""Reading a BPE model's vocabulary and merges, and building the tables of `bpe.py` from them."""

import itertools
import operator
import reprlib

import numpy as np

from jaxops.text.core.keys import KEY_BYTES
from jaxops.text.load.spec import Spec
from jaxops.text.stages.models.bpe import DROPPED, PAIR_BITS, Alphabet, Bpe, ByteAlphabet, pair_hash
from jaxops.text.stages.models.bpe_merges import NO_MERGE, Merges
from jaxops.text.stages.models.pieces import PieceLookup
from jaxops.text.stages.models.vocab import Model, fallback_ids, read_vocab, unknown_id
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
    listed = [] if spec["control"].value is None else list(spec["control"])
    control = frozenset(token.expect(str) for token in listed)
    ordinary = {token: id_ for token, id_ in vocab.items() if token not in control}
    if not ordinary:
        spec["vocab"].refuse("has only control tokens")
    merges = all_merges(ordinary)
    model = _build(spec, ordinary, merges, merges[:, 2], byte_level)
    return model._replace(vocab=vocab, size=len(vocab), control=control)


def all_merges(vocab: dict[str, int]) -> np.ndarray:
    """int64[merges, 3]: the ids of every two tokens that spell a third, and of that third."""
    triples = [
        (vocab[token[:cut]], vocab[token[cut:]], token_id)
        for token, token_id in vocab.items()
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    return np.array(triples, np.int64).reshape(-1, 3)


def of_characters(
    vocab: dict[str, int], merges: np.ndarray, ranks: np.ndarray, unknown: int
) -> Bpe:
    """BPE with no options, in which each character that is not in `vocab` becomes `unknown`."""
    table, ids = Merges.build(merges, ranks), _symbol_ids(vocab, "", "", reads_bytes=False)
    words = {token.encode(): token_id for token, token_id in vocab.items()}
    lookup = PieceLookup.build(_single_token_words(words, ids, table, reads_bytes=False))
    may_join = _joinable_pairs(merges, ids[ids >= 0], max(vocab.values()) + 1)
    characters = CharacterTable.build(ids, marker=DROPPED)
    alphabet = Alphabet((characters,), None, may_join, False, unknown, fuse_unknown=False)
    return Bpe(alphabet, table, lookup, ignore_merges=False, has_affixes=False)


def _read_merges(spec: Spec, vocab: dict[str, int], prefix: str) -> np.ndarray:
    """int64[merges, 3]: the ids of the two parts, and of the result."""
    entries = spec.expect(list)
    if len(entries) >= NO_MERGE:
        spec.refuse(f"has {len(entries)} merges; the limit is {NO_MERGE - 1}")
    if not prefix and (plain := _read_merges_quickly(entries, vocab)) is not None:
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


def _read_merges_quickly(entries: list, vocab: dict[str, int]) -> np.ndarray | None:
    """`_read_merges` without a Python loop, or None if any entry is unusual or invalid."""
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
    by_position = [(prefix, ""), ("", ""), (prefix, suffix), ("", suffix)]
    has_affixes = bool(prefix or suffix)
    affixes = by_position if has_affixes else [("", "")]
    symbol_ids = [_symbol_ids(vocab, *pair, reads_bytes) for pair in affixes]
    is_complete = fallback is not None or all(table.min() >= 0 for table in symbol_ids)
    has_unknown = spec["unk_token"].value is not None and not is_complete
    unknown = unknown_id(spec, vocab) if has_unknown else None

    # If a pair is listed twice, the later merge wins.
    _, from_end = np.unique((merges[:, 0] << 32 | merges[:, 1])[::-1], return_index=True)
    merges, ranks = merges[::-1][from_end], ranks[::-1][from_end]
    table = Merges.build(merges, ranks)

    spell = byte_alphabet.to_bytes if reads_bytes else str.encode
    words = {key: token_id for token, token_id in vocab.items() if (key := spell(token))}
    ignore_merges = spec.get("ignore_merges", bool, False)
    if not ignore_merges:  # With affixes, what a piece becomes depends on where it was cut.
        words = {} if has_affixes else _single_token_words(words, symbol_ids[0], table, reads_bytes)
    substitutes = [np.array([unknown or 0] * has_unknown, int), fallback]
    symbols = np.concatenate([ids[ids >= 0] for ids in symbol_ids + substitutes if ids is not None])
    may_join = _joinable_pairs(merges, symbols, max(vocab.values()) + 1)
    fuse_unknown = spec.get("fuse_unk", bool, False)
    alphabet: Alphabet | ByteAlphabet
    if reads_bytes and not has_affixes and not has_unknown:
        alphabet = ByteAlphabet.build(symbol_ids[0], may_join)
    else:
        tables = tuple(CharacterTable.build(table, marker=DROPPED) for table in symbol_ids)
        alphabet = Alphabet(tables, fallback, may_join, reads_bytes, unknown, fuse_unknown)
    lookup = PieceLookup.build(words, ignore_merges)
    stage = Bpe(alphabet, table, lookup, ignore_merges, has_affixes)
    return Model(stage, vocab, len(vocab), reads_bytes)


def _symbol_ids(vocab: dict[str, int], prefix: str, suffix: str, reads_bytes: bool) -> np.ndarray:
    """int32[256] or int32[CODE_POINTS]: the id of each byte or character with these affixes."""
    if reads_bytes:
        ids = [vocab.get(prefix + letter + suffix, DROPPED) for letter in byte_alphabet.ALPHABET]
        return np.array(ids, np.int32)
    table = np.full(CODE_POINTS, DROPPED, np.int32)
    size = len(prefix) + 1 + len(suffix)
    for token, token_id in vocab.items():
        if len(token) == size and token.startswith(prefix) and token.endswith(suffix):
            table[ord(token[len(prefix)])] = token_id
    return table


def _single_token_words(
    words: dict[bytes, int], symbol_ids: np.ndarray, merges: Merges, reads_bytes: bool
) -> dict[bytes, int]:
    """The words of up to `KEY_BYTES` that merge into a single token, and that token's id.

    Not every token of a vocabulary does, so this runs BPE on them all, in NumPy.
    """
    by_length: dict[int, list[bytes]] = {}
    for word in words:
        if len(word) <= KEY_BYTES:
            by_length.setdefault(len(word if reads_bytes else word.decode()), []).append(word)

    # `symbols` is [words, length]. Each pass makes one merge in every word, drops the words that
    # have none, and is then joined by the words that start out one symbol shorter.
    keys: list[bytes] = []
    owners, symbols = np.zeros(0, np.int64), np.zeros((0, KEY_BYTES), np.int32)
    for length in range(KEY_BYTES, 0, -1):
        group = by_length.get(length, [])
        text = b"".join(group).decode("latin-1" if reads_bytes else "utf-8")
        units = np.frombuffer(text.encode("utf-32-le"), "<u4").reshape(-1, length)
        owners = np.concatenate([owners, len(keys) + np.arange(len(group))])
        symbols = np.concatenate([symbols, symbol_ids[units]])
        keys += group
        if length > 1:
            ranks = merges.ranks.get_numpy(symbols[:, :-1], symbols[:, 1:])
            alive = ranks.min(axis=1) != NO_MERGE
            owners, symbols, ranks = owners[alive], symbols[alive], ranks[alive]
            rows, at = np.arange(len(ranks)), ranks.argmin(axis=1)
            if isinstance(merges.results, HashTable):
                results = merges.results.get_numpy(symbols[rows, at], symbols[rows, at + 1])
            else:
                results = np.asarray(merges.results)[ranks[rows, at]]
            symbols = np.where(np.arange(length - 1) < at[:, None], symbols[:, :-1], symbols[:, 1:])
            symbols[rows, at] = results
    merged = zip(owners.tolist(), symbols[:, 0].tolist(), strict=True)
    return {keys[owner]: token_id for owner, token_id in merged if token_id >= 0}


def _joinable_pairs(merges: np.ndarray, symbols: np.ndarray, id_count: int) -> np.ndarray:
    """The `may_join` table: which adjacent starting symbols can end up in one token.

    A merge joins the last symbol of its left token to the first symbol of its right token.
    """
    lefts, rights, results = merges.T

    def outer_symbol(parts: np.ndarray) -> np.ndarray | None:
        """Each token's first or last symbol, by pointer doubling. None if it is ambiguous."""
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
