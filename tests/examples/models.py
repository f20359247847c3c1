"""A small GPT for the examples' tests."""

import gpt2
import jax
import numpy as np


def small_model(spread=0.2, **sizes):
    """Noise in every weight, so that no bias is zero. The norms' scales are around 1."""
    generator = np.random.default_rng(0)

    def noise(path, leaf):
        is_scale = leaf.ndim == 1 and path[-1].name == "weight"
        return generator.normal(is_scale, spread, leaf.shape).astype(leaf.dtype)

    return jax.tree.map_with_path(noise, gpt2.initialize(jax.random.key(0), **sizes))
