"""Each test fails when JAX changes something undocumented that `_jax_compat` relies on."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding

from jaxops import _jax_compat
from tests import absent_gpu

on_the_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs four CPU devices")


def run_python(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def sharding_by(*spec):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))
    return NamedSharding(mesh, jax.P(*spec))


@on_the_cpu
@pytest.mark.parametrize(
    ("spec", "grid"),
    [
        (("b", "a"), [[[0], [2]], [[1], [3]]]),
        ((None, "b"), [[[0, 2], [1, 3]]]),
        ((None, None), [[[0, 1, 2, 3]]]),
    ],
)
def test_shardings_are_read_and_built(spec, grid):
    assert _jax_compat.why_shardings_are_unreadable() is None
    sharding = sharding_by(*spec)
    found = _jax_compat.device_grid(sharding, 2, 4)
    assert found.tolist() == grid
    rebuilt = _jax_compat.sharding_from_grid(found, found.shape[:2], jax.devices()[:4])
    assert rebuilt.is_equivalent_to(sharding, 2)


@on_the_cpu
def test_a_lowering_rule_can_count_devices_and_use_custom_partitioning():
    counts, double = [], custom_partitioning(lambda x: 2 * x)
    double.def_partition(
        lambda mesh, operands, result: (
            mesh,
            lambda x: 2 * x,
            result.sharding,
            (operands[0].sharding,),
        ),
        sharding_rule="i -> i",
        decode_shardings=False,
    )

    def lower(ctx, x):
        counts.append(_jax_compat.device_count(ctx))
        rule = mlir.lower_fun(double, multiple_results=False)
        return rule(_jax_compat.with_stand_in_devices(ctx), x)

    primitive = Primitive("double")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lower)
    x = jax.device_put(np.arange(8), sharding_by(("a", "b")))
    np.testing.assert_array_equal(jax.jit(primitive.bind)(x), 2 * np.arange(8))
    assert counts == [4]


def test_operations_can_be_tagged():
    def negate(x):
        with _jax_compat.tagging_operations(jaxops_key="seven"):
            return -x

    assert 'jaxops_key = "seven"' in jax.jit(negate).lower(1.0).as_text()


@on_the_cpu
def test_a_primitive_can_follow_the_sharding_of_its_rows():
    """It takes two `float32[...]`, and gives `int32[..., 3]`."""
    primitive, row = Primitive("rows"), jax.ShapeDtypeStruct((3,), jnp.int32)
    primitive.def_abstract_eval(lambda x, y: _jax_compat.with_trailing_axes(y, row))

    def batch(axis, operands, dims):
        first = functools.partial(_jax_compat.mapped_axis_first, axis)
        return primitive.bind(*map(first, operands, dims)), 0

    def lower(ctx, *operands):
        def count(x, y):  # The carry starts out the same on all devices, and then depends on `x`.
            return jax.lax.fori_loop(0, 2, lambda _, n: n + x.astype(int), jnp.zeros(x.shape, int))

        rule = mlir.lower_fun(lambda *xy: jnp.stack([count(*xy)] * 3, -1), multiple_results=False)
        return rule(_jax_compat.without_operand_shardings(ctx), *operands)

    _jax_compat.register_batching_rule(primitive, batch)
    mlir.register_lowering(primitive, lower)
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Explicit,))
    x = jax.device_put(np.arange(4, dtype="f"), NamedSharding(mesh, jax.P("a")))
    y = jax.device_put(np.float32(1), NamedSharding(mesh, jax.P()))
    (found,) = jax.make_jaxpr(jax.vmap(primitive.bind, (0, None)))(x, y).out_avals
    assert (found.shape, found.dtype, found.sharding.spec) == ((4, 3), jnp.int32, jax.P("a", None))
    per_shard = jax.shard_map(lambda x: primitive.bind(x, x), mesh=mesh, out_specs=jax.P("a"))
    assert np.asarray(jax.jit(per_shard)(x))[:, 0].tolist() == [0, 2, 4, 6]


@absent_gpu.needs_cross_compiler
def test_a_compile_only_device_is_recognised():
    assert _jax_compat.is_compile_only(absent_gpu.devices()[0])
    assert not _jax_compat.is_compile_only(jax.devices()[0])


@absent_gpu.needs_cross_compiler
def test_the_plugin_can_be_asked_for_the_version_of_cudnn():
    from jax_cuda13_plugin import _versions

    assert callable(_versions.cudnn_get_version)


def test_the_gradient_of_cudnn_attention_saves_its_output_and_a_float32_residual(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")

    def swap(x, saved_output, residual):
        output, pull_back = jax.vjp(attend, x, x, x)
        assert _jax_compat.cudnn_saved_residual(pull_back, output).shape == (2, 4, 16)
        swapped = _jax_compat.with_cudnn_saved_results(pull_back, output, saved_output, residual)
        leaves = jax.tree.leaves(swapped)
        assert [sum(each is new for each in leaves) for new in (saved_output, residual)] == [1, 1]

    x = jax.ShapeDtypeStruct((2, 16, 4, 64), jnp.bfloat16)
    jax.eval_shape(swap, x, x, jax.ShapeDtypeStruct((2, 4, 16), jnp.float32))


def test_scopes_keep_their_own_objects_through_a_gradient():
    class Name(str):
        pass

    name = Name("layer")
    equations = jax.make_jaxpr(jax.grad(jax.named_scope(name)(jax.lax.sin)))(1.0).eqns
    assert all(_jax_compat.scope_names(each)[-1] is name for each in equations)
    transposed = {each.primitive.name: _jax_compat.is_transposed(each) for each in equations}
    assert (transposed["cos"], transposed["mul"]) == (False, True)


def test_an_equation_can_be_traced_again_with_its_line_and_scopes():
    def first(x):
        with jax.named_scope("inner"):
            return jax.lax.sin(x)

    (original,) = jax.make_jaxpr(first)(1.0).eqns

    def again(x):
        where = _jax_compat.traceback_of(original), _jax_compat.name_stack(original).extend("more")
        with jax.named_scope("outer"), _jax_compat.tracing_as(*where):
            return jax.lax.cos(x)

    (copy,) = jax.make_jaxpr(again)(1.0).eqns
    assert _jax_compat.scope_names(copy) == ["outer", "inner", "more"]
    lines = _jax_compat.source_lines(_jax_compat.traceback_of(copy))
    assert (__file__, first.__code__.co_firstlineno + 2) in lines


def test_functions_of_jax_are_told_from_the_users():
    def origin(function):
        traced = jax.make_jaxpr(function)(1.0).eqns[0].params["jaxpr"].jaxpr
        by_jax = _jax_compat.is_defined_by_jax(traced), _jax_compat.is_defined_by_jax_nn(traced)
        return _jax_compat.function_name(traced), *by_jax

    assert origin(jax.nn.silu) == ("silu", True, True)
    assert origin(lambda x: jnp.clip(x, 0, 1)) == ("clip", True, False)
    assert origin(jax.jit(lambda x: x + 1)) == ("<lambda>", False, False)


def test_the_equations_of_gelu_know_where_they_came_from():
    *inside, outside = jax.make_jaxpr(lambda x: jax.lax.sin(jax.nn.gelu(x)))(np.ones(7, "f")).eqns
    name = lambda each: _jax_compat.jax_nn_function_in(_jax_compat.traceback_of(each))  # noqa: E731
    assert ({name(each) for each in inside}, name(outside)) == ({"gelu"}, None)


def test_a_jaxpr_can_be_cut_short():
    jaxpr = jax.make_jaxpr(lambda x: (x + 1) * (x + 2))(1.0).jaxpr
    assert jax.core.eval_jaxpr(_jax_compat.jaxpr_up_to(jaxpr, jaxpr.eqns[-1]), [], 1.0) == [2, 3]


def test_a_backend_that_fails_is_named_and_can_be_skipped():
    program = """
import jax
from jax.extend import backend
from jaxops import _jax_compat
jax.config.update("jax_platforms", None)
backend.register_backend_factory("broken", lambda: 1 / 0, fail_quietly=False)
try:
    jax.devices()
except RuntimeError as error:
    print(*(failure := _jax_compat.failed_backend(error)))
_jax_compat.disable_backend(*failure)
backend.clear_backends()
print(jax.devices("cpu")[0].platform)
"""
    assert run_python(program) == "broken division by zero\ncpu"


def test_jax_tells_which_inputs_are_read():
    traced = jax.jit(lambda a, b: (a + 1, b * 2)[1]).trace(1.0, 2.0)
    assert list(_jax_compat.inputs_read(traced)) == [False, True]


def test_jax_tells_whether_its_backends_have_started():
    """`tests/test_fork.py` shows that it says no until then."""
    jax.devices()
    assert _jax_compat.backends_have_started()


def test_a_cache_of_ours_is_cleared_with_those_of_jax():
    program = """
import functools, jax
from jaxops import _jax_compat
_jax_compat.clear_with_jax_caches(cached := functools.cache(int))
cached()
jax.clear_caches()
print(cached.cache_info().currsize, _jax_compat.backends_have_started())
"""
    assert run_python(program) == "0 False"


@on_the_cpu
def test_xla_keeps_a_call_that_is_marked_as_one_kernel():
    """`tests/text/test_whole_loops.py` shows that it then runs as one."""

    def steps(x):
        return [jax.lax.fori_loop(0, 1000, lambda i, x: x.at[i].add(i), x)]

    marked = jax.jit(lambda x: _jax_compat.as_one_cpu_kernel(steps, x))
    x = np.zeros(1 << 16, np.int32)
    assert marked(x)[0][999] == 999
    assert 'xla_cpu_small_call="true"' in marked.lower(x).compile().as_text().split("\nENTRY")[1]


def test_xla_knows_the_compiler_options():
    assert _jax_compat.single_core_options()
    assert _jax_compat.no_gpu_autotuning_options()


@pytest.mark.parametrize(
    "removed",
    ["jax.extend.sharding.GSPMDSharding", "jax.experimental.xla_metadata.set_xla_metadata"],
)
def test_a_change_in_jax_costs_one_feature_and_not_the_import(removed):
    program = f"""
import functools, jax, jax.experimental.xla_metadata, jax.extend.sharding, numpy as np
jax.nn.gelu = functools.partial(jax.nn.gelu)
del {removed}
import jaxops
from jaxops.dispatch import partition
x = np.ones((8, 8), np.float32)
print(jaxops.explain(jaxops.fuse(lambda x: jax.nn.gelu(x @ x)), x).groups[0].op)
print(partition.why_no_automatic_axes())
"""
    op, reason = run_python(program).splitlines()
    assert op == "linear"
    assert "no longer shows XLA's shardings" in reason
