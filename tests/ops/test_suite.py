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
    loss_of,
    marks_of,
    value_and_gradients,
)
from tests.ops.reference import assert_close, float64, in_x64

DTYPES = ["float32", "bfloat16", "float16"]


def across_implementations(pairs, interpreted):
    """Each `(case, variant)` on each implementation. The interpreter takes seconds to compile a
    launch, so it gets only the pairs that `interpreted` picks."""
    return [
        pytest.param(case, variant, name, id=f"{case.name}-{variant}-{name}", marks=marks_of(name))
        for (case, variant), name in itertools.product(pairs, IMPLEMENTATIONS)
        if name != "interpret" or interpreted(case, variant)
    ]


@functools.cache
def gradient_of_reference(case):
    """One function, so one program, for every dtype and implementation."""
    return jax.grad(loss_of(case.reference))


@pytest.mark.parametrize(
    ("case", "dtype", "implementation"),
    across_implementations(
        itertools.product(CASES, DTYPES),
        interpreted=lambda case, dtype: dtype == DTYPES[CASES.index(case) % 3],
    ),
)
def test_values_and_gradients_on_odd_shapes(case, dtype, implementation):
    # The matmul kernels need multiples of 8; the row kernels take any length.
    features = 136 if "linear" in case.name else 197
    operands = case.operands(dtype, rows=(67,), features=features, outputs=72)
    y, gradients = jax.jit(value_and_gradients(case.using(implementation)))(operands)

    assert y.dtype == dtype
    assert_close(y, case.reference(float64(operands)))
    chex.assert_trees_all_equal_dtypes(gradients, operands)
    assert_close(gradients, in_x64(gradient_of_reference(case), operands))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_pmap=True)
    def test_every_op(self):
        for case in CASES:
            operands = case.operands()
            assert_close(self.variant(case.op)(operands), case.reference(float64(operands)))


def plainly(op, operands):
    return value_and_gradients(op)(operands)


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
    y, pull_back = jax.vjp(nested, stacked(operands, operands))  # One forward launch to compile.
    return y, pull_back(jax.grad(loss_of(lambda y: y))(y))


def forward_mode(op, operands):
    return jax.jvp(op, (operands,), (jax.tree.map(jnp.cos, operands),))


def gradient_and_its_tangent(op, operands):
    return forward_mode(jax.grad(loss_of(op)), operands)


def reverse_over_reverse(op, operands):
    return jax.grad(lambda o: jnp.sum(jax.grad(loss_of(op))(o)["x"] ** 2))(operands)


def second_derivative_in_scan(op, operands):
    def total(amount):
        def step(carry, factor):
            return carry + loss_of(op)(shifted(operands, factor * amount)), None

        return jax.lax.scan(step, jnp.zeros_like(amount), jnp.array([0.5, 1.0]))[0]

    return jax.hessian(total)(jnp.asarray(0.25))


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


def all_at_once(op, operands):
    """jvp of grad of shard_map of scan of checkpoint of vmap."""
    specs = {name: P("rows") if name in BY_ROW else P() for name in operands}

    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices()[:2], "rows"), in_specs=(specs,), out_specs=P("rows")
    )
    def layered(operands):
        rows = {name: operands[name] for name in BY_ROW if name in operands}
        mapped = jax.checkpoint(jax.vmap(lambda row: op(operands | row)))
        return jax.lax.map(mapped, rows)

    return forward_mode(jax.grad(loss_of(layered)), operands)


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
# Those that shape the launch of a row kernel; the others launch it as these do.
INTERPRETED = ("vmap over x", "vmap over all but x", "grad of nested vmaps", "pmap", "all at once")


# The rules are shared, so one row op and one matmul op take each alone, and every op all at once.
@pytest.mark.parametrize(
    ("case", "name", "implementation"),
    across_implementations(
        [
            *itertools.product([BY_NAME["softmax"], BY_NAME["rms_norm_linear"]], TRANSFORMS),
            *(
                (case, "all at once")
                for case in CASES
                if case.name not in ("softmax", "rms_norm_linear")
            ),
        ],
        interpreted=lambda case, name: (
            name in INTERPRETED if case.name == "softmax" else name == "grad of nested vmaps"
        ),
    ),
)
def test_transformations(case, name, implementation):
    if name in ("pmap", "shard_map", "all at once") and jax.device_count() < 4:
        pytest.skip("needs four devices")
    transformed = functools.partial(TRANSFORMS[name], case.using(implementation))
    actual = (transformed if name == "pmap" else jax.jit(transformed))(case.operands())
    assert_close(actual, reference_under(case, PLAIN_FORMS.get(TRANSFORMS[name], TRANSFORMS[name])))


@functools.cache
def reference_under(case, transform):
    return in_x64(functools.partial(transform, case.reference), case.operands())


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

        return lambda operands: {name: of(name, operands) for name in operands}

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
