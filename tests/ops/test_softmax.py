"""The rules of softmax and log-softmax: masks, empty rows, NaN, axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops import reference
from tests.ops.cases import every_implementation
from tests.ops.reference import assert_close, float64, normal

both_ops = pytest.mark.parametrize("op", [jaxops.softmax, jaxops.log_softmax])
INF = np.inf


def reference_of(op):
    return functools.partial(reference.softmax, log=op is jaxops.log_softmax)


def dropped_value(op):
    return -INF if op is jaxops.log_softmax else 0


def result_and_gradients(op, cotangent, *arrays):
    y, pull_back = jax.vjp(op, *arrays)
    return y, *pull_back(cotangent)


@both_ops
@every_implementation
def test_dropped_entries_reach_neither_result_nor_gradient(op, implementation):
    """Every way to drop an entry or a row, in one call, since the interpreter is slow."""
    x = np.array(normal(0, (6, 300)))
    where, bias = np.ones(x.shape, bool), np.zeros(x.shape, np.float32)
    x[0, :3], where[0, :3] = [np.nan, INF, -INF], False
    x[1], where[1] = np.nan, False
    x[2] = -INF
    x[3, :256] = -INF  # Whole tiles.
    bias[4] = -INF
    bias[5, 1:] = -INF
    dropped = ~where | (x == -INF) | (bias == -INF)
    cotangent = np.where(dropped, np.nan, normal(1, x.shape))

    def call(x, scale, bias):
        return op(x, where=where, scale=scale, bias=bias, implementation=implementation)

    def clean(x, scale, bias):
        return reference_of(op)(x, where=~dropped, scale=scale, bias=bias)

    run = jax.jit(functools.partial(result_and_gradients, call))
    run_clean = functools.partial(result_and_gradients, clean)
    zeroed = [np.where(dropped, 0, each) for each in (cotangent, x, bias)]
    for scale in np.float32([0.5, 0, -2]):
        actual = run(cotangent, x, scale, bias)
        assert_close(actual, reference.in_x64(run_clean, *zeroed[:2], scale, zeroed[2]))
        np.testing.assert_array_equal(np.asarray(actual[0])[dropped], dropped_value(op))
        np.testing.assert_array_equal(np.asarray(actual[1])[dropped], 0)


@pytest.mark.optimized
@both_ops
@pytest.mark.parametrize("rows", [2, 4096])  # The XLA implementation depends on the number of rows.
@pytest.mark.parametrize("scale", [1.0, 0.0, -1.0])
def test_minus_infinity_needs_no_mask(op, rows, scale):
    x = np.array(normal(0, (rows, 5)))
    x[0] = x[1, 2] = -INF
    with jax.debug_nans(True):
        y, gradient = result_and_gradients(lambda x: op(x, scale=scale), normal(1, x.shape), x)
    assert_close(y, reference_of(op)(float64(x), scale=scale))
    np.testing.assert_array_equal(np.asarray(gradient)[x == -INF], 0)


@both_ops
@pytest.mark.parametrize("rows", [2, 4096])
@pytest.mark.parametrize("where", [None, np.array([True, True, False])], ids=["bare", "masked"])
def test_a_kept_nan_affects_only_its_own_row(op, rows, where):
    x = np.array(normal(0, (rows, 3)))
    x[0, 1] = np.nan
    y = np.asarray(op(x, where=where))
    np.testing.assert_array_equal(
        y[0], [np.nan, np.nan, np.nan if where is None else dropped_value(op)]
    )
    assert not np.isnan(y[1:]).any()


@both_ops
def test_the_lowest_finite_logits_are_not_dropped(op):
    x = jnp.full((2, 4), jnp.finfo(jnp.float32).min)
    assert_close(op(x), reference_of(op)(np.zeros((2, 4))))


@both_ops
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_vocabulary_of_large_logits(op, dtype):
    x = normal(0, (2, 50257), dtype, scale=0.5, mean=100)
    # Float16 holds 1/50257 only as a subnormal, with a few bits.
    assert_close(
        op(x), reference_of(op)(float64(x)), jnp.bfloat16 if dtype == jnp.float16 else dtype
    )


def test_half_precision_is_scaled_and_biased_in_float32():
    x = jnp.array([60000, 60000, 0], jnp.float16)
    y = jaxops.softmax(x, scale=4.0, bias=jnp.array([0, 0, -1e9], jnp.float32))
    assert y.dtype == jnp.float16
    np.testing.assert_array_equal(y, [0.5, 0.5, 0])


@every_implementation
@pytest.mark.parametrize(("shape", "axis"), [((2, 5, 9), -1), ((9, 5), -1), ((5, 9), 0)])
def test_causal_masks_align_top_left(implementation, shape, axis):
    x, where = normal(0, shape), np.arange(shape[-1]) != 1
    y = jaxops.softmax(x, axis, where, is_causal=True, implementation=implementation)
    assert_close(y, reference.softmax(float64(x), axis, where, is_causal=True))


@every_implementation
def test_several_axes_that_are_not_last(implementation):
    x, where = normal(0, (3, 4, 5, 2)), np.array([[1], [0], [2], [0], [1]], np.uint8)
    cotangent = normal(1, x.shape)
    ours = functools.partial(
        jaxops.softmax, axis=(2, 0), where=where, implementation=implementation
    )
    theirs = functools.partial(reference.softmax, axis=(2, 0), where=where)
    expected = reference.in_x64(functools.partial(result_and_gradients, theirs), cotangent, x)
    assert_close(result_and_gradients(ours, cotangent, x), expected)


def test_differentiating_with_respect_to_the_mask_alone():
    loss = jax.grad(lambda mask: jaxops.softmax(jnp.ones(3), where=mask)[0], allow_int=True)
    assert loss(jnp.array([1, 1, 0])).dtype == jax.float0


def test_a_causal_export_with_a_symbolic_length():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, n, n"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: jaxops.softmax(x, is_causal=True)))(shape)
    x = normal(0, (2, 5, 5))
    assert_close(exported.call(x), reference.softmax(float64(x), is_causal=True))


def test_vmap_over_the_mask_alone():
    x, masks = normal(0, (3, 7)), np.asarray(normal(1, (4, 7))) > 0
    y = jax.vmap(lambda mask: jaxops.softmax(x, where=mask))(masks)
    assert_close(y, np.stack([reference.softmax(float64(x), where=mask) for mask in masks]))


@pytest.mark.parametrize(
    "args",
    [
        (np.arange(6.0, dtype=np.float32).reshape(2, 3), 0),
        (np.arange(6.0, dtype=np.float32).reshape(2, 3), None),
        (np.arange(6.0, dtype=np.float32).reshape(2, 3), (0, -1)),
        (np.arange(3.0, dtype=np.float32), ()),
        (np.arange(3.0, dtype=np.float32), np.int64(0)),
        (np.float32([[0, 1, 2]]), -1, np.array([[True, False, True], [True] * 3])),
        (np.arange(3.0, dtype=np.float32), -1, True),
        (np.arange(3, dtype=np.int32),),
        (np.array([1 + 1j, 2, 3 - 2j], np.complex64),),
        (1.5, None),
    ],
    ids=[
        "first",
        "all",
        "tuple",
        "none",
        "numpy",
        "wider mask",
        "bool",
        "int",
        "complex",
        "scalar",
    ],
)
@both_ops
def test_accepts_the_same_arguments_as_jax_nn(op, args):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        expected = jax.jit(lambda x: getattr(jax.nn, op.__name__)(x * 1.0, *args[1:]))(args[0])
    np.testing.assert_allclose(op(*args), expected, rtol=1e-6, strict=True)


def test_the_backward_pass_saves_only_the_result():
    x = normal(0, (8, 32), jnp.bfloat16)
    y, pull_back = jax.vjp(lambda x: jaxops.softmax(x, where=x > 0, is_causal=True), x)
    (saved,) = jax.tree.leaves(pull_back)
    np.testing.assert_array_equal(saved, y)


@pytest.mark.parametrize("shape", [(24576, 512), (256, 50257)])
@both_ops
def test_masking_needs_no_temporary_on_the_cpu(op, shape):
    """That temporary is what makes `jax.nn.softmax(where=)` slow."""
    if jax.default_backend() != "cpu":
        pytest.skip("about XLA's CPU backend")
    x, where = jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape, bool)
    compiled = jax.jit(lambda x, where: op(x, where=where)).lower(x, where).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size // 8
