"""Outside `jit` a repeated call traces nothing, and nothing that is cached goes stale."""

import contextlib
import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops import eager
from jaxops.ops.linear import api as linear
from tests.ops import reference
from tests.ops.reference import assert_close, float64, normal

X, WEIGHT = normal(0, (3, 16)), normal(1, (16, 8), scale=0.25)
PRODUCT = float64(X) @ float64(WEIGHT)


@contextlib.contextmanager
def events_named(part):
    events = []

    def listener(event, *args, **kwargs):
        events.extend([event] if part in event else [])

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture
def fused(monkeypatch):
    """Treat every call as a large one, into which the activation is traced."""
    monkeypatch.setattr(linear, "_MAX_UNFUSED_ELEMENTS", 0)


@pytest.fixture(params=["unfused", "fused"])
def _fused_and_unfused(request):
    if request.param == "fused":
        request.getfixturevalue("fused")


def test_is_eager_only_outside_transformations():
    seen = []
    for transform in (jax.jit, jax.grad, jax.vmap):
        transform(lambda x: seen.append(eager.is_eager()) or x.sum())(X)
    assert (seen, eager.is_eager()) == ([False] * 3, True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxops.softmax(X, is_causal=True),
        lambda: jaxops.layer_norm(X),
        lambda: jaxops.matmul(X, np.ones((2, 16, 8), np.float32)),
        lambda: jaxops.rms_norm_linear(X, None, WEIGHT, activation=jax.nn.gelu),
        lambda: jaxops.linear(X, WEIGHT, activation=lambda y: jnp.tanh(y) * 2),
    ],
    ids=["softmax", "norm", "matmul", "activation of JAX", "own activation"],
)
def test_a_repeated_call_traces_nothing(call):
    first = call()
    with events_named("jaxpr_trace") as traces:
        np.testing.assert_array_equal(call(), first)
    assert not traces


@pytest.mark.usefixtures("_fused_and_unfused")
def test_an_activation_sees_what_it_captures_change():
    state = types.SimpleNamespace(factor=None)

    @functools.wraps(jax.nn.gelu)  # It has the name and the module of one that may be cached.
    def activation(y):
        return jax.nn.gelu(y) * state.factor

    for state.factor in (2.0, 3.0, normal(2, (8,)), normal(3, (8,))):
        y = jaxops.linear(X, WEIGHT, activation=activation, residual=X[:, :8])
        assert_close(y, reference.gelu(PRODUCT) * np.asarray(state.factor) + float64(X)[:, :8])


@pytest.mark.usefixtures("_fused_and_unfused")
def test_what_an_activation_captures_is_not_kept_alive():
    def call(gate):
        jaxops.linear(X, WEIGHT, activation=lambda y: jax.nn.relu(y) * gate).block_until_ready()
        return weakref.ref(gate)

    gate = call(normal(2, (3, 8)))
    gc.collect()
    assert gate() is None


@pytest.mark.usefixtures("fused")
def test_equal_activations_compile_once_and_others_again():
    def layer(factor):
        return jaxops.linear(X, WEIGHT, activation=lambda y: y * factor)

    doubled = layer(2.0)
    with events_named("backend_compile") as compilations:
        np.testing.assert_array_equal(layer(2.0), doubled)
        assert not compilations
        np.testing.assert_array_equal(layer(4.0), 2 * np.asarray(doubled))
        assert len(compilations) == 1


def test_debug_nans_ignores_a_nan_that_an_activation_discards():
    with jax.debug_nans(True):
        y = jaxops.linear(X, WEIGHT, activation=lambda y: jnp.where(y > 0, jnp.sqrt(y), 0))
    assert_close(y, np.sqrt(np.maximum(PRODUCT, 0)))


def test_a_result_is_never_weakly_typed():
    def step(y):
        return jnp.where(y > y.mean(), 1.0, 0.0)

    def results():
        image, kernel = X[..., None], WEIGHT[:1, :1, None, None]
        return jaxops.linear(X, WEIGHT, activation=step), jaxops.conv2d(
            image, kernel, activation=step
        )

    assert [each.weak_type for each in (*results(), *jax.jit(results)())] == [False] * 4
