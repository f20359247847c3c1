"""The adapter in Flax's own layers, against Flax's own attention."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.flax import attention_fn
from tests.flax_nnx import needs_nnx, nnx
from tests.ops.attention.reference import normal
from tests.ops.reference import assert_close

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from flax import linen

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")


@pytest.fixture(autouse=True)
def _as_lenient_as_flax_needs():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def filled(shapes):
    """Parameters of these shapes, without the time that compiling initializers takes."""
    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten(normal(i, leaf.shape) / 3 for i, leaf in enumerate(leaves))


def linen_layer(**keywords):
    layer = linen.MultiHeadAttention(2, **keywords)
    shapes = jax.eval_shape(linen.MultiHeadAttention(2).init, jax.random.key(0), jnp.ones((1, 8)))
    return functools.partial(layer.apply, filled(shapes), rngs={"dropout": jax.random.key(1)})


def nnx_layer(**keywords):
    def build():
        return nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **keywords)

    graph, parameters, rest = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
    layer = nnx.merge(graph, filled(parameters), rest)
    return lambda x, **keywords: nnx.clone(layer)(x, **keywords, rngs=nnx.Rngs(1))


both_apis = pytest.mark.parametrize(
    "layer", [linen_layer, pytest.param(nnx_layer, marks=needs_nnx)]
)


@both_apis
@pytest.mark.parametrize("batch", [(), (3, 5)], ids=str)
def test_values_and_gradients_match_flax(layer, batch):
    x = normal(0, (*batch, 5, 8))
    mask = linen.make_causal_mask(np.ones((*(1,) * len(batch), 5)))  # float32, and broadcast.

    def run(apply):
        output, pull = jax.vjp(lambda x: apply(x, mask=mask), x)
        return output, pull(x)

    actual, expected = jax.jit(lambda: (run(layer(attention_fn=attention_fn)), run(layer())))()
    assert_close(actual, expected)


def test_keywords_reach_attention():
    x, causal = normal(0, (2, 5, 8)), functools.partial(attention_fn, is_causal=True)
    expected = jax.jit(linen_layer())(x, mask=np.tri(5, dtype=bool))
    assert_close(jax.jit(linen_layer(attention_fn=causal))(x), expected)


@both_apis
def test_dropout_is_refused_unless_it_is_off(layer):
    x, keywords = normal(0, (2, 5, 8)), {"attention_fn": attention_fn, "dropout_rate": 0.1}
    if layer is nnx_layer:
        keywords["keep_rngs"] = False
    apply = layer(**keywords)
    with pytest.raises(NotImplementedError, match=r"`dropout_rate` is 0\.1"):
        jax.eval_shape(lambda: apply(x, deterministic=False))
    assert jax.eval_shape(lambda: apply(x, deterministic=True)).shape == x.shape


@both_apis
def test_sowing_the_weights_is_refused(layer):
    apply = layer(attention_fn=attention_fn)
    with pytest.raises(NotImplementedError, match="`sow_weights`"):
        jax.eval_shape(lambda: apply(normal(0, (5, 8)), sow_weights=True))


def test_values_with_a_head_size_of_their_own():
    query, key, value = normal(0, (2, 5, 2, 12)), normal(1, (2, 5, 2, 12)), normal(2, (2, 5, 2, 8))
    assert_close(attention_fn(query, key, value), linen.dot_product_attention(query, key, value))
