"""A kernel says why it does not support a call, without importing Mosaic."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from pallas_kernels import H100, Gpu
from pallas_kernels.matmul import linear, norm_linear
from pallas_kernels.rows import norm_backward, softmax, softmax_backward
from tests.absent_gpu import needs_interpreter
from tests.kernels.harness import F16, F32, shaped
from tests.kernels.test_matmul import traced

X, WEIGHT = shaped(128, 64), shaped(64, 64)
FLOATS = shaped(128, 64, dtype=F32), shaped(64, 64, dtype=F32)
NORM = {"subtract_mean": True, "epsilon": 1e-5}


def test_importing_a_kernel_imports_neither_mosaic_nor_jaxops():
    imports = (
        "from pallas_kernels.matmul import linear, norm_linear; "
        "from pallas_kernels.rows import norm_backward, softmax, softmax_backward"
    )
    loaded = (
        "[name for name in sys.modules if name.startswith(('jax.experimental.pallas', 'jaxops'))]"
    )
    script = f"import sys; {imports}; print({loaded})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_an_old_jax_is_the_reason(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    reasons = [
        softmax.why_unsupported(X, gpu=H100),
        softmax_backward.why_unsupported(X, X, gpu=H100),
        norm_backward.why_unsupported(X, None, shaped(128, dtype=F32), None, X, gpu=H100),
        linear.why_unsupported(X, WEIGHT, gpu=H100),
        norm_linear.why_unsupported(X, None, None, WEIGHT, **NORM, gpu=H100),
    ]
    assert all("need JAX 0.11.2" in reason for reason in reasons)


@needs_interpreter
@pytest.mark.parametrize(
    ("kernel", "operands", "options", "reason"),
    [
        (softmax, [shaped(4, 8, dtype=jnp.float64)], {}, "x is float64"),
        (softmax, [shaped(0, 8)], {}, "x is empty"),
        (softmax, [shaped()], {}, "scalar"),
        (softmax, [shaped(*jax.export.symbolic_shape("batch, 8"))], {}, "symbolic"),
        (softmax, [shaped(2**16, 2**15)], {}, "2,147,483,648 elements"),
        (softmax, [X], {"gpu": Gpu((7, 5), 40)}, "8.0 or later"),
        (linear, [X, WEIGHT], {"gpu": Gpu((7, 5), 40)}, "8.0 or later"),
        (linear, FLOATS, {"gpu": Gpu((8, 0), 108)}, "float32 only on Hopper"),
        (linear, FLOATS, {"gpu": Gpu((10, 0), 148)}, "compute capability 10.0"),
        (linear, [shaped(4, 100), shaped(100, 64)], {}, "K is 100"),
        (linear, [X, shaped(64, 50257)], {}, "transpose_weight=True, may have any N"),
        (linear, [X, shaped(64, 64, dtype=F16)], {}, "one dtype"),
        (linear, [X, WEIGHT], {"out_dtype": jnp.int8}, "out_dtype is int8"),
        (linear, FLOATS, {"precision": "highest"}, "tf32"),
        (linear, FLOATS, {"precision": (lax.Precision.DEFAULT, lax.Precision.HIGHEST)}, "tf32"),
        (linear, FLOATS, {"precision": lax.DotAlgorithmPreset.F64_F64_F64}, "does not implement"),
        (linear, [shaped(2**16, 2**15, 64), WEIGHT], {}, "32-bit"),
        (linear, [X, WEIGHT], {"activation": traced(lax.lgamma)}, "the activation uses `lgamma`"),
        (
            linear,
            [*FLOATS, None, None, [FLOATS[0]] * 14],
            {"activation": traced(lambda y, *captured: sum(captured, y), *[F32] * 14)},
            "no shared memory",
        ),
    ],
)
def test_reasons(kernel, operands, options, reason):
    assert reason in kernel.why_unsupported(*operands, **{"gpu": H100} | options)


@needs_interpreter
@pytest.mark.parametrize(
    ("operands", "precision"),
    [(FLOATS, None), (FLOATS, "tensorfloat32"), ((X, WEIGHT), lax.Precision.HIGHEST)],
)
def test_precisions_that_the_kernel_supports(operands, precision):
    assert linear.why_unsupported(*operands, precision=precision, gpu=H100) is None
