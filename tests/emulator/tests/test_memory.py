"""Loads, stores, barriers and asynchronous copies, against the PTX manual."""

import numpy as np
import pytest

from tests.emulator import Fault, TensorMap
from tests.emulator.tests.snippets import (
    BARRIER,
    IN,
    OUT,
    THREAD,
    initialise_barrier,
    run,
    run_buffers,
    wait_for_phase,
)

WORDS = np.arange(512, dtype=np.uint32).reshape(128, 4)
POISON = 0xFFFFFFFF
FOUR = "{%r0, %r1, %r2, %r3}"
IN_TO_SHARED = f"ld.global.v4.b32 {FOUR}, [own_in]; st.shared.v4.b32 [own_smem], {FOUR};"
SHARED_TO_OUT = f"ld.shared.v4.b32 {FOUR}, [own_smem]; st.global.v4.b32 [own_out], {FOUR};"


def run_on_words(body, **options):
    return run(body, WORDS, WORDS.shape, stride=16, **options)


def test_vectors_are_in_order_of_address_and_narrow_loads_extend():
    body = f"ld.v4.b32 {FOUR}, [own_in]; st.v4.b32 [own_out], {{%r3, %r2, %r1, %r0}};"
    np.testing.assert_array_equal(run_on_words(body), WORDS[:, ::-1])
    body = "ld.s8 %r0, [in]; ld.u8 %r1, [in]; st.v2.b32 [out], {%r0, %r1};"
    assert run(body, np.int8([-2]), (2,), np.int32).tolist() == [-2, 254]


def test_traffic_counts_an_address_once_an_instruction():
    body = "ld.b32 %r0, [in]; ld.b32 %r0, [own_in]; ld.b32 %r0, [own_in]; @first st.b32 [out], %r0;"
    operand, result = run_buffers(body, WORDS)
    assert (operand.bytes_read, result.bytes_written) == (4 + 2 * 512, 4)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("ld.v2.b32 {%r0, %r1}, [in+4];", "misaligned"),
        ("ld.b32 %r0, [own_in+16];", "out of bounds of global"),
        ("ld.b32 %r0, [own_in+-16];", "out of bounds"),
        ("ld.shared.b32 %r0, [smem+16400];", "out of bounds of shared"),
        ("ld.shared.b32 %r0, [in];", "out of bounds of shared"),
        ("st.b32 [in], tid;", "store to an operand"),
    ],
)
def test_bad_accesses(body, fault):
    with pytest.raises(Fault, match=fault):
        run_on_words(body)


@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_ldmatrix_and_stmatrix(transposed):
    """Thread t names row t, so warp w's matrix j is rows 32w + 8j onwards."""
    matrices = np.arange(1024, dtype=np.uint16).reshape(4, 4, 8, 8)
    fragments = np.empty((128, 4, 2), np.uint16)
    for thread, j in np.ndindex(128, 4):
        warp, lane = divmod(thread, 32)
        matrix = matrices[warp, j].T if transposed else matrices[warp, j]
        fragments[thread, j] = matrix[lane // 4, 2 * (lane % 4) :][:2]

    form = f"sync.aligned.m8n8.x4{transposed}.shared.b16"
    load = f"{IN_TO_SHARED} ldmatrix.{form} {FOUR}, [own_smem]; st.v4.b32 [own_out], {FOUR};"
    assert (run(load, matrices, fragments.shape, np.uint16, stride=16) == fragments).all()
    store = f"ld.v4.b32 {FOUR}, [own_in]; stmatrix.{form} [own_smem], {FOUR}; {SHARED_TO_OUT}"
    assert (run(store, fragments, matrices.shape, np.uint16, stride=16) == matrices).all()


def test_a_missing_barrier_shows_under_some_order():
    def outcomes(barrier):
        body = f"""
          setp.lt.u32 %p0, tid, 128; @%p0 st.shared.b32 [own_smem], tid; {barrier} @%p0 ret;
          ld.shared.b32 %r0, [own_smem+-512]; st.b32 [own_out+-512], %r0;
        """
        return {int(run(body, threads=256, seed=seed)[5]) for seed in range(6)}

    assert outcomes("bar.sync 1, 256;") == {5}
    assert outcomes("") == {5, POISON}


ARRIVE = f"mbarrier.arrive.shared.b64 _, {BARRIER};"


def test_an_mbarrier_counts_threads_and_alternates_its_parity():
    phases = "".join(ARRIVE + wait_for_phase(phase % 2) for phase in range(3))
    # The phase before the first counts as ended.
    body = initialise_barrier(128) + wait_for_phase(1) + phases + "st.b32 [own_out], tid;"
    np.testing.assert_array_equal(run(body), THREAD)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (initialise_barrier(129) + ARRIVE + wait_for_phase(0), "deadlock"),
        (initialise_barrier(127) + ARRIVE, "more arrivals"),
        (ARRIVE, "no mbarrier"),
        ("bar.sync 1, 256;", "deadlock"),
    ],
)
def test_bad_barriers(body, fault):
    with pytest.raises(Fault, match=fault):
        run(body)


def tma_load(row=0, column=0, *, expected_bytes=2048, to="smem"):
    return f"""
      {initialise_barrier(1)} mov.b32 %r8, {column}; mov.b32 %r9, {row};
      @first mbarrier.arrive.expect_tx.shared.b64 _, {BARRIER}, {expected_bytes};
      @first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [{to}], [map, {{%r8, %r9}}], {BARRIER};
    """


def words_map(width, swizzle=16, address=IN):
    return TensorMap(address, 4, (512 // width, width), (width, 1), (512 // width, width), swizzle)


@pytest.mark.parametrize(
    ("swizzle", "line_3"),
    [
        # The 16-byte chunks of the fourth 128-byte line, from the manual's swizzling patterns.
        (16, [0, 1, 2, 3, 4, 5, 6, 7]),
        (32, [1, 0, 3, 2, 5, 4, 7, 6]),
        (64, [3, 2, 1, 0, 7, 6, 5, 4]),
        (128, [3, 2, 1, 0, 7, 6, 5, 4]),
    ],
)
def test_tma_swizzles(swizzle, line_3):
    body = tma_load() + wait_for_phase(0) + SHARED_TO_OUT
    chunks = run_on_words(body, map=words_map(swizzle // 4, swizzle))[:, 0].reshape(16, 8) // 4
    assert (chunks // 8 == np.arange(16)[:, None]).all()  # No chunk leaves its line.
    assert (chunks[3] % 8).tolist() == line_3
    period = swizzle // 16
    assert (chunks[:, 0] % 8).tolist() == [line % period for line in range(16)]


def test_tma_fills_zeros_past_every_edge_and_counts_only_what_it_reads():
    body = tma_load(row=-3, column=8) + wait_for_phase(0) + SHARED_TO_OUT
    operand, result = run_buffers(body, WORDS, (16, 32), stride=16, map=words_map(32))
    expected = np.pad(WORDS.reshape(16, 32)[:13, 8:], ((3, 0), (0, 8)))
    np.testing.assert_array_equal(result.array, expected)
    assert operand.bytes_read == 13 * 24 * 4


def test_a_tma_load_has_not_landed_until_it_is_awaited():
    body = IN_TO_SHARED + tma_load() + SHARED_TO_OUT + wait_for_phase(0)
    assert (run_on_words(body, map=words_map(32)) == POISON).all()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (tma_load(expected_bytes=4096) + wait_for_phase(0), "deadlock"),
        (tma_load(column=2), "misaligned in global"),
        (tma_load(to="smem+64"), "shared memory is misaligned"),
        (tma_load(to="smem+15360"), "out of bounds"),
        (tma_load(), "exits with a copy"),
    ],
)
def test_bad_tma_loads(body, fault):
    with pytest.raises(Fault, match=fault):
        run_on_words(body, map=words_map(32))


@pytest.mark.parametrize(
    "map",
    [
        TensorMap(IN, 2, (8, 12), (12, 1), (8, 8)),
        TensorMap(IN, 2, (512, 8), (8, 1), (512, 8)),
        TensorMap(IN, 2, (8, 64), (64, 1), (8, 64), swizzle=64),
    ],
)
def test_tensor_maps_that_the_driver_refuses(map):
    with pytest.raises(Fault, match=r"16-byte aligned|cannot copy this box"):
        map.to_bytes()


FENCE, AWAIT_STORE = "fence.proxy.async; bar.sync 0;", "cp.async.bulk.wait_group 0;"
TMA_STORE = """
  mov.b32 %r8, 0; mov.b32 %r9, 10;
  @first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {%r8, %r9}], [smem];
  cp.async.bulk.commit_group;
"""


def test_a_tma_store_is_clipped():
    body = IN_TO_SHARED + FENCE + TMA_STORE + AWAIT_STORE
    result = run_on_words(body, map=words_map(32, address=OUT)).reshape(16, 32)
    assert (result[:10] == POISON).all()
    np.testing.assert_array_equal(result[10:], WORDS.reshape(16, 32)[:6])


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (TMA_STORE + AWAIT_STORE, "no fence.proxy.async"),
        (FENCE + TMA_STORE + "st.shared.b32 [smem], 7;" + AWAIT_STORE, "changed while a TMA store"),
        (FENCE + TMA_STORE + "cp.async.bulk.wait_group 1;", "exits with a TMA store"),
    ],
)
def test_bad_tma_stores(body, fault):
    with pytest.raises(Fault, match=fault):
        run_on_words(IN_TO_SHARED + body, map=words_map(32, address=OUT))


@pytest.mark.parametrize("groups_left", [1, 2])
def test_cp_async_lands_by_group_and_fills_zeros(groups_left):
    body = f"""
      cp.async.cg.shared.global [own_smem], [own_in], 16, 8; cp.async.commit_group;
      cp.async.ca.shared.global [own_smem+2048], [own_in], 4; cp.async.commit_group;
      cp.async.wait_group {groups_left}; {SHARED_TO_OUT} cp.async.wait_all;
    """
    expected = WORDS * [1, 1, 0, 0] if groups_left == 1 else POISON
    assert (run_on_words(body, target="sm_80") == expected).all()


def post_to_the_other_block(wait):
    return f"""
      {initialise_barrier(1)} barrier.cluster.arrive; barrier.cluster.wait;
      @first mbarrier.arrive.expect_tx.shared.b64 _, {BARRIER}, 512;
      xor.b32 %r1, rank, 1; mov.u32 %r2, smem; add.u32 %r2, %r2, 16384;
      mapa.shared::cluster.u32 %r2, %r2, %r1; mapa.shared::cluster.u32 %r3, own_smem, %r1;
      mad.lo.u32 %r0, rank, 1000, tid;
      st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r3], %r0, [%r2];
      {wait} ld.shared.b32 %r0, [own_smem];
      mad.wide.u32 own_out, rank, 512, own_out; st.b32 [own_out], %r0;
    """


@pytest.mark.parametrize("seed", range(3))
def test_blocks_of_a_cluster_store_to_each_other(seed):
    pair = {"shape": (2, 128), "grid": (2, 1, 1), "cluster": (2, 1, 1), "seed": seed}
    received = run(post_to_the_other_block(wait_for_phase(0)), **pair)
    np.testing.assert_array_equal(received, [THREAD + 1000, THREAD])
    with pytest.raises(Fault, match=r"has exited|exits with a copy"):
        run(post_to_the_other_block(""), **pair)
