"""Transformer blocks from four libraries: what is found, and how accurate the result is."""

import collections
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import norm

import jaxops
from tests import absent_gpu
from tests.flax_nnx import needs_nnx
from tests.fusion import models
from tests.fusion.checks import cast, explain, ops, with_gradients

X = models.normal(2, 6, models.WIDTH, dtype=jnp.bfloat16).astype(np.float32)

FOUND = {
    "linen": {"layer_norm_linear": 4, "attention": 1, "linear": 2},
    "nnx": {"layer_norm_linear": 3, "rms_norm_linear": 1, "attention": 1, "linear": 2},
    "equinox": {"layer_norm_linear": 3, "rms_norm_linear": 1, "attention": 1, "linear": 2},
    "plain": {"rms_norm_linear": 3, "gated_linear": 1, "attention": 1, "linear": 2},
}
LIBRARIES = [pytest.param(name, marks=[needs_nnx] if name == "nnx" else []) for name in FOUND]


@pytest.mark.parametrize("library", LIBRARIES)
def test_attention_norms_and_linears_are_found(library):
    apply, params = models.BLOCKS[library]()
    explanation = explain(apply, params, X)
    assert collections.Counter(ops(explanation)) == FOUND[library]
    assert not explanation.near_misses
    (attention,) = (group for group in explanation.groups if group.op == "attention")
    assert "causal mask" in attention.parts
    assert list(attention.operands) == ["query", "key", "value"]
    assert attention.operands["key"].shape[:3] == (2, 6, 2)  # Grouped heads are not repeated.
    assert {group.source.rpartition(":")[0] for group in explanation.groups} == {
        inspect.getfile(models)
    }


def as_vectors(fn, arguments):
    """The output, and all the gradients concatenated."""
    results = jax.jit(with_gradients(fn))(*arguments)
    return [
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.device_get(r))]) for r in results
    ]


@functools.cache
def in_float64(library):
    apply, params = models.BLOCKS[library]()
    with jax.enable_x64():
        return as_vectors(apply, cast((params, X), np.float64))


@pytest.mark.optimized
@pytest.mark.one_jax
@pytest.mark.parametrize("library", LIBRARIES)
def test_as_accurate_against_float64_as_the_original(library):
    dtype = "bfloat16" if library == "linen" else "float32"
    # In bfloat16 the parameters stay float32, as in mixed-precision training.
    apply, params = models.BLOCKS[library]() if dtype == "float32" else models.linen_block(dtype)

    def errors(fn):
        pairs = zip(as_vectors(fn, (params, X.astype(dtype))), in_float64(library), strict=True)
        return np.array([norm(got.astype(float) - want) / norm(want) for got, want in pairs])

    ours, theirs = errors(jaxops.fuse(apply)), errors(apply)
    assert in_float64(library)[0].dtype == np.float64
    assert (theirs < 10 * float(jnp.finfo(dtype).eps)).all()
    assert (ours < 1.5 * theirs).all()  # Reordering a sum can change its error this much.


def large_block(dtype):
    return *models.linen_block(dtype, 768, 12), jax.ShapeDtypeStruct((1, 2048, 768), dtype)


@pytest.mark.one_jax
def test_a_long_block_needs_a_sixth_of_the_temporary_memory():
    apply, *arguments = large_block(jnp.float32)
    fused, plain = (
        jax.jit(fn).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        for fn in (jaxops.fuse(apply), apply)
    )
    assert fused <= plain / 6


@pytest.mark.one_jax
@absent_gpu.needs_cross_compiler
def test_a_block_compiles_for_an_h100_with_the_kernels_in_it():
    apply, *arguments = large_block(jnp.bfloat16)
    with jaxops.use_implementation("pallas"):
        report = absent_gpu.report("h100", jaxops.fuse(apply), *arguments)
    assert (report.mosaic_launches, report.spill_bytes) == (7, 0)
    assert report.temp_bytes < 12 * 2048 * 2048 * 2 / 3  # A third of the scores.
