"""What `explain` reports about a fused function."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.fusion.models import normal

X, W = normal(4, 8), normal(8, 8)


@jaxops.fuse
def model(x, w):
    hidden = jax.nn.relu(x @ w)
    weights = jnp.exp(hidden)
    return jnp.tanh(2 * jnp.cumsum(weights / weights.sum(-1, keepdims=True)))


def line(offset):
    return f"{__file__}:{model.__wrapped__.__code__.co_firstlineno + offset}"


def test_the_report():
    assert str(jaxops.explain(model, X, W)).splitlines() == [
        "linear(x: float32[4,8], weight: float32[8,8])",
        f"  {line(2)}: matmul, relu, exp; saves 256 bytes",
        "  xla: linear has no kernel for cpu",
        "elementwise(x: float32[32])",
        f"  {line(4)}: mul, tanh",
        "  xla: left to XLA, which already makes one kernel of it",
        "near miss: softmax",
        f"  {line(4)}: it does not subtract the maximum, so it overflows where the op would not",
    ]


def test_the_report_survives_wrappers_and_caches():
    jitted = jax.jit(model)
    direct = jaxops.explain(jitted, X, W)
    wrapped = jaxops.explain(jax.value_and_grad(lambda x: jitted(x, W).sum()), X)
    assert wrapped.near_misses == direct.near_misses != ()
    assert [(group.op, group.source) for group in wrapped.groups] == [
        (group.op, group.source) for group in direct.groups
    ]


@pytest.mark.parametrize(
    ("language", "frame", "box", "edge"),
    [
        (
            "graphviz",
            r'subgraph cluster_\w+ \{ label="(\w+)"(.*?)\}',
            r'(\w+) \[label="(\w+)',
            "->",
        ),
        ("mermaid", r'subgraph \w+ \["(\w+)"\](.*?)\n  end', r'(\w+)\["(\w+)', "-->"),
    ],
)
def test_the_drawing(language, frame, box, edge):
    text = jaxops.explain(model, X, W).draw(language)
    frames = {
        name: [label for _, label in re.findall(box, body)]
        for name, body in re.findall(frame, text, re.DOTALL)
    }
    assert frames == {"linear": ["dot_general", "relu", "exp"], "elementwise": ["mul", "tanh"]}
    labels = dict(re.findall(box, text))
    edges = [(labels[a], labels[b]) for a, b in re.findall(rf"(\w+) {edge} (\w+)", text)]
    assert edges.count(("input", "dot_general")) == 2
    assert {("exp", "div"), ("reduce_sum", "div"), ("tanh", "result")} < set(edges)
    assert text.count("near miss: softmax") == 1


def test_draw_refuses_an_unfused_function_and_an_unknown_language():
    with pytest.raises(ValueError, match="only a fused function"):
        jaxops.explain(jaxops.softmax, X).draw()
    with pytest.raises(ValueError, match=r"'svg', but must be one of 'graphviz', 'mermaid'"):
        jaxops.explain(model, X, W).draw("svg")
