"""Ops and fused functions in linear solvers, under `checkify`, and in per-row control flow."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxops
from jaxops.ops import epilogue
from pallas_kernels.matmul.activation import why_unsupported_activation
from tests.ops.reference import assert_close, normal

X, W, B = normal(0, (8, 8)), normal(1, (8, 8), scale=0.25), normal(2, (8,))


def heads(x):
    return x.reshape(8, 2, 4)


LINEAR_FUNCTIONS = {
    "linear in x and residual": lambda z: jaxops.linear(z, W, residual=z),
    "linear in weight and bias": lambda z: jaxops.linear(X, z, z[0], transpose_weight=True),
    "linear activation": lambda z: jaxops.linear(z, W, activation=lambda y: y * B - 2 * z),
    "batched matmul": lambda z: jaxops.matmul(X.reshape(2, 8, 4), z.reshape(2, 4, 8)).sum(0),
    "norm in scale and offset": lambda z: jaxops.layer_norm(X, z[0], z[1]),
    "norm and linear in weight": lambda z: jaxops.rms_norm_linear(X, B, z),
    "attention in value": lambda z: jaxops.attention(heads(X), heads(W), heads(z), is_causal=True),
    "mapped attention": lambda z: jax.vmap(lambda q: jaxops.attention(q, heads(W), heads(z)))(
        jnp.stack([heads(X), heads(W)])
    ),
    "conv2d": lambda z: jaxops.conv2d(z[..., None], W[:3, :3, None, None]),
    "reduce": lambda z: jaxops.reduce(z, "mean", 0, where=X > 0),
    "fused": jaxops.fuse(lambda z: 3 * (z @ W) + z),
}


@pytest.mark.parametrize("name", LINEAR_FUNCTIONS)
def test_the_transpose_is_the_adjoint(name):
    function = LINEAR_FUNCTIONS[name]

    @jax.jit
    def both_products(z):
        y = function(z)
        cotangent = normal(4, y.shape)
        (transposed,) = jax.linear_transpose(function, z)(cotangent)
        return jnp.vdot(y, cotangent), jnp.vdot(z, transposed)

    np.testing.assert_allclose(*both_products(normal(3, (8, 8))), rtol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        jaxops.softmax,
        lambda z: jaxops.linear(z, W, activation=jnp.tanh),
        lambda z: jaxops.attention(heads(z), heads(W), heads(X)),
    ],
)
def test_what_is_not_linear_has_no_transpose(function):
    with pytest.raises((RuntimeError, AssertionError)):
        jax.eval_shape(jax.linear_transpose(function, X), jax.eval_shape(function, X))


def test_gmres_solves_with_a_fused_function():
    fused = jaxops.fuse(lambda z: z @ W + 3 * z)
    assert "linear" in [group.op for group in jaxops.explain(fused, B).groups]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        solution, _ = jax.scipy.sparse.linalg.gmres(fused, B)
    np.testing.assert_allclose(solution @ (np.asarray(W) + 3 * np.eye(8)), B, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        jaxops.fuse(lambda z: jnp.log(z @ abs(W))),
        jaxops.fuse(lambda z: jaxops.linear(z, abs(W), activation=jnp.log)),
        lambda z: jaxops.linear(z, abs(W), activation=jnp.log),
    ],
)
def test_checkify_sees_a_nan_that_an_op_makes(function):
    checked = jax.jit(checkify.checkify(function, checkify.float_checks))
    assert checked(abs(X))[0].get() is None
    assert "nan generated" in checked(-abs(X))[0].get()


def test_the_sum_for_checkify_is_not_compiled():
    assert "add" not in jax.jit(jaxops.matmul).lower(X, W).as_text()


def test_an_eager_vmap_passes_a_transfer_guard():
    x = jnp.asarray(X)
    with jax.transfer_guard("disallow"):
        mapped = jax.vmap(jaxops.rms_norm)(x)
    assert_close(mapped, jaxops.rms_norm(x))


def every_op(x):
    return sum(
        [
            jaxops.softmax(x, is_causal=True),
            jaxops.log_softmax(x),
            jaxops.layer_norm(x, B, B),
            jaxops.rms_norm(x, B),
            jaxops.linear(x, W, B, activation=lambda y: y * B, residual=x),
            jaxops.layer_norm_linear(x, B, B, W),
            jaxops.rms_norm_linear(x, B, W),
            jaxops.matmul(W, x),
            jaxops.attention(
                heads(x), heads(W), heads(x), segment_ids=np.arange(8, dtype=np.uint32) // 3
            ).reshape(8, 8),
            jaxops.elementwise(jnp.tanh, x),
            jaxops.reduce(x, jnp.maximum, 0, keepdims=True),
            jaxops.batch_norm(x, B, B, training=True)[0],
            jaxops.conv2d(x[..., None], W[:3, :3, None, None])[..., 0],
        ]
    )


def test_every_op_under_a_predicate_that_differs_by_row():
    def branch(x, count):
        return lax.cond(count > 0, every_op, lambda x: x, x)

    def loop(x, count):
        return lax.fori_loop(0, count, lambda _, x: every_op(x), x)

    expected = jnp.stack([X, jax.jit(every_op)(W)])
    for function in (branch, loop):
        assert_close(jax.jit(jax.vmap(function))(jnp.stack([X, W]), jnp.arange(2)), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jaxops.reduce(x, "max"),
        lambda x: jaxops.matmul(x, x),
        lambda x: jaxops.elementwise(abs, x),
        lambda x: jaxops.softmax(X[0, :2], where=x),
    ],
)
def test_no_op_wraps_int64(call):
    call(np.int64([-(2**31), 2**31 - 1]))
    with pytest.raises(ValueError, match="holds 2147483648, but must fit in int32"):
        call(np.int64([1, 2**31]))


def test_a_traced_initial_saturates():
    assert jax.jit(lambda low: jaxops.reduce(np.int8([-5, -9]), "max", initial=low))(-1000) == -5


def test_a_kernel_narrows_an_activations_constants_only_if_they_fit():
    def why_unsupported(constant):
        with jax.enable_x64():
            y = jax.typeof(np.ones((8, 8), np.float32))
            activation, _ = epilogue.trace("linear", lambda y: jnp.where(y > 0, constant, 0.0), y)
            return why_unsupported_activation(activation, ())

    with warnings.catch_warnings(action="error"):
        assert why_unsupported(0.1) is None
        assert "float64 constant 1e+300" in why_unsupported(1e300)
