"""Byte-pair encoding: from single symbols, merge the pair of lowest rank until none is left."""

import functools
import itertools
import operator
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core import utf8
from jaxops.text.core.arrays import any_true, neighbours, on_cpu, once, take
from jaxops.text.core.native import run_if
from jaxops.text.core.scans import last_marked
from jaxops.text.core.stream import GAP, NO_TOKEN, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.models.bpe_merges import (
    FLAT_BYTES,
    NO_MERGE,
    Merges,
    Workspace,
    merge_piece,
    merge_side_by_side,
)
from jaxops.text.stages.models.distinct import SMALL_STREAM, each_distinct_once
from jaxops.text.stages.models.pieces import KEY_BYTES, Bucket, Pieces, WholePieces
from jaxops.text.stages.models.vocab import Model, fallback_ids, read_vocab, unknown_id
from jaxops.text.tables import byte_alphabet
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.hash_table import HashTable

# What a byte has in place of a symbol.
DROPPED = -1  # Its character is not in the vocabulary and has no stand-in.
INSIDE = -2  # It continues a symbol.

PAIR_BITS = 18  # The table of pairs that a merge may span is hashed; a collision only loses a cut.


def pair_hash(left: Any, right: Any) -> Any:
    mixed = (left.astype(np.uint32) << 16 ^ right.astype(np.uint32)) * np.uint32(0x9E3779B1)
    return (mixed >> 32 - PAIR_BITS).astype(np.int32)


class Symbols(NamedTuple):
    at: Callable[[jax.Array], jax.Array]  # From positions of text to the symbols that begin there.
    cuts: jax.Array  # bool[size]: where cutting a piece changes nothing but the work


@struct
class Alphabet:
    # Ids by character, or by byte. With affixes: in the middle, first, last, and alone in a piece.
    ids: tuple[CharacterTable, ...]
    fallback: Array | None  # int32[256]: the tokens that spell a character that has none
    may_join: Array  # bool, by `pair_hash`: whether some merge can span two symbols
    reads_bytes: bool = static()
    unknown: int | None = static()
    fuse_unknown: bool = static()

    def read(self, stream: Stream) -> Symbols:
        symbols = self._symbols(stream)
        return Symbols(functools.partial(take, symbols), self._cuts(symbols))

    def _symbols(self, stream: Stream) -> jax.Array:
        first, last = stream.piece_edges()
        if self.reads_bytes:
            units, continues = stream.data.astype(jnp.int32), jnp.zeros_like(first)
        else:
            units, continues = utf8.code_points(stream.data), utf8.is_continuation(stream.data)
        own = self.ids[0].get(units)
        if len(self.ids) > 1:
            lead = last_marked(~continues)
            size = 1 if self.reads_bytes else utf8.character_size(take(stream.data, lead))
            end = lead + size - 1
            place = take(first, lead).astype(jnp.int32) + 2 * take(last, end).astype(jnp.int32)
            own = jax.lax.select_n(place, *(table.get(units) for table in self.ids))

        missing = own == DROPPED
        if self.fallback is not None:
            stand_in = take(self.fallback, stream.data.astype(jnp.int32))
        elif self.unknown is not None:
            fused = neighbours(missing, False)(-1) & ~first & self.fuse_unknown
            stand_in = jnp.where(continues | fused, INSIDE, self.unknown)
        else:
            stand_in = own
        return once(jnp.where(missing, stand_in, jnp.where(continues, INSIDE, own)))

    def _cuts(self, symbols: jax.Array) -> jax.Array:
        reach = 1 if self.reads_bytes else 4
        symbol = neighbours(symbols, DROPPED)
        previous = symbol(-reach)
        for k in range(reach - 1, 0, -1):
            previous = jnp.where(symbol(-k) == INSIDE, previous, symbol(-k))
        may_join = take(self.may_join, pair_hash(previous, symbols))
        return once((symbols >= 0) & (previous >= 0) & ~may_join)


@struct
class ByteAlphabet:
    """The usual case, which needs no array of symbols: a byte alone says what its symbol is."""

    ids: Array  # int32[256]
    cuts: Array  # int32[256 * 256], by two bytes: 1 or 0. A CPU gathers no booleans in parallel.

    @classmethod
    def build(cls, ids: np.ndarray, may_join: np.ndarray) -> "ByteAlphabet":
        left, right = ids[:, None], ids[None]
        cuts = (left >= 0) & (right >= 0) & ~may_join[pair_hash(left, right)]
        return cls(ids, cuts.astype(np.int32).ravel())

    def read(self, stream: Stream) -> Symbols:
        def symbol_at(positions: jax.Array) -> jax.Array:
            return take(self.ids, take(stream.data, positions).astype(jnp.int32))

        byte = neighbours(stream.data, GAP)
        cuts = take(self.cuts, byte(-1).astype(jnp.int32) << 8 | byte(0).astype(jnp.int32))
        return Symbols(symbol_at, once(cuts.astype(bool)))


# The longest piece in each of an accelerator's buckets, and the bytes of text that get one lane of
# it. A merge costs every lane the bucket's length. Past the last, each merge is a round of its own.
_BUCKETS = (4, 16), (16, 32), (256, 1024)


@struct
class Bpe:
    alphabet: Alphabet | ByteAlphabet
    merges: Merges
    words: WholePieces
    # If so, `words` is the whole vocabulary and is asked about the pieces as they come. If not, it
    # is the tokens that merging reproduces, and so it can be asked about cut pieces too.
    ignore_merges: bool = static()
    has_affixes: bool = static()  # Then equal bytes need not be equal symbols.

    def __call__(self, stream: Stream) -> Stream:
        symbols, tokens = self.alphabet.read(stream), stream.tokens
        pieces = Pieces(*stream.split_at(symbols.cuts).piece_edges())
        if self.ignore_merges:
            whole = Pieces(*stream.piece_edges())
            tokens = self.words.look_up(stream.data, whole, tokens)
            is_left = take(tokens, last_marked(whole.first)) == NO_TOKEN
            pieces = pieces._replace(first=pieces.first & is_left)
        else:
            tokens = self.words.look_up(stream.data, pieces, tokens)
        merge_all = self._one_by_one if on_cpu() else self._side_by_side
        return stream.replace(tokens=merge_all(stream, symbols, pieces.lacking(tokens), tokens))

    def _one_by_one(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, tokens: jax.Array
    ) -> jax.Array:
        longest = stream.width if stream.size <= SMALL_STREAM else min(stream.width, FLAT_BYTES)

        def merge_if_short(start: jax.Array, length: jax.Array, state: tuple) -> tuple:
            tokens, (space, any_long) = state
            is_long = length > longest
            length = jnp.where(is_long, 0, length)
            tokens, space = merge_piece(self.merges, symbols.at, start, length, (tokens, space))
            return tokens, (space, any_long | is_long)

        def merge_short(starts: jax.Array, lengths: jax.Array, state: tuple) -> tuple:
            merge = functools.partial(merge_side_by_side, self.merges, symbols.at, KEY_BYTES)
            return merge(starts, lengths, state[0]), state[1]

        state = tokens, (Workspace.for_pieces_of(longest), jnp.bool_(False))
        tokens, (_, any_long) = each_distinct_once(
            stream.data, pieces, state, merge_if_short, merge_short, not self.has_affixes
        )
        if longest == stream.width:
            return tokens
        merge_long = functools.partial(self._merge_long, stream, symbols, pieces, longest)
        return run_if(any_long, merge_long, tokens)

    def _side_by_side(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, tokens: jax.Array
    ) -> jax.Array:
        merge = functools.partial(merge_side_by_side, self.merges, symbols.at)
        buckets = [Bucket(size, share, functools.partial(merge, size)) for size, share in _BUCKETS]
        is_long = pieces.lengths() > _BUCKETS[-1][0]
        merge_long = functools.partial(
            self._merge_long, stream, symbols, pieces._replace(first=is_long), _BUCKETS[-1][0]
        )
        return run_if(any_true(is_long), merge_long, pieces.side_by_side(buckets, tokens))

    def _merge_long(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, done: int, tokens: jax.Array
    ) -> jax.Array:
        """Merge the pieces of more than `done` bytes."""

        def merge_if_long(start: jax.Array, length: jax.Array, state: tuple) -> tuple:
            length = jnp.where(length > done, length, 0)
            return merge_piece(self.merges, symbols.at, start, length, state)

        return pieces.one_by_one(merge_if_long, (tokens, Workspace.for_pieces_of(stream.width)))[0]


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
