"""Unigram: the split of each piece whose tokens cost least in sum, found by Viterbi's algorithm."""

import functools
import reprlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core import utf8
from jaxops.text.core.arrays import on_cpu, once, put, take
from jaxops.text.core.scans import last_marked
from jaxops.text.core.stream import NO_TOKEN, Stream
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.models import float64
from jaxops.text.stages.models.distinct import each_distinct_once
from jaxops.text.stages.models.float64 import Bits
from jaxops.text.stages.models.pieces import KEY_BYTES, Bucket, Pieces, WholePieces
from jaxops.text.stages.models.vocab import MAX_ID, Model, check_sizes, fallback_ids
from jaxops.text.tables.byte_alphabet import ALPHABET
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.trie import DEAD, NO_VALUE, ROOT, Trie

# A choice of token is its id above its size in bytes. That of an unknown character has no size.
SIZE_BITS = 9
MAX_TOKEN_BYTES = (1 << SIZE_BITS) - 1


@struct
class Unigram:
    words: WholePieces
    labels: CharacterTable  # Each character's label in the trie; 0 if no token has it.
    trie: Trie  # Of the tokens spelled backwards. Every single label is a key.
    costs: Array  # uint32[nodes * 2]: the negated score of each key, as the halves of a float64
    fallback: Array | None  # int32[256]: the tokens that spell unknown text
    longest: int = static()  # The most characters in a token.
    unknown: int = static()
    no_entry: int = static()  # The id for text that is not even the unknown token's own spelling.

    def __call__(self, stream: Stream) -> Stream:
        pieces = Pieces(*stream.piece_edges())
        tokens = self.words.look_up(stream.data, pieces, stream.tokens)
        split = functools.partial(self._split, stream.data, self.labels.of_bytes(stream.data))
        rest, choices = pieces.lacking(tokens), jnp.zeros_like(tokens)
        if on_cpu():
            tokens, _ = each_distinct_once(stream.data, rest, (tokens, choices), split, split)
        else:
            buckets = Bucket(128, 16, split), Bucket(None, 128, split)
            tokens, _ = rest.side_by_side(buckets, (tokens, choices))
        if self.fallback is None:
            return stream.replace(tokens=jnp.where(tokens == self.no_entry, self.unknown, tokens))
        is_unknown = stream.is_text & (
            take(tokens, last_marked(tokens != NO_TOKEN)) == self.no_entry
        )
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
        """Tokenize one piece a lane. `choices` gets the best last token at each character's end."""
        tokens, choices = state
        stops = starts + lengths
        ring = 1 << (self.longest - 1).bit_length()

        def add_character(carry: tuple) -> tuple:
            step, at, cost, history, choices = carry
            label = jnp.where(at < stops, take(labels, at), 0)
            entry = label.astype(jnp.uint32), *cost
            history = tuple(
                put(rows, step & ring - 1, row) for rows, row in zip(history, entry, strict=True)
            )
            cost, node = self._best_ending(step, history, jnp.where(at < stops, ROOT, DEAD))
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
        history = (jnp.zeros((ring, *starts.shape), jnp.uint32),) * 3
        carry = jnp.int32(0), starts, Bits(zero, zero), history, choices
        choices = lax.while_loop(lambda c: (c[1] < stops).any(), add_character, carry)[-1]

        def step_back(carry: tuple) -> tuple:
            end, before_unknown, tokens = carry
            choice, active = take(choices, end - 1), end > starts
            token, start = choice >> SIZE_BITS, end - (choice & MAX_TOKEN_BYTES)
            is_unknown = (token == self.unknown) | (token == self.no_entry)
            fuses = active & is_unknown & before_unknown
            tokens = put(tokens, end, NO_TOKEN, where=fuses)
            tokens = put(tokens, start, jnp.where(fuses, self.no_entry, token), where=active)
            return jnp.where(active, start, end), is_unknown, tokens

        back = stops, jnp.zeros(starts.shape, bool), tokens
        return lax.while_loop(lambda c: (c[0] > starts).any(), step_back, back)[-1], choices

    def _best_ending(
        self, step: jax.Array, history: tuple[jax.Array, ...], roots: jax.Array
    ) -> tuple[Bits, jax.Array]:
        """The least cost up to character `step`, and the node of the last token on that path.

        `history` is a ring of each recent character's label and the least cost before it. Of equal
        paths the one with the longer last token wins, as in the reference.
        """

        def extend(carry: tuple) -> tuple:
            index, nodes, best, best_node = carry
            label, *before = (take(rows, index & len(rows) - 1) for rows in history)
            nodes = once(self.trie.step(nodes, label))
            own = Bits(take(self.costs, 2 * nodes), take(self.costs, 2 * nodes + 1))
            is_token, own = once((take(self.trie.values, nodes) != NO_VALUE, own))
            total = once(float64.add(Bits(*before), own))
            better = is_token & float64.at_most(total, best)
            return (
                index - 1,
                nodes,
                float64.where(better, total, best),
                jnp.where(better, nodes, best_node),
            )

        def can_extend(carry: tuple) -> jax.Array:
            return (carry[0] >= 0) & (carry[1].max() != DEAD)

        worst = jnp.full(roots.shape, 0x7FF00000, jnp.uint32)
        return lax.while_loop(can_extend, extend, (step, roots, Bits(worst, worst), roots))[2:]


_UNKNOWN_PENALTY = 10.0  # What an unknown character costs beyond the dearest token.
_NO_ENTRY = 2 * MAX_ID  # Past every id: the model also sees added tokens, which follow its own.


def load(spec: Spec, byte_level: bool) -> Model:
    tokens, costs = _read_entries(spec["vocab"])
    vocab = {token: token_id for token_id, token in enumerate(tokens)}  # Of equal tokens, the last.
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
    points = np.frombuffer("".join(keys).encode("utf-32-le"), "<u4")
    in_use = np.bincount(points, minlength=CODE_POINTS) > 0
    label_of = (in_use.cumsum() * in_use).astype(np.int32)
    labels, alphabet = label_of[points], int(label_of.max()) + 1

    # Reversing all the labels spells each token backwards. A token replaces an unknown character.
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

    words: dict[bytes, int] = {}
    for length in range(1, KEY_BYTES + 1):
        group = np.flatnonzero((lengths == length) & (sizes <= KEY_BYTES))
        spellings = labels[(lengths.cumsum() - lengths)[group] + np.arange(length)[:, None]]
        whole = group[_least_costs(trie, node_costs, spellings) == costs[ids[group]]]
        words |= dict(
            zip([encoded[key] for key in whole.tolist()], ids[whole].tolist(), strict=True)
        )

    stage = Unigram(
        WholePieces.build(words),
        CharacterTable.build(label_of),
        trie,
        costs=node_costs.astype(">f8").view(">u4").astype(np.uint32),
        fallback=fallback_ids(spec, vocab),
        longest=int(lengths.max()),
        unknown=unknown,
        no_entry=_NO_ENTRY,
    )
    shadowed = tuple((id_, token) for id_, token in enumerate(tokens) if vocab[token] != id_)
    return Model(stage, vocab, len(tokens), shadowed=shadowed)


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


def _least_costs(trie: Trie, node_costs: np.ndarray, spellings: np.ndarray) -> np.ndarray:
    """The cost of the best split of each word in labels[length, words]."""
    best = np.full((len(spellings) + 1, spellings.shape[1]), np.inf)
    best[0] = 0
    for end in range(1, len(best)):
        nodes: np.ndarray | int = ROOT
        for start in reversed(range(end)):
            nodes = trie.step_on_host(nodes, spellings[start])
            best[end] = np.minimum(best[end], best[start] + node_costs[nodes])
    return best[-1]
