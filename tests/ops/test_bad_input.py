"""A bad argument fails while tracing, with its name, what came and what was expected."""

import doctest
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import (
    layer_norm,
    layer_norm_linear,
    linear,
    log_softmax,
    rms_norm,
    rms_norm_linear,
    softmax,
)

X, W = np.ones((2, 4), np.float32), np.ones((4, 6), np.float32)
V4, V6 = W[:, 0], W[0]

BAD_CALLS = [
    (lambda: softmax([1.0, 2.0]), TypeError, "softmax: `x` is list ... jnp.asarray"),
    (lambda: softmax(None), TypeError, "`x` is None, but must be an array"),
    (lambda: softmax(np.array(["a"])), TypeError, "`x` is an array of <U1"),
    (lambda: softmax(jax.random.key(0)), TypeError, "`x` is an array of key"),
    (lambda: softmax(X > 0), TypeError, "`x` has dtype bool ... `where`"),
    (lambda: softmax(X, 2), ValueError, "`axis` is 2, but `x` has 2 axes"),
    (lambda: softmax(1.0), ValueError, "`axis` is -1, but `x` has 0 axes"),
    (lambda: softmax(X, (1, -1)), ValueError, "`axis` ... twice"),
    (lambda: softmax(X, 1.0), TypeError, "`axis` is 1.0, but must be an integer"),
    (lambda: softmax(X, X > 0), TypeError, "`axis` is an array of shape (2, 4) ... `where=`"),
    (lambda: jax.jit(softmax)(X, 0), TypeError, "`axis` ... cannot be traced"),
    (
        lambda: log_softmax(X, where=X),
        TypeError,
        "log_softmax: `where` has dtype float32 ... `bias`",
    ),
    (lambda: softmax(X, where=V6 > 0), ValueError, "`where` has shape (6,) ... (2, 4)"),
    (lambda: softmax(X, bias=X.T), ValueError, "`bias` has shape (4, 2) ... (2, 4)"),
    (lambda: softmax(X, bias=X > 0), TypeError, "`bias` has dtype bool ... `where`"),
    (lambda: softmax(X, bias=X * 1j), TypeError, "`bias` is complex"),
    (lambda: softmax(X, scale=V6), ValueError, "`scale` has shape (6,)"),
    (lambda: softmax(X, scale=None), TypeError, "`scale` is None"),
    (lambda: softmax(X, scale=float("inf")), ValueError, "`scale` is inf, but must be finite"),
    (lambda: softmax(V4, is_causal=True), ValueError, "`is_causal` ... [..., queries, keys]"),
    (lambda: softmax(X, is_causal="no"), TypeError, "`is_causal` is 'no' ... True or False"),
    (lambda: softmax(X, implementation="cudnn"), ValueError, "'cudnn' ... 'xla', 'pallas'"),
    (lambda: layer_norm(X.astype(np.int32)), TypeError, "`x` has dtype int32 ... astype"),
    (lambda: layer_norm(1.0), ValueError, "`x` is a scalar"),
    (lambda: layer_norm(X, V6), ValueError, "`scale` has shape (6,), but must have shape (4,)"),
    (lambda: layer_norm(X, V4, X), ValueError, "`offset` has shape (2, 4)"),
    (lambda: rms_norm(X, 1e-6), ValueError, "rms_norm: `scale` has shape ()"),
    (lambda: rms_norm(X, epsilon=-1), ValueError, "`epsilon` is -1"),
    (lambda: rms_norm(X, epsilon=float("nan")), ValueError, "`epsilon` is nan"),
    (lambda: jax.jit(rms_norm)(X, epsilon=0.1), TypeError, "`epsilon` ... static argument"),
    (lambda: linear(X, W.T), ValueError, "(6, 4) ... in = 4 ... transpose_weight=True?"),
    (lambda: linear(X, W, transpose_weight=True), ValueError, "[out, in] ... weight=False?"),
    (lambda: linear(X, W[None]), ValueError, "`weight` has shape (1, 4, 6), but must be a matrix"),
    (lambda: linear(X, W.astype(np.int8)), TypeError, "`weight` has dtype int8"),
    (lambda: linear(X, W, V4), ValueError, "`bias` has shape (4,), but must have shape (6,)"),
    (lambda: linear(X, W, residual=X), ValueError, "`residual` has shape (2, 4) ... (2, 6)"),
    (lambda: linear(V4, W, residual=W), ValueError, "`residual` has shape (4, 6) ... (6,)"),
    (lambda: linear(X, W, activation="gelu"), TypeError, "`activation` is 'gelu' ... jax.nn.gelu"),
    (lambda: linear(X, W, activation=jax.nn.glu), ValueError, "(2, 6) into shape (2, 3)"),
    (lambda: linear(X, W, activation=lambda y: (y, y)), ValueError, "`activation` ... tuple"),
    (lambda: linear(X, W, compute_dtype=jnp.int8), TypeError, "`compute_dtype` ... floating"),
    (lambda: linear(X, W, out_dtype="bf16"), TypeError, "`out_dtype` is 'bf16'"),
    (lambda: linear(X, W, precision="best"), ValueError, "`precision` is 'best'"),
    (lambda: layer_norm_linear(X, V4, V6, W), ValueError, "layer_norm_linear: `offset` ... (4,)"),
    (lambda: rms_norm_linear(X, W, V6), ValueError, "rms_norm_linear: `weight` has shape (6,)"),
    (lambda: jaxops.use_implementation("triton"), ValueError, "'triton' ... 'xla', 'pallas'"),
    (lambda: jaxops.explain(X), TypeError, "`fn` is of type ndarray ... explain(f, x)"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_error_names_the_cause(call, error, message):
    with pytest.raises(error, match=".*".join(map(re.escape, message.split(" ... ")))):
        jax.eval_shape(call)


@pytest.mark.parametrize("op", [softmax, log_softmax, layer_norm, rms_norm, linear])
def test_the_example_in_the_docstring(op):
    names = {"jax": jax, "jnp": jnp, op.__name__: op}
    (example,) = doctest.DocTestFinder().find(op, globs=names)
    assert doctest.DocTestRunner().run(example) == (0, 1)
