"""Activations in the matmul kernels: the rewrites, and what is not supported."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.epilogue import ELEMENTWISE, NotElementwise, trace
from pallas_kernels import H100
from pallas_kernels.matmul import linear
from pallas_kernels.matmul.activation import (
    UNSUPPORTED,
    Gelu,
    apply_to_tile,
    why_unsupported_activation,
)
from tests.absent_gpu import needs_cross_compiler, report
from tests.emulator import emulate
from tests.kernels.harness import BF16, F16, F32, exact, shaped
from tests.kernels.test_matmul import traced

ACTIVATIONS = {
    "gelu": jax.nn.gelu,
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "elu": jax.nn.elu,
    "softplus": jax.nn.softplus,
    "mish": jax.nn.mish,
    "leaky relu": jax.nn.leaky_relu,
    "hard swish": jax.nn.hard_swish,
    "squareplus": jax.nn.squareplus,
    "soft sign": jax.nn.soft_sign,
    "small powers": lambda y: y**1 + y**0 + (2 + y**2) ** -1,
    "conversions": lambda y: y.astype(bool).astype(F16).astype(BF16).astype(jnp.int32).astype(F32),
    "clamp": lambda y: jax.lax.clamp(-1.0, y, 2.0),
    "snake": lambda y: y + jnp.sin(y) ** 2 - jnp.cos(y),
    "powers": lambda y: y**3.0 + abs(y) ** 0.5 + (1 + jnp.square(y)) ** -2 + jnp.exp2(y),
    "log": lambda y: jnp.where(y < 1, y, jnp.log(2 + y * y)),
    "erf": lambda y: jax.lax.erf(y) * jax.lax.rsqrt(1 + y * y),
    "tan and cube root": lambda y: jnp.tan(y / 5) + jnp.cbrt(y),
    "inverse trigonometry": lambda y: jnp.arctan(y) + jnp.arcsin(y / 7) + 2 * jnp.arccos(y / 8),
    "angle": lambda y: jnp.arctan2(-2.0, y),
    "hyperbolic": lambda y: jnp.sinh(y) + 2 * jnp.cosh(y) + jnp.arctanh(y / 7) + jnp.arcsinh(y),
    "steps": lambda y: jnp.floor(y) + 2 * jnp.ceil(y) + 4 * jnp.round(y) + jnp.sign(y),
    "logic": lambda y: (((y > 1) | (y <= -1)) & ~(y == 2) ^ jnp.isfinite(y)).astype(y.dtype),
    "integers": lambda y: jnp.maximum(-y.astype(jnp.int32) * 2 + 1, 0).astype(y.dtype),
    "half precision": lambda y: jnp.sqrt(jnp.abs(y > 0).astype(BF16) * 4).astype(y.dtype),
    "straight through": lambda y: y + jax.lax.stop_gradient(jnp.round(y) - y),
    "constant": jnp.ones_like,
}
TILE = np.concatenate([np.linspace(-6, 6, 97), np.geomspace(1e-6, 0.3, 31)]).astype(F32)[None]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_rewriting_keeps_the_values(name):
    activation = ACTIVATIONS[name]
    assert why_unsupported_activation(traced(activation), []) is None
    with jax.enable_x64():
        expected = exact(jax.jit(activation)(exact(TILE)))
    y = jax.jit(functools.partial(apply_to_tile, traced(activation)))(TILE)
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["log1p", "expm1", "sinh", "arcsinh", "arctanh"])
def test_rewritten_functions_are_accurate_near_zero(name):
    function, reference = getattr(jnp, name), getattr(np, name)
    tile = np.outer([-1, 1], np.geomspace(1e-12, 0.9, 200)).astype(F32)
    y = jax.jit(functools.partial(apply_to_tile, traced(function)))(tile)
    np.testing.assert_allclose(y, reference(exact(tile)), rtol=2e-6)


def test_tanh_is_accurate_everywhere_and_saturates():
    sizes = np.concatenate([np.geomspace(1e-30, 1, 500), np.linspace(1, 12, 5000)])
    tile = np.outer([-1, 1], sizes).astype(F32)
    tanh = jax.jit(functools.partial(apply_to_tile, traced(jnp.tanh)))
    np.testing.assert_allclose(tanh(tile), np.tanh(exact(tile)), rtol=5e-7)
    edges = np.float32([[0, 9.1, -1e30, np.inf, -np.inf, np.nan]])
    np.testing.assert_array_equal(tanh(edges), [[0, 1, -1, 1, -1, np.nan]])


def exact_gelu(gelu, y):
    if gelu is Gelu.EXACT:
        return y / 2 * np.vectorize(math.erfc)(-y / math.sqrt(2))
    return y / (1 + np.exp(-math.sqrt(8 / math.pi) * (y + 0.044715 * y**3)))


@pytest.mark.parametrize("gelu", Gelu)
def test_the_kernels_own_gelu(gelu):
    apply = jax.jit(functools.partial(apply_to_tile, gelu))
    tile = np.concatenate([np.linspace(-20, 20, 8000), np.geomspace(1e-20, 1, 99)]).astype(F32)[
        None
    ]
    y, expected = exact(apply(tile)), exact_gelu(gelu, exact(tile))
    np.testing.assert_allclose(y, expected, rtol=1.2e-7, atol=3e-7)
    np.testing.assert_allclose(y[tile > -1], expected[tile > -1], rtol=2e-6)
    np.testing.assert_allclose(y[tile > -3], expected[tile > -3], rtol=3e-5)
    edges = np.float32([[0, -1e30, 1e30, -np.inf, np.inf, np.nan]])
    np.testing.assert_array_equal(apply(edges), np.float32([[0, 0, 1e30, 0, np.inf, np.nan]]))


@needs_cross_compiler
@pytest.mark.parametrize(
    ("name", "reference", "special_functions"),
    [
        ("gelu", functools.partial(exact_gelu, Gelu.TANH), {"ex2"}),
        ("exact gelu", functools.partial(exact_gelu, Gelu.EXACT), {"ex2"}),
        ("tanh", np.tanh, {"rcp"}),
        ("silu", lambda y: y / (1 + np.exp(-y)), {"ex2", "rcp"}),
    ],
)
def test_special_functions_for_each_value(name, reference, special_functions):
    x = np.linspace(-8, 8, 8 * 64).reshape(8, 64).astype(F16)
    call = functools.partial(jaxops.linear, activation=ACTIVATIONS[name], implementation="pallas")
    emulation = emulate(call, x, np.eye(64, dtype=F16))
    np.testing.assert_allclose(emulation.result, reference(exact(x)), rtol=5e-4, atol=3e-7)
    opcodes = [each.opcode for each in emulation.launches[0].kernel.program.instructions]
    slow = [each[:3] for each in opcodes if each.startswith(("ex2", "rcp", "tanh", "div.rn"))]
    assert sorted(slow) == sorted([*special_functions] * (x.size // 128))


def test_power_at_its_edges():
    base, exponent = np.meshgrid(np.float32([-2, -1, 0, 1, 2]), np.float32([-3, 0, 0.5, 2, 3]))
    with np.errstate(all="ignore"):
        expected = exact(base) ** exact(exponent)
    y = apply_to_tile(traced(jnp.power, F32), jnp.asarray(base), jnp.asarray(exponent))
    np.testing.assert_allclose(y, expected, rtol=1e-6)


@needs_cross_compiler
def test_every_supported_activation_compiles():
    def everything(y):
        return sum(activation(y) for activation in ACTIVATIONS.values())

    operands, options = (shaped(8, 64), shaped(64, 64)), {"activation": traced(everything)}
    config = linear.candidates(*operands, **options, gpu=H100)[0]
    compiled = report("h100", functools.partial(linear.run, **options, config=config), *operands)
    assert compiled.mosaic_launches == 1


def test_the_activations_above_use_every_primitive_that_the_kernel_accepts():
    """So a primitive that is added to `ELEMENTWISE` must be compiled above, or be `UNSUPPORTED`."""
    steps = [step for each in ACTIVATIONS.values() for step in traced(each).steps]
    assert {step.primitive.name for step in steps} == ELEMENTWISE - UNSUPPORTED


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (jax.lax.lgamma, "`lgamma`"),
        (lambda y: y.astype(jnp.int8).astype(y.dtype), "conversion to int8"),
        (lambda y: jax.lax.div(y.astype(jnp.int32), 2), "`div` with dtype int32"),
        (lambda y: jax.lax.select_n(y.astype(jnp.int32), y, -y, y * y), "`select_n`"),
        (lambda y: jnp.ones_like(y, jnp.int8), "constant with dtype int8"),
    ],
)
def test_an_unsupported_activation_gets_a_reason(activation, reason):
    assert reason in why_unsupported_activation(traced(activation), [])


@pytest.mark.parametrize(
    ("activation", "error", "reason"),
    [
        (lambda y: y - y.mean(), NotElementwise, "reduce_sum"),
        (jax.nn.softmax, NotElementwise, "reduce_max"),
        (lambda y: y[:, ::-1], NotElementwise, "rev"),
        (jax.nn.glu, ValueError, "must be elementwise"),
        (lambda y: y * jnp.ones((1, 100)), TypeError, "incompatible shapes"),
    ],
)
def test_what_is_not_elementwise_never_reaches_the_kernel(activation, error, reason):
    with pytest.raises(error, match=reason):
        trace("linear", activation, jax.typeof(TILE))


@pytest.mark.parametrize(
    "factor", [lambda: jax.lax.broadcasted_iota(F32, TILE.shape, 1), lambda: TILE + 1]
)
def test_values_that_differ_between_tiles_become_operands(factor):
    activation, (captured,) = trace("linear", lambda y: y * factor(), jax.typeof(TILE))
    assert [step.primitive.name for step in activation.steps] == ["mul"]
    np.testing.assert_array_equal(captured, factor())


@pytest.mark.parametrize(
    "function", [ACTIVATIONS["gelu"], ACTIVATIONS["exact gelu"], jax.nn.leaky_relu, jax.nn.relu6]
)
def test_literals_stay_constants_inside_shard_map(function):
    """As operands they would cost registers, and hide a GELU from the kernels."""
    expected, _ = trace("linear", function, jax.typeof(TILE))

    def check(y):
        assert trace("linear", function, jax.typeof(y)) == (expected, [])
        return y

    mesh, rows = jax.sharding.Mesh(jax.devices()[:1], ("rows",)), jax.P("rows")
    jax.eval_shape(jax.shard_map(check, mesh=mesh, in_specs=rows, out_specs=rows), TILE)
