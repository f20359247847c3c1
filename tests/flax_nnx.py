"""Flax NNX, which reaches into JAX and so may not import on its newest release."""

import warnings

import jax
import pytest

try:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        from flax import nnx
except ImportError:
    if jax.__version_info__ < (0, 12, 2):  # Flax supports these, so something else is wrong.
        raise
    nnx = None

needs_nnx = pytest.mark.skipif(nnx is None, reason="Flax NNX does not import on this JAX")
