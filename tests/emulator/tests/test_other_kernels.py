"""Kernels that jaxops did not write, as a check on the emulator's reading of the PTX manual.

JAX's own have run on cards, so a wrong value or a fault here is the emulator's mistake.
"""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import absent_gpu
from tests.emulator import emulate
from tests.kernels.harness import BF16, F16, F32, assert_close_by_row, exact, normal
from tests.ops.attention import reference
from tests.ops.reference import assert_close, float64

pytestmark = absent_gpu.needs_cross_compiler


@pytest.mark.parametrize("has_cluster", [False, True])
def test_the_hopper_matmul_of_jax(has_cluster):
    """In a cluster it multicasts its copies, and arrives at the other block's mbarriers."""
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as matmul

    config = matmul.TuningConfig(
        tile_m=64,
        tile_n=64,
        tile_k=64,
        max_concurrent_steps=2,
        cluster_dimension=matmul.MatmulDimension.M if has_cluster else None,
    )
    a, b = normal(128, 256, dtype=F16), normal(256, 256, dtype=F16)
    emulation = emulate(lambda a, b: matmul.matmul(a, b, None, config), a, b)
    assert emulation.launches[0].kernel.launch.cluster == (1 + has_cluster, 1, 1)
    assert_close_by_row(emulation.result, exact(a) @ exact(b), noise=2e-5)


def test_the_flash_attention_of_jax():
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    arrays = reference.operands(1, 128, 256, heads=2, key_heads=1, size=64, dtype=F16)
    config = attention_mgpu.TuningConfig(block_q=64, block_kv=64, max_concurrent_steps=2)
    attend = functools.partial(attention_mgpu.attention, config=config)
    runtime = mock.Mock(cuda_runtime_get_version=lambda: 13000)  # Asking needs a driver.
    with mock.patch.object(attention_mgpu, "cuda_versions", runtime):
        output = emulate(attend, arrays["query"], arrays["key"], arrays["value"]).result
    assert_close(output, reference.attention(**float64(arrays), scale=1.0)[0])


def ampere_matmul(a, b):
    """`[64, k] @ [k, 64]` with `cp.async` and `mma`, in two stages."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels.mosaic import Frame, launch, store, swizzled

    def body(a, b, output, a_stages, b_stages):
        def fetch(step):
            depth, inside = pl.ds(64 * step, 64), plgpu.OOBFillMode.PROMISE_IN_BOUNDS
            plgpu.copy_gmem_to_smem(a.at[:, depth], a_stages.at[step % 2], oob_mode=inside)
            plgpu.copy_gmem_to_smem(b.at[depth], b_stages.at[step % 2], oob_mode=inside)

        steps, total = len(b) // 64, Frame((64, 64), plgpu.Layout.MMA_ACC(BF16)).full(F32(0))
        fetch(0)
        for step in range(steps):
            plgpu.wait_gmem_to_smem(0)
            if step + 1 < steps:
                fetch(step + 1)
            left = plgpu.load(a_stages.at[step % 2], layout=plgpu.Layout.MMA_LHS(BF16))
            right = plgpu.load(b_stages.at[step % 2], layout=plgpu.Layout.MMA_RHS(BF16))
            total = plgpu.mma(total, left, right)
        store(output, total)

    return launch(
        body,
        a,
        b,
        name="ampere_matmul",
        interpret=False,
        compiler_params={},
        out_type=jax.ShapeDtypeStruct((64, 64), jnp.float32),
        scratch_types=[plgpu.SMEM((2, 64, 64), BF16, transforms=swizzled(128, (8, 64)))] * 2,
    )


def emulate_on_an_a100(a, b):
    emulation = emulate(ampere_matmul, a, b, card="a100")
    return emulation.result, emulation.launches[0].kernel.report.mosaic_log


def test_what_mosaic_makes_of_an_ampere_matmul():
    a, b = normal(64, 192, dtype=BF16), normal(192, 64, dtype=BF16)
    result, ptx = absent_gpu.in_fresh_process(emulate_on_an_a100, a, b)
    assert "cp.async.cg" in ptx
    assert "mma.sync" in ptx
    np.testing.assert_allclose(result, exact(a) @ exact(b), atol=1e-4)
