"""Hopper's `wgmma` and Ampere's `mma`, with float32 accumulators.

Until a `wgmma` is awaited, its shared memory must not change and its accumulator must not be read.
"""

import functools
from dataclasses import dataclass

import numpy as np

from tests.emulator.decoding import DTYPES, Reader, Step, decodes, reader, writer
from tests.emulator.errors import Fault, Unsupported
from tests.emulator.machine import CHUNK, THREADS, Warpgroup, swizzle
from tests.emulator.parsing import Operand

_TF32_BITS = np.uint32(0xFFFFE000)  # The tensor cores ignore the other 13: they do not round.


def _as_float32(data: np.ndarray, type: str) -> np.ndarray:
    """Read the bytes along the last axis as elements of `type`."""
    if type == "tf32":
        return (data.view(np.uint32) & _TF32_BITS).view(np.float32)
    return data.view(DTYPES[type]).astype(np.float32)


# In every fragment, a warp's lanes form 8 rows of 4, and each lane holds a few neighbours in a row.


def _from_fragments(fragments: np.ndarray, halves: int) -> np.ndarray:
    """`[registers, threads, neighbours]` to each warp's `[8 * halves, columns]` matrix.

    Consecutive registers go down the `halves` groups of 8 rows, and then across.
    """
    *_, neighbours = fragments.shape
    parts = fragments.reshape(-1, halves, 4, 8, 4, neighbours)  # across, half, warp, row, lane
    return parts.transpose(2, 1, 3, 0, 4, 5).reshape(4, 8 * halves, -1)


def _to_accumulator(matrices: np.ndarray) -> np.ndarray:
    """Each warp's `[16, columns]` to `[registers, threads]`. Neighbours take a register each."""
    parts = matrices.reshape(4, 2, 8, -1, 4, 2)  # warp, half, row, across, lane, neighbour
    return parts.transpose(3, 1, 5, 0, 2, 4).reshape(-1, THREADS)


def _read_factor(group: Warpgroup, reads: list[Reader], type: str, halves: int) -> np.ndarray:
    registers = np.array([read(group) for read in reads])
    return _from_fragments(_as_float32(registers[..., None], type), halves)


@decodes(r"mma.sync.aligned.m16n8k(?:8|16).row.col.f32.(?P<type>b?f16).(?P=type).f32")
@decodes(r"mma.sync.aligned.m16n8k[48].row.col.f32.(?P<type>tf32).tf32.f32")
def _mma(d: tuple, a: tuple, b: tuple, c: tuple, *, type: str) -> Step:
    read_a, read_b = ([reader(each, "b32") for each in factor] for factor in (a, b))
    read_c, writes = [reader(each, "f32") for each in c], [writer(each, "f32") for each in d]

    def step(group: Warpgroup) -> None:
        left, right = _read_factor(group, read_a, type, 2), _read_factor(group, read_b, type, 1)
        sums = _to_accumulator(left @ right.swapaxes(1, 2)) + [read(group) for read in read_c]
        for write, values in zip(writes, sums, strict=True):
            write(group, values)

    return step


@dataclass
class _Product:
    """What one `wgmma` leaves in its accumulator, as `float32[registers, threads]`."""

    values: np.ndarray
    is_awaited: bool = False


@dataclass(slots=True)
class _AccumulatorRegister:
    """Stands in for an array in a register, and gives it up only once the product is awaited."""

    product: _Product
    index: int

    def view(self, dtype: np.dtype) -> np.ndarray:
        if not self.product.is_awaited:
            raise Fault("an accumulator is read while wgmma is still writing it")
        return self.product.values[self.index].view(dtype)


@functools.lru_cache(maxsize=4096)
def _described_chunks(descriptor: int, rows: int, is_k_major: bool) -> np.ndarray:
    """The chunks of a matrix in shared memory, which has `rows` along M or N and 32 bytes along K.

    They come as `[rows, 2]` if K is contiguous, and otherwise as `[16 values of K, rows / 8]`.
    """
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * CHUNK for bit in (0, 16, 32))
    span = (CHUNK, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Unsupported("a matrix descriptor with a base offset")
    if is_k_major:
        line, chunk = np.ogrid[:rows, :2]
        across = chunk * (leading if span == CHUNK else CHUNK)
    else:
        line, chunk = np.ogrid[:16, : rows // 8]
        if span == CHUNK:  # Without a swizzle, the two offsets trade places.
            leading, stride = stride, leading
        across = chunk * CHUNK // span * leading + chunk * CHUNK % span
    return swizzle(start + line // 8 * stride + line % 8 * span + across, span) // CHUNK


def _read_shared_factor(
    group: Warpgroup, descriptor: np.ndarray, rows: int, type: str, is_transposed: int
) -> np.ndarray:
    """`float32[rows, K]`."""
    chunks = _described_chunks(group.uniform(descriptor), rows, not is_transposed)
    data, finish_reading = group.block.start_async_read(chunks, "wgmma")
    group.products.add(finish_reading)
    matrix = _as_float32(data.reshape(len(chunks), -1), type)
    return matrix.T if is_transposed else matrix


@decodes(r"wgmma.mma_async.sync.aligned.m64n(?P<n>\d+)k16.f32.(?P<type>b?f16).(?P=type)")
@decodes(r"wgmma.mma_async.sync.aligned.m64n(?P<n>\d+)k8.f32.(?P<type>tf32).tf32")
def _wgmma(
    d: tuple,
    a: Operand,
    b: Operand,
    accumulates: Operand,
    sign_of_a: int,
    sign_of_b: int,
    *transposes: int,
    n: str,
    type: str,
) -> Step:
    """`a` is a descriptor or four registers. Only 16-bit descriptors come with `transposes`."""
    transpose_a, transpose_b = (0, 0, *transposes)[-2:]
    a_is_in_registers = isinstance(a, tuple)
    read_a = [reader(each, "b32") for each in a] if a_is_in_registers else reader(a, "u64")
    read_b, read_accumulates = reader(b, "u64"), reader(accumulates, "pred")
    names, read_d = [register.name for register in d], [reader(each, "f32") for each in d]

    def so_far(group: Warpgroup) -> list[np.ndarray]:
        held = [group.registers.get(name) for name in names]
        return [
            each.product.values[each.index]
            if isinstance(each, _AccumulatorRegister)
            else read(group)
            for each, read in zip(held, read_d, strict=True)
        ]

    def step(group: Warpgroup) -> None:
        group.require_all_threads()
        if a_is_in_registers:
            left = _read_factor(group, read_a, type, 2).reshape(64, -1)
        else:
            left = _read_shared_factor(group, read_a(group), 64, type, transpose_a)
        right = _read_shared_factor(group, read_b(group), int(n), type, transpose_b)
        values = _to_accumulator((sign_of_a * sign_of_b * left) @ right.T)
        if group.uniform(read_accumulates(group)):
            values = values + so_far(group)
        product = _Product(values)
        for index, name in enumerate(names):
            group.registers[name] = _AccumulatorRegister(product, index)
        group.products.add(functools.partial(setattr, product, "is_awaited", True))

    return step


@decodes(r"wgmma.commit_group.sync.aligned")
def _commit_products() -> Step:
    return lambda group: group.products.commit()


@decodes(r"wgmma.wait_group.sync.aligned")
def _wait_for_products(groups_left: int) -> Step:
    return lambda group: group.products.wait(groups_left)


@decodes(r"wgmma.fence.sync.aligned|setmaxnreg.(?:inc|dec).sync.aligned.u32")
def _about_physical_registers(*operands: Operand) -> Step:
    """These matter only once ptxas has allocated registers."""
    return Warpgroup.require_all_threads
