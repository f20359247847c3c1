"""Float64 reference implementations of the ops, and how results are compared with them.

Each runs on NumPy arrays for values, and on JAX arrays under x64 for derivatives.
"""

import jax
import jax.numpy as jnp
import numpy as np

# The worst error allowed of any element, relative to its size plus its array's typical size. Half
# precision gets a few roundings: inputs are exact, but intermediates and results are not.
TOLERANCE = {"float64": 1e-12, "float32": 5e-5, "float16": 4e-3, "bfloat16": 3e-2}
if jax.default_backend() == "gpu":  # There float32 products run as tf32, which rounds as float16.
    TOLERANCE["float32"] = TOLERANCE["float16"]


def softmax(x, axis=-1, where=True, scale=1.0, bias=0.0, is_causal=False, log=False):
    xp = x.__array_namespace__()
    keep = xp.logical_and(where, x != -np.inf)
    if is_causal:
        keep = keep & np.tri(*x.shape[-2:], dtype=bool)
    logits = xp.where(keep, xp.where(keep, x, 0) * scale + bias, -np.inf)
    keep = logits != -np.inf
    row_max = xp.max(xp.where(keep, logits, -1e300), axis=axis, keepdims=True, initial=-1e300)
    shifted = xp.where(keep, logits - row_max, 0)
    total = xp.sum(xp.where(keep, xp.exp(shifted), 0), axis=axis, keepdims=True)
    log_y = shifted - xp.log(xp.where(total > 0, total, 1))
    return xp.where(keep, log_y, -np.inf) if log else xp.where(keep, xp.exp(log_y), 0)


def cross_entropy(
    x, weight, labels, bias=0.0, where=True, label_smoothing=0.0, z_loss=0.0, soft_cap=None
):
    """Each row's loss."""
    xp = (x @ weight + bias).__array_namespace__()
    keep = (labels >= 0) & where
    z = xp.where(keep[..., None], x, 0) @ weight + bias
    z = z if soft_cap is None else soft_cap * xp.tanh(z / soft_cap)
    log_sum_exp = xp.log(xp.exp(z).sum(-1))
    picked = xp.where(labels[..., None] == np.arange(z.shape[-1]), z, 0).sum(-1)
    losses = log_sum_exp - (1 - label_smoothing) * picked + z_loss * log_sum_exp**2
    return xp.where(keep, losses - label_smoothing * z.mean(-1) if label_smoothing else losses, 0)


def rms_norm(x, scale=1.0, epsilon=1e-6):
    return x / ((x**2).mean(-1, keepdims=True) + epsilon) ** 0.5 * scale


def layer_norm(x, scale=1.0, offset=0.0, epsilon=1e-5):
    return rms_norm(x - x.mean(-1, keepdims=True), scale, epsilon) + offset


def gelu(y):
    xp = y.__array_namespace__()
    return y / 2 * (1 + xp.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)))


def silu(y):
    return y / (1 + y.__array_namespace__().exp(-y))


def float64(tree):
    """Floating-point arrays as NumPy float64, which holds every narrower float exactly."""

    def widen(array):
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        return np.asarray(array).astype(np.float64) if is_float else np.asarray(array)

    return jax.tree.map(widen, tree)


def in_x64(function, *args):
    """`function(*args)` by JAX in float64, for a `function` that transforms a reference."""
    with (
        jax.enable_x64(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return float64(jax.jit(function)(*float64(args)))


def assert_close(actual, expected, dtype=None):
    """Equal where `expected` is not finite, and elsewhere within the tolerance of `dtype`."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), want in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        if not any(jnp.issubdtype(np.asarray(each).dtype, jnp.inexact) for each in (got, want)):
            np.testing.assert_array_equal(got, want, strict=True)
            continue
        tolerance = TOLERANCE[np.dtype(dtype or got.dtype).name]
        got, want = float64((got, want))
        assert got.shape == want.shape
        finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite])
        got, want = got[finite], want[finite]
        if want.size:
            size = np.abs(want) + np.sqrt(np.mean(want**2)) + np.finfo(np.float64).tiny
            error = np.max(np.abs(got - want) / size)
            assert error <= tolerance, f"{jax.tree_util.keystr(path)} is off by {error:.2e}"


def normal(seed, shape, dtype=jnp.float32, scale=1.0, mean=0.0):
    values = np.random.default_rng(seed).standard_normal(shape) * scale + mean
    return jnp.asarray(np.asarray(values).astype(dtype))
