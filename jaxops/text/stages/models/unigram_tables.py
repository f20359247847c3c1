"""Building a Unigram model's tables from its scored vocabulary."""

import reprlib

import numpy as np

from jaxops.text.load.spec import Spec
from jaxops.text.stages.models.unigram import MAX_TOKEN_BYTES, SIZE_BITS, Unigram
from jaxops.text.stages.models.vocab import MAX_ID, Model, check_sizes, fallback_ids
from jaxops.text.stages.models.whole_pieces import KEY_BYTES, WholePieces
from jaxops.text.tables.byte_alphabet import ALPHABET
from jaxops.text.tables.character_table import CODE_POINTS, CharacterTable
from jaxops.text.tables.trie import NO_VALUE, ROOT, Trie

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
