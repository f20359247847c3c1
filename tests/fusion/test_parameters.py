"""A change to the parameters of one of JAX's primitives costs only the patterns that read them."""

import jax
import jax.numpy as jnp
import pytest

from jaxops import FusionConfig
from jaxops.fusion import patterns
from jaxops.fusion.graph import parameters
from jaxops.fusion.graph.dataflow import Graph, all_equations
from jaxops.fusion.search import find_matches
from tests.fusion.checks import assert_agree, explain, ops
from tests.fusion.models import normal

X, W = normal(2, 8, 8)


def model(x, w):
    logits = jnp.where(jnp.tri(8, dtype=bool), x, -1e9)
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    return jax.nn.relu(x @ w), weights / weights.sum(-1, keepdims=True)


def found_after(primitive, change):
    jaxpr = jax.make_jaxpr(model)(X, W).jaxpr
    equations = [
        each.replace(params=change(each.params)) if each.primitive.name == primitive else each
        for each in jaxpr.eqns
    ]
    graph = Graph.of(jaxpr.replace(eqns=equations))
    matches, _ = find_matches(graph, patterns.PATTERNS, FusionConfig())
    return {match.op for match in matches} - {"elementwise"}


@pytest.mark.parametrize(
    ("primitive", "change", "left"),
    [
        ("dot_general", lambda params: params | {"new": None}, {"linear", "softmax"}),
        ("dot_general", lambda params: params | {"new": 2}, {"softmax"}),
        ("dot_general", lambda params: {}, {"softmax"}),
        ("reduce_max", lambda params: {}, {"linear"}),
        ("jit", lambda params: {}, {"linear", "softmax"}),
        ("custom_jvp_call", lambda params: {}, {"softmax"}),
    ],
)
def test_the_other_patterns_are_still_found(primitive, change, left):
    assert found_after(primitive, change) == left


def test_an_equation_that_is_not_recognised_runs_unchanged(monkeypatch):
    monkeypatch.setitem(parameters._REPLACED, "dot_general", ({"renamed"}, set()))
    assert ops(explain(model, X, W)) == ["softmax"]
    assert_agree(model, X, W, gradients=False)


def test_this_jax_has_the_expected_parameters():
    def wider(x, w):
        y = jax.checkpoint(model)(x.T.reshape(64)[:8].astype("float16")[None] ** 2, w[:8])[0]
        return jax.lax.cond(y.sum() > 0, jnp.sin, jnp.cos, y), jax.lax.map(
            jnp.sin, x[jnp.arange(2)]
        )

    with jax.numpy_dtype_promotion("standard"):
        equations = list(all_equations(jax.make_jaxpr(wider)(X, W)))
    names = [each.primitive.name for each in equations]
    assert list(map(parameters.recognised_name, equations)) == names
    assert set(names) >= parameters._REPLACED.keys()
