"""The rules for all ops, tested on the ops that have no kernel. References are in float64."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from tests.dispatch.test_sharding import mesh_of, placed
from tests.ops import test_suite
from tests.ops.cases import loss_of, value_and_gradients
from tests.ops.reference import assert_close, float64, in_x64, normal
from tests.ops.test_suite import plainly

KEEP = np.arange(6) % 3 != 1


@dataclass(frozen=True, eq=False)
class Case:
    """`x` has two more axes in front of `shapes["x"]`, which the result keeps."""

    name: str
    op: Callable
    reference: Callable
    shapes: dict

    def operands(self, dtype=jnp.float32, rows=(4, 2)):
        shapes = self.shapes | {"x": (*rows, *self.shapes["x"])}
        return {k: normal(i, v, dtype, 0.5, 0.25) for i, (k, v) in enumerate(shapes.items())}


def convolution(x, kernel, bias):
    """A window of 2 by 1, with no padding."""
    return jnp.tanh(x[..., :-1, :, :] @ kernel[0, 0] + x[..., 1:, :, :] @ kernel[1, 0] + bias)


def batch_norm(x, scale, offset):
    over = {"axis": tuple(range(x.ndim - 1)), "where": KEEP[:, None]}
    return (x - x.mean(**over)) / (x.var(**over) + 1e-5) ** 0.5 * scale + offset


def reductions(x):
    def over_rows(op, **options):
        return jaxops.reduce(x, op, -2, where=KEEP[:, None], **options)

    return over_rows("max") + over_rows("std", ddof=1) + over_rows(jnp.multiply)


def reductions_by_hand(x):
    x = x[..., KEEP, :]
    return x.max(-2) + x.std(-2, ddof=1) + x.prod(-2)


def rope_by_hand(x):
    angles = np.arange(6)[:, None, None] * np.array([1, 0.01])
    cos, sin = (each(angles).reshape(*[1] * (x.ndim - 3), 6, 1, 2) for each in (np.cos, np.sin))
    first, second, rest = jnp.split(x, 3, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


CASES = [
    Case(
        "matmul",
        lambda x, b: jaxops.matmul(x, b),
        lambda x, b: x @ b,
        {"x": (2, 6, 4), "b": (2, 4, 8)},
    ),
    Case(
        "elementwise",
        lambda x, gain: jaxops.elementwise(lambda x, g, c: jnp.sin(x * g) + c, x, gain, 2),
        lambda x, gain: jnp.sin(x * gain) + 2,
        {"x": (6, 4), "gain": (6, 1)},
    ),
    Case("reduce", reductions, reductions_by_hand, {"x": (6, 4)}),
    Case(
        "batch_norm",
        lambda **o: jaxops.batch_norm(**o, training=True, where=KEEP[:, None])[0],
        batch_norm,
        {"x": (6, 4), "scale": (4,), "offset": (4,)},
    ),
    Case(
        "conv2d",
        lambda **o: jaxops.conv2d(**o, padding="VALID", activation=jnp.tanh),
        convolution,
        {"x": (4, 2, 4), "kernel": (2, 1, 4, 6), "bias": (6,)},
    ),
    Case(
        "rope",
        lambda x: jaxops.rope(x, np.arange(6), rotary_size=4),
        rope_by_hand,
        {"x": (6, 2, 6)},
    ),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def of_a_dict(function):
    return lambda operands: function(**operands)


@functools.cache
def expected(case, transform=plainly, dtype="float32"):
    return in_x64(functools.partial(transform, of_a_dict(case.reference)), case.operands(dtype))


def run(case, operands, transform=plainly):
    return jax.jit(functools.partial(transform, of_a_dict(case.op)))(operands)


@every_case
@pytest.mark.one_jax
@pytest.mark.optimized
def test_half_precision(case):
    dtype = ("bfloat16", "float16")[CASES.index(case) % 2]
    operands = case.operands(dtype)
    y, gradients = run(case, operands)
    chex.assert_trees_all_equal_dtypes((y, gradients), (operands["x"], operands))
    assert_close((y, gradients), expected(case, plainly, dtype))


@every_case
@pytest.mark.one_jax
def test_x64(case):
    operands = case.operands()
    with jax.enable_x64():
        actual = run(case, float64(operands))
        narrow = jax.eval_shape(of_a_dict(case.op), operands)
    assert actual[0].dtype == jnp.float64
    assert_close(actual, expected(case))
    assert narrow.dtype == jnp.float32


@every_case
@pytest.mark.one_jax
def test_transformations(case):
    transform = test_suite.all_at_once
    # Mapped over rows, a batch norm takes each row for a batch, so its reference is mapped too.
    plain = transform if case.name == "batch_norm" else test_suite.PLAIN_FORMS[transform]
    assert_close(run(case, case.operands(), transform), expected(case, plain))


@every_case
@pytest.mark.one_jax
def test_empty_batch(case):
    operands = case.operands(rows=(0, 2))
    with jax.debug_nans(True):
        y, gradients = run(case, operands)
    assert y.shape == (0, *expected(case)[0].shape[1:])
    chex.assert_trees_all_equal(gradients, jax.tree.map(np.zeros_like, operands))


@every_case
def test_export_with_a_symbolic_batch(case):
    operands = case.operands()
    function = jax.jit(value_and_gradients(of_a_dict(case.op)))
    types = test_suite.with_symbolic_batch(operands)
    exported = jax.export.export(function, platforms=["cpu", "cuda"])(types)
    assert "mosaic" not in exported.mlir_module()
    assert_close(exported.call(operands), expected(case))


def layouts(case):
    """Shard each axis of `x` in turn, with parameters on the same mesh axis or on another."""
    others = {k: v for k, v in case.shapes.items() if k != "x"}
    conflicting = {k: P("data") for k in others}
    independent = {k: P(*[None] * (len(v) - 1), "model") for k, v in others.items() if v[-1] > 1}
    for axis in range(len(case.shapes["x"]) + 2):
        yield {"x": P(*[None] * axis, "data")} | (conflicting if axis % 2 else independent)


@every_case
def test_explicit_sharding_of_any_axis(case):
    """Explicit shardings are checked while tracing, so only the last layout is run."""
    mesh = mesh_of(AxisType.Explicit)
    *others, last = [placed(case.operands(), mesh, specs) for specs in layouts(case)]
    with jax.set_mesh(mesh):
        for operands in others:
            jax.eval_shape(jax.grad(loss_of(of_a_dict(case.op))), operands)
        assert_close(run(case, last), expected(case))


@every_case
@pytest.mark.one_jax
def test_sharded_with_no_mesh_in_context(case):
    operands = placed(case.operands(), mesh_of(AxisType.Explicit), list(layouts(case))[-1])
    assert_close(jax.jit(of_a_dict(case.op))(operands), expected(case)[0])


def test_control_flow_and_vmap_over_operands_that_are_split_differently():
    operands = {"x": np.ones((4, 2, 6, 6, 2), np.float32), "keep": np.ones((6, 1, 1), bool)}
    mesh = mesh_of(AxisType.Explicit)
    x, keep = placed(operands, mesh, {"x": P(None, "data", None, "model")}).values()

    def results(x, keep):
        chosen = jaxops.elementwise(lambda x, k: jax.lax.cond(k, lambda: x, lambda: -x), x, keep)
        return chosen, jax.vmap(lambda images: jaxops.conv2d(images, np.ones((3, 3, 2, 4))))(x)

    for result in jax.jit(results).trace(x, keep).jaxpr.out_avals:
        assert result.sharding.spec == jax.typeof(x).sharding.spec
