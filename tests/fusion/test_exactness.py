"""Where the ops differ from hand-written code, a fused function must behave as that code does."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.attention import masked_fill, pallas, xla
from jaxops.ops.attention.masked_fill import FilledOptions
from tests import absent_gpu
from tests.fusion.checks import assert_agree, cast, explain, lenient, ops
from tests.fusion.models import normal

LOWEST = float(np.finfo(np.float32).min)
LENGTH = 21  # With `small_tiles`, this makes two overlapping tiles of 16.


def operands():
    """Query 1 is fully masked, query 2 has a bias of -inf, and key 3 is masked for all queries."""
    query, key, value = normal(3, 2, LENGTH, 8)
    keep, bias = normal(LENGTH, LENGTH, seed=1) > 0, normal(LENGTH, LENGTH, seed=2)
    keep[1], keep[:, 3], bias[2] = False, False, -np.inf
    return query, key, value, keep, bias


def attention(logits, **options):
    @lenient
    def fn(query, key, value, keep, bias):
        scores = logits(query @ key.swapaxes(1, 2) * 0.25, keep, bias)
        return jax.nn.softmax(scores, where=keep if options.get("where") else None) @ value

    return fn


CAUSAL = np.tri(LENGTH, dtype=bool)
ATTENTIONS = {
    "uniform": attention(lambda s, keep, bias: jnp.where(keep, s, LOWEST)),
    "NaN": attention(lambda s, keep, bias: jnp.where(keep, s, -jnp.inf)),
    "zeros": attention(lambda s, keep, bias: s, where=True),
    "bias": attention(lambda s, keep, bias: s + jnp.where(keep, bias, -jnp.inf)),
    "additive causal": attention(lambda s, keep, bias: s + jnp.where(CAUSAL, 0.0, -1e9)),
    "bias, then a fill": attention(lambda s, keep, bias: jnp.where(keep & CAUSAL, s + bias, -1e9)),
    "a mild fill": attention(lambda s, keep, bias: jnp.where(CAUSAL, s, -2.0)),
}
WITH_GRADIENTS = ("uniform", "bias, then a fill")


@pytest.mark.optimized
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n == "uniform" else pytest.mark.one_jax) for n in ATTENTIONS],
)
def test_attention_keeps_its_empty_rows_and_masked_nans(name, request):
    if "fill" in name:
        request.getfixturevalue("small_tiles")
    query, key, value, keep, bias = operands()
    if name not in WITH_GRADIENTS:
        key[1, 3, 0] = np.nan
    value[1, 3, 0] = np.nan
    value[0, 0, 1] = np.inf if name == "additive causal" else 1  # Every query sees it.
    assert ops(explain(ATTENTIONS[name], query, key, value, keep, bias)) == ["attention"]
    assert_agree(ATTENTIONS[name], query, key, value, keep, bias, gradients=name in WITH_GRADIENTS)


@pytest.mark.optimized
@pytest.mark.one_jax
def test_a_row_of_the_lowest_float16_bias_stays_uniform():
    def fn(x, bias):
        return jax.nn.softmax(x @ x.T / 4 + bias) @ x, jax.nn.softmax(x * 2 + bias)

    x, bias = normal(8, 8, dtype=np.float16), np.float16(-65504) * CAUSAL[:8, :8]
    assert ops(explain(fn, x, bias)) == ["attention", "softmax"]
    output, weights = cast(jaxops.fuse(fn)(x, bias), np.float32)
    np.testing.assert_allclose(output[-1], x.astype(np.float32).mean(0), atol=1e-3)
    np.testing.assert_array_equal(weights[-1], 1 / 8)


@lenient
def softmaxes(x, keep):
    fills = [jax.nn.softmax(jnp.where(keep, x * 0.5, fill)) for fill in (-jnp.inf, LOWEST, -1.0)]
    return *fills, jax.nn.softmax(x), jax.nn.softmax(x, where=keep)


def rows():
    """Row 0 is fully masked, row 1 is all -inf, row 2 has a visible NaN and row 3 a masked one."""
    x, keep = normal(5, 8), np.tile(np.arange(8) < 5, (5, 1))
    keep[0], x[1], x[2, 0], x[3, 7] = False, -np.inf, np.nan, np.nan
    return x, keep


@pytest.mark.optimized
def test_softmax_keeps_its_empty_rows_and_nans():
    assert ops(explain(softmaxes, *rows())) == ["softmax"] * 5
    assert_agree(softmaxes, *rows(), gradients=False)
    x, keep = normal(5, 8), rows()[1]
    assert_agree(lambda x, keep: softmaxes(x, keep)[1:3], x, keep)


@pytest.mark.one_jax
@absent_gpu.needs_interpreter
def test_the_softmax_kernel_falls_back_to_xla_on_rows_where_it_would_differ():
    def fn(x, keep):
        return softmaxes(x, keep)[1]

    fused, plain, (x, keep) = jaxops.fuse(fn), jax.jit(fn), rows()
    with jaxops.use_implementation("interpret"):
        assert jaxops.explain(fused, x, keep).groups[0].implementation == "interpret"
        for odd_row in (0, 2, 3):
            chosen = [odd_row, 4, 4, 4, 4]
            arguments = x[chosen], keep[chosen]
            np.testing.assert_allclose(fused(*arguments), plain(*arguments), rtol=1e-5)


@pytest.mark.one_jax
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_an_attention_kernel_falls_back_to_xla_where_masked_keys_have_weight(direction):
    """The fake kernel doubles the XLA implementation's result, which shows which of them ran."""
    reference, guarded = getattr(xla, direction), getattr(masked_fill, f"guarded_{direction}")

    def doubled(launch, options, **operands):
        first, *others = reference(options, **operands)
        return 2 * first, *others

    kernel = guarded(dataclasses.replace(pallas.FORWARD, adapt=doubled))
    options = FilledOptions(0.5, None, None, None, None, residual=True, masked_logit=-1e9)
    query, (key, value) = normal(1, 4, 1, 1, 8), normal(2, 1, 4, 1, 8, seed=1)

    @jax.jit
    def both(mask):
        arrays = {"query": query, "key": key, "value": value, "mask": mask.reshape(1, 1, 1, 4, 4)}
        arrays = jax.tree.map(jnp.asarray, arrays)
        if direction == "backward":
            output, residual = xla.forward(options, **arrays)
            arrays |= {"output": output, "residual": residual, "cotangent": arrays["query"]}
        return kernel.adapt(None, options, **arrays)[0], reference(options, **arrays)[0]

    for mask, factor in ((CAUSAL[:4, :4], 2), (~CAUSAL[:4, :4], 1)):  # The second has an empty row.
        got, exact = both(mask)
        np.testing.assert_allclose(got, factor * np.asarray(exact), atol=1e-5)


@pytest.mark.optimized
def test_derivatives_at_zero_and_custom_derivatives_are_kept():
    @jax.custom_vjp
    def reversed_gradient(x):
        return x

    reversed_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

    def fn(x, w):
        activations = (
            jax.nn.relu,
            lambda y: jnp.maximum(y, 0),
            jax.lax.stop_gradient,
            reversed_gradient,
        )
        return [jnp.tanh(activation(x @ w * 2)) for activation in activations]

    x = normal(3, 4) * np.float32([[0], [1], [1]])
    assert ops(explain(fn, x, normal(4, 4))) == ["linear"] * 4
    assert_agree(fn, x, normal(4, 4))


def test_a_float32_scale_is_not_rounded_to_half_precision():
    @lenient
    def fn(x, scale, weight):
        y = x.astype(jnp.float32)
        y = y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6) * scale
        return y.astype(x.dtype) @ weight.astype(x.dtype)

    arguments = normal(2, 8, dtype=jnp.bfloat16), normal(8), normal(8, 8)
    (group,) = explain(fn, *arguments).groups
    dtypes = {name: operand.dtype.name for name, operand in group.operands.items()}
    assert dtypes == {"x": "bfloat16", "weight": "bfloat16", "scale": "float32"}


@pytest.mark.parametrize("precision", ["highest", "TF32_TF32_F32"])
def test_precision_reaches_every_matmul(precision):
    def fn(x, w):
        with jax.default_matmul_precision(precision):
            y = jnp.tanh(x @ w)
            return jax.nn.softmax(y @ y.T) @ y

    def products(fn):
        traced = jax.jit(fn).trace(normal(4, 8), normal(8, 8))
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        return ["HIGHEST" in line or "tf32" in line for line in lines if "dot_general" in line]

    fused = jaxops.fuse(fn)
    with jaxops.use_implementation("xla"):
        assert products(fused) == products(fn) == [True] * 3


def test_a_weakly_typed_result_stays_weak():
    result = jax.eval_shape(jaxops.fuse(lambda x: jax.nn.softmax(x * 2)), jnp.full(3, 1.0))
    assert result == jax.eval_shape(lambda x: jax.nn.softmax(x * 2), jnp.full(3, 1.0))


def test_effects_run_once_and_in_order():
    seen = []

    @jaxops.fuse
    def fn(x):
        y = x @ x
        jax.debug.callback(lambda y: seen.append(y.item()), y, ordered=True)
        z = jax.nn.relu(y @ x) + 1
        jax.debug.callback(lambda z: seen.append(z.item()), z, ordered=True)

    fn(np.float32([[2]]))
    jax.effects_barrier()
    assert seen == [4, 9]


def test_an_activation_whose_operands_are_mapped_differently_keeps_its_axes():
    def fn(x, w):
        crossed = jax.vmap(jnp.logaddexp, (0, 1))(x @ w, x)
        shared = jax.vmap(jnp.logaddexp, (0, None))(x @ w, x[0])
        return crossed, shared, jax.vmap(jax.nn.softplus, 1)(x @ w)

    x, w = normal(2, 4, 4)
    assert [group.parts for group in explain(fn, x, w).groups] == [("matmul", "softplus")]
    assert_agree(fn, x, w, gradients=False)


def test_logits_that_are_read_twice_or_selected_from_one_case():
    def fn(x):
        y, one_case = 2 * x, jax.lax.select_n(x > 0, x > 1)
        logits = y + y.T, jax.lax.select_n(x > 0, x), jnp.where(one_case, x, -1e9)
        return [jax.nn.softmax(each) for each in logits]

    assert ops(explain(fn, normal(4, 4))) == ["softmax"] * 3
    assert_agree(fn, normal(4, 4), gradients=False)


def test_float64_that_is_enabled_only_inside_is_not_narrowed():
    def fn(x):
        with jax.enable_x64():
            wide = x.astype(jnp.float64)
            return (wide @ wide - 2.0**24).astype(jnp.float32)

    assert jaxops.fuse(fn)(np.float32([2**12, 1])) == 1


@pytest.mark.optimized
@pytest.mark.one_jax
@pytest.mark.parametrize(
    ("bias", "then"), [(1, lambda s: s - 1e4), (-6e4, lambda s: s * 2)], ids=["bias", "scale"]
)
def test_float32_arithmetic_after_a_half_precision_bias_is_not_rounded(bias, then):
    def fn(x, bias):
        logits = then((x @ x.T + bias).astype(jnp.float32))
        return jax.nn.softmax(logits) @ x.astype(jnp.float32)

    arguments = normal(4, 4, dtype=np.float16), np.full((4, 4), bias, np.float16)
    assert "a bias is added in float16" in explain(fn, *arguments).near_misses[0].reason
    assert_agree(fn, *arguments, gradients=False, tolerance=1e-2)


@pytest.mark.optimized
@pytest.mark.one_jax
def test_an_array_that_scales_float32_scores_does_not_round_the_queries():
    def fn(query, key, scale):
        scores = jnp.dot(query, key, preferred_element_type=jnp.float32) * scale
        return jax.nn.softmax(scores).astype(key.dtype) @ jnp.eye(2, dtype=key.dtype)

    # The two scores tie, but not once 3 * 100.3 and 100.3 are rounded to bfloat16.
    query, key = cast((np.float32([[3, 1]]), np.float32([[1, 0], [0, 3]])), jnp.bfloat16)
    weights = jaxops.fuse(fn)(query, key, np.float32(100.3))
    np.testing.assert_allclose(cast(weights, np.float32), [[0.5, 0.5]], atol=1e-2)


@pytest.mark.optimized
def test_masked_values_of_the_lowest_float_do_not_overflow():
    def attend(query, value, keep):
        return jax.nn.softmax(jnp.where(keep, query @ query.T, -1e9)) @ value

    query, value = normal(2, 8, 8)
    keep = np.arange(8)[None] < 2
    value[2:] = LOWEST
    assert ops(explain(attend, query, value, keep)) == ["attention"]
    assert_agree(attend, query, value, keep, gradients=False)
