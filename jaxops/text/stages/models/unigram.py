"""Unigram: the split of each piece into tokens with the lowest total cost, by Viterbi's algorithm.

A token's cost is its negated score.
"""

import functools
import reprlib
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import materialize, on_cpu, put, take
from jaxops.text.core.keys import KEY_BYTES
from jaxops.text.core.scans import last_marked
from jaxops.text.core.stream import NO_TOKEN, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.models import float64
from jaxops.text.stages.models.float64 import Bits
from jaxops.text.stages.models.pieces import (
    Bucket,
    PieceLookup,
    Pieces,
    tokenize_deduplicated,
)
from jaxops.text.stages.models.vocab import MAX_ID, Model, check_sizes, fallback_ids
from jaxops.text.tables.byte_alphabet import ALPHABET
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.trie import DEAD, NO_VALUE, ROOT, Trie

# A *choice* of token is `id << SIZE_BITS | size in bytes`. In the trie, the size of an unknown
# character is 0, and is filled in from the text.
SIZE_BITS = 9
MAX_TOKEN_BYTES = (1 << SIZE_BITS) - 1
_UNKNOWN_PENALTY = 10.0  # How much more an unknown character costs than the costliest token.
_NO_ENTRY = 2 * MAX_ID  # A placeholder id for unknown text, above those of added tokens too.


@struct
class Unigram:
    lookup: PieceLookup
    labels: CharacterTable  # Each character's label in the trie; 0 if no token has it.
    trie: Trie  # From each token, spelled backwards, to its choice. Every single label is a key.
    costs: Array  # uint32[nodes * 2]: the cost of each key, as the halves of a float64
    fallback: Array | None  # int32[256]: byte tokens, for unknown text
    longest: int = static()  # The most characters in a token.
    unknown: int = static()

    def __call__(self, stream: Stream) -> Stream:
        pieces = Pieces(*stream.piece_edges())
        tokens = self.lookup.apply(stream.data, pieces, stream.tokens)
        split = functools.partial(self._split, stream.data, self.labels.of_bytes(stream.data))
        rest, choices = pieces.without_tokens(tokens), jnp.zeros_like(tokens)
        if on_cpu():
            tokens, _ = tokenize_deduplicated(stream.data, rest, (tokens, choices), split, split)
        else:
            buckets = Bucket(128, 16, split), Bucket(None, 128, split)
            tokens, _ = rest.in_parallel(buckets, (tokens, choices))
        if self.fallback is None:
            return stream.replace(tokens=jnp.where(tokens == _NO_ENTRY, self.unknown, tokens))
        is_unknown = stream.is_text & (take(tokens, last_marked(tokens != NO_TOKEN)) == _NO_ENTRY)
        spelled = take(self.fallback, stream.data.astype(jnp.int32))
        return stream.replace(tokens=jnp.where(is_unknown, spelled, tokens))

    def _split(
        self,
        data: jax.Array,
        labels: jax.Array,
        starts: jax.Array,
        lengths: jax.Array,
        state: tuple[jax.Array, jax.Array],
    ) -> tuple[jax.Array, jax.Array]:
        """Tokenize one piece in each lane. `state` is the tokens and the choices, both int32[size].

        A forward pass stores at each character's last byte the last token of the best path that
        ends there. A backward pass follows those choices, and fuses adjacent unknown tokens.
        """
        tokens, choices = state
        stops = starts + lengths
        ring_size = 1 << (self.longest - 1).bit_length()

        def add_character(carry: tuple) -> tuple:
            step, at, cost, history, choices = carry
            label = jnp.where(at < stops, take(labels, at), 0)
            entry = label.astype(jnp.uint32), *cost
            history = tuple(
                put(rows, step & ring_size - 1, row)
                for rows, row in zip(history, entry, strict=True)
            )
            cost, node = self._best_path_to(step, history, jnp.where(at < stops, ROOT, DEAD))
            choice, size = take(self.trie.values, node), utf8.character_size(take(data, at))
            choice = jnp.where(choice & MAX_TOKEN_BYTES == 0, choice | size, choice)
            return (
                step + 1,
                at + size,
                cost,
                history,
                put(choices, at + size - 1, choice, at < stops),
            )

        zero = jnp.zeros(starts.shape, jnp.uint32)
        history = (jnp.zeros((ring_size, *starts.shape), jnp.uint32),) * 3
        carry = jnp.int32(0), starts, Bits(zero, zero), history, choices
        choices = lax.while_loop(lambda c: (c[1] < stops).any(), add_character, carry)[-1]

        def step_back(carry: tuple) -> tuple:
            end, before_unknown, tokens = carry
            choice, active = take(choices, end - 1), end > starts
            token, start = choice >> SIZE_BITS, end - (choice & MAX_TOKEN_BYTES)
            is_unknown = (token == self.unknown) | (token == _NO_ENTRY)
            fuses = active & is_unknown & before_unknown
            tokens = put(tokens, end, NO_TOKEN, where=fuses)
            tokens = put(tokens, start, jnp.where(fuses, _NO_ENTRY, token), where=active)
            return jnp.where(active, start, end), is_unknown, tokens

        back = stops, jnp.zeros(starts.shape, bool), tokens
        return lax.while_loop(lambda c: (c[0] > starts).any(), step_back, back)[-1], choices

    def _best_path_to(
        self, step: jax.Array, history: tuple[jax.Array, ...], roots: jax.Array
    ) -> tuple[Bits, jax.Array]:
        """The lowest cost up to character `step`, and the trie node of that path's last token.

        It walks the trie backwards from that character, and so meets every token that ends there.
        `history` has three uint32[ring_size, lanes] ring buffers: each recent character's label,
        and both halves of the lowest cost before it. A tie goes to the longer token, as in
        `tokenizers`.
        """

        def extend(carry: tuple) -> tuple:
            index, nodes, best, best_node = carry
            label, *before = (take(rows, index & len(rows) - 1) for rows in history)
            nodes = materialize(self.trie.step(nodes, label))
            token_cost = Bits(take(self.costs, 2 * nodes), take(self.costs, 2 * nodes + 1))
            is_token, token_cost = materialize(
                (take(self.trie.values, nodes) != NO_VALUE, token_cost)
            )
            total = materialize(float64.add(Bits(*before), token_cost))
            better = is_token & float64.at_most(total, best)
            return (
                index - 1,
                nodes,
                float64.where(better, total, best),
                jnp.where(better, nodes, best_node),
            )

        def can_extend(carry: tuple) -> jax.Array:
            return (carry[0] >= 0) & (carry[1].max() != DEAD)

        infinity = jnp.full(roots.shape, 0x7FF00000, jnp.uint32)
        return lax.while_loop(can_extend, extend, (step, roots, Bits(infinity, infinity), roots))[
            2:
        ]


def load(spec: Spec, byte_level: bool) -> Model:
    tokens, costs = _read_entries(spec["vocab"])
    vocab = {
        token: token_id for token_id, token in enumerate(tokens)
    }  # A duplicate's last id wins.
    if spec["unk_id"].value is not None:
        unknown = spec.count("unk_id", len(tokens) - 1)
    elif byte_level and all(letter in vocab for letter in ALPHABET):
        unknown = _NO_ENTRY
    else:
        spec["unk_id"].refuse("is needed, since the vocabulary does not cover all text")

    keys = [token for token in vocab if token]
    ids = np.array([vocab[token] for token in keys], np.int64)
    encoded = [token.encode() for token in keys]
    lengths, sizes = np.fromiter(map(len, keys), np.int64), np.fromiter(map(len, encoded), np.int64)
    if not keys or sizes.max() > MAX_TOKEN_BYTES:
        spec["vocab"].refuse(f"expected tokens of 1 to {MAX_TOKEN_BYTES} bytes")
    label_of, labels = label_characters(keys)
    alphabet = int(label_of.max()) + 1

    # Each single label comes first, as an unknown character, so that a real token overrides it.
    # Reversing all the labels spells each token backwards.
    trie = Trie.build(
        np.concatenate([np.arange(alphabet), labels[::-1]]),
        np.concatenate([np.ones(alphabet, np.int64), lengths[::-1]]),
        np.concatenate(
            [np.full(alphabet, _NO_ENTRY << SIZE_BITS), (ids << SIZE_BITS | sizes)[::-1]]
        ),
        alphabet,
    )
    costs = np.append(costs, costs.max() + _UNKNOWN_PENALTY)
    node_ids = np.minimum(trie.values >> SIZE_BITS, len(tokens))
    node_costs = np.where(trie.values == NO_VALUE, np.inf, costs[node_ids])

    words: dict[bytes, int] = {}  # The short tokens whose best split is the token itself.
    for length in range(1, KEY_BYTES + 1):
        group = np.flatnonzero((lengths == length) & (sizes <= KEY_BYTES))
        spellings = labels[(lengths.cumsum() - lengths)[group] + np.arange(length)[:, None]]
        whole = group[_lowest_costs(trie, node_costs, spellings) == costs[ids[group]]]
        words |= dict(
            zip([encoded[key] for key in whole.tolist()], ids[whole].tolist(), strict=True)
        )

    stage = Unigram(
        PieceLookup.build(words),
        CharacterTable.build(label_of),
        trie,
        costs=node_costs.astype(">f8").view(">u4").astype(np.uint32),
        fallback=fallback_ids(spec, vocab),
        longest=int(lengths.max()),
        unknown=unknown,
    )
    shadowed = tuple((id_, token) for id_, token in enumerate(tokens) if vocab[token] != id_)
    return Model(stage, vocab, len(tokens), shadowed=shadowed)


def label_characters(tokens: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """Number the characters in use from 1: each code point's label, and all the tokens' labels."""
    points = np.frombuffer("".join(tokens).encode("utf-32-le"), "<u4")
    in_use = np.bincount(points, minlength=CODE_POINTS) > 0
    label_of = (in_use.cumsum() * in_use).astype(np.int32)
    return label_of, label_of[points]


def _read_entries(spec: Spec) -> tuple[list[str], np.ndarray]:
    """The tokens, and their negated scores."""
    tokens, costs = [], []
    for index, entry in enumerate(spec.expect(list)):
        match entry:
            case [str(token), float(score) | int(score)] if score == 0 or -1e100 < score < -1e-100:
                tokens.append(token)
                costs.append(abs(score))
            case _:
                Spec(entry, f"{spec.path}[{index}]").refuse(
                    f"expected a token and a log-probability <= 0, found {reprlib.repr(entry)}"
                )
    if not tokens:
        spec.refuse("is empty")
    check_sizes(spec, tokens)
    return tokens, np.array(costs, np.float64)


def _lowest_costs(trie: Trie, node_costs: np.ndarray, spellings: np.ndarray) -> np.ndarray:
    """float64[words]: the cost of each word's best split. `spellings` is [length, words]."""
    best = np.full((len(spellings) + 1, spellings.shape[1]), np.inf)
    best[0] = 0
    for end in range(1, len(best)):
        nodes: np.ndarray | int = ROOT
        for start in reversed(range(end)):
            nodes = trie.step_numpy(nodes, spellings[start])
            best[end] = np.minimum(best[end], best[start] + node_costs[nodes])
    return best[-1]
