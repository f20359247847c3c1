"""Run a kernel on the GPU if there is one that can take it, and otherwise in the interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import H100, Gpu

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def normal(*shape, dtype=F32, mean=0.0, spread=1.0, seed=0):
    values = np.random.default_rng([seed, *shape]).normal(mean, spread, shape)
    return values.astype(np.float32).astype(dtype)


def coin_flips(*shape):
    return np.asarray(np.random.default_rng(shape).random(shape) < 0.7)


def exact(array):
    return np.asarray(array).astype(np.float64)


def real_gpu():
    return Gpu.of(jax.devices()[0]) if jax.default_backend() == "gpu" else None


def run(kernel, config, *operands, **options):
    gpu = real_gpu()
    on_card = gpu is not None and kernel.why_unsupported(*operands, **options, gpu=gpu) is None
    on_card = on_card and (getattr(config, "cluster", 1) == 1 or gpu.has_clusters)
    call = functools.partial(kernel.run, **options, config=config, interpret=not on_card)
    with jax.default_device(jax.devices()[0] if on_card else jax.devices("cpu")[0]):
        return jax.block_until_ready(jax.jit(call)(*operands))


def candidates(kernel, *operands, **options):
    gpu = real_gpu()
    if gpu is None or kernel.why_unsupported(*operands, **options, gpu=gpu):
        gpu = H100
    assert kernel.why_unsupported(*operands, **options, gpu=gpu) is None
    configs = kernel.candidates(*operands, **options, gpu=gpu)
    assert configs
    return configs


def run_best(kernel, *operands, **options):
    return run(kernel, candidates(kernel, *operands, **options)[0], *operands, **options)


def run_each(kernel, *operands, **options):
    """Yield each candidate configuration with its result."""
    for config in candidates(kernel, *operands, **options):
        yield config, run(kernel, config, *operands, **options)


def rounding(dtype):
    """A relative error that allows for float32 arithmetic and one rounding to `dtype`."""
    return float(jnp.finfo(dtype).eps) / 2 + 1e-5


def assert_close_by_row(actual, expected, *, noise, context=""):
    """Right up to its own rounding, and to `noise` times the size of its row's entries.

    This suits sums that may cancel, where a tiny entry has no accuracy of its own.
    """
    assert actual.shape == expected.shape
    row_size = np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))
    allowed = rounding(actual.dtype) * abs(expected) + noise * row_size
    excess = abs(exact(actual) - expected) - allowed
    assert np.all(excess <= 0), f"off by {np.max(excess):.3g} more than allowed {context}"
