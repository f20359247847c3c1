"""What a trial accepts: a kernel that rounds in its own way, but none that is a little wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import dispatch
from jaxops.dispatch import Call
from jaxops.dispatch.autotuning import accuracy, trial

BF16 = jnp.bfloat16
every_dtype = pytest.mark.parametrize("dtype", [jnp.float32, BF16, jnp.float16])


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def calls_in(jaxpr):
    for equation in jaxpr.eqns:
        if isinstance(call := equation.params.get("call"), Call):
            yield call, [shaped(*v.aval.shape, dtype=v.aval.dtype) for v in equation.invars]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from calls_in(inner)


def last_call(function, *args):
    return list(calls_in(jax.make_jaxpr(function)(*args)))[-1]


def verdicts(call, types, **forms):
    """Whether a trial accepts each of `forms`, which are functions of the operands by name."""
    kernel = dispatch.Kernel(
        "stand-in",
        "cpu",
        1,
        lambda launch, options, **operands: launch(**operands),
        None,
        None,
        lambda config, interpret, **operands: forms[config](**operands),
    )
    candidates = [trial.Candidate(kernel, name) for name in forms]
    found = trial.run_trial(call, types, jax.devices()[0], candidates, np.inf)
    assert (found.failures, found.interruption) == ({}, None)
    assert all("is off by" in why for why in found.rejections.values()), found.rejections
    return {each.config: str(each) in found.seconds for each in candidates}


def in_float32(call, change=lambda results: results, **operands):
    """The op's XLA form with no rounding until its results, which `change` may spoil."""
    wide = {k: v.astype(jnp.float32) if v.dtype == BF16 else v for k, v in operands.items()}
    types = jax.eval_shape(lambda: call.op.xla(call.options, **operands))
    results = change(call.op.xla(call.options, **wide))
    return tuple(each.astype(like.dtype) for each, like in zip(results, types, strict=True))


def gradient_of(function):
    return lambda *args: jax.vjp(function, *args)[1](function(*args))


def causal(x):
    return jaxops.attention(x, x[:, :, :1], x[:, :, 1:], is_causal=True)


def norm_linear(x):
    return jaxops.layer_norm_linear(x, x[0], x[1], x.T, activation=jax.nn.gelu)


CALLS = {
    "softmax": (jaxops.softmax, (8, 50257)),
    "softmax backward": (gradient_of(jaxops.softmax), (64, 197)),
    "norm backward": (gradient_of(jaxops.layer_norm), (64, 200)),
    "norm + linear": (norm_linear, (200, 256)),
    "attention": (causal, (1, 512, 2, 64)),
    "attention backward": (gradient_of(causal), (1, 512, 2, 64)),
}


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    monkeypatch.setattr(
        "jaxops.dispatch.autotuning.timing.time_in_turns", lambda each, *_: dict.fromkeys(each, 1.0)
    )


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_that_is_three_percent_off_is_rejected(name):
    function, shape = CALLS[name]
    call, types = last_call(function, shaped(*shape))
    changes = {
        "right": lambda results: results,
        "too large": lambda results: [each * 1.03 for each in results],
        "too small": lambda results: [each * 0.97 for each in results],
    }
    forms = {name: functools.partial(in_float32, call, change) for name, change in changes.items()}
    assert verdicts(call, types, **forms) == {"right": True, "too large": False, "too small": False}


def test_attention_is_rejected_for_its_last_query_alone_or_for_its_residual():
    call, types = last_call(lambda x: jax.vjp(causal, x)[0], shaped(1, 512, 2, 64))
    changes = {
        "right": lambda results: results,
        "last query": lambda results: (results[0].at[:, -1].multiply(1.03), results[1]),
        "residual": lambda results: (results[0], results[1] + 0.03),
    }
    forms = {name: functools.partial(in_float32, call, change) for name, change in changes.items()}
    assert verdicts(call, types, **forms) == {"right": True, "last query": False, "residual": False}


MISREADINGS = {
    "query_offset": [jnp.zeros_like, lambda x: x[:1]],
    "query_lengths": [lambda x: x * 0 + 64, lambda x: x[:1]],
    "key_lengths": [lambda x: x + 1, lambda x: x[:1]],
    "key_segments": [lambda x: x.astype(jnp.int16).astype(x.dtype), lambda x: jnp.maximum(x, 5)],
}


def test_attention_is_rejected_if_it_misreads_an_integer_operand():
    def attend(x, by_row, ids):
        lengths = {"query_seq_lengths": by_row, "key_value_seq_lengths": by_row}
        keywords = {"query_offset": by_row, "is_causal": True, **lengths}
        return jaxops.attention(x, x, x, **keywords), jaxops.attention(x, x, x, segment_ids=ids)

    arguments = shaped(4, 64, 1, 8), shaped(4, dtype="int32"), shaped(4, 64, dtype="int32")
    for call, types in calls_in(jax.make_jaxpr(attend)(*arguments)):

        def misread(name, change, call=call, **operands):
            return call.op.xla(call.options, **operands | {name: change(operands[name])})

        forms = {
            f"{name} {at}": functools.partial(misread, name, change)
            for name in MISREADINGS.keys() & call.names
            for at, change in enumerate(MISREADINGS[name])
        }
        assert verdicts(call, types, **forms) == dict.fromkeys(forms, False)


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_an_integer_mask_is_sampled_with_every_bit(dtype):
    call, types = last_call(
        lambda x, mask: jaxops.softmax(x, where=mask), shaped(8, 512), shaped(8, 512, dtype=dtype)
    )
    mask = np.asarray(call.named(accuracy.sample_operands(call, types))["where"])
    assert len(np.unique(mask)) == 8 * mask.itemsize + 1 or mask.dtype == bool
    assert 0.7 < np.mean(mask != 0) < 0.9


def test_integers_that_an_activation_captures_are_sampled():
    def function(x, counts):
        return jaxops.linear(x, x.T, activation=lambda y: y * counts.astype(y.dtype))

    call, types = last_call(function, shaped(64, 8), shaped(64, dtype="int32"))
    assert verdicts(call, types, right=functools.partial(call.op.xla, call.options))["right"]


def test_an_op_without_samples_for_its_integers_gets_no_kernel():
    signature = dispatch.Signature({"x": "... n", "labels": "..."}, ("...",), ("n",))

    def pick(options, x, labels):
        return (jnp.take_along_axis(x, labels[..., None], -1)[..., 0],)

    op = dispatch.Op("pick", lambda _: signature, pick)
    call, types = Call.of(op, (), None, {"x": shaped(4, 8), "labels": shaped(4, dtype="int32")})
    kernel = dispatch.Kernel("stand-in", "cpu", 1, None, None, None, None)
    found = trial.run_trial(call, types, jax.devices()[0], [trial.Candidate(kernel, 0)], np.inf)
    assert not found.seconds
    assert "pick has no sample for its integer operand `labels`" in found.summary()


@every_dtype
def test_one_wrong_element_of_a_long_row_is_noticed(dtype):
    """Over a vocabulary every probability is below any absolute tolerance."""
    right = jax.nn.softmax(np.random.default_rng(0).standard_normal((2, 50257), np.float32))
    wrong = right.at[1, right[1].argmax()].multiply(1.1)
    error = accuracy.relative_error((wrong.astype(dtype),), (right.astype(dtype),))
    assert float(error) > 4 * float(jnp.finfo(BF16).eps)


@pytest.mark.parametrize(
    ("result", "truth", "error"),
    [
        ([-np.inf, np.nan, 1], [-np.inf, np.nan, 1], 0),
        ([0, 0, 0], [0, 0, 0], 0),
        ([0, 1, 1], [-np.inf, 1, 1], np.inf),
        ([np.nan, 1, 1], [1, 1, 1], np.inf),
        ([1, 1, 1], [np.nan, 1, 1], np.inf),
        ([1.5e-30, 1.5e-30], [1e-30, 1e-30], 0.5),
        ([1.5e30, 1.5e30], [1e30, 1e30], 0.5),
    ],
)
def test_extreme_values(result, truth, error):
    found = accuracy.relative_error((np.float32(result),), (np.float32(truth),))
    assert float(found) == pytest.approx(error)
