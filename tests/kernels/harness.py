"""Run a kernel in the most faithful way available.

That is on the GPU, if there is one that supports the call. With no GPU, the compiled PTX runs in
the emulator. The last resort is the Mosaic GPU interpreter. JAXOPS_INTERPRET_KERNEL_TESTS=1 prefers
it to the emulator, for its race detection.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import H100, Gpu
from pallas_kernels.matmul.problem import native_instruction
from tests import absent_gpu
from tests.emulator import emulate

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def normal(*shape, dtype=F32, mean=0.0, spread=1.0, seed=0):
    values = np.random.default_rng([seed, *shape]).normal(mean, spread, shape)
    return values.astype(np.float32).astype(dtype)


def coin_flips(*shape):
    return np.asarray(np.random.default_rng(shape).random(shape) < 0.7)


def exact(array):
    return np.asarray(array).astype(np.float64)


def real_gpu():
    return Gpu.of(jax.devices()[0]) if jax.default_backend() == "gpu" else None


def uses_emulator():
    prefers_interpreter = os.environ.get("JAXOPS_INTERPRET_KERNEL_TESTS") == "1"
    return not (real_gpu() or prefers_interpreter or absent_gpu.why_no_cross_compiler())


def on_hopper():
    return real_gpu() is not None and real_gpu().compute_capability == H100.compute_capability


# For tests that are about the compiled code, and have no use for the interpreter.
# Where a kernel uses every register, the compiler of JAX 0.11.2 spills one of them.
SPILL_AT_THE_LIMIT = 4 if jax.__version_info__ < (0, 12) else 0

needs_card_or_emulator = (
    absent_gpu.needs_interpreter if real_gpu() else absent_gpu.needs_cross_compiler
)


def run_compiled(function, *args, needs_hopper=False):
    """`function(*args)`, whose kernels are compiled: on the GPU, or with none in the emulator."""
    if real_gpu() is None:
        return emulate(function, *args).result
    if needs_hopper and not on_hopper():
        pytest.skip(f"these kernels need Hopper, and this card has {real_gpu()}")
    return jax.block_until_ready(jax.jit(function)(*args))


def _needs_cluster(config):
    return getattr(config, "cluster", 1) > 1


def _gpu_supports(kernel, operands, options):
    gpu = real_gpu()
    return gpu is not None and kernel.why_unsupported(*operands, **options, gpu=gpu) is None


def _gpu_runs(config):
    gpu, instruction = real_gpu(), getattr(config, "instruction", "mma")
    has_cluster = _needs_cluster(config) or getattr(config, "in_cluster", False)
    return instruction in ("mma", native_instruction(gpu)) and (gpu.has_clusters or not has_cluster)


def run(kernel, config, *operands, **options):
    call = functools.partial(kernel.run, **options, config=config)
    instruction = getattr(config, "instruction", None)
    on_card = _gpu_supports(kernel, operands, options) and _gpu_runs(config)
    if on_card or (uses_emulator() and instruction != "tcgen05"):
        return run_compiled(call, *operands)
    if _needs_cluster(config) or instruction == "mma":
        pytest.skip("the interpreter has neither clusters nor `mma`")
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.block_until_ready(jax.jit(functools.partial(call, interpret=True))(*operands))


def candidates(kernel, *operands, **options):
    """The candidates for the local GPU, or else for an H100, that `run` can execute."""
    on_card = _gpu_supports(kernel, operands, options)
    gpu = real_gpu() if on_card else H100
    assert kernel.why_unsupported(*operands, **options, gpu=gpu) is None
    configs = kernel.candidates(*operands, **options, gpu=gpu)
    if not (on_card or uses_emulator()):
        configs = [config for config in configs if not _needs_cluster(config)]
    assert configs
    return configs


def run_best(kernel, *operands, **options):
    return run(kernel, candidates(kernel, *operands, **options)[0], *operands, **options)


def run_each(kernel, *operands, **options):
    """Yield each candidate configuration with its result."""
    for config in candidates(kernel, *operands, **options):
        yield config, run(kernel, config, *operands, **options)


def rounding(dtype):
    """A relative error that allows for float32 arithmetic and one rounding to `dtype`."""
    return float(jnp.finfo(dtype).eps) / 2 + 1e-5


def assert_close_by_row(actual, expected, *, noise, floor=0, context=""):
    """Allow each entry its own rounding error, plus `noise` times its row's RMS, plus `floor`.

    This suits sums that may cancel, where a tiny entry has no accuracy of its own.
    """
    assert actual.shape == expected.shape
    row_size = np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))
    allowed = rounding(actual.dtype) * abs(expected) + noise * row_size + floor
    excess = abs(exact(actual) - expected) - allowed
    assert np.all(excess <= 0), f"off by {np.max(excess):.3g} more than allowed {context}"
