"""Sequences of different lengths, in arrays of fixed shapes. Only the names here are public."""

from jaxops.batching.grouping import group_by_length
from jaxops.batching.packed import Packed, unpack
from jaxops.batching.packing import pack
from jaxops.batching.padded import Padded
from jaxops.batching.padding import pad
from jaxops.batching.ragged import Ragged
from jaxops.batching.serving.batcher import DynamicBatcher
from jaxops.batching.streaming import pack_stream

__all__ = [
    "DynamicBatcher",
    "Packed",
    "Padded",
    "Ragged",
    "group_by_length",
    "pack",
    "pack_stream",
    "pad",
    "unpack",
]
