"""Every op with all of its operands, as one function of a dict, beside its reference."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import absent_gpu
from tests.ops import reference
from tests.ops.reference import normal

# "pallas" is listed only where every kernel can run, so that other machines report no skips for it.
ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
IMPLEMENTATIONS = ["xla", "interpret", *(["pallas"] if ON_HOPPER else [])]

ROWS, FEATURES, OUTPUTS = (4, 3), 24, 40  # No multiple of any tile; 4 splits over the devices.


@dataclass(frozen=True)
class Case:
    """`op` and `reference` take the dict that `operands` makes."""

    name: str
    op: Callable
    reference: Callable
    operand_names: tuple[str, ...]

    def operands(self, dtype=jnp.float32, rows=ROWS, features=FEATURES, outputs=OUTPUTS, seed=0):
        every = {
            "x": lambda s: normal(s, (*rows, features), dtype, mean=0.5),
            "logit_bias": lambda s: normal(s, (features,), dtype),
            "temperature": lambda s: normal(s, (), dtype, scale=0.1, mean=0.7),
            "scale": lambda s: normal(s, (features,), dtype, scale=0.2, mean=1),
            "offset": lambda s: normal(s, (features,), dtype, scale=0.2),
            "weight": lambda s: normal(s, (features, outputs), dtype, max(features, 1) ** -0.5),
            "bias": lambda s: normal(s, (outputs,), dtype),
            "residual": lambda s: normal(s, (*rows, outputs), dtype),
            "gain": lambda s: normal(s, (outputs,), dtype, scale=0.2, mean=1),
        }
        return {name: every[name]((seed, i)) for i, name in enumerate(self.operand_names)}

    def using(self, implementation):
        def op(operands):
            with jaxops.use_implementation(implementation):
                return self.op(operands)

        return op


def _mask(x):
    return np.arange(x.shape[-1]) % 5 != 1


def _softmax_case(op, log):
    def keywords(o):
        return {"where": _mask(o["x"]), "scale": o["temperature"], "bias": o["logit_bias"]}

    return Case(
        op.__name__,
        lambda o: op(o["x"], **keywords(o)),
        lambda o: reference.softmax(o["x"], log=log, **keywords(o)),
        ("x", "logit_bias", "temperature"),
    )


CASES = [
    _softmax_case(jaxops.softmax, log=False),
    _softmax_case(jaxops.log_softmax, log=True),
    Case(
        "layer_norm",
        lambda o: jaxops.layer_norm(**o),
        lambda o: reference.layer_norm(**o),
        ("x", "scale", "offset"),
    ),
    Case(
        "rms_norm",
        lambda o: jaxops.rms_norm(**o),
        lambda o: reference.rms_norm(**o),
        ("x", "scale"),
    ),
    Case(
        "linear",
        lambda o: jaxops.linear(
            o["x"],
            o["weight"],
            o["bias"],
            activation=lambda y: jnp.tanh(y) * o["gain"],
            residual=o["residual"],
        ),
        lambda o: (
            o["x"].__array_namespace__().tanh(o["x"] @ o["weight"] + o["bias"]) * o["gain"]
            + o["residual"]
        ),
        ("x", "weight", "bias", "gain", "residual"),
    ),
    Case(
        "layer_norm_linear",
        lambda o: jaxops.layer_norm_linear(**o, activation=jax.nn.gelu),
        lambda o: reference.gelu(
            reference.layer_norm(o["x"], o["scale"], o["offset"]) @ o["weight"] + o["bias"]
        ),
        ("x", "scale", "offset", "weight", "bias"),
    ),
    Case(
        "rms_norm_linear",
        lambda o: jaxops.rms_norm_linear(
            o["x"], o["scale"], o["weight"].T, residual=o["residual"], transpose_weight=True
        ),
        lambda o: reference.rms_norm(o["x"], o["scale"]) @ o["weight"] + o["residual"],
        ("x", "scale", "weight", "residual"),
    ),
]
BY_NAME = {case.name: case for case in CASES}
BY_ROW = ("x", "residual")  # The operands that have the rows' axes.

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def marks_of(implementation):
    return () if implementation == "xla" else absent_gpu.needs_interpreter


every_implementation = pytest.mark.parametrize(
    "implementation", [pytest.param(name, marks=marks_of(name)) for name in IMPLEMENTATIONS]
)


def loss_of(op):
    """A scalar that weighs each finite entry of the result differently, and is not linear in it."""

    def loss(operands):
        y = op(operands)
        y = jnp.where(jnp.isfinite(y), y, 0).astype(jnp.result_type(float))
        weights = np.cos(np.arange(y.shape[-1])).reshape((1,) * (y.ndim - 1) + (-1,))
        return jnp.sum(y * weights.astype(y.dtype) + y * y / 8)

    return loss


def value_and_gradients(op):
    return lambda operands: (op(operands), jax.grad(loss_of(op))(operands))
