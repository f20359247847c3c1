"""The rules of the norms and of the linear ops: dtypes, activations, accuracy, residuals."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import absent_gpu
from tests.ops import reference
from tests.ops.cases import BY_NAME, every_implementation, loss_of
from tests.ops.reference import assert_close, float64, in_x64, normal

X, WEIGHT, BIAS = normal(0, (2, 3, 16)), normal(1, (16, 8), scale=0.25), normal(2, (8,))


@pytest.mark.parametrize(
    ("dtype", "mean", "implementation"),
    [
        (jnp.float32, 1e4, "xla"),
        (jnp.bfloat16, 1e2, "xla"),
        (jnp.float16, 1e3, "xla"),
        pytest.param(jnp.float16, 1e3, "interpret", marks=absent_gpu.needs_interpreter),
    ],
)
def test_a_mean_far_larger_than_the_standard_deviation(implementation, dtype, mean):
    x, weight = normal(0, (8, 256), dtype, mean=mean), normal(1, (256, 8), dtype, scale=1 / 16)
    normalized = reference.layer_norm(float64(x))
    # Rounding the mean to float32 alone costs 1e4 * 2**-24. E[x²] - E[x]² would lose every digit.
    tolerance = jnp.float16 if dtype == jnp.float32 else dtype
    assert_close(jaxops.layer_norm(x), normalized, tolerance)
    y = jaxops.layer_norm_linear(x, None, None, weight, implementation=implementation)
    assert_close(y, normalized @ float64(weight), tolerance)


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_float16_whose_squares_overflow(name):
    x = normal(0, (2, 512), jnp.float16, scale=5000)
    assert_close(getattr(jaxops, name)(x), getattr(reference, name)(float64(x)))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_epsilon_keeps_a_row_of_zeros_finite(name):
    x = normal(0, (2, 8), scale=0.1).at[0].set(0)
    ours, theirs = (functools.partial(getattr(m, name), epsilon=0.01) for m in (jaxops, reference))
    assert_close(ours(x), theirs(float64(x)))
    assert_close(jax.grad(loss_of(ours))(x), in_x64(jax.grad(loss_of(theirs)), x))


@pytest.mark.optimized
def test_half_precision_is_accumulated_in_float32():
    ones = jnp.ones((4096, 1), jnp.bfloat16)  # A bfloat16 sum of ones stops at 256.
    assert jaxops.linear(ones.T, ones) == 4096
    bias_gradient = jax.grad(lambda bias: jaxops.linear(ones, ones[:1], bias).sum())(ones[0])
    assert bias_gradient == 4096


@pytest.mark.parametrize("name", ["layer_norm", "linear", "layer_norm_linear", "softmax"])
def test_float32_parameters_with_bfloat16_activations(name):
    case = BY_NAME[name]
    operands = case.operands() | {"x": case.operands(jnp.bfloat16)["x"]}
    y, gradients = jax.jit(lambda o: (case.op(o), jax.grad(loss_of(case.op))(o)))(operands)
    assert y.dtype == jnp.bfloat16
    assert {k: v.dtype for k, v in gradients.items()} == {k: v.dtype for k, v in operands.items()}
    assert_close(y, case.reference(float64(operands)))
    assert_close(gradients, in_x64(jax.grad(loss_of(case.reference)), operands), jnp.bfloat16)


@every_implementation
def test_compute_dtype_rounds_the_factors_and_out_dtype_the_result(implementation):
    y = jaxops.linear(X, WEIGHT, BIAS, compute_dtype=jnp.bfloat16, implementation=implementation)
    x, weight, bias = float64([each.astype(jnp.bfloat16) for each in (X, WEIGHT, BIAS)])
    assert y.dtype == jnp.float32
    assert_close(y, x @ weight + bias)
    assert jaxops.linear(X, WEIGHT, out_dtype="float16").dtype == jnp.float16


def test_x_is_normalised_before_it_is_cast():
    x = X + 1000  # In bfloat16 these would be nearly all equal.
    y = jaxops.layer_norm_linear(x, None, None, WEIGHT, compute_dtype=jnp.bfloat16)
    assert_close(y, reference.layer_norm(float64(x)) @ float64(WEIGHT), jnp.bfloat16)


@pytest.mark.parametrize("shape", [(), (8,), (3, 1), (2, 1, 8)])
def test_the_residual_broadcasts_and_follows_the_activation(shape):
    def ours(residual):
        return jaxops.linear(X, WEIGHT, BIAS, activation=jax.nn.relu, residual=residual)

    def theirs(residual):
        return np.maximum(float64(X) @ float64(WEIGHT) + float64(BIAS), 0) + residual

    residual = normal(3, shape)
    assert_close(ours(residual), theirs(float64(residual)))
    assert_close(jax.grad(loss_of(ours))(residual), in_x64(jax.grad(loss_of(theirs)), residual))


def test_parameters_are_cast_in_one_order_in_every_process():
    """An order that followed Python's string hashes would miss the compilation cache."""
    operands = BY_NAME["layer_norm_linear"].operands()
    layer = functools.partial(jaxops.layer_norm_linear, compute_dtype=jnp.bfloat16)
    jaxpr = jax.make_jaxpr(lambda o: layer(**o))(operands).jaxpr
    names = dict(zip(jaxpr.invars, sorted(operands), strict=True))
    casts = [names[each.invars[0]] for each in jaxpr.eqns if "new_dtype" in each.params]
    assert casts == ["weight", "scale", "offset", "bias"]


def test_precision_reaches_both_passes():
    def lowered(**keywords):
        loss = lambda weight: jaxops.linear(X, weight, **keywords).sum() ** 2  # noqa: E731
        return jax.jit(jax.grad(loss)).lower(WEIGHT).as_text()

    assert lowered(precision="highest").count("precision = [HIGHEST, HIGHEST]") == 2
    assert "HIGHEST" not in lowered()
    with jax.default_matmul_precision("highest"):
        assert lowered().count("precision = [HIGHEST, HIGHEST]") == 2


@jax.custom_jvp
def straight_through(y):
    return jnp.round(y)


straight_through.defjvps(lambda tangent, result, y: tangent)


@jax.custom_vjp
def reversed_gradient(y):
    return y


reversed_gradient.defvjp(lambda y: (y, None), lambda _, cotangent: (-cotangent,))

PARAMETERS = {"slope": normal(4, ()), "channels": normal(5, (8,)), "gate": normal(6, (2, 3, 8))}
EPILOGUES = {
    "exact gelu": lambda y, p: jax.nn.gelu(y, approximate=False),
    "silu": lambda y, p: jax.nn.silu(y),
    "elu": lambda y, p: jax.nn.elu(y),
    "mish": lambda y, p: jax.nn.mish(y),
    "identity": lambda y, p: y,
    "constant": lambda y, p: jnp.ones_like(y),
    "boolean": lambda y, p: y > 0,
    "learned slope": lambda y, p: jax.nn.leaky_relu(y, p["slope"]),
    "slope per channel": lambda y, p: jax.nn.leaky_relu(y, jax.nn.softplus(p["channels"])),
    "gate, then relu": lambda y, p: jax.nn.relu(y * p["gate"] + p["channels"][3]),
    "dropout": lambda y, p: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, y.shape), y, 0),
    "narrower capture": lambda y, p: y * p["channels"].astype(jnp.bfloat16),
    "custom jvp": lambda y, p: straight_through(y * p["channels"]),
    "custom vjp": lambda y, p: reversed_gradient(y) ** 2,
    "stop gradient": lambda y, p: y * jax.lax.stop_gradient(y),
}
NOT_EPILOGUES = {
    "softmax": lambda y, p: jax.nn.softmax(y * p["slope"]),
    "table": lambda y, p: p["channels"][(y > 0).astype(int)] * y,
}


def compare_with_plain_jax(activation, implementation):
    def ours(o):
        function = functools.partial(activation, p=o)
        return jaxops.linear(X, o["weight"], activation=function, implementation=implementation)

    def plain(o):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return activation(X @ o["weight"], o).astype(jnp.float32)

    run = jax.jit(lambda o: [(f(o), jax.grad(loss_of(f))(o)) for f in (ours, plain)])
    assert_close(*run(PARAMETERS | {"weight": WEIGHT}))
    return jaxops.explain(ours, PARAMETERS | {"weight": WEIGHT}).groups


@pytest.mark.parametrize("name", EPILOGUES | NOT_EPILOGUES)
def test_activations_and_what_they_capture(name):
    compare_with_plain_jax((EPILOGUES | NOT_EPILOGUES)[name], "xla")


@absent_gpu.needs_interpreter
@pytest.mark.parametrize("name", ["slope per channel", "gate, then relu"])
def test_activations_in_the_kernel(name):
    (group,) = compare_with_plain_jax(EPILOGUES[name], "interpret")
    assert group.implementation == "interpret"


@absent_gpu.needs_interpreter
@pytest.mark.parametrize("name", EPILOGUES)
def test_activations_lower_into_the_kernel(name):
    def layer(x, weight, parameters):
        activation = functools.partial(EPILOGUES[name], p=parameters)
        return jaxops.linear(x, weight, activation=activation, implementation="pallas")

    traced = jax.jit(layer).trace(X.astype(jnp.bfloat16), WEIGHT, PARAMETERS)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("compile_", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_activations_with_equal_values_keep_their_own_derivatives(compile_):
    def gradients(x):
        def of(activation):
            return jax.grad(lambda x: jaxops.linear(x, WEIGHT, activation=activation).sum())(x)

        return of(jnp.round), of(straight_through)

    flat, passed_through = compile_(gradients)(X)
    np.testing.assert_array_equal(flat, 0)
    assert_close(passed_through, np.broadcast_to(float64(WEIGHT).sum(1), X.shape))


def test_captured_values_are_not_broadcast():
    activation = functools.partial(EPILOGUES["slope per channel"], p=PARAMETERS)
    (group,) = jaxops.explain(lambda: jaxops.linear(X, WEIGHT, activation=activation)).groups
    assert group.shapes == (X.shape, WEIGHT.shape, (1, 1, 8))


@pytest.mark.parametrize("name", NOT_EPILOGUES)
def test_a_named_kernel_refuses_an_activation_that_it_cannot_fuse(name):
    activation = functools.partial(NOT_EPILOGUES[name], p=PARAMETERS)
    with pytest.raises(
        NotImplementedError, match=r"uses (reduce_max|broadcast|gather).* elementwise"
    ):
        jaxops.linear(X, WEIGHT, activation=activation, implementation="interpret")


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "layer_norm_linear", "rms_norm_linear"])
def test_the_backward_pass_saves_x_and_row_statistics_only(name):
    operands = BY_NAME[name].operands(jnp.bfloat16, rows=(50,))
    _, pull_back = jax.vjp(
        lambda o: getattr(jaxops, name)(**o), {k: v for k, v in operands.items() if k != "residual"}
    )
    by_row = [saved for saved in jax.tree.leaves(pull_back) if saved.shape[:1] == (50,)]

    (matrix,) = (saved for saved in by_row if saved.size > 50)
    np.testing.assert_array_equal(matrix, operands["x"], strict=True)
    assert len(by_row) == (3 if name.startswith("layer") else 2)
