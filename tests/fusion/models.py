"""One pre-norm transformer block in each library. Each builder returns `(apply, params)`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

from tests.flax_nnx import nnx
from tests.fusion.checks import lenient

WIDTH, HEADS = 16, 2


def noise(tree, seed=0, dtype=None):
    """Random arrays in the shapes of `tree`, so that no bias is zero and no scale is one."""
    random = np.random.default_rng(seed)

    def fill(leaf):
        spread = 0.3 if len(leaf.shape) > 1 else 1.0
        return (spread * random.normal(size=leaf.shape)).astype(dtype or leaf.dtype)

    return jax.tree.map(fill, tree)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


class LinenBlock(linen.Module):
    dtype: object = None
    heads: int = HEADS

    @linen.compact
    def __call__(self, x):
        mask = linen.make_causal_mask(x[..., 0])
        attend = linen.MultiHeadAttention(self.heads, dtype=self.dtype)
        x += attend(linen.LayerNorm(dtype=self.dtype)(x), mask=mask)
        y = linen.Dense(4 * x.shape[-1], dtype=self.dtype)(linen.LayerNorm(dtype=self.dtype)(x))
        return x + linen.Dense(x.shape[-1], dtype=self.dtype)(linen.gelu(y))


def linen_block(dtype=None, width=WIDTH, heads=HEADS):
    """If `width` is more than `WIDTH`, the parameters are only `ShapeDtypeStruct`s."""
    block = LinenBlock(dtype, heads)
    x = jax.ShapeDtypeStruct((1, 2, width), dtype or jnp.float32)
    params = jax.eval_shape(lenient(lambda x: block.init(jax.random.key(0), x)), x)
    return lenient(block.apply), params if width > WIDTH else noise(params)


def _nnx_attention(query, key, value, mask, **options):
    """NNX computes its softmax in float32, so the float64 reference uses Linen's attention."""
    if query.dtype == jnp.float64:
        return linen.dot_product_attention(query, key, value, mask=mask)
    return nnx.dot_product_attention(query, key, value, mask=mask, **options)


def nnx_block():
    class NnxBlock(nnx.Module):
        def __init__(self, rngs):
            self.norm1, self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.RMSNorm(WIDTH, rngs=rngs)
            self.attend = nnx.MultiHeadAttention(
                HEADS, WIDTH, attention_fn=_nnx_attention, decode=False, rngs=rngs
            )
            self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
            self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

        def __call__(self, x):
            x += self.attend(self.norm1(x), mask=nnx.make_causal_mask(x[..., 0]))
            return x + self.down(nnx.relu(self.up(self.norm2(x))))

    graph, state = nnx.split(nnx.eval_shape(lambda: NnxBlock(nnx.Rngs(0))))
    return lenient(lambda state, x: nnx.merge(graph, state)(x)), noise(state)


class EquinoxBlock(eqx.Module):
    norm1: eqx.nn.LayerNorm
    norm2: eqx.nn.RMSNorm
    attend: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self):
        key = jax.random.key(0)
        self.norm1, self.norm2 = eqx.nn.LayerNorm(WIDTH), eqx.nn.RMSNorm(WIDTH)
        self.attend = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, depth=1, key=key)

    def __call__(self, x):
        y = jax.vmap(self.norm1)(x)
        x += self.attend(y, y, y, mask=jnp.tril(jnp.ones((len(x), len(x)), bool)))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm2)(x))


def equinox_block():
    block = eqx.filter_eval_shape(EquinoxBlock)
    params, rest = eqx.partition(block, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return lambda params, x: jax.vmap(eqx.combine(params, rest))(x), noise(params)


def plain(p, x):
    """Like Llama: RMSNorm, grouped-query attention with repeated heads, and a gated MLP."""

    def norm(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale[None, None]

    def heads(y):
        return y.reshape(*y.shape[:2], -1, 4).transpose(0, 2, 1, 3)

    y = norm(x, p["norm1"])
    q, k, v = (heads(y @ p[name]) for name in "qkv")
    k, v = jnp.repeat(k, 2, axis=1), jnp.repeat(v, 2, axis=1)
    position = jnp.arange(x.shape[1])
    causal = position[:, None] >= position[None, :]
    scores = jnp.where(causal[None, None], q @ k.swapaxes(-1, -2) / 2.0, -jnp.inf)
    x += (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ p["out"]
    y = norm(x, p["norm2"])
    return x + (jax.nn.silu(y @ p["gate"]) * (y @ p["up"])) @ p["down"]


def plain_block():
    shapes = {"norm1": [16], "q": [16, 16], "k": [16, 8], "v": [16, 8], "out": [16, 16]}
    shapes |= {"norm2": [16], "gate": [16, 24], "up": [16, 24], "down": [24, 16]}
    return plain, noise({name: np.empty(shape, np.float32) for name, shape in shapes.items()})


BLOCKS = {"linen": linen_block, "nnx": nnx_block, "equinox": equinox_block, "plain": plain_block}
