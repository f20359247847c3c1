"""Mistakes in synchronisation, planted in jaxops' own kernels while they are traced."""

import functools

import pytest

from pallas_kernels.matmul import linear, norm_linear
from pallas_kernels.matmul.plan import MatmulConfig
from pallas_kernels.rows import softmax
from pallas_kernels.rows.plan import RowConfig
from tests.absent_gpu import needs_cross_compiler
from tests.emulator import Fault, emulate
from tests.kernels.harness import F16, F32, assert_close_by_row, exact, normal
from tests.kernels.test_matmul import RMS_NORM, factors, normalized

pytestmark = needs_cross_compiler


@pytest.fixture
def plant(monkeypatch):
    """Replace a function of Pallas by one that takes the real function as its first argument."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def plant(name, faulty):
        monkeypatch.setattr(plgpu, name, functools.partial(faulty, getattr(plgpu, name)))

    return plant


def check_norm_linear():
    x, weight = factors(64, 320, 128, dtype=F16)
    options = RMS_NORM | {"config": MatmulConfig(64, 128, 1)}
    y = emulate(lambda x, w: norm_linear.run(x, None, None, w, **options), x, weight).result
    assert_close_by_row(y, normalized(x, **RMS_NORM) @ exact(weight), noise=2e-3)


def test_with_nothing_planted():
    check_norm_linear()


@pytest.mark.parametrize(
    ("name", "faulty", "fault"),
    [
        pytest.param(
            "wgmma_wait",
            lambda wait, n: wait(n + 1 if n else 0),
            "shared memory changed while wgmma",
            id="a stage is released before its product has read it",
        ),
        pytest.param("commit_smem", lambda _: None, "no fence.proxy.async", id="no proxy fence"),
        pytest.param(
            "Barrier",
            lambda barrier, num_arrivals, **more: barrier(num_arrivals=num_arrivals + 1, **more),
            "deadlock",
            id="a barrier expects one arrival too many",
        ),
        pytest.param(
            "wait_smem_to_gmem",
            lambda wait, n, wait_read_only=False: wait(n + wait_read_only, wait_read_only),
            "shared memory changed while a TMA store",
            id="a buffer is reused before its store has read it",
        ),
        pytest.param(
            "wait_smem_to_gmem",
            lambda wait, n, wait_read_only=False: wait(n, True) if wait_read_only else None,
            "exits with a TMA store",
            id="the last store is not awaited",
        ),
    ],
)
def test_in_the_matmul_pipeline(plant, name, faulty, fault):
    plant(name, faulty)
    with pytest.raises(Fault, match=fault):
        check_norm_linear()


@pytest.mark.parametrize(
    ("name", "faulty", "fault"),
    [
        pytest.param("wait_for_copies", lambda wait, n: wait(n + 1), "in flight", id="a lax wait"),
        pytest.param("synchronize_block", lambda _: None, "off by nan", id="no barrier"),
    ],
)
def test_in_the_cp_async_pipeline(monkeypatch, name, faulty, fault):
    from pallas_kernels.matmul import ptx

    monkeypatch.setattr(ptx, name, functools.partial(faulty, getattr(ptx, name)))
    x, weight = factors(128, 320, 64, dtype=F16)
    config = MatmulConfig(64, 64, 2, stages=3, instruction="mma")

    def check():
        y = emulate(functools.partial(linear.run, config=config), x, weight).result
        assert_close_by_row(y, exact(x) @ exact(weight), noise=2e-5)

    with pytest.raises((Fault, AssertionError), match=fault):
        check()


def test_a_cluster_that_does_not_wait_for_its_mail(plant):
    plant("barrier_wait", lambda wait, barrier: None)
    config = RowConfig(1, 128, 1, chunk=256, stash=True, cluster=2)
    with pytest.raises(Fault, match=r"has exited|exits with a copy"):
        emulate(functools.partial(softmax.run, config=config), normal(1, 1001))


def test_consumers_that_do_not_wait_for_each_others_rounding(plant):
    # That barrier is the only one that is not indexed by stage or by consumer.
    plant("barrier_wait", lambda wait, barrier: hasattr(barrier, "transforms") and wait(barrier))
    x, weight = factors(128, 328, 128, dtype=F32)
    call = functools.partial(linear.run, transpose_weight=True, config=MatmulConfig(64, 128, 2))
    with pytest.raises(Fault, match=r"changed while wgmma|no fence.proxy.async"):
        emulate(call, x, weight.T)
