"""A bad argument fails while tracing, and the error names it, its value and the rule."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import (
    batch_norm,
    conv2d,
    elementwise,
    layer_norm,
    layer_norm_linear,
    linear,
    log_softmax,
    matmul,
    reduce,
    rms_norm,
    rms_norm_linear,
    softmax,
)

X, W = np.ones((2, 4), np.float32), np.ones((4, 6), np.float32)
V4, V6 = W[:, 0], W[0]
IMAGE, KERNEL = np.ones((1, 5, 5, 4), np.float32), np.ones((3, 3, 4, 6), np.float32)


def _bits(x):
    return jax.lax.bitcast_convert_type(x, jnp.uint16)


BAD_CALLS = [
    (lambda: softmax([1.0, 2.0]), TypeError, "softmax: `x` is list ... jnp.asarray"),
    (lambda: softmax(None), TypeError, "`x` is None, but must be an array"),
    (lambda: softmax(np.array(["a"])), TypeError, "`x` is an array of <U1"),
    (lambda: softmax(jax.random.key(0)), TypeError, "`x` is an array of key"),
    (lambda: softmax(X > 0), TypeError, "`x` has dtype bool ... `where`"),
    (lambda: softmax(X, 2), ValueError, "`axis` is 2, but must be among the 2 axes of `x`"),
    (lambda: softmax(1.0), ValueError, "`axis` is -1, but must be among the 0 axes"),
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
    (
        lambda: softmax(V4, is_causal=True),
        ValueError,
        "(4,) ... [..., queries, keys] for `is_causal`",
    ),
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
    (lambda: linear(X, W, activation="gelu"), TypeError, "`activation` is of type str ... nn.gelu"),
    (lambda: linear(X, W, activation=jax.nn.glu), ValueError, "(2, 6) into shape (2, 3)"),
    (lambda: linear(X, W, activation=lambda y: (y, y)), ValueError, "`activation` ... tuple"),
    (lambda: linear(X, W, compute_dtype=jnp.int8), TypeError, "`compute_dtype` ... floating"),
    (lambda: linear(X, W, out_dtype="bf16"), TypeError, "`out_dtype` is 'bf16'"),
    (lambda: linear(X, W, precision="best"), ValueError, "`precision` is 'best'"),
    (lambda: layer_norm_linear(X, V4, V6, W), ValueError, "layer_norm_linear: `offset` ... (4,)"),
    (lambda: rms_norm_linear(X, W, V6), ValueError, "rms_norm_linear: `weight` has shape (6,)"),
    (lambda: matmul(X, W.T), ValueError, "matmul: `b` has shape (6, 4) ... k = 4 ... b.mT?"),
    (lambda: matmul(X, 2.0), ValueError, "`b` is a scalar"),
    (
        lambda: matmul(np.stack([X] * 2), np.stack([W] * 3)),
        ValueError,
        "(3,) ... broadcast ... (2,)",
    ),
    (lambda: matmul(X, W, compute_dtype="int8"), TypeError, "'int8', but must be a floating"),
    (lambda: matmul(X, W * 1j, out_dtype="float32"), TypeError, "`out_dtype` ... complex"),
    (lambda: matmul(X, W, implementation="cudnn"), ValueError, "matmul: `implementation`"),
    (lambda: elementwise("add", X, X), TypeError, "`fn` is of type str, but must be a function"),
    (lambda: elementwise(jnp.sin), ValueError, "`arrays` is empty"),
    (lambda: elementwise(jnp.add, X, [1]), TypeError, "`arrays[1]` is list"),
    (lambda: elementwise(jnp.add, X, W), ValueError, "(2, 4), (4, 6), but must broadcast"),
    (lambda: elementwise(lambda x: x * V4, X), ValueError, "gave shape (4,) ... closes over"),
    (lambda: elementwise(lambda x: x - x.mean(), X), ValueError, "one element at a time"),
    (lambda: elementwise(_bits, X.astype("float16")), ValueError, "half precision as float32"),
    (lambda: reduce(X, "avg"), ValueError, "`op` is 'avg' ... 'mean'"),
    (lambda: reduce(X, 0), TypeError, "`op` is 0"),
    (lambda: reduce(X, jnp.greater), ValueError, "`op` must ... keep the dtype ... bool"),
    (lambda: reduce(X, "sum", 2), ValueError, "reduce: `axis` is 2"),
    (lambda: reduce(X * 1j, "max"), TypeError, "needs real numbers"),
    (lambda: reduce(X, "sum", where=X), TypeError, "reduce: `where` has dtype float32"),
    (lambda: reduce(X, "sum", where=V6 > 0), ValueError, "(6,), but must broadcast to (2, 4)"),
    (lambda: reduce(X, "mean", initial=0), ValueError, '"mean" takes none'),
    (lambda: reduce(X, "max", initial=V4), ValueError, "`initial` has shape (4,)"),
    (lambda: reduce(X.astype(int), "max", initial=0.5), TypeError, "`initial` has dtype float32"),
    (lambda: reduce(X.astype("uint8"), "max", initial=-1), ValueError, "only 0 to 255"),
    (lambda: reduce(X.astype("int8"), "max", initial=np.int64(300)), ValueError, "-128 to 127"),
    (lambda: reduce(X.astype("uint8"), "sum", initial=-1), ValueError, "uint32, holds only 0"),
    (lambda: reduce(X > 0, "max", initial=-1), ValueError, "only False to True"),
    (lambda: reduce(X, "sum", ddof=1), ValueError, '`ddof` is 1, ... Only "var"'),
    (lambda: reduce(X, "var", ddof=True), TypeError, "`ddof` is True"),
    (lambda: reduce(X, "var", ddof=-1), ValueError, "`ddof` is -1"),
    (lambda: batch_norm(X, training=False), ValueError, "`statistics` is None"),
    (lambda: batch_norm(X, None, None, V4, training=True), TypeError, "(mean, variance)"),
    (
        lambda: batch_norm(X, V4, V4, (V4, V6), training=True),
        ValueError,
        "`statistics[1]` ... (4,)",
    ),
    (lambda: batch_norm(X, V6, training=True), ValueError, "`scale` has shape (6,) ... axis=1"),
    (lambda: batch_norm(X, training=True, momentum=99), ValueError, "`momentum` is 99"),
    (lambda: batch_norm(X, training=True, axis=None), TypeError, "`axis` is None"),
    (lambda: batch_norm(X, training=True, axis_name="b"), ValueError, "`axis_name` is 'b'"),
    (lambda: jax.jit(batch_norm)(X, training=True), TypeError, "`training` ... static"),
    (lambda: conv2d(X, KERNEL), ValueError, "`x` has shape (2, 4) ... [..., H, W, C]"),
    (lambda: conv2d(IMAGE, KERNEL.T), ValueError, 'I = 4 ... kernel_layout="OIHW"?'),
    (lambda: conv2d(IMAGE, KERNEL, groups=3), ValueError, "must divide the 4 channels"),
    (lambda: conv2d(IMAGE, KERNEL[:, :, :1], groups=4), ValueError, "must divide the 6 outputs"),
    (lambda: conv2d(IMAGE, KERNEL[:0]), ValueError, "at least 1 by 1"),
    (lambda: conv2d(IMAGE, KERNEL, V4), ValueError, "conv2d: `bias` has shape (4,)"),
    (lambda: conv2d(IMAGE, KERNEL, stride=(1, 0)), ValueError, "`stride` is (1, 0)"),
    (lambda: jax.jit(conv2d)(IMAGE, KERNEL, dilation=2), TypeError, "`dilation` is traced"),
    (lambda: conv2d(IMAGE, KERNEL, padding="FULL"), ValueError, "`padding` is 'FULL'"),
    (lambda: conv2d(IMAGE, KERNEL, padding=(1, 1, 1, 1)), ValueError, "((top, bottom), (left"),
    (lambda: conv2d(IMAGE, KERNEL, layout="CHWN"), ValueError, "`layout` is 'CHWN'"),
    (lambda: conv2d(IMAGE, KERNEL, precision="F32_F32_F32"), ValueError, "no dot algorithm"),
    (lambda: conv2d(IMAGE, KERNEL, activation=jax.nn.glu), ValueError, "conv2d: `activation`"),
    (lambda: jaxops.use_implementation("triton"), ValueError, "'triton' ... 'xla', 'pallas'"),
    (lambda: jaxops.explain(X), TypeError, "`fn` is of type ndarray ... explain(f, x)"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_error_names_the_cause(call, error, message):
    with pytest.raises(error, match=".*".join(map(re.escape, message.split(" ... ")))):
        jax.eval_shape(call)


def test_a_bool_counts_as_a_number():
    x = np.float32([-4, 4])
    assert jaxops.rms_norm(x, epsilon=False).tolist() == [-1, 1]
