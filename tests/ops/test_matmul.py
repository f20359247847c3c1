"""`matmul` and `elementwise` against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import absent_gpu
from tests.ops.reference import assert_close, float64, normal

SHAPES = [
    ((3,), (3,)),
    ((3,), (2, 3, 4)),
    ((5, 2, 3), (3,)),
    ((2, 3), (5, 4, 3, 6)),
    ((5, 1, 2, 3), (4, 3, 6)),
    ((5, 4, 2, 3), (5, 1, 3, 6)),
    ((7, 1, 4, 2, 3), (1, 5, 4, 3, 6)),
    ((2, 3), (1, 1, 3, 6)),
    ((0, 2, 3), (1, 3, 6)),
    ((1, 2, 3), (0, 3, 6)),
    ((2, 2, 0), (2, 0, 6)),
]


@pytest.mark.optimized
@pytest.mark.one_jax
def test_shapes_follow_numpy():
    pairs = [(normal(0, a), normal(1, b)) for a, b in SHAPES]
    actual = jax.jit(lambda pairs: [jaxops.matmul(*pair) for pair in pairs])(pairs)
    assert_close(actual, [np.matmul(*pair) for pair in float64(pairs)])


@pytest.mark.parametrize(
    ("a", "b", "options", "dtype"),
    [
        ("bfloat16", "float32", {}, "bfloat16"),
        ("float16", "float16", {"out_dtype": "float32"}, "float32"),
        ("bfloat16", "int8", {}, "bfloat16"),
        ("int8", "float32", {}, "float32"),
        ("int8", "int8", {}, "int32"),
        ("uint8", "int8", {}, "int32"),
        ("int8", "int8", {"compute_dtype": "float32"}, "float32"),
        ("float32", "complex64", {}, "complex64"),
    ],
)
def test_mixed_dtypes_accumulate_in_32_bits(a, b, options, dtype):
    y = jaxops.matmul(np.full((2, 1024), 12, a), np.full((1024, 2), 8, b), **options)
    np.testing.assert_array_equal(y, np.full((2, 2), 1024 * 96, dtype), strict=True)


def test_compute_dtype_rounds_the_operands():
    a = np.float32([1 + 2**-10])
    assert jaxops.matmul(a, a, compute_dtype=jnp.bfloat16) == 1
    assert jaxops.matmul(a, a) > 1


def test_b_is_never_broadcast():
    a, b = (
        jax.ShapeDtypeStruct((5, 4, 2, 8), "float32"),
        jax.ShapeDtypeStruct((4, 8, 16), "float32"),
    )
    (group,) = jaxops.explain(jaxops.matmul, a, b).groups
    assert (group.op, group.shapes) == ("matmul", ((4, 5, 2, 8), (4, 8, 16)))


@absent_gpu.needs_interpreter
@pytest.mark.one_jax
def test_through_the_linear_kernel():
    a, b = normal(0, (3, 1, 5, 24), jnp.bfloat16), normal(1, (2, 24, 40), jnp.bfloat16)
    y = jaxops.matmul(a, b, implementation="interpret")
    assert_close(y, np.matmul(*float64((a, b))))
    with pytest.raises(NotImplementedError, match=r"matmul: .* multiple of 8"):
        jaxops.matmul(a[..., :7], b[:, :7], implementation="interpret")


def test_elementwise_takes_control_flow_and_returns_pytrees():
    def collatz(n, unit):
        def step(state):
            n, steps = state
            return jax.lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        steps = jax.lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]
        return {"time": steps * unit, "long": steps > 7, "constant": 1.5}

    y = jax.jit(lambda *a: jaxops.elementwise(collatz, *a))(
        np.int32([[1], [6]]), np.float32([1, 2])
    )
    np.testing.assert_array_equal(y["time"], np.float32([[0, 0], [8, 16]]), strict=True)
    np.testing.assert_array_equal(y["long"], [[False, False], [True, True]], strict=True)
    assert y["constant"].shape == (2, 2)


@pytest.mark.optimized
def test_elementwise_rounds_half_precision_once():
    x = np.float16([300, 400])
    y = jaxops.elementwise(lambda x, factor: jnp.sqrt(x * x) * factor, x, 0.5)  # x * x overflows.
    np.testing.assert_array_equal(y, x / 2, strict=True)
    assert jaxops.elementwise(lambda x: x.astype(jnp.float32), x).dtype == jnp.float32
