"""cuDNN as a candidate. Without a card, `jax.nn` lowers its real calls but cannot run them."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import jaxops
from jaxops.dispatch import Call, lowering, measurements, trial
from jaxops.ops.attention import cudnn, ops
from jaxops.ops.attention.problem import AttentionOptions
from tests.attention import reference
from tests.kernels.harness import shaped

A100 = SimpleNamespace(
    compute_capability="8.0", core_count=108, client=SimpleNamespace(runtime_type="pjrt_ifrt")
)
ARRAYS = reference.operands(queries=8, keys=10, dtype=jnp.bfloat16)


@pytest.fixture
def lower_for_an_a100(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(lowering, "_device_for", lambda platform, backend: A100)
    default_device = jax.default_device
    monkeypatch.setattr(jax, "default_device", lambda device: default_device(None))
    monkeypatch.setattr(measurements, "find", lambda *args, **kwargs: None)
    return lambda f, *args: jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def test_forward_and_backward_lower_to_cudnn(lower_for_an_a100):
    def loss(arrays):
        keywords = {"is_causal": True, "key_value_seq_lengths": [3, 0], "implementation": "cudnn"}
        return jaxops.attention(**arrays, **keywords).sum()

    module = lower_for_an_a100(jax.value_and_grad(loss), ARRAYS)
    assert "@__cudnn$fmhaSoftmax(" in module.replace('"', "")
    assert "@__cudnn$fmhaSoftmaxBackward(" in module.replace('"', "")


def test_the_backward_does_not_run_the_forward_again(lower_for_an_a100):
    saved = dict.fromkeys(("output", "cotangent"), ARRAYS["query"])
    saved["residual"] = ARRAYS["query"][..., 0].swapaxes(1, 2).astype(np.float32)
    backward = functools.partial(cudnn.BACKWARD.run, AttentionOptions(0.5, None, None, 0, None))
    module = lower_for_an_a100(backward, ARRAYS | saved).replace('"', "")
    assert "@__cudnn$fmhaSoftmaxBackward(" in module
    assert "@__cudnn$fmhaSoftmax(" not in module


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"mask": np.ones(10, bool)}, "no `mask`"),
        ({"bias": np.ones(10, np.float32)}, "no `bias`"),
        ({"segment_ids": (np.arange(8), np.arange(10))}, "no `segment_ids`"),
        ({"is_causal": True, "query_offset": 2}, "no `query_offset`"),
        ({"soft_cap": 5.0}, "no `soft_cap`"),
        ({"scale": 0.0}, "needs a positive one"),
        ({"local_window_size": 2}, "no window to the right"),
        ({"local_window_size": (2, 0), "key_value_seq_lengths": [1, 1]}, "a query with no key"),
    ],
)
def test_calls_that_would_mean_something_else_are_declined(lower_for_an_a100, keywords, reason):
    op = functools.partial(jaxops.attention, **keywords, implementation="cudnn")
    with pytest.raises(NotImplementedError, match=reason):
        lower_for_an_a100(lambda arrays: op(**arrays), ARRAYS)


@pytest.fixture
def stand_in_for_cudnn(monkeypatch):
    """`jax.nn`'s XLA form, saving what its cuDNN form saves for the gradient."""
    real = jax.nn.dot_product_attention

    def stand_in(*arrays, implementation, **keywords):
        def in_float32(*arrays):
            wide = (x.astype(jnp.float32) for x in arrays)
            return real(*wide, **keywords, return_residual=True)

        def plain(*arrays):
            return in_float32(*arrays)[0].astype(arrays[0].dtype)

        def forward(*arrays):
            return plain(*arrays), (arrays, in_float32(*arrays)[1].swapaxes(1, 2))

        attend = jax.custom_vjp(plain)
        attend.defvjp(forward, lambda saved, cotangent: jax.vjp(plain, *saved[0])[1](cotangent))
        return attend(*arrays)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_a_trial_accepts_the_adapter_around_jax_nn(stand_in_for_cudnn, backward):
    op, kernel = (ops._BACKWARD, cudnn.BACKWARD) if backward else (ops.ATTENTION, cudnn.FORWARD)
    by_query, by_key, lengths = (
        shaped(2, 16, 2, 2, 8),
        shaped(2, 24, 2, 8),
        shaped(2, dtype="int32"),
    )
    types = {"query": by_query, "key": by_key, "value": by_key}
    types |= {"query_lengths": lengths, "key_lengths": lengths}
    if backward:
        types |= {"output": by_query, "cotangent": by_query}
        types["residual"] = shaped(2, 2, 2, 16, dtype=jnp.float32)
    options = AttentionOptions(0.5, None, None, 0, None, residual=True)
    call, types = Call.of(op, options, None, types)

    candidate = trial.Candidate(kernel, "default")
    outcome = trial.run_trial(call, types, jax.devices()[0], [candidate], np.inf)
    assert (outcome.rejections, outcome.fastest([candidate])) == ({}, candidate)
