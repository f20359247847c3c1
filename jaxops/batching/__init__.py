"""Sequences of different lengths, in arrays of fixed shapes."""

from jaxops.batching.ragged import Ragged

__all__ = ["Ragged"]
