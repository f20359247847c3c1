"""Byte-pair encoding: from single symbols, merge the pair of lowest rank until none is left.

Two shortcuts avoid most merging. Pieces are *cut* between symbols that no merge can ever join, and
pieces that are known to merge into one token are looked up. `bpe_merges.py` and, on an
accelerator, `bpe_rounds.py` do the rest.
"""

import functools
import itertools
import operator
import reprlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core import utf8
from jaxops.text.core.arrays import (
    any_true,
    lane_count,
    materialize,
    neighbours,
    on_cpu,
    put,
    take,
)
from jaxops.text.core.keys import KEY_BYTES
from jaxops.text.core.native import run_if
from jaxops.text.core.scans import last_marked, running_counts
from jaxops.text.core.stream import GAP, NO_TOKEN, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.models.bpe_merges import (
    MAX_ONE_LEVEL_BYTES,
    NO_MERGE,
    Merges,
    Workspace,
    merge_in_parallel,
    merge_piece,
)
from jaxops.text.stages.models.bpe_rounds import merge_in_rounds
from jaxops.text.stages.models.pieces import (
    MAX_SERIAL_BYTES,
    Bucket,
    PieceLookup,
    Pieces,
    tokenize_deduplicated,
)
from jaxops.text.stages.models.vocab import Model, fallback_ids, read_vocab, unknown_id
from jaxops.text.tables import byte_alphabet
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.hash_table import HashTable

# Values for a byte at which no symbol starts.
_DROPPED = -1  # Its character is not in the vocabulary and there is no unknown token.
_INSIDE = -2  # It continues a symbol.

_PAIR_BITS = 18  # Bits in an index of the hashed `may_join` table. A collision only loses a cut.


def _pair_hash(left: Array, right: Array) -> Array:
    mixed = (left.astype(np.uint32) << 16 ^ right.astype(np.uint32)) * np.uint32(0x9E3779B1)
    return (mixed >> 32 - _PAIR_BITS).astype(np.int32)


class Symbols(NamedTuple):
    """The symbols that merging starts from."""

    at: Callable[[jax.Array], jax.Array]  # The id of the symbol that starts at each position.
    cuts: jax.Array  # bool[size]: where a piece can be split without changing its tokens
    at_every_byte: bool = False


@struct
class Alphabet:
    """Maps text to symbols in the general case: with affixes, unknown tokens or byte fallback."""

    # Ids by character, or by byte. With affixes there are four tables, indexed by
    # `is_first + 2 * is_last` for the position in the piece.
    ids: tuple[CharacterTable, ...]
    fallback: Array | None  # int32[256]: byte tokens, for characters that have no token
    may_join: Array  # bool, by `_pair_hash`: whether some merge can join two adjacent symbols
    reads_bytes: bool = static()
    unknown: int | None = static()
    fuse_unknown: bool = static()

    def read(self, stream: Stream) -> Symbols:
        symbols = self._symbols(stream)
        return Symbols(functools.partial(take, symbols), self._cuts(symbols))

    def _symbols(self, stream: Stream) -> jax.Array:
        """int32[size]: the id of the symbol that starts at each byte, `_INSIDE` or `_DROPPED`."""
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
            position = take(first, lead).astype(jnp.int32) + 2 * take(last, end).astype(jnp.int32)
            own = jax.lax.select_n(position, *(table.get(units) for table in self.ids))

        missing = own == _DROPPED
        if self.fallback is not None:
            substitute = take(self.fallback, stream.data.astype(jnp.int32))
        elif self.unknown is not None:
            fused = neighbours(missing, False)(-1) & ~first & self.fuse_unknown
            substitute = jnp.where(continues | fused, _INSIDE, self.unknown)
        else:
            substitute = own
        return materialize(jnp.where(missing, substitute, jnp.where(continues, _INSIDE, own)))

    def _cuts(self, symbols: jax.Array) -> jax.Array:
        """bool[size]: true at each symbol that no merge can join to the one before it."""
        reach = 1 if self.reads_bytes else 4
        symbol = neighbours(symbols, _DROPPED)
        previous = symbol(-reach)
        for k in range(reach - 1, 0, -1):
            previous = jnp.where(symbol(-k) == _INSIDE, previous, symbol(-k))
        may_join = take(self.may_join, _pair_hash(previous, symbols))
        return materialize((symbols >= 0) & (previous >= 0) & ~may_join)


@struct
class ByteAlphabet:
    """The usual case for byte-level BPE, where a symbol depends only on its byte."""

    ids: Array  # int32[256]
    cuts: Array  # int32[256 * 256]: 1 to cut between two bytes. A CPU gathers bools slowly.
    has_every_byte: bool = static(default=False)

    @classmethod
    def build(cls, ids: np.ndarray, may_join: np.ndarray) -> "ByteAlphabet":
        left, right = ids[:, None], ids[None]
        cuts = (left >= 0) & (right >= 0) & ~may_join[_pair_hash(left, right)]
        return cls(ids, cuts.astype(np.int32).ravel(), bool(ids.min() >= 0))

    def read(self, stream: Stream) -> Symbols:
        def symbol_at(positions: jax.Array) -> jax.Array:
            return take(self.ids, take(stream.data, positions).astype(jnp.int32))

        byte = neighbours(stream.data, GAP)
        cuts = take(self.cuts, byte(-1).astype(jnp.int32) << 8 | byte(0).astype(jnp.int32))
        return Symbols(
            symbol_at, materialize(cuts != 0) if on_cpu() else cuts != 0, self.has_every_byte
        )


# An accelerator's first batch has a lane for every this many bytes. Prose and code need fewer.
_BYTES_PER_LANE = 24
# `longest` and `bytes_per_lane` of the buckets for the pieces that it leaves. Each merge costs
# every lane time in proportion to `longest`. Even longer pieces are merged serially.
_BUCKETS = (KEY_BYTES, 48), (256, 1024)


@struct
class Bpe:
    alphabet: Alphabet | ByteAlphabet
    merges: Merges
    lookup: PieceLookup
    # If true, `lookup` has the whole vocabulary and applies to uncut pieces. If false, it has only
    # the tokens that merging would produce anyway, so it also applies to cut pieces.
    ignore_merges: bool = static()
    has_affixes: bool = static()  # If true, pieces with equal bytes can have different tokens.

    def __call__(self, stream: Stream) -> Stream:
        symbols, tokens = self.alphabet.read(stream), stream.tokens
        pieces = Pieces(*stream.split_at(symbols.cuts).piece_edges())
        if self.ignore_merges:
            uncut = Pieces(*stream.piece_edges())
            tokens = self.lookup.apply(stream.data, uncut, tokens)
            is_unresolved = take(tokens, last_marked(uncut.first)) == NO_TOKEN
            pieces = pieces._replace(first=pieces.first & is_unresolved)
        else:
            tokens = self.lookup.apply(stream.data, pieces, tokens)
        merge_all = self._merge_on_cpu if on_cpu() else self._merge_on_accelerator
        tokens = merge_all(stream, symbols, pieces.without_tokens(tokens), tokens)
        return stream.replace(tokens=tokens)

    def _merge_on_cpu(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, tokens: jax.Array
    ) -> jax.Array:
        """Merge ordinary pieces with a small queue, and very long ones in a pass of their own."""
        is_small = stream.size <= MAX_SERIAL_BYTES
        longest = stream.width if is_small else min(stream.width, MAX_ONE_LEVEL_BYTES)

        def merge_if_short(start: jax.Array, length: jax.Array, state: tuple) -> tuple:
            tokens, (workspace, any_long) = state
            is_long = length > longest
            length = jnp.where(is_long, 0, length)
            tokens, workspace = merge_piece(
                self.merges, symbols.at, start, length, (tokens, workspace)
            )
            return tokens, (workspace, any_long | is_long)

        def merge_short(starts: jax.Array, lengths: jax.Array, state: tuple) -> tuple:
            merge = functools.partial(merge_in_parallel, self.merges, symbols.at, KEY_BYTES)
            return merge(starts, lengths, state[0]), state[1]

        state = tokens, (Workspace.for_pieces_of(longest), jnp.bool_(False))
        tokens, (_, any_long) = tokenize_deduplicated(
            stream.data, pieces, state, merge_if_short, merge_short, not self.has_affixes
        )
        if longest == stream.width:
            return tokens
        merge_long = functools.partial(self._merge_long, stream, symbols, pieces, longest)
        return run_if(any_long, merge_long, tokens)

    def _merge_on_accelerator(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, tokens: jax.Array
    ) -> jax.Array:
        """One batch merges the short pieces of ordinary text, with no wait for the host."""
        merge = functools.partial(merge_in_rounds, self.merges, symbols.at, symbols.at_every_byte)
        lengths = pieces.short_lengths()
        is_short = (lengths > 0) & (lengths <= KEY_BYTES)
        numbers, long_numbers = running_counts(is_short, lengths > KEY_BYTES)
        lanes = lane_count(stream.size, bytes_per_lane=_BYTES_PER_LANE)
        unused = jnp.full(lanes, stream.size - 1, jnp.int32)  # That is a gap, whose length is 0.
        starts = put(unused, numbers - 1, stream.positions(), where=is_short)
        tokens = merge(KEY_BYTES, starts, take(lengths, starts).astype(jnp.int32), tokens)

        def merge_the_rest(tokens: jax.Array) -> jax.Array:
            rest = pieces.without_tokens(tokens)
            buckets = [
                Bucket(size, per_lane, functools.partial(merge, size))
                for size, per_lane in _BUCKETS
            ]
            longest = _BUCKETS[-1][0]
            long = pieces._replace(first=rest.lengths() > longest)
            merge_long = functools.partial(self._merge_long, stream, symbols, long, longest)
            return run_if(any_true(long.first), merge_long, rest.in_parallel(buckets, tokens))

        return run_if((numbers[-1] > lanes) | (long_numbers[-1] > 0), merge_the_rest, tokens)

    def _merge_long(
        self, stream: Stream, symbols: Symbols, pieces: Pieces, longest_done: int, tokens: jax.Array
    ) -> jax.Array:
        """Merge the pieces of more than `longest_done` bytes."""

        def merge_if_long(start: jax.Array, length: jax.Array, state: tuple) -> tuple:
            length = jnp.where(length > longest_done, length, 0)
            return merge_piece(self.merges, symbols.at, start, length, state)

        return pieces.serially(merge_if_long, (tokens, Workspace.for_pieces_of(stream.width)))[0]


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
    characters = CharacterTable.build(ids, marker=_DROPPED)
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
        tables = tuple(CharacterTable.build(table, marker=_DROPPED) for table in symbol_ids)
        alphabet = Alphabet(tables, fallback, may_join, reads_bytes, unknown, fuse_unknown)
    lookup = PieceLookup.build(words, ignore_merges)
    stage = Bpe(alphabet, table, lookup, ignore_merges, has_affixes)
    return Model(stage, vocab, len(vocab), reads_bytes)


def _symbol_ids(vocab: dict[str, int], prefix: str, suffix: str, reads_bytes: bool) -> np.ndarray:
    """int32[256] or int32[CODE_POINTS]: the id of each byte or character with these affixes."""
    if reads_bytes:
        ids = [vocab.get(prefix + letter + suffix, _DROPPED) for letter in byte_alphabet.ALPHABET]
        return np.array(ids, np.int32)
    table = np.full(CODE_POINTS, _DROPPED, np.int32)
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
        return np.ones(1 << _PAIR_BITS, bool)
    may_join = np.zeros(1 << _PAIR_BITS, bool)
    may_join[_pair_hash(lasts[lefts], firsts[rights])] = True
    return may_join
