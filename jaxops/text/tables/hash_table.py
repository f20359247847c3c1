"""A perfect hash table (hash and displace): a look-up is one probe and one key comparison.

A key's first hash picks a bucket. Its second hash, mixed with the bucket's displacement, picks the
slot. The displacements are chosen at load time so that no two keys share a slot.
"""

import functools
import operator
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core.arrays import materialize, on_cpu, read_slice, take
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.tables.placement import place

_SEEDS = 8  # Seeds to try. One fails if two keys share both hashes, which is rare.
_MULTIPLIERS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)

Words = TypeVar("Words", jax.Array, np.ndarray)  # uint32. Hashing is the same in both.


def _mix(word: Words, factor: np.uint32) -> Words:
    """Multiply, then rotate the well-mixed top bits down for the next multiplication."""
    product = word * factor
    return product << 16 | product >> 16


def hash_words(words: Sequence[Words], seed: int) -> tuple[Words, Words]:
    """Two hashes of keys that have two or four uint32 words. Their top bits are the best mixed.

    They are computed for every piece and every merge, so they use as few operations as possible.
    """
    first, second, *rest = words
    factor = np.uint32((int(_MULTIPLIERS[0]) + 2 * seed * int(_MULTIPLIERS[1])) % (1 << 32))
    if rest:
        first, second = first + _mix(rest[0], factor), second + _mix(rest[1], _MULTIPLIERS[2])
    mixed = (_mix(first, factor) + second) * _MULTIPLIERS[1]
    return mixed, mixed + first * factor


def _hash(words: Sequence[Words], seed: int, bits: int) -> tuple[Words, Words]:
    """A key's bucket, and a second hash that tells apart the keys of one bucket."""
    first, second_hash = hash_words(words, seed)
    return first >> (34 - bits), second_hash


def _slot(second_hash: Words, displacement: Words, bits: int) -> Words:
    return ((second_hash ^ displacement) * _MULTIPLIERS[2]) >> (32 - bits)


@struct
class HashTable:
    """Maps keys of a few 32-bit words to int32 values."""

    displacements: Array  # uint32[slots / 4]: chosen for each bucket so that no keys collide
    cells: Array  # uint32[slots * (words + 1)]: a key, then its value
    seed: int = static()
    missing: int = static()  # The value of every other key.

    @classmethod
    def build(cls, keys: np.ndarray, values: np.ndarray, missing: int = -1) -> "HashTable":
        """From distinct `keys` [entries, words] and their `values` [entries]."""
        keys = keys.astype(np.uint32)
        bits = max(int(len(keys) * 1.25).bit_length(), 4)
        for seed in range(_SEEDS):
            buckets, second_hashes = _hash(list(keys.T), seed, bits)

            def slot_of(
                items: np.ndarray | slice,
                choices: np.ndarray,
                second_hashes: np.ndarray = second_hashes,
            ) -> np.ndarray:
                return _slot(second_hashes[items], choices.astype(np.uint32), bits)

            choices = place(buckets, 1 << bits - 2, slot_of, range(1 << 32), 1 << bits)
            if choices is not None:
                cells = np.full((1 << bits, keys.shape[1] + 1), missing, np.int32).view(np.uint32)
                cells[slot_of(slice(None), choices[buckets])] = np.column_stack([keys, values])
                return cls(choices.astype(np.uint32), cells.reshape(-1), seed, missing)
        raise ValueError(f"no perfect hash was found for its {len(keys)} entries")

    def get(self, *words: jax.Array) -> jax.Array:
        """The value of each key, given as one array per word. All have the same shape."""
        bits = len(self.displacements).bit_length() + 1
        words = tuple(word.astype(jnp.uint32) for word in words)
        bucket, second_hash = _hash(words, self.seed, bits)
        slot = _slot(second_hash, take(self.displacements, bucket.astype(jnp.int32)), bits)
        barrier = materialize if on_cpu() else lambda fused: fused
        cell = barrier(slot.astype(jnp.int32) * (len(words) + 1))
        if cell.ndim == 0:
            *key, value = read_slice(self.cells, cell, len(words) + 1)
        else:  # An unfused gather overlaps many cache misses, and caches the rest of each cell.
            key = [barrier(take(self.cells, cell))]
            key += [take(self.cells, cell + index) for index in range(1, len(words))]
            value = take(self.cells, cell + len(words))
        difference = functools.reduce(operator.or_, map(operator.xor, key, words))
        # 0 if the key matches, else all ones. `where` would be a mispredicted branch on a CPU.
        absent = -lax.population_count(difference).astype(jnp.int32) >> 6
        return value.astype(jnp.int32) & ~absent | self.missing & absent

    def get_numpy(self, *words: np.ndarray) -> np.ndarray:
        """`get` in NumPy, for building one table from another."""
        bits = len(self.displacements).bit_length() + 1
        words = tuple(word.astype(np.uint32) for word in words)
        bucket, second_hash = _hash(words, self.seed, bits)
        slot = _slot(second_hash, np.asarray(self.displacements)[bucket], bits)
        cells = np.asarray(self.cells).reshape(-1, len(words) + 1).take(slot, axis=0)
        found = np.logical_and.reduce([cells[..., k] == word for k, word in enumerate(words)])
        return np.where(found, cells[..., -1].astype(np.int32), self.missing)
