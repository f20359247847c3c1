"""Arithmetic, warps and branches, against values worked out from the PTX manual."""

import re

import numpy as np
import pytest

from tests.emulator import Fault, Unsupported
from tests.emulator.tests.snippets import THREAD, run

ONE, TWO, INF, NAN = "0f3F800000", "0f40000000", "0f7F800000", "0f7FFFFFFF"
TINY = "0f30800000"  # 2**-30, which is lost when it is added to 1.
AS_WORD = "selp.u32 %r0, 1, 0, %p0;"
HIGH_WORD = "mov.b64 {%r1, %r0}, %d0;"
HALVES = "mov.b32 %r1, 0x40003F80;"  # The bfloat16 2 above the bfloat16 1.

# Each leaves its result in %r0.
RESULTS = {
    "add.s32 %r0, 0x7FFFFFFF, 1;": 0x80000000,
    "div.s32 %r0, -7, 2;": -3,
    "rem.s32 %r0, -7, 2;": -1,
    "div.u32 %r0, -7, 2;": 0x7FFFFFFC,
    "min.s32 %r0, -1, 1;": -1,
    "min.u32 %r0, -1, 1;": 1,
    "max.relu.s32 %r0, -1, -2;": 0,
    "mul.hi.s32 %r0, -2, 3;": -1,
    "mul.hi.u32 %r0, -2, 3;": 2,
    "mad.lo.s32 %r0, 0x10000, 0x10001, 5;": 0x10005,
    f"mad.wide.s32 %d0, -2, 3, 5; {HIGH_WORD}": -1,
    f"mul.wide.u32 %d0, -1, -1; {HIGH_WORD}": 0xFFFFFFFE,
    "mul.hi.u64 %d0, -1, 9; cvt.u32.u64 %r0, %d0;": 8,
    "shr.s32 %r0, -8, 1;": -4,
    "shr.u32 %r0, -8, 1;": 0x7FFFFFFC,
    "shr.s32 %r0, -8, 99;": -1,
    "shl.b32 %r0, 1, 32;": 0,
    "shf.l.wrap.b32 %r0, 0x80000000, 1, 33;": 3,
    "shf.r.clamp.b32 %r0, 5, 7, 33;": 7,
    "bfe.u32 %r0, 0xABCD, 4, 8;": 0xBC,
    "bfe.s32 %r0, 0xABCD, 4, 8;": 0xBC - 0x100,
    "bfe.s32 %r0, 0xAB4D, 4, 4;": 4,
    "bfe.s32 %r0, 0x80000000, 28, 8;": -8,
    "bfe.s32 %r0, -1, 4, 0;": 0,
    "bfi.b32 %r0, 0xF5, 0xAAAA, 4, 4;": 0xAA5A,
    "prmt.b32 %r0, 0x33221100, 0x77665544, 0x0752;": 0x00775522,
    "prmt.b32 %r0, 0x7F80, 0, 0x9810;": 0x00FF7F80,
    "mov.b16 %h0, 1; mov.b16 %h1, 2; mov.b32 %r0, {%h0, %h1};": 0x00020001,
    "mov.b32 %r1, 0x180; cvt.s32.s8 %r0, %r1;": -128,
    "mov.b16 %h0, 0x8000; cvt.u32.u16 %r0, %h0;": 0x8000,
    f"mov.b32 %r1, -1; cvt.s64.s32 %d0, %r1; {HIGH_WORD}": -1,
    # Floating point.
    f"add.rn.f32 %r0, {ONE}, {TINY};": 0x3F800000,
    f"add.rp.f32 %r0, {ONE}, {TINY};": 0x3F800001,
    f"sub.rz.f32 %r0, {ONE}, {TINY};": 0x3F7FFFFF,
    f"fma.rm.f32 %r0, 0fBF800000, {TINY}, 0fBF800000;": 0xBF800001,
    "fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002;": 0x28800000,  # 2**-46: one rounding.
    "mul.f32 %r0, 0f00800000, 0f3F000000;": 0x00400000,
    "mul.ftz.f32 %r0, 0f80800000, 0f3F000000;": 0x80000000,
    "ex2.approx.ftz.f32 %r0, 0fC3000000;": 0,  # 2**-128.
    "lg2.approx.f32 %r0, 0f41000000;": 0x40400000,
    "rsqrt.approx.f32 %r0, 0f40800000;": 0x3F000000,
    f"max.f32 %r0, {NAN}, {ONE};": 0x3F800000,
    f"max.NaN.f32 %r1, {NAN}, {ONE}; setp.nan.f32 %p0, %r1, {ONE}; {AS_WORD}": 1,
    f"copysign.f32 %r0, 0fBF800000, {TWO};": 0xC0000000,
    f"add.sat.f32 %r0, {ONE}, {ONE};": 0x3F800000,
    f"{HALVES} add.rn.bf16x2 %r0, %r1, %r1;": 0x40804000,
    # Comparisons.
    f"setp.ne.f32 %p0, {NAN}, {ONE}; {AS_WORD}": 0,
    f"setp.neu.f32 %p0, {NAN}, {ONE}; {AS_WORD}": 1,
    f"setp.ltu.f32 %p0, {ONE}, {ONE}; {AS_WORD}": 0,
    f"setp.leu.f32 %p0, {ONE}, {ONE}; {AS_WORD}": 1,
    f"setp.lt.u32 %p0, -1, 0; {AS_WORD}": 0,
    f"setp.lt.s32 %p1|%p0, -1, 0; {AS_WORD}": 0,
    f"setp.eq.u32 %p1, 0, 0; setp.eq.and.u32 %p0, 0, 0, !%p1; {AS_WORD}": 0,
    f"{HALVES} mov.b32 %r2, 0x3F803F80; setp.gt.bf16x2 %p1|%p0, %r1, %r2; {AS_WORD}": 1,
    # Conversions.
    f"cvt.rn.bf16x2.f32 %r0, {TWO}, {ONE};": 0x40003F80,
    "cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;": 0x3F803F82,  # Ties go to even.
    "cvt.rn.f16x2.f32 %r0, 0f47800000, 0f33800000;": 0x7C000001,
    "cvt.rz.f16.f32 %h0, 0f47800000; cvt.u32.u16 %r0, %h0;": 0x7BFF,
    "cvt.rni.s32.f32 %r0, 0f40200000;": 2,
    "cvt.rzi.s32.f32 %r0, 0fBFE00000;": -1,
    "cvt.rmi.f32.f32 %r0, 0fBFA00000;": 0xC0000000,
    f"cvt.rzi.s32.f32 %r0, {INF};": 0x7FFFFFFF,
    f"cvt.rzi.s32.f32 %r0, {NAN};": 0,
    f"cvt.sat.f32.f32 %r0, {NAN};": 0,
    "mov.b32 %r1, -1; cvt.rn.f32.u32 %r0, %r1;": 0x4F800000,
}
BLACKWELL_RESULTS = {
    f"mov.b64 %d1, 0x400000003F800000; add.rn.f32x2 %d0, %d1, %d1; {HIGH_WORD}": 0x40800000,
    f"mov.b16 %h0, 0x4000; mov.b32 %r1, {ONE}; sub.rn.f32.bf16 %r0, %h0, %r1;": 0x3F800000,
    f"max.f32 %r0, {ONE}, {TINY}, {TWO};": 0x40000000,
}
STORE = "st.global.b32 [own_out], %r0;"
LANE = THREAD % 32


@pytest.mark.parametrize(("target", "table"), [("sm_90a", RESULTS), ("sm_100a", BLACKWELL_RESULTS)])
def test_scalar_instructions(target, table):
    body = "\n".join(f"{code} st.global.b32 [out+{4 * i}], %r0;" for i, code in enumerate(table))
    words = run(body, shape=(len(table),), target=target)
    actual = {code: hex(word) for code, word in zip(table, words, strict=True)}
    assert actual == {code: hex(word % 2**32) for code, word in table.items()}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, tid, 5, 31, -1;", THREAD ^ 5),
        ("shfl.sync.idx.b32 %r0, tid, 3, 31, -1;", THREAD - LANE + 3),
        ("shfl.sync.idx.b32 %r0, tid, 3, 0x181F, -1;", THREAD // 8 * 8 + 3),  # Segments of 8.
        ("shfl.sync.up.b32 %r0, tid, 2, 0, -1;", np.where(LANE < 2, THREAD, THREAD - 2)),
        ("shfl.sync.down.b32 %r0, tid, 2, 31, -1;", np.where(LANE < 30, THREAD + 2, THREAD)),
        ("redux.sync.max.u32 %r0, tid, -1;", THREAD | 31),
        (f"elect.sync _|%p0, -1; {AS_WORD}", LANE == 0),
    ],
)
def test_exchanges_stay_within_each_warp(code, expected):
    np.testing.assert_array_equal(run(code + STORE), expected)


def test_threads_that_loop_for_different_times_meet_again():
    body = """
      mov.b32 %r1, 0; and.b32 %r2, tid, 7;
      LOOP: add.u32 %r1, %r1, %r2; sub.s32 %r2, %r2, 1; setp.gt.s32 %p0, %r2, 0; @%p0 bra LOOP;
      shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1;
    """
    count = (THREAD ^ 1) % 8
    np.testing.assert_array_equal(run(body + STORE), count * (count + 1) // 2)


def test_a_branch_that_is_laid_out_after_the_barrier_it_returns_to():
    body = f"""
      mov.b32 %r0, 1; @first bra RARE;
      BACK: bar.sync 0; setp.gt.u32 %p0, tid, 99; @%p0 ret; {STORE} ret;
      RARE: mov.b32 %r0, 2; bra BACK;
    """
    assert run(body).tolist() == [2] + [1] * 99 + [0xFFFFFFFF] * 28


def test_every_block_and_warpgroup_knows_its_place():
    body = """
      mov.u32 %r1, %ctaid.y; mov.u32 %r2, %nctaid.x; mad.lo.u32 %r1, %r1, %r2, rank;
      mad.wide.u32 own_out, %r1, 1024, own_out;
      mov.u32 %r2, %clusterid.x; mov.u32 %r3, %cluster_ctarank; mad.lo.u32 %r0, %r2, 10, %r3;
    """
    places = run(body + STORE, shape=(2, 4, 256), grid=(4, 2, 1), cluster=(2, 1, 1), threads=256)
    assert (places == np.array([0, 1, 10, 11])[:, None]).all()


@pytest.mark.parametrize(
    "code",
    [
        "atom.global.add.u32 %r0, [out], 1;",
        "add.f64 %d0, %d1, %d1;",
        "add.sat.s32 %r0, tid, tid;",  # A modifier that it does not model is not ignored.
        f"max.xorsign.abs.f32 %r0, {ONE}, {ONE};",
        "prmt.b32.f4e %r0, tid, tid, 1;",
        "shfl.sync.idx.b32 %r0, tid, 0, 31, 0xFFFF;",
        "mov.u32 %r0, %clock;",
    ],
)
def test_what_is_not_modelled_raises_and_is_named(code):
    with pytest.raises(Unsupported, match=re.escape(code.removesuffix(";"))):
        run(code)


@pytest.mark.parametrize("code", ["bar.sync 0;", "shfl.sync.idx.b32 %r0, tid, 0, 31, -1;"])
def test_a_collective_instruction_that_some_threads_skip(code):
    with pytest.raises(Fault, match="only some threads"):
        run(f"@first bra END; {code} END:")
