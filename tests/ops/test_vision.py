"""`conv2d` and `batch_norm` against Flax, in values and gradients."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import P
from jax.sharding import AxisType

from jaxops import batch_norm, conv2d
from tests.dispatch.test_sharding import mesh_of, placed
from tests.ops.cases import value_and_gradients
from tests.ops.reference import assert_close, float64, in_x64, normal

SLOW = pytest.mark.one_jax
CONVOLUTIONS = [
    pytest.param(
        {
            "stride": (2, 1),
            "dilation": (1, 2),
            "groups": 2,
            "layout": "NCHW",
            "kernel_layout": "OIHW",
        },
        marks=pytest.mark.optimized,
    ),
    pytest.param({"padding": ((0, 2), (1, 0)), "stride": 3, "activation": jnp.tanh}, marks=SLOW),
    pytest.param({"padding": (2, 1), "dilation": 2, "groups": 4, "layout": "NCHW"}, marks=SLOW),
    pytest.param({"padding": "SAME_LOWER", "stride": 2}, marks=SLOW),
    pytest.param({"padding": "CIRCULAR", "dilation": (2, 1), "layout": "NCHW"}, marks=SLOW),
    pytest.param({"padding": "REFLECT", "stride": 2}, marks=SLOW),
]


def permuted(x, source, target):
    return x.transpose([source.index(axis) for axis in target])


@pytest.mark.parametrize("options", CONVOLUTIONS, ids=lambda options: " ".join(options))
def test_conv2d_matches_flax(options):
    groups, layout = options.get("groups", 1), options.get("layout", "NHWC")
    operands = {
        "x": normal(0, (2, 7, 6, 4)),
        "kernel": normal(1, (3, 2, 4 // groups, 8), scale=0.3),
        "bias": normal(2, (8,)),
    }
    layer = linen.Conv(
        8,
        (3, 2),
        strides=options.get("stride", 1),
        padding=options.get("padding", "SAME"),
        kernel_dilation=options.get("dilation", 1),
        feature_group_count=groups,
    )

    def theirs(o):
        y = layer.apply({"params": {"kernel": o["kernel"], "bias": o["bias"]}}, o["x"])
        return options.get("activation", lambda y: y)(y)

    def ours(o):
        kernel = permuted(o["kernel"], "HWIO", options.get("kernel_layout", "HWIO"))
        y = conv2d(permuted(o["x"], "NHWC", layout), kernel, o["bias"], **options)
        return permuted(y, layout, "NHWC")

    actual = jax.jit(value_and_gradients(ours))(operands)
    assert_close(actual, in_x64(value_and_gradients(theirs), operands))


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_conv2d_accumulates_in_float32(dtype):
    @jax.jit
    def sums(x, kernel):
        y = conv2d(x.reshape(1, 2, 2, 1024), jnp.ones((2, 2, 1024, 1)), padding="VALID")
        return y, jax.grad(lambda k: conv2d(x, k, k.ravel()).astype(jnp.float32).sum())(kernel)

    y, gradient = sums(np.ones((1, 64, 64, 1), dtype), np.ones((1, 1, 1, 1), np.float32))
    assert (y.dtype, y.item()) == (dtype, 4096)
    assert (gradient.dtype, gradient.item()) == ("float32", 8192)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_conv2d_with_both_the_image_and_the_kernel_split(axis_type):
    operands = {"x": normal(0, (2, 8, 6, 4)), "kernel": normal(1, (3, 2, 4, 8))}
    function = jax.jit(value_and_gradients(lambda o: conv2d(**o)))
    specs = {"x": P(None, "data"), "kernel": P(None, None, None, "model")}
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        actual = function(placed(operands, mesh, specs))
    assert_close(actual, function(operands))


def test_conv2d_rounds_to_compute_dtype():
    x = np.full((1, 1, 1), 1 + 2**-10, np.float32)
    y = conv2d(x, x[None], compute_dtype=jnp.bfloat16)
    assert (y.dtype, y.shape, y.item()) == ("float32", (1, 1, 1), 1)


def norm_operands(features=(5,)):
    return {
        "x": normal(0, (8, 3, 5), scale=2, mean=1),
        "scale": normal(1, features, mean=1),
        "offset": normal(2, features),
        "statistics": (normal(3, features), normal(4, features, scale=0.1, mean=1)),
    }


def with_gradients(op):
    """The loss uses `sin`: after a norm, a sum of squares is nearly independent of `x`."""
    return lambda operands: (op(operands), jax.grad(lambda o: jnp.sin(op(o)[0]).sum())(operands))


KEEP = np.random.default_rng(0).random((8, 3, 1)) < np.repeat([0, 0.5, 0.7, 1], 2)[:, None, None]


@pytest.mark.parametrize(
    ("training", "axis", "features", "where"),
    [
        pytest.param(True, -1, (5,), KEEP, marks=pytest.mark.optimized),
        pytest.param(False, 1, (3,), None, marks=SLOW),
        pytest.param(True, (1, 2), (3, 5), None, marks=SLOW),
    ],
)
def test_batch_norm_matches_flax(training, axis, features, where):
    layer = linen.BatchNorm(not training, axis, momentum=0.9, epsilon=1e-3, param_dtype="float64")

    def theirs(o):
        variables = {
            "params": {"scale": o["scale"], "bias": o["offset"]},
            "batch_stats": dict(zip(("mean", "var"), o["statistics"], strict=True)),
        }
        mask = None if where is None else np.broadcast_to(where, o["x"].shape)
        y, state = layer.apply(variables, o["x"], mask=mask, mutable="batch_stats")
        return y, (state["batch_stats"]["mean"], state["batch_stats"]["var"])

    def ours(o):
        return batch_norm(
            **o, training=training, momentum=0.9, epsilon=1e-3, axis=axis, where=where
        )

    operands = norm_operands(features)
    assert_close(jax.jit(with_gradients(ours))(operands), in_x64(with_gradients(theirs), operands))


@pytest.mark.parametrize("transform", ["shard_map", pytest.param("vmap", marks=SLOW)])
def test_batch_norm_across_devices_equals_one_device(transform):
    """The devices keep different numbers of entries, and the first keeps none."""

    def norm(o, where, axis_name="batch"):
        return batch_norm(**o, training=True, where=where, axis_name=axis_name)

    def across(o):
        if transform == "shard_map":
            specs = dict.fromkeys(o, P()) | {"x": P("batch")}, P("batch")
            mesh = jax.sharding.Mesh(jax.devices("cpu"), "batch")
            return jax.shard_map(norm, mesh=mesh, in_specs=specs, out_specs=(P("batch"), P()))(
                o, KEEP
            )
        axes = dict.fromkeys(o) | {"x": 0}, 0
        mapped = jax.vmap(norm, axis_name="batch", in_axes=axes)
        y, statistics = mapped(o | {"x": o["x"].reshape(4, 2, 3, 5)}, KEEP.reshape(4, 2, 3, 1))
        return y.reshape(8, 3, 5), tuple(each[3] for each in statistics)

    assert_close(jax.jit(with_gradients(across))(norm_operands()), on_one_device())


@functools.cache
def on_one_device():
    function = with_gradients(lambda o: batch_norm(**o, training=True, where=KEEP))
    return float64(jax.jit(function)(norm_operands()))


@pytest.mark.optimized
def test_batch_norm_under_a_large_mean():
    x = normal(0, (50_000, 4), mean=4096)
    y, (mean, variance) = batch_norm(x, training=True, momentum=0, epsilon=0)
    x = float64(x)
    np.testing.assert_allclose(variance, x.var(0), rtol=1e-5)
    np.testing.assert_allclose(mean, x.mean(0), rtol=1e-7)
    assert_close(y, (x - x.mean(0)) / x.std(0))


@pytest.mark.one_jax
def test_batch_norm_ignores_a_masked_nan_and_a_fully_masked_batch():
    function = jax.jit(
        lambda o, where: with_gradients(lambda o: batch_norm(**o, training=True, where=where))(o)
    )
    operands = norm_operands()
    zeros, nans = (operands | {"x": np.where(KEEP, operands["x"], fill)} for fill in (0, np.nan))
    (result, gradients), (expected, of_zeros) = function(nans, KEEP), function(zeros, KEEP)
    chex.assert_trees_all_equal(result, expected)
    chex.assert_trees_all_equal(gradients, of_zeros | {"x": np.where(KEEP, of_zeros["x"], 0)})

    (_, statistics), _ = function(nans, np.zeros_like(KEEP))
    chex.assert_trees_all_equal(statistics, operands["statistics"])
