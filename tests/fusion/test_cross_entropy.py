"""The ways in which people write a cross-entropy, and the ones that `fuse` must leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import log_softmax, logsumexp, one_hot
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.fusion.checks import assert_agree, cast, explain, lenient, ops
from tests.fusion.models import normal

CLASSES = 7
X, W, B = normal(2, 4, 5), normal(5, CLASSES, seed=1), normal(CLASSES, seed=2)
LABELS = np.int32([[0, 6, -2, 3], [2, -100, CLASSES, 1]])  # One wraps, and two are out of range.

integer_loss = optax.softmax_cross_entropy_with_integer_labels


def take(z, labels, **options):
    return jnp.take_along_axis(z, labels[..., None], -1, **options)[..., 0]


def shifted_by_hand(z, labels):
    z -= jax.lax.stop_gradient(z.max(-1, keepdims=True))
    return jnp.log(jnp.exp(z).sum(-1)) - take(z, labels)


def with_a_z_loss(z, labels):
    """Its first result is used before the second is computed."""
    normalizer = logsumexp(z, -1)
    penalty = jnp.square(normalizer).mean()
    return jnp.where(labels >= 0, normalizer - take(z, labels, mode="clip"), 0).sum() + penalty


def flattened(z, labels):
    return -log_softmax(z.reshape(-1, CLASSES))[np.arange(labels.size), labels.ravel()]


LOSSES = {
    "optax": integer_loss,
    "optax, smoothed": lambda z, y: optax.softmax_cross_entropy(
        z, optax.smooth_labels(one_hot(y, CLASSES), 0.1)
    ),
    "take from log_softmax": lambda z, y: take(-log_softmax(z), y),
    "shifted by hand": shifted_by_hand,
    "one-hot, all axes": lambda z, y: -jnp.mean(one_hot(y, CLASSES) * log_softmax(z)),
    "one-hot of logits": lambda z, y: (
        logsumexp(z, -1) - (z * jnp.where(y[..., None] == np.arange(CLASSES), 0.9, 0.02)).sum(-1)
    ),
    "einsum": lambda z, y: -jnp.einsum("btv,btv->bt", one_hot(y, CLASSES), log_softmax(z)),
    "smoothed by hand": lambda z, y: -0.9 * take(p := log_softmax(z), y) - 0.1 * p.mean(-1),
    "indexed": flattened,
    "indexed twice": lambda z, y: log_softmax(z)[jnp.arange(2)[:, None], jnp.arange(4), y],
    "vmap": jax.vmap(jax.vmap(lambda z, y: logsumexp(z) - z[y])),
    "classes first": lambda z, y: integer_loss(z.transpose(2, 1, 0), y.T, axis=0),
    "z-loss": with_a_z_loss,
}
HEADS = {
    "matmul, cross-entropy": lambda x, w, b: jnp.einsum("vk,btk->btv", w.T, x),
    "matmul, scale, bias, cross-entropy": lambda x, w, b: (x @ w * b[0] + b) / 0.7,
    "matmul, scale, soft cap, cross-entropy": lambda x, w, b: 3 * jnp.tanh(x @ w / 3),
    "matmul, bias, slice, cross-entropy": lambda x, w, b: (
        jnp.concatenate([x, x], 1) @ jnp.tile(w, 2) + jnp.tile(b, 2)
    )[:, 1:-3, 2 : 2 + CLASSES],
}


def check(fn, *args, **options):
    explanation = explain(fn, *args)
    assert ops(explanation) == ["linear_cross_entropy"]
    assert not explanation.near_misses
    assert_agree(fn, *args, **options)
    return next(group for group in explanation.groups if group.op != "elementwise")


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_keeps_its_values_and_gradients(name):
    check(lenient(lambda x, w, labels: LOSSES[name](x @ w, labels)), X, W, LABELS)


@pytest.mark.parametrize("parts", HEADS)
def test_each_head(parts):
    def fn(x, w, b, labels):
        return integer_loss(HEADS[parts](x, w, b), labels).mean(where=labels > 0)

    group = check(lenient(fn), X, W, B, np.uint8(LABELS % CLASSES))
    assert ", ".join(group.parts) == parts


@pytest.mark.optimized
def test_half_precision_with_float32_logits():
    def fn(x, w):
        return integer_loss((x @ w).astype(jnp.float32)[:, :-1], LABELS[:, 1:] % CLASSES).mean()

    check(fn, *cast((X, W), jnp.bfloat16), tolerance=5e-3)


def only_one_max_is_constant(z, labels):
    largest = z.max(-1, keepdims=True)
    total = jnp.exp(z - jax.lax.stop_gradient(largest)).sum(-1)
    return jnp.log(total) + largest[..., 0] - take(z, labels) + logsumexp(z, -1)


def printing_early(z, labels):
    normalizer = logsumexp(z, -1)
    jax.debug.print("{}", normalizer)
    return normalizer - take(z, labels)


NEAR_MISSES = {
    "by `argmax`": lambda z, y: (integer_loss(z, y), z.argmax(-1)),
    "it is a result": lambda z, y: (take(p := log_softmax(z), y), p),
    "by `gather`": lambda z, y: integer_loss(z, y) + take(z, y + 1),
    "float32[2,4], is needed elsewhere": only_one_max_is_constant,
    "`abs` comes between": lambda z, y: integer_loss(abs(z), y),
    "from row to row": lambda z, y: integer_loss(z + X[..., :1], y),
    "from class to class": lambda z, y: integer_loss(z * B, y),
    "after its soft cap": lambda z, y: integer_loss(jnp.tanh(z) + B, y),
    "not the columns of one weight": lambda z, y: integer_loss(z.reshape(2, -1), y[:, 0]),
    "needs one result early": printing_early,
    "computed from one of its results": lambda z, y: take(z, logsumexp(z, -1).astype(int)),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses(reason):
    explanation = explain(lenient(lambda x, w, y: NEAR_MISSES[reason](x @ w, y)), X, W, LABELS)
    (miss,) = (miss for miss in explanation.near_misses if miss.pattern == "cross_entropy")
    assert reason in miss.reason
    assert "linear_cross_entropy" not in ops(explanation)


OTHER_CODE = {
    "no maximum": lambda z, y: jnp.log(jnp.exp(z).sum(-1)) - take(z, y),
    "soft targets": lambda z, y: optax.softmax_cross_entropy(z, jnp.ones_like(z).cumsum(-1)),
    "other rows": lambda z, y: log_softmax(z)[jnp.arange(2)[:, None], jnp.arange(4)[::-1], y],
    "other axes": lambda z, y: take(log_softmax(z, 1), y),
    "a fill": lambda z, y: take(log_softmax(z), y, mode="fill", fill_value=0),
}


@pytest.mark.parametrize("name", OTHER_CODE)
def test_other_code_is_left_alone(name):
    fn = lenient(lambda x, w, y: OTHER_CODE[name](x @ w, y))
    assert "linear_cross_entropy" not in ops(explain(fn, X, W, LABELS))


def test_it_can_be_switched_off():
    config = jaxops.FusionConfig(cross_entropy=False)
    assert not ops(explain(lambda x, w: integer_loss(x @ w, LABELS), X, W, config=config))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(kind):
    mesh = jax.make_mesh((2,), ("batch",), (kind,), devices=jax.devices("cpu"))
    x, labels = jax.device_put((X, LABELS % CLASSES), NamedSharding(mesh, P("batch")))

    def fn(x, w, labels):
        return -(one_hot(labels, CLASSES) * log_softmax(x @ w)).sum(-1)

    with jax.set_mesh(mesh):
        check(fn, x, W, labels)
