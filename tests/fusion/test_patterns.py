"""What each pattern matches and rejects, on every version of JAX. Nothing here is compiled."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops import FusionConfig
from jaxops.fusion.patterns import elementwise
from jaxops.ops import epilogue
from tests.fusion.checks import explain, lenient, ops
from tests.fusion.models import normal

X, W, B = normal(4, 8, 8), normal(8, 8, seed=1), normal(8, seed=2)
ROW, COLUMN = np.indices((8, 8))


def attend(x, logits=lambda s: s, softmax=jax.nn.softmax, weights=lambda w: w):
    return weights(softmax(logits(x @ x.swapaxes(1, 2)))) @ x


def masked(keep, fill=-1e9):
    return lambda x, w, b: attend(x, lambda s: jnp.where(keep(), s, fill))


def positions():
    return jnp.arange(8)[:, None], jnp.arange(8)


def by_hand(s):
    weights = jnp.exp(s - s.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x, axis=-1, ddof=0):
    return (x - x.mean(axis, keepdims=True)) / jnp.sqrt(
        x.var(axis, ddof=ddof, keepdims=True) + 1e-5
    )


def with_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, *_: tangent)
    return wrapped


MATCHES = {
    "matmul, softmax, matmul": lambda x, w, b: attend(x, softmax=by_hand),
    "matmul, scale, soft cap, bias, mask, softmax, matmul": lambda x, w, b: attend(
        x, lambda s: jnp.where(b > 0, 30 * jnp.tanh(s / 30) + w, -1e9)
    ),
    "layer norm, matmul": lambda x, w, b: (layer_norm(x) * b + b) @ w,
    "layer norm, matmul, bias, gelu": lambda x, w, b: jax.nn.gelu(jax.nn.standardize(x) @ w + b),
    "rms norm, matmul": lambda x, w, b: x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) @ w.T,
    "matmul, bias, relu, residual": lambda x, w, b: jax.nn.relu(x @ w + b) + x,
    "matmul, mul, add, sigmoid, sub": lambda x, w, b: jax.nn.sigmoid(x @ w * b + b) - 1,
    "matmul, softplus": lambda x, w, b: jax.nn.softplus(jnp.einsum("btk,kn->nbt", x, w)),
    "scale, mask, softmax": lambda x, w, b: jax.nn.softmax(jnp.where(w > 0, x / 8, -jnp.inf), 1),
    "bias, causal mask, softmax": lambda x, w, b: by_hand(jnp.where(ROW >= COLUMN, x + b, -1e4)),
    "mask, softmax": lambda x, w, b: jax.nn.softmax(x, where=x > 0),
    "add, relu": lambda x, w, b: jax.nn.relu(x + w),
    "mul, add, tanh": lambda x, w, b: jnp.tanh(x * b + b),
}


@pytest.mark.parametrize("parts", MATCHES)
def test_matches(parts):
    explanation = explain(lenient(MATCHES[parts]), X, W, B)
    assert [", ".join(group.parts) for group in explanation.groups] == [parts]
    assert not explanation.near_misses


CAUSAL = {
    "tril": masked(lambda: jnp.tril(jnp.ones((8, 8)))),
    "not triu": masked(lambda: jnp.triu(jnp.ones((8, 8)), 1) == 0, -jnp.inf),
    "constant": masked(lambda: ROW >= COLUMN),
    "a slice of a constant": masked(lambda: jnp.asarray(np.tri(16, dtype=bool))[:8, :8]),
    "a window": masked(lambda: lax.le(0, gap := jnp.subtract(*positions())) & (gap < 3)),
    "additive": lambda x, w, b: attend(x, lambda s: s + jnp.triu(jnp.full((8, 8), -jnp.inf), 1)),
    "additive, constant": lambda x, w, b: attend(
        x, lambda s: s + np.float32(-1e9) * (ROW < COLUMN)
    ),
}
NOT_CAUSAL = {
    "its transpose": masked(lambda: jnp.less_equal(*positions())),
    "one entry off": masked(lambda: (ROW >= COLUMN) ^ ((ROW == 4) & (COLUMN == 2))),
}


@pytest.mark.parametrize("name", CAUSAL | NOT_CAUSAL)
def test_causal_masks_are_recognised(name):
    (group,) = explain(lenient((CAUSAL | NOT_CAUSAL)[name]), X, W, B).groups
    assert ("causal mask" in group.parts) == (name in CAUSAL)
    assert len(group.operands) == (3 if name in CAUSAL else 4)


def returning_the_weights(x, w, b):
    weights = jax.nn.softmax(x @ x.swapaxes(1, 2))
    return weights @ x, weights


def printing(s):
    jax.debug.print("{}", s)
    return s


def with_highest_scores(x, w, b):
    return jax.nn.softmax(jnp.einsum("btd,bsd->bts", x, x, precision="highest")) @ x


NEAR_MISSES = [
    (
        "attention",
        "over another axis",
        lambda x, w, b: attend(x, softmax=functools.partial(jax.nn.softmax, axis=1)),
    ),
    ("attention", "as dropout does", lambda x, w, b: attend(x, weights=lambda p: p * (w > 0))),
    ("attention", "needed elsewhere: it is a result", returning_the_weights),
    ("attention", "which has an effect", lambda x, w, b: attend(x, printing)),
    ("attention", "differ in precision", with_highest_scores),
    (
        "attention",
        "after the mask",
        lambda x, w, b: attend(x, lambda s: jnp.where(w > 0, s, -9) + b),
    ),
    (
        "attention",
        "through bfloat16",
        lambda x, w, b: attend(x, lambda s: s.astype(jnp.bfloat16).astype(s.dtype)),
    ),
    ("norm_linear", "several axes", lambda x, w, b: layer_norm(x, (1, 2)) @ w),
    ("norm_linear", "not over the axis", lambda x, w, b: layer_norm(x, 1) @ w),
    ("norm_linear", "not divided by 8", lambda x, w, b: layer_norm(x, ddof=1) @ w),
    ("norm_linear", "as an operand of the op", lambda x, w, b: (y := layer_norm(x)) + y @ w),
    ("norm_linear", "from row to row", lambda x, w, b: (layer_norm(x) * w) @ w),
    ("linear", "it is a result", lambda x, w, b: (y := x @ w, y + b)),
    ("linear", "batch axes", lambda x, w, b: x @ x + b),
    (
        "softmax",
        "does not subtract the maximum",
        lambda x, w, b: (e := jnp.exp(x)) / e.sum(-1, keepdims=True),
    ),
    (
        "softmax",
        "not laid along",
        lambda x, w, b: (e := jnp.exp(w - w.max(-1, keepdims=True))) / e.sum(-1),
    ),
    ("custom_derivative", "is kept", lambda x, w, b: attend(x, softmax=with_custom_jvp(by_hand))),
]


@pytest.mark.parametrize(
    ("pattern", "reason", "fn"), NEAR_MISSES, ids=[r for _, r, _ in NEAR_MISSES]
)
def test_near_misses(pattern, reason, fn):
    explanation = explain(lenient(fn), X, W, B)
    (miss,) = (miss for miss in explanation.near_misses if miss.pattern == pattern)
    assert reason in miss.reason
    assert miss.source.startswith(__file__)
    assert not any(op.endswith(pattern) for op in ops(explanation))


def test_a_users_custom_jvp_around_relu_is_not_mistaken_for_relu():
    (group,) = explain(lenient(lambda x: with_custom_jvp(jax.nn.relu)(x @ W + B)), X).groups
    assert group.parts == ("matmul", "bias")


def layer(x):
    return jnp.tanh(x @ W)


WRAPPERS = {
    "jit": jax.jit(layer),
    "half in a jit": lambda x: jnp.tanh(jax.jit(jnp.matmul)(x, W)),
    "scan": lambda x: lax.scan(lambda x, _: (layer(x), None), x, length=3)[0],
    "while": lambda x: lax.while_loop(lambda x: x.sum() > 99, layer, x),
    "cond": lambda x: lax.cond(x.sum() > 0, jnp.negative, layer, x),
    "checkpoint": jax.checkpoint(jax.jit(layer)),
    "vmap": jax.vmap(layer),
    "pmap": jax.pmap(layer),
    "fuse": jaxops.fuse(layer),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_nested_functions_are_searched(name):
    (group,) = explain(WRAPPERS[name], X).groups
    assert (group.op, group.parts) == ("linear", ("matmul", "tanh"))


@lenient
def everything(x):
    y = attend(jnp.tanh(layer_norm(x) @ W + B))
    return jnp.cumsum(jax.nn.relu(y @ W) * B + x, 0) * 2 + 1


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {},
            [
                "layer norm, matmul, bias, tanh",
                "matmul, softmax, matmul",
                "matmul, relu, mul, residual",
                "mul, add",
            ],
        ),
        (
            {"attention": False, "linear": False, "elementwise": False},
            ["layer norm, matmul, bias", "softmax"],
        ),
        (
            {"attention": False, "norm_linear": False, "softmax": False, "elementwise": False},
            ["matmul, bias"],
        ),
        ({"min_ops": 7}, ["layer norm, matmul, bias, tanh", "matmul, softmax, matmul"]),
    ],
)
def test_config(config, expected):
    groups = explain(everything, X, config=FusionConfig(**config)).groups
    assert [", ".join(group.parts) for group in groups] == expected


def test_limits_cut_a_chain_and_leave_the_rest():
    def parts(fn, **config):
        explanation = explain(lenient(fn), X, config=FusionConfig(**config))
        reasons = [miss.reason for miss in explanation.near_misses if miss.pattern == "attention"]
        return [group.parts for group in explanation.groups], reasons

    def chain(x):
        return jnp.tanh(x @ W + B) * x + x

    assert parts(chain, max_ops=3)[0] == [("matmul", "bias", "tanh"), ("mul", "add")]
    assert parts(chain, max_extra_operands=2)[0] == [("matmul", "bias", "tanh", "mul")]
    assert parts(attend, max_ops=6) == ([("softmax",)], ["it has 7 ops, and max_ops is 6"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"attention": "no"}, TypeError, "`attention` is 'no', but must be True or False"),
        ({"max_ops": 2.0}, TypeError, "`max_ops` is 2.0, but must be an integer"),
        ({"min_ops": 0}, ValueError, "`min_ops` is 0, but must be at least 1"),
        ({"min_ops": 5, "max_ops": 4}, ValueError, "at least `min_ops`, which is 5"),
        ({"max_extra_operands": -1}, ValueError, "`max_extra_operands` is -1"),
    ],
)
def test_a_bad_config(options, error, message):
    with pytest.raises(error, match=message):
        FusionConfig(**options)


def test_each_ops_internals_are_imported_by_one_pattern():
    importers = {
        (op, path.name)
        for path in Path(jaxops.fusion.__file__).parent.rglob("*.py")
        for op in re.findall(r"from jaxops\.ops\.(\w+)", path.read_text("utf-8"))
        if op != "arrays"  # Helpers that all ops share.
    }
    assert len(importers) == len({op for op, _ in importers}) > 0, sorted(importers)


def test_every_primitive_of_a_chain_can_be_in_an_epilogue():
    primitives = elementwise.ELEMENTWISE_OPS - elementwise.CUSTOM_JVP_FUNCTIONS.keys()
    assert primitives <= epilogue.ELEMENTWISE
