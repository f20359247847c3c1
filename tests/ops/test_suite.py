"""One suite for every op and every implementation, against float64."""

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
    BY_ROW,
    CASES,
    IMPLEMENTATIONS,
    every_case,
    every_implementation,
    loss_of,
    marks_of,
    value_and_gradients,
)
from tests.ops.reference import assert_close, float64, in_x64


@every_case
@every_implementation
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_values_and_gradients_on_odd_shapes(case, implementation, dtype):
    # The matmul kernels need multiples of 8; the row kernels take any length.
    features = 136 if "linear" in case.name else 197
    operands = case.operands(dtype, rows=(67,), features=features, outputs=72)
    y, gradients = jax.jit(value_and_gradients(case.using(implementation)))(operands)

    assert y.dtype == dtype
    assert_close(y, case.reference(float64(operands)))
    chex.assert_trees_all_equal_dtypes(gradients, operands)
    assert_close(gradients, in_x64(jax.grad(loss_of(case.reference)), operands))


class TestVariants(chex.TestCase):
    @chex.all_variants
    def test_every_op(self):
        for case in CASES:
            operands = case.operands()
            assert_close(self.variant(case.op)(operands), case.reference(float64(operands)))


def shifted(operands, amount):
    return jax.tree.map(lambda operand: operand * (1 + amount), operands)


def stacked(operands, names, axis=0):
    """`operands`, with a new axis of two different values in those that `names` lists."""
    return {
        name: jnp.stack([value, value * 1.25], min(axis, value.ndim)) if name in names else value
        for name, value in operands.items()
    }


def vmap_over(names):
    def transform(op, operands):
        mapped = names(operands)
        axes = {name: min(1, v.ndim) if name in mapped else None for name, v in operands.items()}
        batch = stacked(operands, mapped, axis=1)
        return jax.vmap(value_and_gradients(op), in_axes=(axes,))(batch)

    return transform


def gradient_of_nested_vmaps(op, operands):
    """The inner maps the parameters and the outer the rows, so that neither maps everything."""
    by_row = {name: 0 if name in BY_ROW else None for name in operands}
    parameters = {name: None if name in BY_ROW else 0 for name in operands}
    nested = jax.vmap(jax.vmap(op, in_axes=(parameters,)), in_axes=(by_row,))
    return value_and_gradients(nested)(stacked(operands, operands))


def forward_mode(op, operands):
    return jax.jvp(op, (operands,), (jax.tree.map(jnp.cos, operands),))


def hessian_times_vector(op, operands):
    return forward_mode(jax.grad(loss_of(op)), operands)[1]


def reverse_over_reverse(op, operands):
    return jax.grad(lambda o: jnp.sum(jax.grad(loss_of(op))(o)["x"] ** 2))(operands)


def second_derivative_in_scan(op, operands):
    def total(amount):
        def step(carry, factor):
            return carry + loss_of(op)(shifted(operands, factor * amount)), None

        return jax.lax.scan(step, jnp.zeros_like(amount), jnp.array([0.5, 1.0]))[0]

    return jax.hessian(total)(jnp.asarray(0.25))


def checkpointed(op, operands):
    return jax.grad(loss_of(jax.checkpoint(op)))(operands)


def pmapped(op, operands):
    axes = {name: 0 if name in BY_ROW else None for name in operands}
    return jax.pmap(value_and_gradients(op), in_axes=(axes,))(operands)


def shard_mapped(op, operands):
    """The parameters are replicated, so their gradients need a sum across devices."""
    specs = {name: P("rows") if name in BY_ROW else P() for name in operands}
    mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")
    return value_and_gradients(
        jax.shard_map(op, mesh=mesh, in_specs=(specs,), out_specs=P("rows"))
    )(operands)


TRANSFORMS = {
    "vmap over x": vmap_over(lambda operands: {"x"}),
    "vmap over all but x": vmap_over(lambda operands: operands.keys() - {"x"}),
    "grad of nested vmaps": gradient_of_nested_vmaps,
    "jvp": forward_mode,
    "jvp of grad": hessian_times_vector,
    "grad of grad": reverse_over_reverse,
    "hessian in scan": second_derivative_in_scan,
    "checkpoint": checkpointed,
    "pmap": pmapped,
    "shard_map": shard_mapped,
}


def transformation_tests():
    """The interpreter takes seconds to compile a launch, so it gets one op of each kind."""
    for case, name in itertools.product(CASES, TRANSFORMS):
        for implementation in IMPLEMENTATIONS:
            if implementation != "interpret" or case.name in ("softmax", "layer_norm_linear"):
                label = f"{case.name}-{name}-{implementation}"
                yield pytest.param(
                    case, name, implementation, id=label, marks=marks_of(implementation)
                )


@pytest.mark.parametrize(("case", "name", "implementation"), list(transformation_tests()))
def test_transformations(case, name, implementation):
    if name in ("pmap", "shard_map") and jax.device_count() < 4:
        pytest.skip("needs four devices")
    transformed = functools.partial(TRANSFORMS[name], case.using(implementation))
    actual = (transformed if name == "pmap" else jax.jit(transformed))(case.operands())
    assert_close(actual, expected(case, TRANSFORMS[name]))


@functools.cache
def expected(case, transform=lambda op, operands: value_and_gradients(op)(operands)):
    return in_x64(functools.partial(transform, case.reference), case.operands())


@every_case
def test_one_tangent_at_a_time(case):
    """Each rule has a branch for every operand whose tangent is zero."""
    operands = case.operands()

    def gradients(op):
        def of(name, operands):
            return jax.grad(lambda value: loss_of(op)(operands | {name: value}))(operands[name])

        return lambda operands: {name: of(name, operands) for name in operands}

    assert_close(jax.jit(gradients(case.using("xla")))(operands), expected(case)[1])


@every_case
def test_eagerly_with_every_debugging_aid(case):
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
        operands = case.operands(jnp.float64)
        actual = jax.jit(value_and_gradients(case.op))(operands)
    assert actual[0].dtype == jnp.float64
    assert_close(actual, in_x64(value_and_gradients(case.reference), operands))


@every_case
def test_x64_does_not_widen_float32(case):
    operands = case.operands()
    with jax.enable_x64():
        y, gradients = jax.eval_shape(value_and_gradients(case.op), operands)
    assert {leaf.dtype for leaf in jax.tree.leaves((y, gradients))} == {np.dtype("float32")}


@every_case
@pytest.mark.parametrize("empty", [{"rows": (0, 3)}, {"features": 0, "outputs": 0}], ids=str)
def test_empty_shapes(case, empty):
    operands = case.operands(**empty)
    with jax.debug_nans(True):  # The interpreter has nothing to run, so any JAX takes its name.
        y, gradients = jax.jit(value_and_gradients(case.using("interpret")))(operands)
    assert y.shape[:-1] == operands["x"].shape[:-1]
    assert y.size == 0
    chex.assert_trees_all_equal(gradients, jax.tree.map(jnp.zeros_like, operands))


def test_a_product_over_no_features_is_the_bias():
    bias = jnp.arange(3.0)
    y = jaxops.layer_norm_linear(jnp.ones((2, 0)), None, None, jnp.ones((0, 3)), bias)
    np.testing.assert_array_equal(y, [bias, bias])


@every_case
def test_a_single_vector(case):
    operands = case.operands(rows=())
    actual = jax.jit(value_and_gradients(case.op))(operands)
    assert_close(actual, in_x64(value_and_gradients(case.reference), operands))


def with_symbolic_batch(operands):
    (batch,) = jax.export.symbolic_shape("batch")
    return {
        name: jax.ShapeDtypeStruct((batch, *v.shape[1:]) if name in BY_ROW else v.shape, v.dtype)
        for name, v in operands.items()
    }


@every_case
def test_export_with_a_symbolic_batch_is_portable(case):
    operands = case.operands()
    function = jax.jit(value_and_gradients(case.op))
    exported = jax.export.export(function, platforms=["cpu", "cuda"])(with_symbolic_batch(operands))

    assert "mosaic" not in exported.mlir_module()
    assert "callback" not in exported.mlir_module()
    assert_close(exported.call(operands), expected(case))


def test_export_for_cuda_alone_holds_no_kernel():
    case = BY_NAME["layer_norm_linear"]
    exported = jax.export.export(jax.jit(case.op), platforms=["cuda"])(case.operands(jnp.bfloat16))
    assert "custom_call" not in exported.mlir_module()
