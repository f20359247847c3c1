"""The cuDNN implementation. Without a GPU, `jax.nn` lowers its real calls but cannot run them."""

import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.sharding import AxisType, NamedSharding

import jaxops
from jaxops import _jax_compat
from jaxops.dispatch import Call, lowering
from jaxops.dispatch.autotuning import cache, choice, trial
from jaxops.dispatch.autotuning.markers import Markers
from jaxops.ops.attention import cudnn
from jaxops.ops.attention import op as ops
from jaxops.ops.attention.options import AttentionOptions
from tests import absent_gpu
from tests.dispatch.contest import raising
from tests.dispatch.test_sharding import collectives, mesh_of
from tests.kernels.harness import real_gpu, shaped
from tests.ops.attention import reference

A100 = SimpleNamespace(
    compute_capability="8.0", core_count=108, client=SimpleNamespace(runtime_type="pjrt_ifrt")
)
ARRAYS = reference.operands(queries=8, keys=10, dtype=jnp.bfloat16)
SUPPORTED = {
    "full": {},
    "causal": {"is_causal": True},
    "window": {"is_causal": True, "local_window_size": (40, 0)},
    "lengths": {
        "query_seq_lengths": np.int32([150, 9, 197]),
        "key_value_seq_lengths": np.int32([197, 0, 33]),
    },
}


def assert_cudnn_is_right(keywords, dtype):
    arrays = reference.operands(batch=3, queries=197, size=64, dtype=dtype)
    if "is_causal" in keywords:
        arrays |= {"value": arrays["value"][..., :40], "sinks": reference.sinks_for(4)}
    results = reference.results_and_gradients(arrays, **keywords, implementation="cudnn")
    reference.assert_matches(results, arrays, **keywords)


@pytest.fixture
def cudnn_is_installed(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(_jax_compat, "cudnn_version", lambda: 91000)


@pytest.fixture
def cudnn_compiles(monkeypatch):
    """cuDNN's compiler needs a driver, so here the calls are only traced."""

    def why_not_tracing(request, candidate, x64):
        jax.eval_shape(request.call.kernel(candidate.kernel, candidate.config), *request.types)

    monkeypatch.setattr(choice, "_why_not_compiling", why_not_tracing)


@pytest.fixture
def lower_for_an_a100(cudnn_is_installed, monkeypatch):
    monkeypatch.setattr(lowering, "_device_for", lambda platform, backend: A100)
    default_device = jax.default_device
    monkeypatch.setattr(jax, "default_device", lambda device: default_device(None))
    monkeypatch.setattr(cache, "find", lambda *args, **kwargs: None)
    return lambda f, *args: jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def test_forward_and_backward_lower_to_cudnn(lower_for_an_a100):
    def loss(arrays):
        keywords = {"is_causal": True, "key_value_seq_lengths": [3, 0], "implementation": "cudnn"}
        return jaxops.attention(**arrays, **keywords).sum()

    module = lower_for_an_a100(jax.value_and_grad(loss), ARRAYS)
    assert "@__cudnn$fmhaSoftmax(" in module.replace('"', "")
    assert "@__cudnn$fmhaSoftmaxBackward(" in module.replace('"', "")


def cudnn_calls(module):
    """The target, configuration and types of each distinct call, without the names of values.

    The backward op traces the forward call again, and XLA removes that copy as unused.
    """
    lines = [line for line in module.splitlines() if "__cudnn$fmha" in line]
    return {re.sub(r"%[\w#:]+", "", line).strip() for line in lines}


def training_step(attention, **keywords):
    def loss(query, key, value):
        return attention(query, key, value, **keywords).astype(jnp.float32).sum()

    return jax.value_and_grad(loss, (0, 1, 2))


@pytest.mark.parametrize(
    "keywords",
    [{}, {"is_causal": True}, {"is_causal": True, "local_window_size": (3, 0)}],
    ids=["full", "causal", "window"],
)
def test_without_autotuning_the_default_makes_the_same_cudnn_calls_as_jax_nn(
    lower_for_an_a100, cudnn_compiles, keywords, monkeypatch
):
    monkeypatch.setattr(Markers, "why_skipped", lambda *_: None)
    monkeypatch.setattr(cache.Request, "path", None)
    arrays = reference.operands(queries=16, dtype=jnp.bfloat16).values()
    keywords = keywords | {"scale": 0.25}
    theirs = training_step(jax.nn.dot_product_attention, **keywords, implementation="cudnn")
    expected = cudnn_calls(lower_for_an_a100(theirs, *arrays))
    assert len(expected) == 2
    ours = lower_for_an_a100(training_step(jaxops.attention, **keywords), *arrays)
    assert cudnn_calls(ours) == expected


def test_without_cudnn_the_default_is_xla_and_asking_for_it_raises(lower_for_an_a100, monkeypatch):
    monkeypatch.setattr(_jax_compat, "cudnn_version", lambda: None)
    assert not cudnn_calls(lower_for_an_a100(lambda arrays: jaxops.attention(**arrays), ARRAYS))
    with pytest.raises(NotImplementedError, match="cuDNN is not installed"):
        lower_for_an_a100(lambda arrays: jaxops.attention(**arrays, implementation="cudnn"), ARRAYS)


def on_four_h100s(spec):
    sharding = NamedSharding(mesh_of(AxisType.Auto, absent_gpu.devices("h100", 4)), spec)
    shapes = [(4, 256, heads, 64) for heads in (8, 4, 4)]
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for shape in shapes]


@absent_gpu.needs_cross_compiler
@pytest.mark.parametrize(
    ("spec", "shard"),
    [(jax.P(("data", "model")), "1,256,8,64"), (jax.P("data", None, "model"), "2,256,4,64")],
    ids=["by batch", "by batch and heads"],
)
def test_on_automatic_axes_the_default_is_cudnn_on_each_shard(
    cudnn_is_installed, cudnn_compiles, spec, shard, tmp_path
):
    lowered = jax.jit(training_step(jaxops.attention, is_causal=True)).lower(*on_four_h100s(spec))
    assert "CustomSPMDPartitioning" in lowered.as_text()
    # With no card a newer XLA stops where it hands the calls to cuDNN, so read its last stage.
    try:
        lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": "fusion|cudnn"})
    except jax.errors.JaxRuntimeError as error:
        if "cuDNN" not in str(error):
            raise
    hlo = max(tmp_path.glob("*.*.*.after_*.txt")).read_text()

    calls = [line for line in hlo.splitlines() if 'custom_call_target="__cudnn$fmha' in line]
    assert len(calls) == 2
    assert all(f"bf16[{shard}]" in line for line in calls)
    assert collectives(hlo) == ["all-reduce"]  # Of the loss.
    assert " dot(" not in hlo
    assert " while(" not in hlo


@absent_gpu.needs_cross_compiler
def test_where_cudnn_cannot_be_compiled_the_default_is_xla(cudnn_is_installed, monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", raising("no engine for this graph"))
    (group,) = jaxops.explain(jaxops.attention, *on_four_h100s(jax.P("data"))).groups
    assert group.implementation == "xla"
    assert "cudnn 'default' failed with RuntimeError: no engine" in group.reason


@pytest.mark.skipif(
    real_gpu() is None or real_gpu().compute_capability < (8, 0), reason="needs an Ampere or later"
)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("keywords", SUPPORTED.values(), ids=SUPPORTED)
def test_on_a_gpu_cudnn_matches_float64(keywords, dtype):
    """On such a card a missing cuDNN fails this test, since the `cuda` extras install it."""
    assert_cudnn_is_right(keywords, dtype)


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
def test_calls_that_cudnn_would_get_wrong_are_unsupported(lower_for_an_a100, keywords, reason):
    op = functools.partial(jaxops.attention, **keywords, implementation="cudnn")
    with pytest.raises(NotImplementedError, match=reason):
        lower_for_an_a100(lambda arrays: op(**arrays), ARRAYS)


@pytest.fixture
def stand_in_for_cudnn(monkeypatch):
    """`jax.nn`'s XLA implementation, saving what its cuDNN one saves for the gradient."""
    real = jax.nn.dot_product_attention

    def stand_in(*arrays, implementation, **keywords):
        def in_float32(*arrays):
            wide = (x.astype(jnp.float32) for x in arrays)
            return real(*wide, **keywords, return_residual=True)

        def plain(*arrays):
            return in_float32(*arrays)[0].astype(arrays[0].dtype)

        def forward(*arrays):
            output = plain(*arrays)
            return output, (arrays, output, in_float32(*arrays)[1].swapaxes(1, 2))

        def backward(saved, cotangent):
            """FlashAttention's gradient, which takes `delta` from the rounded output."""
            arrays, output, _ = saved
            wide = [x.astype(jnp.float32) for x in (*arrays, output, cotangent)]
            query, key, value, output, cotangent = wide
            exact, pull_back = jax.vjp(lambda *arrays: in_float32(*arrays)[0], query, key, value)
            # With keys for values, attention gives the gradient of the log-sum-exp by the query.
            excess = keywords["scale"] * ((exact - output) * cotangent).sum(-1, keepdims=True)
            mean_key, by_values = jax.vjp(lambda each: in_float32(query, key, each)[0], key)
            corrections = (excess * mean_key, *by_values(excess * query), 0)
            pairs = zip(pull_back(cotangent), corrections, strict=True)
            return tuple((each + more).astype(arrays[0].dtype) for each, more in pairs)

        attend = jax.custom_vjp(plain)
        attend.defvjp(forward, backward)
        return attend(*arrays)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_autotuning_accepts_the_adapter_around_jax_nn(stand_in_for_cudnn, backward):
    op, kernel = (ops._BACKWARD, cudnn.BACKWARD) if backward else (ops.ATTENTION, cudnn.FORWARD)
    by_query, by_key, lengths = (
        shaped(2, 16, 2, 2, 64),
        shaped(2, 24, 2, 64),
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
    assert (outcome.summary(), outcome.fastest([candidate])) == ("", candidate)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the card runs the real thing")
def test_the_gpu_test_passes_with_the_stand_in(stand_in_for_cudnn, monkeypatch):
    """Catches mistakes in `assert_cudnn_is_right` without waiting for a GPU."""

    def take_cudnn(call, types, target, measure):
        return choice.Choice("cudnn", "", call.op.kernel_for("cudnn"), "default")

    monkeypatch.setattr(lowering, "choose", take_cudnn)
    assert_cudnn_is_right(SUPPORTED["lengths"], jnp.bfloat16)
    jax.clear_caches()
