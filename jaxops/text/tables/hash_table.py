"""A perfect hash table: one probe, and a comparison of the whole key."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.text.core.arrays import once, read_chunk, take
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.tables.placement import place

_SEEDS = 8  # One fails if two keys share both hashes, which is rare even among millions.
_ODD = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def _stir(word: Any, factor: Any) -> Any:
    """A product is best in its top bits, so they go to the bottom, where the next one starts."""
    product = word * factor
    return product << 16 | product >> 16


def hash_words(words: Sequence[Any], seed: int) -> tuple[Any, Any]:
    """Two hashes of a key of two or four words, best in their top bits. For NumPy or JAX arrays.

    Their time is spent on every piece and every merge, so they are as short as they can be.
    """
    first, second, *rest = words
    factor = np.uint32((int(_ODD[0]) + 2 * seed * int(_ODD[1])) % (1 << 32))
    if rest:
        first, second = first + _stir(rest[0], factor), second + _stir(rest[1], _ODD[2])
    mixed = (_stir(first, factor) + second) * _ODD[1]
    return mixed, mixed + first * factor


def _hash(words: Sequence[Any], seed: int, bits: int) -> tuple[Any, Any]:
    """A key's bucket, and a second hash that tells apart the keys of one bucket."""
    first, trail = hash_words(words, seed)
    return first >> (34 - bits), trail


def _slot(trail: Any, displacement: Any, bits: int) -> Any:
    return ((trail ^ displacement) * _ODD[2]) >> (32 - bits)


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
            buckets, trails = _hash(list(keys.T), seed, bits)

            def slot_of(items: Any, choices: np.ndarray, trails: np.ndarray = trails) -> np.ndarray:
                return _slot(trails[items], choices.astype(np.uint32), bits)

            choices = place(buckets, 1 << bits - 2, slot_of, range(1 << 32), 1 << bits)
            if choices is not None:
                cells = np.full((1 << bits, keys.shape[1] + 1), missing, np.int32).view(np.uint32)
                cells[slot_of(slice(None), choices[buckets])] = np.column_stack([keys, values])
                return cls(choices.astype(np.uint32), cells.reshape(-1), seed, missing)
        raise ValueError(f"no perfect hash was found for its {len(keys)} entries")

    def get(self, *words: jax.Array) -> jax.Array:
        """The value of each key."""
        bits = len(self.displacements).bit_length() + 1
        words = tuple(word.astype(jnp.uint32) for word in words)
        bucket, trail = _hash(words, self.seed, bits)
        slot = _slot(trail, take(self.displacements, bucket.astype(jnp.int32)), bits)
        cell = once(slot.astype(jnp.int32) * (len(words) + 1))
        if cell.ndim == 0:
            *key, value = read_chunk(self.cells, cell, len(words) + 1)
        else:  # A gather on its own has many cache misses in flight, and brings in each whole cell.
            key = [once(take(self.cells, cell))]
            key += [take(self.cells, cell + index) for index in range(1, len(words))]
            value = take(self.cells, cell + len(words))
        difference = functools.reduce(operator.or_, map(operator.xor, key, words))
        # All ones unless the key is there. In a scalar loop a select becomes a mispredicted branch.
        absent = -lax.population_count(difference).astype(jnp.int32) >> 6
        return value.astype(jnp.int32) & ~absent | self.missing & absent

    def get_on_host(self, *words: np.ndarray) -> np.ndarray:
        """`get` in NumPy, for building one table from another."""
        bits = len(self.displacements).bit_length() + 1
        words = tuple(word.astype(np.uint32) for word in words)
        bucket, trail = _hash(words, self.seed, bits)
        slot = _slot(trail, np.asarray(self.displacements)[bucket], bits)
        cells = np.asarray(self.cells).reshape(-1, len(words) + 1).take(slot, axis=0)
        found = np.logical_and.reduce([cells[..., k] == word for k, word in enumerate(words)])
        return np.where(found, cells[..., -1].astype(np.int32), self.missing)
