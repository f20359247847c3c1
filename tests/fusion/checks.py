"""Comparing a fused function with the original."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops


def explain(fn, *args, config=None):
    return jaxops.explain(jaxops.fuse(fn, config), *args)


def ops(explanation):
    """The names of the fused ops, without the elementwise chains that are left to XLA."""
    return [group.op for group in explanation.groups if group.op != "elementwise"]


def with_gradients(fn):
    """`fn`, returning also the gradient of each float argument for a fixed random cotangent."""

    def both(*args):
        result, pull = jax.vjp(fn, *args)
        random = np.random.default_rng(1)
        noise = jax.tree.map(lambda y: random.integers(-8, 9, y.shape).astype(y.dtype), result)
        return result, [g for g in jax.tree.leaves(pull(noise)) if g.dtype != jax.float0]

    return both


def assert_agree(fn, *args, config=None, gradients=True, tolerance=2e-5):
    """Fused and unfused `fn` give the same types, NaNs and values.

    `tolerance` is relative to the largest entry of each array. A fused gradient may be finite
    where the original's is NaN.
    """
    whole = with_gradients if gradients else lambda fn: lambda *args: (fn(*args), [])
    pair = jax.jit(lambda *args: [whole(f)(*args) for f in (jaxops.fuse(fn, config), fn)])
    (ours, our_gradients), (theirs, their_gradients) = pair(*args)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for got, want in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert jax.typeof(got) == jax.typeof(want)
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * _largest(want))
    # Some gradients, such as that of a key's bias, are zero apart from rounding error.
    floor = 0.05 * max(map(_largest, their_gradients), default=0)
    for got, want in zip(our_gradients, their_gradients, strict=True):
        assert got.dtype == want.dtype
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        known, largest = np.isfinite(want), max(_largest(want), floor)
        np.testing.assert_allclose(got[known], want[known], rtol=0, atol=5 * tolerance * largest)


def _largest(x):
    x = np.asarray(x, np.float64)
    return np.abs(x[np.isfinite(x)]).max(initial=0)


def lenient(fn):
    """`fn` with JAX's default rank and dtype promotion. `fuse` itself still runs in strict mode."""

    @functools.wraps(fn)
    def wrapped(*args):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return fn(*args)

    return wrapped


def cast(tree, dtype):
    return jax.tree.map(
        lambda x: np.asarray(x).astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )
