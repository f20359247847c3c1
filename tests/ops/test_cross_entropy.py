"""`linear_cross_entropy`: its tiles, the tokens that it leaves out, its memory and its shards."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from jaxops import linear_cross_entropy
from jaxops.ops.cross_entropy import tiles
from tests import absent_gpu
from tests.dispatch.test_sharding import collectives, mesh_of, placed
from tests.ops import reference
from tests.ops.cases import BY_NAME, differentiable, value_and_gradients
from tests.ops.reference import assert_close, float64, in_x64, normal
from tests.ops.test_suite import expected

CASE = BY_NAME["linear_cross_entropy"]
needs_four_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


@pytest.fixture
def small_tiles(monkeypatch):
    for name in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(tiles, name, tiles.Tiling(8, 2, 16))
    monkeypatch.setattr(tiles, "DIFFERENTIABLE", tiles.Tiling(8, 8, 16, differentiable=True))


@pytest.mark.one_jax
@pytest.mark.parametrize("seed", range(2))
def test_random_arguments(seed, small_tiles):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    rows, vocabulary = pick((), (29,), (3, 7), (2, 4, 4)), pick(5, 16, 37, 48)
    dtype = pick("float32", "float32", "bfloat16", "float16")
    compute_dtype = pick(None, "float32")
    transposed, reduction = pick(False, True), pick("mean", "sum", "none")
    options = {
        "label_smoothing": pick(0.0, 0.2),
        "z_loss": pick(0.0, 0.1),
        "soft_cap": pick(None, 2.0),
    }
    operands = {
        "x": normal(0, (*rows, 12), dtype),
        "weight": normal(1, (12, vocabulary), dtype, 0.4).astype(pick(dtype, "float32")),
        "labels": random.integers(-2, vocabulary, rows).astype(pick("int8", "int32")),
        **pick({}, {"bias": normal(2, vocabulary)}),
        **pick({}, {"where": np.asarray(random.random(rows[-1:]) < 0.8)}),
    }

    def ours(o):
        return linear_cross_entropy(
            **o | {"weight": o["weight"].T if transposed else o["weight"]},
            **options,
            reduction=reduction,
            transpose_weight=transposed,
            compute_dtype=compute_dtype,
        )[..., None]

    def plain(o):
        losses = reference.cross_entropy(**o, **options)
        count = jnp.maximum(((o["labels"] >= 0) & o.get("where", True)).sum(), 1)
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction][
            ..., None
        ]

    loss, gradients = jax.jit(value_and_gradients(ours))(operands)
    want, want_gradients = in_x64(value_and_gradients(plain), operands)
    assert loss.dtype == jnp.float32
    assert_close(loss, want)
    assert_close(differentiable(gradients), differentiable(want_gradients), dtype)


def test_tokens_that_are_left_out_or_out_of_range(small_tiles):
    x, weight = np.array(normal(0, (6, 4))), normal(1, (4, 32))
    bias = np.where(np.arange(32) < 16, -np.inf, 100).astype(np.float32)  # A whole tile is -inf.
    labels = np.array([16, -100, 31, 20, -1, 17], np.int32)
    x[1], x[4] = np.nan, np.inf
    step = jax.jit(jax.value_and_grad(linear_cross_entropy, (0, 1, 3)))

    loss, (dx, dweight, dbias) = step(x, weight, labels, bias)
    losses = reference.cross_entropy(*float64((np.nan_to_num(x), weight, labels, bias)))
    assert_close(loss, losses.sum() / 4)
    np.testing.assert_array_equal(np.any(dx, axis=1), labels >= 0)
    assert all(np.isfinite(each).all() for each in (dx, dweight, dbias))

    nothing_kept = step(x, weight, np.full_like(labels, -1), bias)
    assert not any(np.any(each) for each in jax.tree.leaves(nothing_kept))

    labels[0] = 32
    loss, (dx, _, _) = step(x, weight, labels, bias)
    assert np.isnan(loss)
    np.testing.assert_array_equal(np.isnan(dx).any(axis=1), labels == 32)


def test_only_the_tiles_of_kept_rows_are_visited():
    @jax.jit
    def visited(keep):
        rows = tiles.KeptRows(tiles.Tiling(8, 2, 16), keep)
        return rows.loop(lambda start, size, total: total + size, np.int32(0))

    for count in (0, 1, 8, 11, 29):
        assert visited(np.random.default_rng(0).permutation(29) < count) == count + count % 2


@pytest.mark.one_jax
def test_small_float16_gradients_do_not_underflow():
    x, weight = normal(0, (2, 4), "float16", 1000), jnp.zeros((4, 500), jnp.float32)
    labels = np.zeros(2, np.int32)
    gradient = jax.jit(jax.grad(lambda w: 1e-6 * linear_cross_entropy(x, w, labels)))(weight)
    assert_close(gradient[:, 1], 1e-6 * float64(x).mean(0) / 500, "float16")


def test_a_vmap_over_rows_makes_one_gradient_of_the_weight():
    def loss(weight, x, labels):
        return jax.vmap(linear_cross_entropy, (0, None, 0))(x, weight, labels).sum()

    arguments = np.ones((3, 7), np.float32), np.ones((5, 2, 3), np.float32), np.ones((5, 2), "i4")
    assert "[5,3,7]" not in str(jax.make_jaxpr(jax.grad(loss))(*arguments))


@needs_four_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_rows_and_vocabulary_stay_sharded(axis_type):
    specs = {"x": P("model"), "labels": P("model"), "weight": P(None, "data"), "bias": P("data")}
    operands = placed(CASE.operands(), mesh_of(axis_type), specs)
    with jax.set_mesh(mesh_of(axis_type)):
        compiled = jax.jit(value_and_gradients(CASE.op)).lower(operands).compile()
    assert_close(compiled(operands), expected(CASE))
    assert set(collectives(compiled.as_text())) == {"all-reduce"}
    assert not re.search(r"f32\[(24,40|4,3,24|12,24)\]", compiled.as_text())


@needs_four_devices
@pytest.mark.parametrize(
    ("axis_type", "vocabulary"),
    [(AxisType.Auto, ("model", "data")), (AxisType.Explicit, "data")],
    ids=str,
)
def test_a_vocabulary_split_like_the_rows_is_never_whole(axis_type, vocabulary, small_tiles):
    specs = {"x": P("data"), "labels": P("data"), "weight": P(None, vocabulary)}
    operands = placed(CASE.operands(), mesh_of(axis_type), specs)
    with jax.set_mesh(mesh_of(axis_type)):
        compiled = jax.jit(value_and_gradients(CASE.op)).lower(operands).compile()
    assert_close(compiled(operands), expected(CASE))
    assert not re.search(r"f32\[(24,40|40,24|4,3,24|12,24)\]", compiled.as_text())


@needs_four_devices
def test_gradients_for_each_example_of_a_sharded_batch_need_no_communication():
    mesh = mesh_of(AxisType.Explicit)
    o = placed(CASE.operands(), mesh, {"x": P("data"), "labels": P("data")})
    for_each = jax.jit(jax.vmap(jax.grad(linear_cross_entropy, 1), (0, None, 0)))
    with jax.set_mesh(mesh):
        lowered = for_each.lower(o["x"], o["weight"], o["labels"])
    assert lowered.out_info.shape == (4, 24, 40)
    assert not re.search("all_reduce|all_gather", lowered.as_text())


@needs_four_devices
def test_a_vocabulary_split_by_shard_map():
    specs = {"x": P("model"), "labels": P("model"), "weight": P(None, "data"), "bias": P("data")}
    op = jax.shard_map(
        lambda o: CASE.op(o | {"axis_name": "data"}),
        mesh=mesh_of(AxisType.Auto),
        in_specs=(specs,),
        out_specs=P("model"),
    )
    assert_close(jax.jit(value_and_gradients(op))(CASE.operands()), expected(CASE))


@pytest.mark.one_jax
@absent_gpu.needs_cross_compiler
def test_memory_on_an_h100():
    x = jax.ShapeDtypeStruct((8192, 2304), jnp.bfloat16)
    weight = jax.ShapeDtypeStruct((2304, 256000), jnp.bfloat16)
    labels = jax.ShapeDtypeStruct((8192,), jnp.int32)
    step = jax.value_and_grad(linear_cross_entropy, (0, 1))
    compiled = absent_gpu.compile_for("h100", step, x, weight, labels)
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5e9


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("labels", np.zeros(2, np.float32), TypeError, "be integers"),
        ("labels", np.zeros(2, bool), TypeError, "be integers"),
        ("labels", np.zeros((2, 1), np.int32), ValueError, r"have shape \(2,\)"),
        ("labels", np.array([0, 2**32]), ValueError, "fit in int32"),
        ("weight", np.ones((5, 3)), ValueError, "transpose_weight=True"),
        ("weight", np.ones(3), ValueError, "features = 3"),
        ("bias", np.ones(3), ValueError, r"have shape \(5,\)"),
        ("where", np.ones(3, bool), ValueError, "the shape of `labels`"),
        ("where", np.ones(2), TypeError, "To weigh tokens"),
        ("reduction", "average", ValueError, "'mean', 'sum', 'none'"),
        ("label_smoothing", 1.5, ValueError, "at most 1"),
        ("z_loss", -1.0, ValueError, "at least 0"),
        ("soft_cap", 0.0, ValueError, "greater than 0"),
        ("axis_name", "model", ValueError, "enclosing shard_map"),
        ("implementation", "pallas", ValueError, "None, 'xla'"),
    ],
)
def test_bad_input(name, value, error, message):
    good = {"x": np.ones((2, 3)), "weight": np.ones((3, 5)), "labels": np.zeros(2, np.int32)}
    with pytest.raises(error, match=f"linear_cross_entropy: `{name}` .*{message}"):
        linear_cross_entropy(**good | {name: value})
