"""The default on automatic mesh axes: a trial on the shard, and XLA's own program where it wins."""

import contextlib
import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import serialize_executable
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding

import jaxops
from jaxops.dispatch.autotuning import cache
from jaxops.dispatch.autotuning.trial import Trial
from jaxops.ops.linear import api as linear
from tests import absent_gpu
from tests.dispatch.contest import Contest, X, choice, quick
from tests.dispatch.test_sharding import bytes_communicated, collectives, mesh_of, placed
from tests.ops.reference import normal

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def sharded(*spec, x=X):
    return jax.device_put(x, NamedSharding(mesh_of(AxisType.Auto), P(*spec)))


def operations(compiled):
    """The kind of each instruction, which two programs that do the same work have in common."""
    return sorted(re.findall(r"[\]})] ([a-z-]+)\(", compiled.as_text()))


@pytest.mark.parametrize("context", [contextlib.nullcontext, jax.set_mesh])
@pytest.mark.parametrize(
    ("spec", "rows"), [(("data",), 4), ((("data", "model"),), 2), ((), 8)], ids=str
)
def test_the_winner_of_a_trial_on_the_shard_runs_alone(context, spec, rows):
    double, x = Contest("wrong", "quick"), sharded(*spec)
    with context(x.sharding.mesh):
        compiled = jax.jit(double).lower(x).compile()
    np.testing.assert_array_equal(compiled(x), 2 * X)
    assert compiled(x).sharding.is_equivalent_to(x.sharding, 2)
    assert double.launched == [("wrong", (rows, 32)), ("quick", (rows, 32)), ("quick", (rows, 32))]
    assert "sine" not in operations(compiled)
    assert collectives(compiled.as_text()) == []


def inside_auto_axes(double):
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        automatic = jax.sharding.auto_axes(lambda x: double(x), out_sharding=P("data"))
        return jax.jit(automatic)(jax.device_put(X, P("data")))


def compiled_under_an_explicit_mesh(double):
    lowered = jax.jit(double).lower(x := sharded("data"))
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        compiled = lowered.compile()
    return compiled(x)


def compiled_after_x64_ends(double):
    with jax.enable_x64():
        lowered = jax.jit(double).lower(x := sharded("data", x=X.astype(np.float64)))
    compiled = lowered.compile()
    with jax.enable_x64():
        return np.asarray(compiled(x))


def inside_custom_partitioning(double):
    partitioned = custom_partitioning(lambda x: double(x))
    partitioned.def_partition(
        lambda mesh, operands, result: (mesh, double, result.sharding, (operands[0].sharding,)),
        sharding_rule="i j -> i j",
    )
    return jax.jit(partitioned)(sharded("data"))


def serialized(double):
    compiled = jax.jit(double).lower(x := sharded("data")).compile()
    return serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))(x)


@pytest.mark.parametrize("form", ["quick", "wrong"])
@pytest.mark.parametrize(
    "use",
    [
        inside_auto_axes,
        compiled_under_an_explicit_mesh,
        compiled_after_x64_ends,
        inside_custom_partitioning,
        serialized,
    ],
)
def test_the_default_works_wherever_xla_would(use, form):
    # `where` has a sharding rule of its own, which an explicit mesh in context would switch on.
    forms = {"quick": lambda x: jnp.where(x != 0, x + x, jnp.zeros(x.shape, x.dtype))}
    double = Contest(form, forms=forms)
    np.testing.assert_array_equal(use(double), 2 * X)
    assert len(double.launched) == (2 if form == "quick" else 1)  # Autotuned, then used if right.


def test_it_runs_eagerly_and_inside_other_transformations():
    double, x = Contest("quick"), sharded("data", x=X.reshape(4, 2, 32))
    np.testing.assert_array_equal(double(x), 2 * x)

    def step(x, _):
        return jax.checkpoint(jax.vmap(double))(x), None

    compiled = jax.jit(lambda x: jax.lax.scan(step, x, length=3)[0]).lower(x).compile()
    np.testing.assert_array_equal(compiled(x), 8 * x)
    assert {shape for _, shape in double.launched} == {(2, 2, 32)}
    assert "sine" not in operations(compiled)


@pytest.mark.parametrize("spec", [("data",), ("data", "model")], ids=["it wins", "split rows"])
def test_where_xla_is_chosen_the_program_is_xlas_own(spec):
    def centred(x):
        return x - x.max(-1, keepdims=True)

    contest, x = Contest("wrong", xla=centred), sharded(*spec)
    ours, xla = (
        jax.jit(lambda x, name=name: jnp.exp(contest(x, name))).lower(x).compile()
        for name in (None, "xla")
    )
    np.testing.assert_array_equal(ours(x), xla(x))
    assert operations(ours) == operations(xla)
    assert bool(contest.launched) == (spec == ("data",))


def test_explain_and_tune_report_on_the_shard(monkeypatch):
    monkeypatch.setenv("JAXOPS_TRIALS", "0")
    double, x = Contest("slow", "quick"), sharded("data")
    compiled = jax.jit(double)
    compiled(x)
    assert choice(double, x) == (
        "xla",
        "JAXOPS_TRIALS switches autotuning off, and nothing is cached for this call "
        "(for a shard of x: float32[4,32])",
    )
    assert "the reduced axis is sharded" in choice(double, sharded(None, "data"))[1]

    assert jaxops.tune(double, x).groups[0].implementation == "rival"
    for function in (compiled, jax.jit(lambda x: double(x, "rival"))):
        double.launched.clear()
        np.testing.assert_array_equal(function(x), 2 * X)
        assert double.launched == [("quick", (4, 32))]


def test_equal_calls_that_are_sharded_differently_each_get_their_own_choice():
    double = Contest("quick")
    arrays = sharded("data"), sharded(None, "data")
    function = jax.jit(lambda *arrays: [double(x) for x in arrays])
    np.testing.assert_array_equal(function(*arrays), [2 * X] * 2)
    text = str(jaxops.explain(function, *arrays))
    assert "rival: fastest in autotuning" in text
    assert "xla: the reduced axis is sharded" in text


def test_a_kernel_that_supports_only_a_shard_is_used():
    double = Contest("quick", why_unsupported=lambda x: "too large" if len(x) > 4 else None)
    assert choice(double, sharded("data"))[0] == "rival"
    assert choice(double, sharded())[1] == "rival does not support the call: too large"


def test_a_call_that_no_kernel_supports_is_not_put_off():
    double = Contest("quick", why_unsupported=lambda x: "too odd")
    assert "custom_call" not in jax.jit(double).lower(sharded("data")).as_text()


def test_an_export_holds_no_choice_to_make():
    exported = jax.export.export(jax.jit(Contest("quick", trusted=True)))(sharded("data"))
    assert "CustomSPMDPartitioning" not in exported.mlir_module()


@pytest.mark.parametrize(
    ("specs", "implementation"),
    [
        ({"x": P("data"), "weight": P(None, "model")}, "pallas"),
        ({"x": P("data"), "weight": P("data")}, "pallas"),
        ({"x": P(("data", "model")), "weight": P(None, "model")}, "pallas"),
        ({"x": P("data", "model"), "weight": P("model")}, "xla"),
        ({"x": P("data"), "weight": P("model")}, "xla"),
    ],
    ids=["column parallel", "fsdp", "fsdp by columns", "row parallel", "row parallel weight"],
)
def test_a_product_takes_a_kernel_only_where_xla_would_not_sum_across_devices(
    specs, implementation, monkeypatch
):
    stand_in = dataclasses.replace(
        linear.LINEAR.kernels[0],
        platform=jax.default_backend().replace("gpu", "cuda"),
        why_unsupported=lambda *args, **kwargs: None,
        candidates=lambda *args, **kwargs: [None],
        run=lambda x, weight, **unused: x @ weight,
    )
    monkeypatch.setattr(linear, "LINEAR", dataclasses.replace(linear.LINEAR, kernels=(stand_in,)))
    won = Trial({"xla": 2.0, "pallas None": 1.0})
    monkeypatch.setattr(cache, "find", lambda *args, **kwargs: won)

    arrays = {"x": normal(0, (64, 16)), "weight": normal(1, (16, 8))}
    operands = placed(arrays, mesh_of(AxisType.Auto), specs)
    ours, xla = (
        jax.jit(lambda o, name=name: jaxops.linear(**o, implementation=name))
        .lower(operands)
        .compile()
        for name in (None, "xla")
    )
    assert choice(lambda o: jaxops.linear(**o), operands)[0] == implementation
    np.testing.assert_allclose(ours(operands), xla(operands), atol=1e-5)
    assert bytes_communicated(ours.as_text()) <= bytes_communicated(xla.as_text())
    assert (operations(ours) == operations(xla)) or implementation == "pallas"


CACHED_PROGRAM = """
import sys, warnings, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
from tests.dispatch.contest import Contest, X, choice
mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("data",))
x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))

def is_compiled(**keywords):
    double = Contest("quick", **keywords)
    assert (jax.jit(lambda x: double(x))(x) == 2 * X).all()
    assert choice(double, x)[0] == "rival"
    return bool(double.launched)

with warnings.catch_warnings(record=True) as caught:
    is_compiled()
assert "jax_remove_custom_partitioning_ptr_from_cache_key" in str(caught[0].message)
warnings.simplefilter("error")
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
assert [is_compiled(), is_compiled()] == [True, False]
assert is_compiled(version=2)
"""


@pytest.mark.one_jax
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="its mesh is of CPUs")
def test_the_persistent_compilation_cache_hits_and_knows_the_kernels_version(tmp_path):
    command = [sys.executable, "-c", CACHED_PROGRAM, tmp_path / "programs"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_older_partitioner_gets_xla():
    double, x = Contest("quick", xla=quick), sharded("data")
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        assert "Shardy" in choice(double, x)[1]
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@absent_gpu.needs_cross_compiler
def test_on_h100s_a_winning_attention_kernel_is_partitioned_and_xlas_loops_are_gone(monkeypatch):
    def last_wins(request, **unused):
        return Trial({"xla": 2.0, str(request.candidates[-1]): 1.0})

    monkeypatch.setattr(cache, "find", last_wins)
    monkeypatch.setattr("jaxops.dispatch.autotuning.choice.Target.has_real_device", True)
    gpus = absent_gpu.devices("h100", 4)
    sharding = NamedSharding(mesh_of(AxisType.Auto, gpus), P("data", None, "model"))
    x = jax.ShapeDtypeStruct((4, 2048, 8, 64), jnp.bfloat16, sharding=sharding)

    def loss(query, key, value):
        return jaxops.attention(query, key, value, is_causal=True).astype(jnp.float32).sum()

    with jax.default_device(gpus[0]):
        hlo = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile().as_text()
    assert hlo.count('custom_call_target="mosaic_gpu') == 3
    assert " while(" not in hlo
    assert collectives(hlo) == []
