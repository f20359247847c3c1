"""Every op on sharded operands: right values, and a kernel on each shard with no communication.

Values are checked on CPU devices, where plain JAX stands in for the kernels and goes through the
same partitioning. The real kernels are compiled for four H100s.
"""

import contextlib
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxops
from jaxops.ops.linear import api as linear
from jaxops.ops.softmax import api as softmax
from pallas_kernels.matmul.activation import Gelu
from tests import absent_gpu
from tests.ops import reference
from tests.ops.cases import BY_NAME, every_case, value_and_gradients
from tests.ops.reference import assert_close, float64, in_x64, normal

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
both_axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)

LAYOUTS = {
    "rows": {"x": P("data", "model"), "residual": P("data", "model")},
    "columns": {"x": P("data"), "weight": P(None, "model"), "bias": P("model")},
    "reduced": {"x": P("data", None, "model"), "weight": P("model")},
    "fsdp": {"x": P("data"), "weight": P("data"), "scale": P("data"), "bias": P("data")},
    "fsdp by columns": {"x": P(("model", "data")), "weight": P(None, "data")},
}
SIZES = {"rows": (4, 6), "features": 32, "outputs": 48}


def mesh_of(axis_type, devices=None):
    grid = np.reshape((devices or jax.devices())[:4], (2, 2))
    types = axis_type if isinstance(axis_type, tuple) else (axis_type,) * 2
    return Mesh(grid, ("data", "model"), axis_types=types)


def placed(operands, mesh, specs):
    return {
        k: jax.device_put(v, NamedSharding(mesh, specs.get(k, P()))) for k, v in operands.items()
    }


def collectives(hlo):
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return sorted(re.findall(pattern, hlo))


@functools.cache
def expected(case):
    return in_x64(value_and_gradients(case.reference), case.operands(**SIZES))


@every_case
@pytest.mark.parametrize("layout", ["reduced", "fsdp"])
def test_xla_forms_on_explicit_axes(case, layout):
    mesh = mesh_of(AxisType.Explicit)
    operands = placed(case.operands(**SIZES), mesh, LAYOUTS[layout])
    with jax.set_mesh(mesh):
        y, gradients = jax.jit(value_and_gradients(case.using("xla")))(operands)
    assert_close((y, gradients), expected(case))
    assert jax.tree.map(jax.typeof, gradients) == jax.tree.map(jax.typeof, operands)


@every_case
@both_axis_types
def test_eagerly_with_no_mesh_set(case, axis_type):
    operands = case.operands(**SIZES)
    specs = LAYOUTS["reduced"] | {"bias": P("data"), "scale": P("data"), "logit_bias": P("data")}
    assert_close(case.op(placed(operands, mesh_of(axis_type), specs)), expected(case)[0])


def test_vmap_over_a_sharded_batch_with_weights_split_by_columns():
    case, mesh = BY_NAME["layer_norm_linear"], mesh_of(AxisType.Explicit)
    operands = placed(case.operands(**SIZES), mesh, LAYOUTS["columns"])
    mapped = jax.vmap(case.op, in_axes=({name: 0 if name == "x" else None for name in operands},))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(value_and_gradients(mapped))(operands), expected(case))


def test_an_activation_that_captures_a_value_split_where_the_product_is_not():
    case, mesh = BY_NAME["linear"], mesh_of(AxisType.Explicit)
    operands = placed(case.operands(**SIZES), mesh, {"x": P("data"), "gain": P("model")})
    with jax.set_mesh(mesh):
        assert_close(jax.jit(value_and_gradients(case.op))(operands), expected(case))


@pytest.fixture
def shards(monkeypatch):
    """Swap plain JAX in for the kernels of softmax and norm + linear, and list their `x`."""
    seen = []

    def swap(module, name, run):
        op = getattr(module, name)

        def launch(x, *args, config, interpret, **kwargs):
            seen.append(x.shape)
            with jax.numpy_rank_promotion("allow"):
                return run(x, *args, **kwargs)

        stand_in = dataclasses.replace(
            op.kernels[0],
            platform=jax.default_backend().replace("gpu", "cuda"),
            why_unsupported=lambda *args, **kwargs: None,
            candidates=lambda *args, **kwargs: [None],
            run=launch,
        )
        monkeypatch.setattr(module, name, dataclasses.replace(op, kernels=(stand_in,)))

    def softmax_rows(x, mask, bias, scale, *, is_causal, log):
        keep = True if mask is None else mask
        keep = keep & jnp.tri(*x.shape[-2:], dtype=bool) if is_causal else keep
        return jax.nn.softmax(x * scale + (0 if bias is None else bias), where=keep)

    def norm_linear(x, scale, offset, weight, *, bias, activation, return_statistics, **unused):
        y = reference.layer_norm(x, scale, offset) @ weight + bias
        if isinstance(activation, Gelu):
            activation = functools.partial(jax.nn.gelu, approximate=activation is Gelu.TANH)
        y = y if activation is None else activation(y)
        return (y, x.mean(-1), (x.var(-1) + 1e-5) ** -0.5) if return_statistics else y

    swap(softmax, "SOFTMAX", softmax_rows)
    swap(linear, "LAYER_NORM_LINEAR", norm_linear)
    return seen


@both_axis_types
@pytest.mark.parametrize("set_mesh", [True, False], ids=["set_mesh", "no mesh set"])
@pytest.mark.parametrize(
    ("name", "layout", "shard"),
    [
        ("softmax", "rows", (2, 3, 32)),
        ("layer_norm_linear", "rows", (2, 3, 32)),
        ("layer_norm_linear", "columns", (2, 6, 32)),
    ],
)
def test_a_kernel_runs_on_its_shard_alone(shards, axis_type, set_mesh, name, layout, shard):
    case, mesh = BY_NAME[name], mesh_of(axis_type)
    operands = placed(case.operands(**SIZES), mesh, LAYOUTS[layout])
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        compiled = jax.jit(case.using("pallas")).lower(operands).compile()
    assert_close(compiled(operands), expected(case)[0])
    assert shards[-1] == shard
    assert collectives(compiled.as_text()) == []


@both_axis_types
@pytest.mark.parametrize("name", ["softmax", "layer_norm_linear"])
def test_a_kernel_never_sees_part_of_a_row(shards, axis_type, name):
    case, mesh = BY_NAME[name], mesh_of(axis_type)
    operands = placed(case.operands(**SIZES), mesh, LAYOUTS["reduced"])
    split = NamedSharding(mesh, LAYOUTS["reduced"]["x"])
    y = jax.jit(case.using("pallas"), out_shardings=split)(operands)
    assert_close(y, expected(case)[0])
    assert shards[-1] == (2, 6, 32)


@both_axis_types
@pytest.mark.parametrize("spec", [P(("model", "data")), P("model", "data")], ids=str)
def test_a_shard_of_the_queries_knows_its_place_in_a_causal_mask(shards, axis_type, spec):
    x = normal(0, (4, 8, 8))
    sharded = jax.device_put(x, NamedSharding(mesh_of(axis_type), spec))
    function = jax.jit(lambda x: jaxops.softmax(x, is_causal=True, implementation="pallas"))
    assert_close(function(sharded), reference.softmax(float64(x), is_causal=True))
    assert collectives(function.lower(sharded).compile().as_text()) == []


def test_rows_that_the_devices_do_not_divide(shards):
    x, sharding = normal(0, (7, 8)), NamedSharding(mesh_of(AxisType.Auto), P(("data", "model")))

    @jax.jit
    def function(x):
        x = jax.lax.with_sharding_constraint(x, sharding)
        return jaxops.softmax(x, is_causal=True, implementation="pallas")

    assert_close(function(x), reference.softmax(float64(x), is_causal=True))
    assert shards[-1] == (2, 8)


def test_explicit_axes_inside_a_partial_shard_map(shards):
    case, mesh = BY_NAME["softmax"], mesh_of(AxisType.Explicit)
    operands = placed(case.operands(**SIZES), mesh, LAYOUTS["rows"])
    specs = {name: P("data") if name == "x" else P() for name in operands}
    with jax.set_mesh(mesh):
        inner = jax.shard_map(
            case.using("pallas"), in_specs=(specs,), out_specs=P("data"), axis_names={"data"}
        )
        assert_close(jax.jit(inner)(operands), expected(case)[0])
    assert shards[-1] == (2, 3, 32)


def test_mixed_axes_take_xla_and_refuse_a_named_kernel(shards):
    case, mesh = BY_NAME["softmax"], mesh_of((AxisType.Explicit, AxisType.Auto))
    operands = placed(case.operands(**SIZES), mesh, LAYOUTS["rows"])
    assert_close(jax.jit(case.op)(operands), expected(case)[0])
    assert "mixes automatic axes" in jaxops.explain(case.op, operands).groups[0].reason
    with pytest.raises(NotImplementedError, match="mixes automatic axes"):
        jax.jit(case.using("pallas"))(operands)


@absent_gpu.needs_interpreter
@pytest.mark.parametrize(
    ("name", "axis_type"), [("layer_norm_linear", AxisType.Explicit), ("rms_norm", AxisType.Auto)]
)
def test_the_interpreted_kernels_with_fsdp_weights(name, axis_type):
    case, mesh = BY_NAME[name], mesh_of(axis_type)
    operands = placed(case.operands(**SIZES), mesh, LAYOUTS["fsdp"])
    with jax.set_mesh(mesh):
        assert_close(
            jax.jit(value_and_gradients(case.using("interpret")))(operands), expected(case)
        )


def hlo_for_four_h100s(function, case, axis_type, layout, set_mesh=True):
    gpus = absent_gpu.devices("h100", 4)
    mesh = mesh_of(axis_type, gpus)
    operands = case.operands(jnp.bfloat16, rows=(4, 128), features=128, outputs=256)
    shapes = {
        name: jax.ShapeDtypeStruct(
            v.shape, v.dtype, sharding=NamedSharding(mesh, LAYOUTS[layout].get(name, P()))
        )
        for name, v in operands.items()
    }
    with jax.default_device(gpus[0]), jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        return jax.jit(function).lower(shapes).compile().as_text()


@absent_gpu.needs_cross_compiler
@both_axis_types
@pytest.mark.parametrize(("name", "layout"), [("softmax", "rows"), ("linear", "columns")])
def test_on_h100s_the_forward_program_has_no_communication(axis_type, name, layout):
    case = BY_NAME[name]
    hlo = hlo_for_four_h100s(case.using("pallas"), case, axis_type, layout, set_mesh=False)
    assert hlo.count('custom_call_target="mosaic_gpu') == 1
    assert collectives(hlo) == []


@absent_gpu.needs_cross_compiler
@pytest.mark.parametrize(
    ("axis_type", "layout"), [(AxisType.Auto, "fsdp"), (AxisType.Explicit, "fsdp by columns")]
)
def test_on_h100s_fsdp_training_communicates_no_more_than_xla(axis_type, layout):
    case = BY_NAME["layer_norm_linear"]

    def step(implementation):
        return jax.value_and_grad(lambda o: case.using(implementation)(o).astype(jnp.float32).sum())

    ours, xla = (
        hlo_for_four_h100s(step(name), case, axis_type, layout) for name in ("pallas", "xla")
    )
    assert ours.count('custom_call_target="mosaic_gpu') == 2
    assert 0 < bytes_communicated(ours) <= bytes_communicated(xla)


def bytes_communicated(hlo):
    """The sizes of the results of all collectives."""
    total = 0
    for line in filter(collectives, hlo.splitlines()):
        result = re.split(r" [a-z-]+\(", line.partition(" = ")[2])[0]
        for bits, sizes in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", result):
            total += int(bits) // 8 * int(np.prod([int(size) for size in sizes.split(",") if size]))
    return total
