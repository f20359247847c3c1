"""SentencePiece's character map, as a trie that is searched in the layout that the file has.

NFKC has over 200,000 keys, which share their suffixes. Listing them would take seconds.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core.arrays import take
from jaxops.text.core.struct import struct
from jaxops.text.stages.normalizers.precompiled import Darts
from jaxops.text.tables.trie import DEAD, NO_VALUE, ROOT, Trie

MAX_KEY_BYTES = 256
_MAX_NESTED_KEYS = 32  # Of the keys that match at one place, `sentencepiece` sees only so many.
_MAX_VISITS = 1 << 22  # Bounds the time to check a map. NFKC needs a hundredth of this.
_BLOCK = 256  # The children of a node are all in one aligned block of units.


@struct
class Charsmap(Trie):
    """Node `i + 1` is the file's unit `i`. Nodes have several parents, so `parents` has labels."""

    def step(self, nodes: jax.Array, labels: jax.Array) -> jax.Array:
        labels = labels.astype(jnp.int32)
        children = (take(self.bases, nodes) ^ labels) + ROOT
        return jnp.where(take(self.parents, children) == labels, children, DEAD)

    def first_bytes(self) -> np.ndarray:
        """bool[256, 256]: whether a key can match text that starts with these two bytes."""
        bases, labels, values = map(np.asarray, (self.bases, self.parents, self.values))
        byte = np.arange(256)
        firsts = (bases[ROOT] ^ byte) + ROOT
        firsts = np.where(labels[firsts] == byte, firsts, DEAD)[:, None]
        return (values[firsts] != NO_VALUE) | (labels[(bases[firsts] ^ byte) + ROOT] == byte)


def read(encoded: str, first_value: int) -> tuple[Charsmap, list[str]]:
    """The trie of a `precompiled_charsmap` and its replacements, numbered from `first_value`."""
    darts = Darts.parse(encoded)
    size = len(darts.units)
    reached = _reachable(darts)
    leaves = reached[darts.units[reached] & 256 != 0]
    inner = np.append(reached, 0)
    if (darts.bases[inner] >= size).any():
        raise ValueError("is corrupt: a node's children are outside the trie")
    if not (darts.units[darts.bases[inner]] & 0x800000FF).all():
        raise ValueError("is corrupt: a key has a null byte")
    starts, numbers = np.unique(darts.units[darts.bases[leaves]] & 0x7FFFFFFF, return_inverse=True)
    replacements = [darts.string_at(start) for start in starts.tolist()]
    if None in replacements:
        raise ValueError("is corrupt: a replacement is not UTF-8 text of under 1024 bytes")

    # One more block, with no labels, is where `DEAD` leads.
    nowhere = -(-size // _BLOCK) * _BLOCK
    bases = np.full(ROOT + nowhere + _BLOCK, nowhere, np.int32)
    labels, values = np.full_like(bases, -1), np.full_like(bases, NO_VALUE)
    bases[inner + ROOT] = darts.bases[inner]
    labels[reached + ROOT] = darts.labels[reached]
    values[leaves + ROOT] = first_value + numbers
    return Charsmap(bases, labels, values), [text or "" for text in replacements]


def _reachable(darts: Darts) -> np.ndarray:
    """The units below the root, after checking that every key is a few whole characters."""
    units = np.flatnonzero(darts.labels)
    parents = units ^ darts.labels[units]
    order = np.argsort(parents)
    units, parents = units[order], parents[order]

    # A breadth-first search. A path's state is its last unit, how many bytes its last character
    # still lacks, and how many keys it has passed.
    nodes = lacking = keys = np.zeros(1, np.int64)
    seen, visits = np.zeros(len(darts.units), bool), 0
    for _ in range(MAX_KEY_BYTES + 1):
        firsts = np.searchsorted(parents, darts.bases[nodes])
        counts = np.searchsorted(parents, darts.bases[nodes], side="right") - firsts
        if not counts.any():
            return np.flatnonzero(seen)
        if (visits := visits + int(counts.sum())) > _MAX_VISITS:
            raise ValueError(f"has more than {_MAX_VISITS} paths, which is the limit")
        nodes = units[
            np.repeat(firsts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        ]
        byte, is_key = darts.labels[nodes], darts.units[nodes] & 256 != 0
        lacking, keys = np.repeat(lacking, counts), np.repeat(keys, counts) + is_key
        is_misplaced = ((byte & 0xC0 == 0x80) != (lacking > 0)) | (byte >= 0xF8)
        lacking = np.where(lacking > 0, lacking - 1, np.digitize(byte, [0xC0, 0xE0, 0xF0]))
        if (is_misplaced | (is_key & (lacking > 0))).any():
            raise ValueError("is corrupt: a key is not UTF-8")
        if keys.max() > _MAX_NESTED_KEYS:
            raise ValueError(f"has over {_MAX_NESTED_KEYS} keys that begin one another")
        seen[nodes] = True
        states = np.unique(nodes << 8 | keys << 2 | lacking)
        nodes, keys, lacking = states >> 8, states >> 2 & 63, states & 3
    raise ValueError(f"has a key of over {MAX_KEY_BYTES} bytes, which is the limit")
