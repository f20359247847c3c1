"""Products with few rows on a CPU: their values, and that they make no copy of the weight."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops import reference
from tests.ops.attention.reference import normal
from tests.ops.reference import assert_close, float64

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these forms are for a CPU"),
]

F32, BF16 = np.float32, jnp.bfloat16
K, N = 1000, 2101  # Neither is a multiple of a block.
WEIGHT = normal(0, (K, N)) / K**0.5


def three_ops(x, weight, up_weight, transpose_weight):
    options = {"transpose_weight": transpose_weight, "out_dtype": F32}
    return (
        jaxops.linear(x, weight, activation=jnp.tanh, **options),
        jaxops.rms_norm_linear(x, None, weight, **options),
        jaxops.gated_linear(x, weight, up_weight, **options),
    )


@pytest.mark.parametrize("transpose_weight", [False, True])
@pytest.mark.parametrize("rows", [(1, 1), (3,)], ids=str)
@pytest.mark.parametrize(("x_dtype", "dtype"), [(F32, F32), (F32, BF16), (BF16, BF16)])
def test_values_and_memory(x_dtype, dtype, rows, transpose_weight):
    x, weight = normal(1, (*rows, K), x_dtype), WEIGHT.astype(dtype)
    stored = weight.T.copy() if transpose_weight else weight
    program = (
        jax.jit(three_ops, static_argnums=3).lower(x, stored, stored, transpose_weight).compile()
    )
    if jax.__version_info__ >= (0, 11, 2):  # Before, XLA converts an `[in, out]` weight whole.
        assert program.memory_analysis().temp_size_in_bytes < K * N * 4 / 2

    x, weight = float64((x, weight.astype(x_dtype)))
    normalized = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)).astype(x_dtype)
    y = x @ weight
    expected = np.tanh(y), float64(normalized) @ weight, reference.silu(y) * y
    assert_close(program(x.astype(x_dtype), stored, stored), expected)


def test_vmap_and_gradients_with_a_weight_that_is_cast():
    x, weight = normal(1, (2, 1, K)), WEIGHT[:, :40].astype(BF16)

    def loss(x, weight, cast):
        mapped = jax.vmap(three_ops, (0, None, None, None))
        return sum(y.sum() for y in mapped(x, cast(weight), cast(weight), False))

    def results(cast):
        function = functools.partial(loss, cast=cast)
        return jax.jit(lambda *a: (function(*a), jax.grad(function, (0, 1))(*a)))(x, weight)

    assert_close(results(lambda weight: weight), float64(results(jnp.float32)))
