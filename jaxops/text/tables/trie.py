"""A double-array trie.

The child of `node` for `label` is `child = bases[node] + label`, if `parents[child] == node`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core.arrays import materialize, on_cpu, take
from jaxops.text.core.struct import Array, struct
from jaxops.text.tables.placement import place

DEAD = 0  # The node after a label that no key has there. Every step from it leads back to it.
ROOT = 1
NO_VALUE = -1
# An accelerator waits for the host at each test of a loop's condition, so the loop is unrolled.
_STEPS_PER_ITERATION = 6


@struct
class Trie:
    """Maps sequences of small integers, called labels, to non-negative values."""

    bases: Array  # int32[nodes]
    parents: Array  # int32[nodes], -1 where there is no node
    values: Array  # int32[nodes]

    @classmethod
    def of_bytes(cls, keys: Sequence[bytes], values: Sequence[int] | np.ndarray) -> "Trie":
        lengths = np.fromiter(map(len, keys), np.int64, len(keys))
        return cls.build(np.frombuffer(b"".join(keys), np.uint8), lengths, np.asarray(values), 256)

    @classmethod
    def build(
        cls, labels: np.ndarray, lengths: np.ndarray, values: np.ndarray, alphabet: int
    ) -> "Trie":
        """From non-empty keys concatenated in `labels`. Of equal keys, the last one wins."""
        parents, edge_labels, key_nodes = _edges(labels, lengths, alphabet)
        room = 2 * len(parents) + 2 * alphabet
        while True:
            bases = place(
                parents,
                len(parents) + 1,
                lambda edges, choices: choices + edge_labels[edges],
                range(ROOT + 1, room),
                room + alphabet,
            )
            if bases is not None:
                break
            room *= 2
        slots = np.concatenate([[ROOT], bases[parents] + edge_labels])

        def table(fill: int, at: np.ndarray, entries: np.ndarray) -> np.ndarray:
            array = np.full(room + alphabet, fill, np.int32)
            array[at] = entries
            return array

        return cls(
            bases=table(0, slots, bases),
            parents=table(-1, slots[1:], slots[parents]),
            values=table(NO_VALUE, slots[key_nodes], values),
        )

    def step(self, nodes: jax.Array, labels: jax.Array) -> jax.Array:
        children = take(self.bases, nodes) + labels.astype(jnp.int32)
        return jnp.where(take(self.parents, children) == nodes, children, DEAD)

    def step_numpy(self, nodes: np.ndarray | int, labels: np.ndarray | int) -> np.ndarray:
        children = np.asarray(self.bases)[nodes] + labels
        return np.where(np.asarray(self.parents)[children] == nodes, children, DEAD)

    def longest_match_numpy(self, data: bytes) -> int:
        """The value of the longest key that is a prefix of `data`, or `NO_VALUE`."""
        node, value = ROOT, NO_VALUE
        for byte in data:
            if (node := int(self.step_numpy(node, byte))) == DEAD:
                break
            value = value if self.values[node] == NO_VALUE else int(self.values[node])
        return value

    def longest_match(
        self, data: jax.Array, starts: jax.Array, stops: jax.Array, root: jax.Array | int = ROOT
    ) -> tuple[jax.Array, jax.Array]:
        """The value and the end of the longest key that is a prefix of each `data[start:stop]`.

        `starts`, `stops` and the results are int32[lanes], or scalars. Where no key matches, the
        results are `NO_VALUE` and `start`.
        """
        steps = 1 if on_cpu() else _STEPS_PER_ITERATION
        barrier = materialize if on_cpu() else lambda fused: fused

        def advance(carry: tuple) -> tuple:
            depth, nodes, values, ends = carry
            for _ in range(steps):
                at, depth = starts + depth, depth + 1
                nodes = barrier(jnp.where(at < stops, self.step(nodes, take(data, at)), DEAD))
                found = barrier(take(self.values, nodes))
                is_key = found != NO_VALUE
                values, ends = jnp.where(is_key, found, values), jnp.where(is_key, at + 1, ends)
            return depth, nodes, values, ends

        nodes = jnp.where(starts < stops, root, DEAD).astype(jnp.int32)
        carry = jnp.int32(0), nodes, jnp.full_like(starts, NO_VALUE), starts
        _, _, values, ends = lax.while_loop(lambda c: c[1].max() != DEAD, advance, carry)
        return values, ends


def _edges(
    labels: np.ndarray, lengths: np.ndarray, alphabet: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parent and label of each edge, and each key's node. Edge `i` leads to node `i + 1`."""
    starts = lengths.cumsum() - lengths
    key_nodes = np.zeros(len(lengths), np.int64)
    keys = np.arange(len(lengths))
    levels, node_count = [np.zeros(0, np.int64)], 1
    for depth in range(lengths.max(initial=0)):
        keys = keys[lengths[keys] > depth]
        steps = key_nodes[keys] * alphabet + labels[starts[keys] + depth]
        edges, edge_of_key = np.unique(steps, return_inverse=True)
        key_nodes[keys] = node_count + edge_of_key
        node_count += len(edges)
        levels.append(edges)
    parents, edge_labels = np.divmod(np.concatenate(levels), alphabet)
    return parents, edge_labels, key_nodes
