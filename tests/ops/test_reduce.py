"""`reduce` against NumPy in float64, and against a plain loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import reduce
from tests.ops.reference import assert_close, float64, normal

NAMES = ["sum", "mean", "max", "min", "var", "std"]


@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), ((0, -1), True), ((), False)])
def test_named_reductions_match_numpy(axis, keepdims):
    x = normal(0, (3, 4, 5))
    actual = jax.jit(lambda x: [reduce(x, name, axis, keepdims=keepdims) for name in NAMES])(x)
    assert_close(actual, [getattr(np, name)(float64(x), axis, keepdims=keepdims) for name in NAMES])


@pytest.mark.optimized
def test_masked_entries_are_ignored_and_a_fully_masked_row_is_zero():
    x = np.float32([[-1, np.nan, -4, np.inf, -7], [np.nan] * 5, [2, 2, 2, 2, 2]])
    keep = np.int32([[1, 0, 2, 0, 1], [0] * 5, [1] * 5])

    def of(op, x):
        y, pull_back = jax.vjp(lambda x: reduce(x, op, 1, where=keep), x)
        return y, pull_back(jnp.ones_like(y))[0]

    ops = [*NAMES, jnp.multiply]
    values, gradients = zip(*jax.jit(lambda x: [of(op, x) for op in ops])(x), strict=True)
    first, last = [-12, -4, -1, -7, 6, 6**0.5, -28], [10, 2, 2, 2, 0, 0, 32]
    assert_close(np.stack(values), np.array([first, [0] * 7, last]).T)
    slope = 6**-0.5
    kept = [[1] * 3, [1 / 3] * 3, [1, 0, 0], [0, 0, 1], [2, 0, -2], [slope, 0, -slope], [28, 7, 4]]
    gradients = np.stack(gradients)
    assert_close(gradients[:, 0, ::2], np.array(kept))
    assert not gradients[:, keep == 0].any()
    assert np.isfinite(gradients).all()


def test_an_unmasked_nan_propagates():
    x, keep = np.float32([1, np.nan, 3]), np.array([True, True, False])
    assert np.isnan(jax.jit(lambda x: [reduce(x, name, where=keep) for name in NAMES])(x)).all()


@pytest.mark.optimized
@pytest.mark.parametrize("shape", [(1 << 20,), (50_000, 8), (3, 8)])
def test_variance_under_a_large_mean(shape):
    x = normal(0, shape, mean=4096)
    np.testing.assert_allclose(reduce(x, "var", 0), float64(x).var(0), rtol=1e-5)


def test_ddof_counts_only_unmasked_entries():
    x, keep = np.float32([[1, 3, 8], [5, 6, 7]]), np.array([[1, 1, 0], [1, 0, 0]])
    np.testing.assert_array_equal(reduce(x, "var", 1, where=keep, ddof=1), [2, 0])
    assert_close(reduce(x, "std", where=True, ddof=1), float64(x).std(ddof=1))


@pytest.mark.optimized
def test_half_precision_is_accumulated_in_float32():
    @jax.jit
    def each(ones, large):
        ties = jax.grad(lambda x: reduce(x, "max"))(ones)[0]
        return reduce(ones, "sum"), reduce(ones, jnp.add), 1 / ties, reduce(large, "mean")

    actual = each(np.ones(4096, jnp.bfloat16), np.full(1000, 4096, np.float16))
    assert [value.dtype for value in actual] == ["bfloat16"] * 3 + ["float16"]
    assert list(map(float, actual)) == [4096] * 4


def test_integers_booleans_and_complex_numbers():
    small, keep, z = np.int8([100, 100, -3]), np.array([0, 0, 1]), np.complex64([1j, -1j, 3])
    cases = [
        (lambda: reduce(small, "sum", initial=1000), np.int32(1197)),
        (lambda: reduce(small, "max", where=keep), np.int8(-3)),
        (lambda: reduce(small[:2], "mean"), np.float32(100)),
        (lambda: reduce(small > 0, "sum"), np.int32(2)),
        (lambda: reduce(small > 0, "min", where=1 - keep), np.True_),
        (lambda: reduce(small, jnp.bitwise_xor), np.int8(-3)),
        (lambda: reduce(z[:2], "var"), np.float32(1)),
        (lambda: reduce(z, "mean"), np.complex64(1)),
    ]
    results = jax.jit(lambda: [call() for call, _ in cases])()
    for actual, (_, expected) in zip(results, cases, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_initial_and_empty_axes():
    x, keep = np.float32([[1, 5], [2, 3]]), np.array([[1], [0]])

    @jax.jit
    def results(x, start):
        empty = [reduce(x[:0], op, 0) for op in (*NAMES, jnp.add)]
        started = [reduce(x[:0], op, 0, initial=start) for op in ("sum", "min", jnp.add)]
        ops = ("sum", "max", "min", jnp.multiply)
        return empty, started, [reduce(x, op, 1, where=keep, initial=start) for op in ops]

    with jax.debug_nans(True):
        empty, started, masked = results(x, 4)
    np.testing.assert_array_equal(empty, np.zeros((7, 2)))
    np.testing.assert_array_equal(started, np.full((3, 2), 4))
    np.testing.assert_array_equal(masked, [[10, 4], [5, 4], [1, 4], [20, 4]])


def compose(f, g):
    """Composes maps `x -> a * x + b` modulo 251, coded as `256 * a + b`. It does not commute."""
    return (f // 256 * (g // 256)) % 251 * 256 + (f % 256 * (g // 256) + g % 256) % 251


@pytest.mark.parametrize("shape", [(1, 2, 1), (1, 2, 7), (3, 2, 4)])
@pytest.mark.one_jax
def test_a_function_sees_the_entries_in_order(shape):
    generator = np.random.default_rng(0)
    x = np.int32(256 * generator.integers(1, 251, shape) + generator.integers(251, size=shape))
    keep = generator.random(shape) < 0.6
    plain, masked = jax.jit(
        lambda x: (reduce(x, compose, (2, 0)), reduce(x, compose, (0, 2), where=keep, initial=777))
    )(x)
    for row in range(2):
        assert plain[row] == functools.reduce(compose, x[:, row].ravel().tolist())
        assert masked[row] == functools.reduce(compose, x[:, row][keep[:, row]].tolist(), 777)


def test_export_reduces_over_a_symbolic_axis():
    def function(x):
        return (
            reduce(x, compose, 0, where=x > 300),
            reduce(x, "var", 0, ddof=1),
            reduce(x, "max", 0),
        )

    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "int32")
    x = np.int32([700, 258, 1000, 515])
    composed, variance, largest = jax.export.export(jax.jit(function))(types).call(x)
    assert (composed, largest) == (compose(compose(700, 1000), 515), 1000)
    assert_close(variance, x.var(ddof=1))
