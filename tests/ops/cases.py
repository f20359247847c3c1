"""The ops that `test_suite.py` runs, each with its operands and its float64 reference.

To put an op through the suite, add one `Case` to `CASES`. It needs no kernel. For example:

    Case(
        "label_score",
        op=lambda o: label_score(o["x"], o["labels"]),
        reference=lambda o: reference.label_score(o["x"], o["labels"]),
        inputs={"x": floats("... features"), "labels": integers("...", below="features")},
        result="...",
    )

A shape is a list of axes: `...` for the rows, then any of `features` and `outputs`. The tests pick
the sizes. Operands that start with `...` are split by row under `vmap`, `pmap` and `shard_map`, and
the others are replicated. The main operand is named `x`, and the result has its dtype. Only
floating-point operands are differentiated. For another kind of values, write an `Operand` with a
`make` of your own.
"""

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


@dataclass(frozen=True)
class Sizes:
    """The defaults are no multiple of any tile, and the first axis splits over four devices."""

    rows: tuple[int, ...] = (4, 3)
    features: int = 24
    outputs: int = 40

    def shape(self, axes):
        """Such as `(4, 3, 24)` for "... features"."""
        parts = (self.rows if axis == "..." else (getattr(self, axis),) for axis in axes.split())
        return sum(parts, ())


@dataclass(frozen=True)
class Operand:
    axes: str
    make: Callable  # `(seed, shape, the test's float dtype, Sizes) -> array`


def floats(axes, *, mean=0.0, scale=1.0):
    """Normally distributed, with `scale` as the standard deviation."""
    return Operand(axes, lambda seed, shape, dtype, _: normal(seed, shape, dtype, scale, mean))


def weights(axes):
    """Scaled by the size of the first axis, so that a product with them is near one."""
    return Operand(
        axes, lambda seed, shape, dtype, _: normal(seed, shape, dtype, max(shape[0], 1) ** -0.5)
    )


def integers(axes, *, below):
    """Int32 indices into the axis that `below` names."""

    def make(seed, shape, dtype, sizes):
        limit = max(getattr(sizes, below), 1)
        return jnp.asarray(np.random.default_rng(seed).integers(limit, size=shape, dtype=np.int32))

    return Operand(axes, make)


@dataclass(frozen=True, eq=False)
class Case:
    """One op, called with all of its operands.

    Attributes:
        name: names the tests.
        op: takes the dict that `operands` makes, and returns one array.
        reference: the same in plain array code. It gets NumPy arrays, and JAX's for derivatives.
        inputs: how to make each operand.
        result: the axes of the result.
        odd_features: a size for `features` that fills no tile, but that the op's kernel supports.
        has_kernel: if not, only "xla" is tested.
    """

    name: str
    op: Callable
    reference: Callable
    inputs: dict[str, Operand]
    result: str = "... features"
    odd_features: int = 197
    has_kernel: bool = True

    @property
    def by_row(self):
        """The names of the operands that have the rows' axes."""
        return tuple(name for name, each in self.inputs.items() if each.axes.startswith("..."))

    def operands(self, dtype=jnp.float32, **sizes):
        """`sizes` are fields of `Sizes`."""
        sizes = Sizes(**sizes)
        return {
            name: each.make((0, index), sizes.shape(each.axes), dtype, sizes)
            for index, (name, each) in enumerate(self.inputs.items())
        }

    def using(self, implementation):
        def op(operands):
            with jaxops.use_implementation(implementation):
                return self.op(operands)

        return op


X = floats("... features", mean=0.5)
SCALE, OFFSET = floats("features", mean=1, scale=0.2), floats("features", scale=0.2)
WEIGHT, BIAS, RESIDUAL = weights("features outputs"), floats("outputs"), floats("... outputs")
LINEAR = {"result": "... outputs", "odd_features": 136}  # The matmul kernels need multiples of 8.


def _softmax_case(op, log):
    def keywords(o):
        mask = np.arange(o["x"].shape[-1]) % 5 != 1
        return {"where": mask, "scale": o["temperature"], "bias": o["logit_bias"]}

    return Case(
        op.__name__,
        lambda o: op(o["x"], **keywords(o)),
        lambda o: reference.softmax(o["x"], log=log, **keywords(o)),
        {"x": X, "logit_bias": floats("features"), "temperature": floats("", mean=0.7, scale=0.1)},
    )


LOSS = {"label_smoothing": 0.1, "z_loss": 0.01, "soft_cap": 5.0}

CASES = [
    _softmax_case(jaxops.softmax, log=False),
    _softmax_case(jaxops.log_softmax, log=True),
    Case(
        "layer_norm",
        lambda o: jaxops.layer_norm(**o),
        lambda o: reference.layer_norm(**o),
        {"x": X, "scale": SCALE, "offset": OFFSET},
    ),
    Case(
        "rms_norm",
        lambda o: jaxops.rms_norm(**o),
        lambda o: reference.rms_norm(**o),
        {"x": X, "scale": SCALE},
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
        {
            "x": X,
            "weight": WEIGHT,
            "bias": BIAS,
            "gain": floats("outputs", mean=1, scale=0.2),
            "residual": RESIDUAL,
        },
        **LINEAR,
    ),
    Case(
        "layer_norm_linear",
        lambda o: jaxops.layer_norm_linear(**o, activation=jax.nn.gelu),
        lambda o: reference.gelu(
            reference.layer_norm(o["x"], o["scale"], o["offset"]) @ o["weight"] + o["bias"]
        ),
        {"x": X, "scale": SCALE, "offset": OFFSET, "weight": WEIGHT, "bias": BIAS},
        **LINEAR,
    ),
    Case(
        "rms_norm_linear",
        lambda o: jaxops.rms_norm_linear(
            o["x"], o["scale"], o["weight"].T, residual=o["residual"], transpose_weight=True
        ),
        lambda o: reference.rms_norm(o["x"], o["scale"]) @ o["weight"] + o["residual"],
        {"x": X, "scale": SCALE, "weight": WEIGHT, "residual": RESIDUAL},
        **LINEAR,
    ),
    Case(
        "gated_linear",
        lambda o: jaxops.gated_linear(**o),
        lambda o: reference.silu(o["x"] @ o["gate_weight"]) * (o["x"] @ o["up_weight"]),
        {"x": X, "gate_weight": WEIGHT, "up_weight": WEIGHT},
        **LINEAR,
    ),
    Case(
        "linear_cross_entropy",
        lambda o: jaxops.linear_cross_entropy(
            **o, where=o["labels"] % 4 > 0, reduction="none", **LOSS
        ).astype(o["x"].dtype),
        lambda o: reference.cross_entropy(**o, where=o["labels"] % 4 > 0, **LOSS),
        {"x": X, "weight": WEIGHT, "bias": BIAS, "labels": integers("...", below="outputs")},
        result="...",
        has_kernel=False,
    ),
]
BY_NAME = {case.name: case for case in CASES}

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
        factors = np.cos(np.arange(y.shape[-1])).reshape((1,) * (y.ndim - 1) + (-1,))
        return jnp.sum(y * factors.astype(y.dtype) + y * y / 8)

    return loss


def differentiable(operands):
    """The operands that are neither integers nor booleans."""
    return {name: v for name, v in operands.items() if jnp.issubdtype(v.dtype, jnp.inexact)}


def gradients_of(op):
    """A function from the operands to the gradients of `loss_of(op)` for those that have one."""

    def gradients(operands):
        return jax.grad(lambda varied: loss_of(op)(operands | varied))(differentiable(operands))

    return gradients


def value_and_gradients(op):
    """The gradients have the operands' types: an integer or boolean operand gets zeros."""

    def both(operands):
        y, gradients = op(operands), gradients_of(op)(operands)
        zeros = {name: jnp.zeros_like(v) for name, v in operands.items() if name not in gradients}
        return y, gradients | zeros

    return both
