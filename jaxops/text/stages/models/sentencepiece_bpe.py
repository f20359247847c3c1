"""BPE as `sentencepiece` defines it, on the stage of `bpe.py`.

There is no list of merges. Any two neighbours merge if together they spell a piece, the highest
score first and then the leftmost. An *unused* piece takes part, but is split again at the end.
"""

from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np

from jaxops.text.core.arrays import take
from jaxops.text.core.scans import last_marked
from jaxops.text.core.stream import NO_TOKEN, Stage, Stream
from jaxops.text.core.struct import Array, struct
from jaxops.text.stages.models import bpe_loading
from jaxops.text.stages.models.bpe_merges import NO_MERGE

_MAX_UNUSED_CHARACTERS = 100  # In one piece. `sentencepiece` stops splitting at this depth.
_MAX_UNUSED_TOTAL = 1 << 20  # Characters in all of them, each of which costs a step in Python.


@struct
class Respell:
    """Replaces the tokens that may not be in the result by those that they stand for."""

    addresses: Array  # int32[ids]: where a token's entries start in `tokens`, or -1 to keep it
    tokens: Array  # int32: an entry for each byte of such a token, as in `Stream.tokens`

    def __call__(self, stream: Stream) -> Stream:
        starts = last_marked(stream.tokens != NO_TOKEN)
        addresses = take(self.addresses, take(stream.tokens, starts))
        new = take(self.tokens, addresses + stream.positions() - starts)
        return stream.replace(
            tokens=jnp.where(stream.is_text & (addresses >= 0), new, stream.tokens)
        )


def build(
    vocab: Mapping[str, int], scores: np.ndarray, unknown: int, unused: Collection[str]
) -> tuple[Stage, ...]:
    """`scores` is float32[ids]. A character that is no token becomes the id `unknown`."""
    # A character that is no piece can still be merged into one, so it needs an id until then.
    strays = sorted({*"".join(vocab)} - vocab.keys())
    symbols = {**vocab, **{stray: len(scores) + i for i, stray in enumerate(strays)}}
    if len(scores) + len(strays) >= NO_MERGE:
        raise ValueError(f"has more than {NO_MERGE} pieces and characters, which is the limit")

    # Scores are compared by their bits, so 0.0 comes before -0.0.
    bits = scores.view(np.int32).astype(np.int64)
    ranks = np.unique(np.where(bits < 0, bits & 0x7FFFFFFF, ~bits), return_inverse=True)[1]
    merges = bpe_loading.all_merges(symbols)
    stage = bpe_loading.of_characters(symbols, merges, ranks[merges[:, 2]], unknown)
    if not strays and not unused:
        return (stage,)

    if max(map(len, unused), default=0) > _MAX_UNUSED_CHARACTERS:
        raise ValueError(f"an unused piece has over {_MAX_UNUSED_CHARACTERS} characters")
    if sum(map(len, unused)) > _MAX_UNUSED_TOTAL:
        raise ValueError(f"the unused pieces have over {_MAX_UNUSED_TOTAL} characters in all")
    rank_of = dict(zip(vocab, ranks[list(vocab.values())].tolist(), strict=True))
    spelled: dict[str, list[int]] = {}

    def entries(piece: str) -> list[int]:
        return spelled.get(piece) or [symbols[piece]] + [NO_TOKEN] * (len(piece.encode()) - 1)

    addresses, tokens = np.full(len(scores) + len(strays), -1, np.int32), [NO_TOKEN]
    for piece in sorted([*strays, *unused], key=len):
        if len(piece) == 1:
            spelled[piece] = [unknown, *entries(piece)[1:]]
        elif halves := _last_merge(piece, rank_of):
            spelled[piece] = entries(halves[0]) + entries(halves[1])
        else:
            continue
        addresses[symbols[piece]] = len(tokens)
        tokens += spelled[piece]
    return stage, Respell(addresses, np.array(tokens, np.int32))


def _last_merge(piece: str, ranks: Mapping[str, int]) -> list[str] | None:
    """The two symbols that merge into `piece`, or None if merging never makes it.

    They are the same in any text: if `piece` forms, no merge has crossed its ends.
    """
    parts = list(piece)

    def rank_at(at: int) -> int:
        return ranks.get(parts[at] + parts[at + 1], NO_MERGE)

    pairs = list(map(rank_at, range(len(parts) - 1)))
    while len(parts) > 2:
        if (lowest := min(pairs)) == NO_MERGE:
            return None
        at = pairs.index(lowest)
        parts[at] += parts.pop(at + 1)
        del pairs[at]
        for changed in range(max(at - 1, 0), min(at + 1, len(pairs))):
            pairs[changed] = rank_at(changed)
    return parts
