"""Sequences of different lengths, in arrays of fixed shapes. Only the names here are public."""

from jaxops.batching.packing.api import Packed, pack, unpack
from jaxops.batching.packing.stream import pack_stream
from jaxops.batching.padding import Padded, group_by_length, pad
from jaxops.batching.ragged import Ragged
from jaxops.batching.serving.batcher import DynamicBatcher
from jaxops.batching.serving.stats import Stats

__all__ = [
    "DynamicBatcher",
    "Packed",
    "Padded",
    "Ragged",
    "Stats",
    "group_by_length",
    "pack",
    "pack_stream",
    "pad",
    "unpack",
]
