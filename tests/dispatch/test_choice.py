"""`implementation`, `use_implementation` and `explain`, on the real ops."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.dispatch.autotuning import cache
from jaxops.ops.linear import api as linear
from jaxops.ops.softmax import api as softmax
from tests import absent_gpu
from tests.ops.cases import BY_NAME, value_and_gradients

X = jax.ShapeDtypeStruct((64, 128), jnp.bfloat16)
on_the_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about having no GPU")


def summary(function, *args):
    return [(group.op, group.implementation) for group in jaxops.explain(function, *args).groups]


def test_importing_starts_no_backend_and_changes_no_setting():
    program = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import jaxops, jaxops.cli
assert (dict(jax.config.values), dict(os.environ)) == before
assert not any("mosaic" in name for name in sys.modules if name.startswith("jax.experimental"))
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@on_the_cpu
def test_explain_lists_every_op_that_is_lowered_in_order():
    def model(x, weight):
        jaxops.log_softmax(x)  # Dead code.
        x = jax.jit(jaxops.rms_norm)(jaxops.rms_norm(x))
        x = jax.lax.scan(lambda x, _: (jaxops.linear(x, weight), None), x, length=3)[0]
        return jax.vmap(jaxops.softmax, in_axes=1)(x)

    weight = jnp.ones((128, 128))
    jax.jit(model).lower(X, weight)  # A lowering in the cache must not hide the choices.
    explanation = jaxops.explain(model, X, weight=weight)
    assert [group.op for group in explanation.groups] == ["rms_norm"] * 2 + ["linear", "softmax"]
    assert explanation.groups[-1].shapes == ((128, 64),)
    assert str(explanation).splitlines()[-2:] == [
        "softmax(x: bfloat16[128,64])",
        "  xla: softmax has no kernel for cpu",
    ]
    assert str(jaxops.explain(jnp.sin, X)) == "no jaxops ops"


@absent_gpu.needs_interpreter
def test_the_context_is_part_of_the_jit_key_and_an_argument_wins():
    @jax.jit
    def function(x):
        return jaxops.softmax(x), jaxops.softmax(x, implementation="xla"), jaxops.layer_norm(x)

    def implementations():
        return [implementation for _, implementation in summary(function, X)]

    with jaxops.use_implementation("xla"):
        assert implementations() == ["xla"] * 3
        with jaxops.use_implementation("interpret"):
            assert implementations() == ["interpret", "xla", "xla"]
        assert implementations() == ["xla"] * 3


@on_the_cpu
def test_an_op_without_the_blocks_implementation_keeps_its_default():
    with jaxops.use_implementation("cudnn"):
        assert summary(jaxops.softmax, X) == [("softmax", "xla")]


@absent_gpu.needs_interpreter
def test_the_backward_pass_keeps_the_name_after_the_block_has_ended():
    def function(x):
        with jaxops.use_implementation("interpret"):
            y, pull_back = jax.vjp(lambda x: jaxops.log_softmax(jaxops.layer_norm(x)), x)
        return pull_back(y)

    assert summary(function, X) == [
        ("layer_norm", "xla"),
        ("log_softmax", "interpret"),
        ("log_softmax_backward", "interpret"),
        ("layer_norm_backward", "interpret"),
    ]


@on_the_cpu
def test_pallas_without_a_gpu_is_an_error_not_a_fallback():
    with pytest.raises(
        NotImplementedError, match=r'runs on cuda, and this is for cpu; "interpret"'
    ):
        jaxops.softmax(np.ones(4, np.float32), implementation="pallas")


def test_a_named_kernel_gives_its_reason_for_declining():
    reason = absent_gpu.why_no_interpreter() or "multiple"
    with pytest.raises(NotImplementedError, match=rf"weight: float32\[7,8\].*{reason}"):
        jaxops.linear(jnp.ones((2, 7)), jnp.ones((7, 8)), implementation="interpret")


@absent_gpu.needs_cross_compiler
def test_a_card_that_is_not_there_gets_xla_unless_a_kernel_is_named():
    case = BY_NAME["layer_norm_linear"]
    operands = case.operands(jnp.bfloat16)
    default = absent_gpu.report("h100", value_and_gradients(case.op), operands)
    named = absent_gpu.report(
        "h100", jax.value_and_grad(lambda o: case.using("pallas")(o).sum()), operands
    )
    assert (default.mosaic_launches, named.mosaic_launches) == (0, 2)


def pallas_linear_on_an_a100():
    x = jax.ShapeDtypeStruct((64, 64), "float32")  # Only Hopper has a kernel for tf32.
    try:
        absent_gpu.compile_for("a100", lambda x: jaxops.linear(x, x.T, implementation="pallas"), x)
    except NotImplementedError as error:
        return str(error)


@absent_gpu.needs_cross_compiler
def test_a_matmul_kernel_declines_a_card_that_it_has_no_schedule_for():
    assert "compute capability 8.0" in absent_gpu.in_fresh_process(pallas_linear_on_an_a100)


@on_the_cpu
@absent_gpu.needs_interpreter
@pytest.mark.parametrize("name", ["softmax", "layer_norm_linear"])
def test_the_real_kernels_pass_a_trial(name, monkeypatch):
    """With the interpreter for a card: the sample operands and the tolerance must suit them."""
    op = {"softmax": softmax.SOFTMAX, "layer_norm_linear": linear.LAYER_NORM_LINEAR}[name]
    (kernel,) = op.kernels
    on_cpu = dataclasses.replace(
        kernel,
        platform="cpu",
        why_unsupported=lambda _, *args, **kwargs: kernel.why_unsupported(None, *args, **kwargs),
        candidates=lambda _, *args, **kwargs: kernel.candidates(None, *args, **kwargs)[:1],
        run=lambda *args, interpret, **kwargs: kernel.run(*args, **kwargs, interpret=True),
    )
    module = softmax if name == "softmax" else linear
    monkeypatch.setattr(module, name.upper(), dataclasses.replace(op, kernels=(on_cpu,)))
    monkeypatch.setattr(
        "jaxops.dispatch.autotuning.timing.time_in_turns",
        lambda functions, *_: dict.fromkeys(functions, 1.0),
    )

    if name == "softmax":
        jaxops.tune(lambda x: jaxops.softmax(x, where=x > 0, is_causal=True), X)
    else:
        jaxops.tune(BY_NAME[name].op, BY_NAME[name].operands(jnp.bfloat16))
    (trial,) = cache.snapshot().values()
    assert (len(trial.seconds), trial.summary()) == (2, "")
