"""One suite for every op and every implementation, against float64. The ops are in `cases.py`."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from tests.ops.cases import (
    BY_NAME,
    CASES,
    IMPLEMENTATIONS,
    Sizes,
    differentiable,
    every_case,
    gradients_of,
    loss_of,
    marks_of,
    value_and_gradients,
)
from tests.ops.reference import assert_close, float64, in_x64

DTYPES = ["float32", "bfloat16", "float16"]


def across_implementations(pairs, interpreted):
    """Each `(case, variant)` on each implementation.

    The interpreter takes seconds to compile a kernel, so it gets only what `interpreted` picks.
    """
    return [
        pytest.param(case, variant, name, id=f"{case.name}-{variant}-{name}", marks=marks_of(name))
        for (case, variant), name in itertools.product(pairs, IMPLEMENTATIONS)
        if name == "xla" or case.has_kernel
        if name != "interpret" or interpreted(case, variant)
    ]


@functools.cache
def gradient_of_reference(case):
    """Cached, so that it is compiled once for all dtypes and implementations."""
    return gradients_of(case.reference)


@pytest.mark.parametrize(
    ("case", "dtype", "implementation"),
    across_implementations(
        itertools.product(CASES, DTYPES),
        interpreted=lambda case, dtype: dtype == DTYPES[CASES.index(case) % 3],
    ),
)
def test_values_and_gradients_on_odd_shapes(case, dtype, implementation):
    check_values_and_gradients(case, dtype, implementation)


@pytest.mark.optimized
@every_case
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_values_and_gradients_with_the_optimiser_on(case, dtype):
    check_values_and_gradients(case, dtype, "xla")


def check_values_and_gradients(case, dtype, implementation):
    operands = case.operands(dtype, rows=(67,), features=case.odd_features, outputs=72)
    y, gradients = jax.jit(value_and_gradients(case.using(implementation)))(operands)

    assert y.dtype == dtype
    assert_close(y, case.reference(float64(operands)))
    chex.assert_trees_all_equal_dtypes(gradients, operands)
    assert_close(differentiable(gradients), in_x64(gradient_of_reference(case), operands))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_pmap=True)
    def test_every_op(self):
        for case in CASES:
            operands = case.operands()
            assert_close(self.variant(case.op)(operands), case.reference(float64(operands)))


# A transformation takes an op, its operands, and the names of those that have the rows' axes.
ONLY_X = ("x",)


def plainly(op, operands, by_row=ONLY_X):
    return value_and_gradients(op)(operands)


def shifted(operands, amount):
    return operands | {name: v * (1 + amount) for name, v in differentiable(operands).items()}


def stacked(operands, names, axis=0):
    """`operands`, with a new axis of two different values in those that `names` lists."""
    others = shifted(operands, 0.25)
    return {
        name: jnp.stack([value, others[name]], min(axis, value.ndim)) if name in names else value
        for name, value in operands.items()
    }


def vmap_over(names):
    def transform(op, operands, by_row):
        mapped = names(operands)
        axes = {name: min(1, v.ndim) if name in mapped else None for name, v in operands.items()}
        batch = stacked(operands, mapped, axis=1)
        return jax.vmap(value_and_gradients(op), in_axes=(axes,))(batch)

    return transform


def gradient_of_nested_vmaps(op, operands, by_row):
    """The inner maps the parameters and the outer the rows, so that neither maps everything."""
    rows = {name: 0 if name in by_row else None for name in operands}
    parameters = {name: None if name in by_row else 0 for name in operands}
    nested = jax.vmap(jax.vmap(op, in_axes=(parameters,)), in_axes=(rows,))
    batch = stacked(operands, operands)
    # Unlike `value_and_gradients`, this has only one forward kernel to compile.
    y, pull_back = jax.vjp(lambda varied: nested(batch | varied), differentiable(batch))
    return y, pull_back(jax.grad(loss_of(lambda y: y))(y))


def forward_mode(op, operands, by_row=ONLY_X):
    primals = differentiable(operands)
    tangents = jax.tree.map(jnp.cos, primals)
    return jax.jvp(lambda varied: op(operands | varied), (primals,), (tangents,))


def gradient_and_its_tangent(op, operands, by_row=ONLY_X):
    return forward_mode(gradients_of(op), operands)


def reverse_over_reverse(op, operands, by_row):
    def squared_gradient(varied):
        return jnp.sum(gradients_of(op)(operands | varied)["x"] ** 2)

    return jax.grad(squared_gradient)(differentiable(operands))


def second_derivative_in_scan(op, operands, by_row):
    def total(amount):
        def step(carry, factor):
            return carry + loss_of(op)(shifted(operands, factor * amount)), None

        return jax.lax.scan(step, jnp.zeros_like(amount), jnp.array([0.5, 1.0]))[0]

    return jax.hessian(total)(jnp.asarray(0.25))


def pmapped(op, operands, by_row):
    axes = {name: 0 if name in by_row else None for name in operands}
    return jax.pmap(value_and_gradients(op), in_axes=(axes,))(operands)


def shard_mapped(op, operands, by_row):
    """The parameters are replicated, so their gradients need a sum across devices."""
    specs = {name: P("rows") if name in by_row else P() for name in operands}
    mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")
    return value_and_gradients(
        jax.shard_map(op, mesh=mesh, in_specs=(specs,), out_specs=P("rows"))
    )(operands)


def all_at_once(op, operands, by_row=ONLY_X):
    """jvp of grad of shard_map of scan of checkpoint of vmap."""
    specs = {name: P("rows") if name in by_row else P() for name in operands}

    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices()[:2], "rows"), in_specs=(specs,), out_specs=P("rows")
    )
    def layered(operands):
        rows = {name: operands[name] for name in by_row}
        mapped = jax.checkpoint(jax.vmap(lambda row: op(operands | row)))
        return jax.lax.map(mapped, rows)

    return forward_mode(gradients_of(layered), operands)


TRANSFORMS = {
    "vmap over x": vmap_over(lambda operands: {"x"}),
    "vmap over all but x": vmap_over(lambda operands: operands.keys() - {"x"}),
    "grad of nested vmaps": gradient_of_nested_vmaps,
    "jvp": forward_mode,
    "grad of grad": reverse_over_reverse,
    "hessian in scan": second_derivative_in_scan,
    "pmap": pmapped,
    "shard_map": shard_mapped,
    "all at once": all_at_once,
}
# These change only how the result is computed, so the reference does without them.
PLAIN_FORMS = {shard_mapped: plainly, all_at_once: gradient_and_its_tangent}
# Those that change the shapes that a row kernel gets. The others would repeat one of these.
INTERPRETED = ("vmap over x", "vmap over all but x", "grad of nested vmaps", "pmap", "all at once")


# All ops share their batching and sharding rules, so only one row op and one matmul op get each
# transformation by itself. Every op gets them all at once, and its kernel gets a `vmap`.
@pytest.mark.parametrize(
    ("case", "name", "implementation"),
    across_implementations(
        [
            *itertools.product([BY_NAME["softmax"], BY_NAME["rms_norm_linear"]], TRANSFORMS),
            *(
                (case, name)
                for case in CASES
                for name in ("all at once", "vmap over x")
                if case.name not in ("softmax", "rms_norm_linear")
            ),
        ],
        interpreted=lambda case, name: (
            name in INTERPRETED
            if case.name == "softmax"
            else name in ("vmap over x", "grad of nested vmaps")
        ),
    ),
)
@pytest.mark.slow
def test_transformations(case, name, implementation):
    if name in ("pmap", "shard_map", "all at once") and jax.device_count() < 4:
        pytest.skip("needs four devices")
    transformed = functools.partial(
        TRANSFORMS[name], case.using(implementation), by_row=case.by_row
    )
    actual = (transformed if name == "pmap" else jax.jit(transformed))(case.operands())
    assert_close(actual, reference_under(case, PLAIN_FORMS.get(TRANSFORMS[name], TRANSFORMS[name])))


@functools.cache
def reference_under(case, transform):
    return in_x64(functools.partial(transform, case.reference, by_row=case.by_row), case.operands())


def expected(case):
    return reference_under(case, plainly)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "linear", "layer_norm_linear"])
def test_one_tangent_at_a_time(name):
    """Each rule has a branch for every operand whose tangent is zero."""
    case = BY_NAME[name]
    operands = case.operands()

    def gradients(op):
        def of(name, operands):
            return jax.grad(lambda value: loss_of(op)(operands | {name: value}))(operands[name])

        return lambda operands: {name: of(name, operands) for name in differentiable(operands)}

    assert_close(jax.jit(gradients(case.using("xla")))(operands), expected(case)[1])


@pytest.mark.parametrize("name", ["log_softmax", "layer_norm_linear"])
def test_eagerly_with_every_debugging_aid(name):
    case = BY_NAME[name]
    operands = case.operands()
    with jax.debug_nans(True), jax.disable_jit(), jax.checking_leaks(), jax.enable_checks(True):
        actual = value_and_gradients(case.op)(operands)
    assert_close(actual, expected(case))


@pytest.mark.parametrize("compile_", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_debug_nans_reports_a_nan_that_an_op_makes(compile_):
    x = jnp.array([0.0, jnp.inf])
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        compile_(jaxops.softmax)(x)


@every_case
def test_float64(case):
    with jax.enable_x64():
        actual = jax.jit(value_and_gradients(case.op))(float64(case.operands()))
    assert actual[0].dtype == jnp.float64
    assert_close(actual, expected(case))


@every_case
def test_x64_does_not_widen_float32(case):
    operands = case.operands()
    with jax.enable_x64():
        y, gradients = jax.eval_shape(value_and_gradients(case.op), operands)
    assert {leaf.dtype for leaf in (y, *differentiable(gradients).values())} == {
        np.dtype("float32")
    }


@pytest.mark.parametrize(
    ("case", "empty"),
    [
        pytest.param(case, empty, id=f"{case.name}-{empty}")
        for case in CASES
        for empty in ({"rows": (0, 3)}, {"features": 0, "outputs": 0})
        if 0 in Sizes(**empty).shape(case.result)
    ],
)
def test_empty_shapes(case, empty):
    operands = case.operands(**empty)
    with jax.debug_nans(True):  # No kernel runs on empty arrays, so this works on any JAX.
        y, gradients = jax.jit(value_and_gradients(case.using("interpret")))(operands)
    assert y.shape == Sizes(**empty).shape(case.result)
    assert y.size == 0
    chex.assert_trees_all_equal(gradients, jax.tree.map(jnp.zeros_like, operands))


def test_a_product_over_no_features_is_the_bias():
    bias = jnp.arange(3.0)
    y = jaxops.layer_norm_linear(jnp.ones((2, 0)), None, None, jnp.ones((0, 3)), bias)
    np.testing.assert_array_equal(y, [bias, bias])


def with_symbolic_batch(operands, by_row=ONLY_X):
    (batch,) = jax.export.symbolic_shape("batch")
    return {
        name: jax.ShapeDtypeStruct((batch, *v.shape[1:]) if name in by_row else v.shape, v.dtype)
        for name, v in operands.items()
    }


@every_case
def test_export_with_a_symbolic_batch_is_portable(case):
    operands = case.operands()
    function = jax.jit(value_and_gradients(case.op))
    types = with_symbolic_batch(operands, case.by_row)
    exported = jax.export.export(function, platforms=["cpu", "cuda"])(types)

    assert "mosaic" not in exported.mlir_module()
    assert "callback" not in exported.mlir_module()
    assert_close(exported.call(operands), expected(case))


def test_export_for_cuda_alone_holds_no_kernel():
    case = BY_NAME["layer_norm_linear"]
    exported = jax.export.export(jax.jit(case.op), platforms=["cuda"])(case.operands(jnp.bfloat16))
    assert "custom_call" not in exported.mlir_module()
