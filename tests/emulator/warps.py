"""Instructions in which the 32 threads of a warp exchange registers."""

import numpy as np

from tests.emulator.decoding import DTYPES, Step, as_tuple, decodes, reader, writer
from tests.emulator.errors import Fault, Unsupported
from tests.emulator.machine import LANE, THREADS, WARP, Warpgroup
from tests.emulator.parsing import Operand


def require_whole_warps(group: Warpgroup) -> None:
    if group.active is not None:
        warps = group.active.reshape(-1, 32)
        if (warps.any(axis=1) != warps.all(axis=1)).any():
            raise Fault("only some threads of a warp reach an instruction that needs all")


def _require_full_mask(members: Operand) -> None:
    if members not in (-1, 0xFFFFFFFF):
        raise Unsupported(f"a member mask other than the whole warp, {members}")


@decodes(r"shfl.sync.(?P<mode>up|down|bfly|idx).b32")
def _shuffle(
    destinations: Operand, a: Operand, b: Operand, limits: Operand, members: Operand, *, mode: str
) -> Step:
    _require_full_mask(members)
    read_a, read_b, read_limits = reader(a, "b32"), reader(b, "s32"), reader(limits, "s32")
    value, in_range = (*as_tuple(destinations), None)[:2]
    write_value, write_in_range = writer(value, "b32"), writer(in_range, "pred")

    def step(group: Warpgroup) -> None:
        require_whole_warps(group)
        b, limits = read_b(group) & 31, read_limits(group)
        segment_mask = limits >> 8 & 31
        segment_start = LANE & segment_mask
        limit = segment_start | limits & 31 & ~segment_mask
        match mode:
            case "up":
                source = LANE - b
            case "down":
                source = LANE + b
            case "bfly":
                source = LANE ^ b
            case "idx":
                source = segment_start | b & ~segment_mask
        is_valid = source >= limit if mode == "up" else source <= limit
        write_value(group, read_a(group)[32 * WARP + np.where(is_valid, source, LANE)])
        write_in_range(group, is_valid)

    return step


_REDUCTIONS = {"add": np.add, "min": np.fmin, "max": np.fmax}
_REDUCTIONS_OF_NAN = {"min": np.minimum, "max": np.maximum}


@decodes(r"redux.sync.(?P<name>add|min|max)(?P<nan>.NaN)?.(?P<type>[usf]32)")
def _reduce(
    destination: Operand, a: Operand, members: Operand, *, name: str, nan: str | None, type: str
) -> Step:
    read_members = reader(members, "s32")  # JAX 0.11.2 computes this mask at run time.
    reduction = (_REDUCTIONS_OF_NAN if nan else _REDUCTIONS)[name]
    read, write = reader(a, type), writer(destination, type)

    def step(group: Warpgroup) -> None:
        require_whole_warps(group)
        for mask in np.unique(read_members(group)):
            _require_full_mask(int(mask))
        by_warp = reduction.reduce(read(group).reshape(-1, 32), axis=1, dtype=DTYPES[type])
        write(group, by_warp[WARP])

    return step


@decodes(r"elect.sync")
def _elect(destinations: tuple, members: Operand) -> Step:
    _require_full_mask(members)
    write_leader, write_is_leader = writer(destinations[0], "u32"), writer(destinations[1], "pred")

    def step(group: Warpgroup) -> None:
        require_whole_warps(group)
        write_leader(group, np.zeros(THREADS, np.uint32))
        write_is_leader(group, LANE == 0)

    return step


@decodes(r"bar.warp.sync")
def _synchronise_warp(members: Operand) -> Step:
    _require_full_mask(members)
    return require_whole_warps
