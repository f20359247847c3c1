"""`wgmma` and `mma`, with each operand laid out element by element as the PTX manual draws it."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.emulator import Fault
from tests.emulator.tests.snippets import SMEM, run

N = 16
D = "{%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}"
A = "{%r8, %r9, %r10, %r11}"
COMMIT, AWAIT = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
STORE = """
  mad.wide.u32 %d3, tid, 32, out;
  st.v4.b32 [%d3], {%r0, %r1, %r2, %r3}; st.v4.b32 [%d3+16], {%r4, %r5, %r6, %r7};
"""
# `in` is an image of shared memory, with A in its first half and B in its second.
FILL = "".join(
    f"ld.v4.b32 {A}, [own_in+{at}]; st.shared.v4.b32 [own_smem+{at}], {A};"
    for at in range(0, 16384, 2048)
)
FENCE = "fence.proxy.async; bar.sync 0;"
B_START = 8192


def small_integers(*shape, dtype):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def lay_out(matrix, start, swizzle, is_k_major):
    """8 KiB that hold `matrix[M or N, K]`, and their descriptor: the manual's canonical layouts."""
    size = matrix.itemsize
    t, width = 16 // size, swizzle // size
    if is_k_major:
        leading, stride = (128, 256) if swizzle == 16 else (16, 8 * swizzle)
    else:
        leading, stride = (128, 256) if swizzle == 16 else (16 * swizzle, 8 * swizzle)
    image = np.zeros(8192 // size, matrix.dtype)
    for row, k in np.ndindex(matrix.shape):
        if is_k_major and swizzle == 16:
            at = row % 8 * 16 + row // 8 * stride + k % t * size + k // t * leading
        elif is_k_major:
            at = row % 8 * swizzle + row // 8 * stride + k * size
        elif swizzle == 16:
            at = row % t * size + row // t * stride + k % 8 * 16 + k // 8 * leading
        else:
            at = row % width * size + row // width * leading + k % 8 * swizzle + k // 8 * stride
        at ^= at >> 3 & (swizzle - 16)  # Bits 7 and up flip bits 4 and up.
        image[at // size] = matrix[row, k]
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    return image, (SMEM + start) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62


def position(thread, register):
    """The row and column of a float32 accumulator's register."""
    warp, lane = divmod(thread, 32)
    row = 16 * warp + lane // 4 + 8 * (register // 2 % 2)
    return row, 8 * (register // 4) + 2 * (lane % 4) + register % 2


def as_accumulator(matrix):
    registers = range(matrix.shape[1] // 2)
    return [[matrix[position(thread, j)] for j in registers] for thread in range(128)]


def as_left_fragment(matrix):
    """A 16-bit `[64, 16]` has the accumulator's layout, with two elements in each register."""
    return np.array(as_accumulator(matrix), matrix.dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64).T


def wgmma(a, b, *, swizzle=128, k_major=(True, True), then=COMMIT + AWAIT + STORE, fence=FENCE):
    image_a, descriptor_a = lay_out(a, 0, swizzle, k_major[0])
    image_b, descriptor_b = lay_out(b, B_START, swizzle, k_major[1])
    form, transposes = "k8.f32.tf32.tf32", ""
    if a.itemsize == 2:
        type = "f16" if a.dtype == np.float16 else "bf16"
        form, transposes = f"k16.f32.{type}.{type}", ", {:d}, {:d}".format(*~np.array(k_major))
    multiply = f"wgmma.mma_async.sync.aligned.m64n{N}{form} {D}, %d0, %d1"
    # The first ignores what the accumulator held, and the third takes back the second.
    body = f"""
      {FILL} {fence} mov.b64 %d0, {descriptor_a:#x}; mov.b64 %d1, {descriptor_b:#x};
      wgmma.fence.sync.aligned;
      {multiply}, 0, 1, 1{transposes}; {multiply}, 1, 1, 1{transposes};
      {multiply}, 1, -1, 1{transposes}; {then}
    """
    return run(body, np.concatenate([image_a, image_b]), (128, N // 2), np.float32, stride=16)


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize(
    ("k_major", "dtype"), [((True, False), jnp.bfloat16), ((False, True), np.float16)]
)
def test_wgmma_from_shared_memory(swizzle, k_major, dtype):
    a, b = small_integers(64, 16, dtype=dtype), small_integers(N, 16, dtype=dtype)
    result = wgmma(a, b, swizzle=swizzle, k_major=k_major)
    np.testing.assert_array_equal(result, as_accumulator(product(a, b)))


def test_wgmma_truncates_float32_to_tf32():
    a, b = small_integers(64, 8, dtype=np.float32), small_integers(N, 8, dtype=np.float32)
    almost_a_step_more = (a.view(np.uint32) | 0x1FFF).view(np.float32)
    np.testing.assert_array_equal(wgmma(almost_a_step_more, b), as_accumulator(product(a, b)))


def test_wgmma_from_registers():
    a, b = small_integers(64, 16, dtype=np.float16), small_integers(N, 16, dtype=np.float16)
    image, descriptor = lay_out(b, B_START, 128, is_k_major=True)
    body = f"""
      {FILL} {FENCE} ld.v4.b32 {A}, [own_in]; mov.b64 %d1, {descriptor:#x};
      wgmma.fence.sync.aligned;
      wgmma.mma_async.sync.aligned.m64n{N}k16.f32.f16.f16 {D}, {A}, %d1, 0, 1, 1, 0;
      {COMMIT} {AWAIT} {STORE}
    """
    data = np.concatenate([np.resize(as_left_fragment(a), 4096), image])
    result = run(body, data, (128, N // 2), np.float32, stride=16)
    np.testing.assert_array_equal(result, as_accumulator(product(a, b)))


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"fence": "bar.sync 0;"}, "no fence.proxy.async"),
        ({"then": COMMIT + STORE + AWAIT}, "accumulator is read"),
        ({"then": AWAIT + STORE}, "accumulator is read"),  # Only committed products are awaited.
        ({"then": COMMIT + "st.shared.b32 [smem], 1;" + AWAIT}, "changed while wgmma"),
        ({"then": COMMIT}, "exits with wgmma"),
    ],
)
def test_bad_wgmma(options, fault):
    a, b = small_integers(64, 16, dtype=np.float16), small_integers(N, 16, dtype=np.float16)
    with pytest.raises(Fault, match=fault):
        wgmma(a, b, **options)


@pytest.mark.parametrize(("type", "dtype"), [("bf16", jnp.bfloat16), ("tf32", np.float32)])
def test_mma_multiplies_in_each_warp(type, dtype):
    k = 32 // np.dtype(dtype).itemsize
    a, b = small_integers(64, k, dtype=dtype), small_integers(4, 8, k, dtype=dtype)
    left, right = np.zeros((2, 128, k // 2), dtype)
    for thread in range(128):
        warp, (group, lane) = thread // 32, divmod(thread % 32, 4)
        if type == "tf32":
            rows, columns = (
                16 * warp + group + np.array([0, 8, 0, 8]),
                lane + np.array([0, 0, 4, 4]),
            )
            left[thread], right[thread, :2] = a[rows, columns], b[warp, group, [lane, lane + 4]]
        else:
            left[thread] = [a[position(thread, element)] for element in range(8)]
            right[thread, :4] = b[warp, group, 2 * lane + np.array([0, 1, 8, 9])]
    body = f"""
      ld.v4.b32 {A}, [own_in]; ld.v2.b32 {{%r12, %r13}}, [own_in+2048]; mov.b32 %r4, 0f3F800000;
      mma.sync.aligned.m16n8k{k}.row.col.f32.{type}.{type}.f32
        {{%r0, %r1, %r2, %r3}}, {A}, {{%r12, %r13}}, {{%r4, %r4, %r4, %r4}};
      st.v4.b32 [own_out], {{%r0, %r1, %r2, %r3}};
    """
    result = run(body, [left, right], (128, 4), np.float32, stride=16, target="sm_80")
    expected = np.concatenate([product(a[16 * warp :][:16], b[warp]) for warp in range(4)]) + 1
    np.testing.assert_array_equal(result, as_accumulator(expected))
