"""Gated MLPs, and a whole Llama in Flax NNX that needs both them and the loss."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.flax_nnx import needs_nnx, nnx
from tests.fusion.checks import assert_agree, explain, lenient, ops
from tests.fusion.models import noise, normal

X, GATE, UP, B = normal(2, 3, 8), normal(8, 8, seed=1), normal(8, 8, seed=2), normal(8, seed=3)

MATCHES = {
    "matmul, silu, matmul, mul": lambda x, g, u, b: jax.nn.silu(x @ g) * (x @ u),
    "matmul, gelu, matmul, mul": lambda x, g, u, b: (x @ u.T) * jax.nn.gelu(x @ g.T),
    "matmul, add, relu, matmul, mul": lambda x, g, u, b: jax.nn.relu(x @ g + b) * (x @ u.T),
    "matmul, matmul, mul": lambda x, g, u, b: (x @ g) * (x @ u),
    "matmul, tanh, matmul, mul": lambda x, g, u, b: (
        jnp.tanh(jnp.einsum("kn,btk->nbt", g, x)) * jnp.einsum("btk,kn->nbt", x, u)
    ),
}
OTHER_CODE = {
    "other inputs": lambda x, g, u, b: jax.nn.silu(x @ g) * ((x + 1) @ u),
    "other rows": lambda x, g, u, b: jax.nn.silu(u @ g) * (u.T @ g.T),
    "a bias on both": lambda x, g, u, b: jax.nn.silu(x @ g + b) * (x @ u + b),
    "a product is returned": lambda x, g, u, b: (up := x @ u, jax.nn.silu(x @ g) * up),
    "two precisions": lambda x, g, u, b: jax.nn.silu(x @ g) * jnp.dot(x, u, precision="highest"),
}


@pytest.mark.parametrize("parts", MATCHES)
def test_matches(parts):
    fn = lenient(MATCHES[parts])
    explanation = explain(fn, X, GATE, UP, B)
    assert [(g.op, ", ".join(g.parts)) for g in explanation.groups] == [("gated_linear", parts)]
    assert not explanation.near_misses
    assert_agree(fn, X, GATE, UP, B)


@pytest.mark.parametrize("name", OTHER_CODE)
def test_other_code_is_left_to_linear(name):
    assert set(ops(explain(lenient(OTHER_CODE[name]), X, GATE, UP, B))) == {"linear"}


@pytest.mark.parametrize("switch", ["gated_linear", "elementwise"])
def test_it_can_be_switched_off(switch):
    fn, config = MATCHES["matmul, silu, matmul, mul"], jaxops.FusionConfig(**{switch: False})
    assert "gated_linear" not in ops(explain(fn, X, GATE, UP, B, config=config))


def nnx_llama(vocabulary, width, dtype):
    """`loss(state, ids)` and the state's shapes, with no word of jaxops."""

    class Llama(nnx.Module):
        def __init__(self, rngs):
            options = {"dtype": dtype, "rngs": rngs}
            self.embed = nnx.Embed(vocabulary, width, **options)
            self.norms = nnx.List([nnx.RMSNorm(width, **options) for _ in range(3)])
            options["use_bias"] = False
            self.attend = nnx.MultiHeadAttention(2, width, decode=False, **options)
            self.gate = nnx.Linear(width, 3 * width, **options)
            self.up = nnx.Linear(width, 3 * width, **options)
            self.down = nnx.Linear(3 * width, width, **options)

        def __call__(self, ids):
            x = self.embed(ids)
            x += self.attend(self.norms[0](x), mask=nnx.make_causal_mask(ids))
            y = self.norms[1](x)
            x += self.down(nnx.silu(self.gate(y)) * self.up(y))
            return self.embed.attend(self.norms[2](x)).astype(jnp.float32)

    graph, state = nnx.split(nnx.eval_shape(lambda: Llama(nnx.Rngs(0))))

    def loss(state, ids):
        logits = nnx.merge(graph, state)(ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    return lenient(loss), state


@needs_nnx
def test_an_nnx_llama_keeps_its_loss_and_gradients():
    loss, state = nnx_llama(40, 8, jnp.float32)
    arguments = noise(state), np.random.default_rng(0).integers(40, size=(2, 6), dtype=np.int32)
    found = collections.Counter(ops(explain(loss, *arguments)))
    assert (found["attention"], found["gated_linear"], found["linear_cross_entropy"]) == (1, 1, 1)
    assert_agree(loss, *arguments)


@needs_nnx
@pytest.mark.one_jax
def test_an_nnx_llama_needs_a_sixth_of_the_memory():
    loss, state = nnx_llama(49152, 576, jnp.bfloat16)
    ids = jax.ShapeDtypeStruct((8, 1024), np.int32)
    lower = lenient(lambda fn: jax.jit(jax.grad(fn)).lower(state, ids))
    fused, plain = (
        lower(fn).compile().memory_analysis().temp_size_in_bytes for fn in (jaxops.fuse(loss), loss)
    )
    assert fused < plain / 6
