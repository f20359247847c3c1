"""Random programs made of pieces that match a pattern, or nearly do.

Each piece is a function of `p`, a `Choices`, and an array `[batch, SIZE, SIZE * SIZE]`. Most sizes
are equal on purpose, so that a shape error cannot save a pattern that confuses two axes.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 4


def program(seed, pieces, dtype=np.float32):
    """A function that applies `pieces` in order, and its arguments. `seed` fixes every choice."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(random.choice([1, 2, SIZE]), SIZE, SIZE * SIZE)).astype(dtype)

    def run(choices, x):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            for piece in pieces:
                x = piece(choices, x).astype(dtype)
        return x, choices.extra_results

    first = Choices(seed, dtype, given=None)
    jax.eval_shape(lambda x: run(first, x), x)
    return lambda x, arrays: run(Choices(seed, dtype, iter(arrays)), x), (x, first.arrays)


class Choices:
    """A program's random choices. Its arrays are generated, or taken from `given` if not None."""

    def __init__(self, seed, dtype, given):
        self.random, self.dtype, self.given = np.random.default_rng([seed, 1]), dtype, given
        self.arrays, self.extra_results = [], []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def array(self, *shape, make=lambda noise: noise):
        value = make(self.random.normal(size=shape))
        value = value if value.dtype == bool else value.astype(self.dtype)
        if self.given is not None:
            return next(self.given)
        self.arrays.append(value)
        return jnp.asarray(value)

    def broadcastable(self, shape, **options):
        return self.array(*(size if self.chance(0.6) else 1 for size in shape), **options)

    def perturbed(self, x):
        """Usually `x`, and sometimes a variant that a careless pattern would mistake for it."""
        kind = self.random.integers(40)
        if kind == 0:
            self.extra_results.append(x)
        elif kind == 1:
            return jax.lax.stop_gradient(x)
        elif kind == 2 and x.shape[-1] == x.shape[-2]:
            return x.swapaxes(-1, -2)
        elif kind == 3:
            return x.reshape(x.shape[::-1]).T
        elif kind == 4:
            return jax.jit(lambda x: x.reshape(-1))(x).reshape(x.shape)
        elif kind == 5:
            return _with_twice_the_gradient(x)
        return x


@jax.custom_jvp
def _with_twice_the_gradient(x):
    return x


_with_twice_the_gradient.defjvps(lambda tangent, *_: 2 * tangent)


def chain(p, x):
    for _ in range(p.random.integers(1, 4)):
        x = p.pick(
            *(jax.nn.relu, jax.nn.gelu, jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu, jnp.tanh),
            lambda x: jnp.maximum(x, 0),
            lambda x: 1 - 0.5 * x,
            lambda x: x + p.broadcastable(x.shape),
            lambda x: p.broadcastable(x.shape) - x,
            lambda x: x * p.broadcastable(x.shape),
            lambda x: x + jnp.tanh(p.perturbed(x)),
            lambda x: jnp.where(p.broadcastable(x.shape, make=lambda n: n > 0), x / 0.9, 0),
        )(p.perturbed(x))
    return x


def dense(p, x, residual=None):
    width = x.shape[-1]
    weight = p.array(width, width, make=lambda noise: noise / SIZE)
    heads = (*x.shape[:2], SIZE, SIZE)
    y = p.pick(
        lambda: x @ weight,
        lambda: x @ weight.T,
        lambda: (x.reshape(-1, width) @ weight).reshape(x.shape),
        lambda: jax.vmap(jax.vmap(lambda row: weight @ row))(x),
        lambda: jnp.einsum("btk,khd->bthd", x, weight.reshape(width, SIZE, SIZE)),
        lambda: jnp.einsum("bthd,dhn->btn", x.reshape(heads), weight.reshape(SIZE, SIZE, width)),
    )()
    if p.chance():
        y = p.perturbed(y) + p.array(*y.shape[2:])
    y = (chain(p, y) if p.chance() else y).reshape(x.shape)
    return y + (x if residual is None else residual) if p.chance() else y


def norm_dense(p, x):
    rows = x.reshape(*x.shape[:2], SIZE, SIZE) if p.chance(0.05) else x
    axis = p.pick(*[-1] * 16, 1, (1, 2))

    def mean(y):
        return p.perturbed(jnp.mean(p.perturbed(y), axis, keepdims=True))

    centred = rows - mean(rows)
    numerator, variance = p.pick(
        lambda: (centred, mean(centred**2)),
        lambda: (centred, jnp.var(rows, axis, keepdims=True, ddof=p.pick(0, 0, 0, 1))),
        lambda: (centred, jnp.maximum(mean(jnp.square(rows)) - mean(rows) ** 2, 0)),
        lambda: (rows, mean(rows * rows)),
        lambda: (p.pick(rows, centred), mean(p.pick(rows, centred) ** 2)),
    )()
    scale = p.array(rows.shape[-1]) if p.chance(0.85) else p.broadcastable(rows.shape)
    y = p.pick(
        lambda: numerator * jax.lax.rsqrt(variance + 0.1) * scale,
        lambda: numerator * (jax.lax.rsqrt(0.1 + variance) * (1 + scale)),
        lambda: scale * numerator / jnp.sqrt(variance + 0.1),
        lambda: numerator * (1 / jnp.sqrt(variance + 0.1)) * 2,
        lambda: numerator * (variance + 0.1) ** p.pick(-0.5, -0.5, 0.5, -1.0),
        lambda: numerator / (jnp.sqrt(variance + 0.1) + p.pick(0.1, 0.0)),
    )()
    y = p.perturbed(y + p.array(rows.shape[-1]) if p.chance() else y).reshape(x.shape)
    outputs = [dense(p, y, residual=x) for _ in range(p.pick(1, 1, 2))]
    return outputs[0] if len(outputs) == 1 else outputs[0] * outputs[1]


def _mask(p, shape):
    row, column = jnp.arange(shape[-2])[:, None], jnp.arange(shape[-1])
    offset = p.pick(0, 0, 0, 1, -1)
    return p.pick(
        lambda: p.broadcastable(shape, make=lambda noise: noise > -0.3),
        lambda: jnp.tril(jnp.ones(shape[-2:]), offset) != 0,
        lambda: ~jnp.triu(jnp.ones(shape[-2:], bool), offset + 1),
        lambda: np.tri(*shape[-2:], offset, dtype=bool),
        lambda: p.pick(jnp.greater_equal, jnp.greater, jnp.less_equal)(row + offset, column),
        lambda: (column <= row) & (row - column < 2),
        lambda: p.pick(jnp.logical_and, jnp.logical_or)(column <= row, _mask(p, shape)),
    )()


def _weights(p, scores, axis):
    fill = p.pick(-np.inf, -1e9, -1e9, float(jnp.finfo(p.dtype).min), -3.0)
    fill = max(fill, float(jnp.finfo(p.dtype).min)) if np.isfinite(fill) else fill
    steps = [
        lambda s: p.pick(lambda: s * 0.5, lambda: s / 3, lambda: -2 * s, lambda: s * p.array())(),
        lambda s: 5 * jnp.tanh(s / 5) if p.chance(0.3) else s,
        lambda s: p.pick(
            lambda: s + p.broadcastable(s.shape),
            lambda: s - p.broadcastable(s.shape),
            lambda: s + p.broadcastable(s.shape, make=lambda n: np.where(n > -1, n, -np.inf)),
            lambda: s + jnp.where(_mask(p, s.shape), 0, min(fill, -np.inf if p.chance() else 0)),
        )(),
        lambda s: jnp.where(_mask(p, s.shape), s, fill),
        lambda s: jnp.where(~_mask(p, s.shape), fill, s) if p.chance(0.4) else s,
    ]
    if p.chance(0.2):
        p.random.shuffle(steps)
    for step in steps:
        scores = p.perturbed(step(scores)) if p.chance() else scores

    def by_hand():
        weights = jnp.exp(scores - p.perturbed(scores.max(axis, keepdims=True)))
        return weights / p.perturbed(p.perturbed(weights).sum(axis, keepdims=True))

    return p.pick(
        *[lambda: jax.nn.softmax(scores, axis)] * 3,
        lambda: jax.nn.softmax(scores.astype(jnp.float32), axis).astype(scores.dtype),
        lambda: jax.nn.softmax(
            scores, axis, jnp.broadcast_to(_mask(p, scores.shape), scores.shape)
        ),
        by_hand,
    )()


def softmax(p, x):
    rows = x.reshape(*x.shape[:2], SIZE, SIZE)
    return SIZE * _weights(p, rows, p.pick(-1, -1, -1, 1, (2, 3))).reshape(x.shape)


def attention(p, x):
    query = x.reshape(*x.shape[:2], SIZE, SIZE)
    key_heads = p.pick(SIZE, SIZE, 2, 1)
    key, value = (p.array(*x.shape[:2], key_heads, SIZE) for _ in range(2))
    if p.chance(0.15):
        mask = p.broadcastable((len(x), SIZE, SIZE, SIZE), make=lambda noise: noise > 0)
        bias = p.array(1, SIZE, SIZE, SIZE) if p.chance() else None
        output = jax.nn.dot_product_attention(query, key, value, bias, mask, is_causal=p.chance())
        return output.reshape(x.shape)

    def repeated(heads):
        if p.chance(0.8):
            return jnp.repeat(heads, SIZE // key_heads, axis=2)
        return jnp.tile(heads, (1, 1, SIZE // key_heads, 1))

    key, value = repeated(key), repeated(value)
    scores = p.pick(
        lambda: jnp.einsum("bthd,bshd->bhts", query, key),
        lambda: jnp.einsum("bshd,bthd->bhts", key, query),
        lambda: query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1),
        lambda: jnp.einsum(p.pick(*["bthd,bshd->bhts"] * 2, "bthd,bshd->bhst"), query, key),
    )()
    weights = p.perturbed(_weights(p, p.perturbed(scores), p.pick(*[-1] * 12, -2, 1)))
    if p.chance(0.1):
        weights = weights * p.broadcastable(weights.shape, make=lambda noise: noise > -1)
    output = p.pick(
        lambda: jnp.einsum("bhts,bshd->bthd", weights, value),
        lambda: jnp.einsum("bshd,bhts->bthd", value, weights),
        lambda: (weights @ value.swapaxes(1, 2)).swapaxes(1, 2),
        lambda: jnp.einsum(p.pick("bhst,bshd->bthd", *["bhts,bhsd->bdth"] * 2), weights, value),
    )()
    return output.reshape(x.shape)
