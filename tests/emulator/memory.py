"""Ordinary loads and stores, each checked for alignment and bounds, and the fences."""

from dataclasses import dataclass

import numpy as np

from tests.emulator.decoding import (
    DTYPES,
    INTEGER,
    SHARED,
    Step,
    address_reader,
    as_tuple,
    bits_of,
    decodes,
    elementwise,
    reader,
    writer,
)
from tests.emulator.errors import Fault, Unsupported
from tests.emulator.machine import (
    BUFFER_SHIFT,
    CHUNK,
    LANE,
    RANK_SHIFT,
    THREADS,
    WARP,
    Buffer,
    Warpgroup,
)
from tests.emulator.parsing import PARAMETERS_START, SHARED_START, Address, Operand

_SPACE = rf"(?:.(?P<space>global|{SHARED}|param(?:::entry)?))?"
_VALUE = rf"(?:.v[248])?.(?P<type>{INTEGER}|f32)"


@dataclass(frozen=True)
class Access:
    """The same number of bytes for each of some threads, all in one memory."""

    memory: np.ndarray
    offsets: np.ndarray
    size: int
    buffer: Buffer | None  # If the memory is global.

    @property
    def distinct_bytes(self) -> int:
        return len(set(self.offsets.tolist())) * self.size

    def _indices(self, dtype: np.dtype) -> np.ndarray:
        return self.offsets // dtype.itemsize + np.arange(self.size // dtype.itemsize)[:, None]

    def load(self, dtype: np.dtype) -> np.ndarray:
        """`dtype[elements, threads]`."""
        if self.buffer:
            self.buffer.bytes_read += self.distinct_bytes
        return self.memory.view(dtype)[self._indices(dtype)]

    def store(self, values: np.ndarray) -> None:
        if self.buffer:
            self.buffer.count_write(self.distinct_bytes)
        self.memory.view(values.dtype)[self._indices(values.dtype)] = values


def locate(group: Warpgroup, addresses: np.ndarray, size: int, space: str | None) -> Access:
    """Check an access of `size` bytes at each address. With no `space` it is generic."""
    block, buffer = group.block, None
    first, last = int(addresses.min()), int(addresses.max())
    if first >> BUFFER_SHIFT:
        buffer, offset = block.cluster.buffer_at(first)
        found, memory, origin = "global", buffer.bytes, first - offset
        start, end = 0, buffer.size
    elif first >= PARAMETERS_START:
        found, memory, origin = "param", block.cluster.parameters, PARAMETERS_START
        start, end = 0, len(memory)
    else:
        found, memory, origin = "shared", block.shared, 0
        start, end = SHARED_START, block.shared_end
    if space and not space.startswith(found):
        raise Fault(f"the address {first:#x} is out of bounds of {space} memory")
    if first - origin < start or last - origin + size > end:
        raise Fault(f"a {size}-byte access is out of bounds of {found} memory")
    if np.bitwise_or.reduce(addresses) % size:
        raise Fault(f"a {size}-byte access is misaligned")
    return Access(memory, addresses - origin, size, buffer)


def _store(group: Warpgroup, access: Access, values: np.ndarray) -> None:
    access.store(values)
    if access.memory is group.block.shared:
        chunks = access.offsets // CHUNK
        group.block.unfenced[chunks] = True
        group.unfenced.append(chunks)


@decodes(rf"ld(?:.volatile)?{_SPACE}(?:.nc)?{_VALUE}")
def _load(destinations: Operand, address: Address, *, space: str | None, type: str) -> Step:
    writes = [writer(each, type) for each in as_tuple(destinations)]
    read_address, dtype = address_reader(address), DTYPES[type]

    def step(group: Warpgroup) -> None:
        addresses = group.of_active(read_address(group))
        values = loaded = locate(group, addresses, len(writes) * dtype.itemsize, space).load(dtype)
        if group.active is not None:
            values = np.zeros((len(writes), THREADS), dtype)
            values[:, group.active] = loaded
        for write, each in zip(writes, values, strict=True):
            write(group, each)

    return step


@decodes(rf"st(?:.volatile)?(?:.(?P<space>global|{SHARED}))?{_VALUE}")
def _store_registers(address: Address, sources: Operand, *, space: str | None, type: str) -> Step:
    reads = [reader(each, type) for each in as_tuple(sources)]
    read_address, size = address_reader(address), len(reads) * bits_of(type) // 8

    def step(group: Warpgroup) -> None:
        access = locate(group, group.of_active(read_address(group)), size, space)
        _store(group, access, group.of_active(np.array([read(group) for read in reads])))

    return step


# `ldmatrix` and `stmatrix` move 8×8 matrices of 16-bit elements. Lanes 8j to 8j + 7 of each warp
# give the addresses of the rows of its matrix j, and each lane holds two neighbours of one row.
_MATRICES = rf".sync.aligned.m8n8.x[124](?P<transposed>.trans)?(?:.{SHARED})?.b16"


def _matrix_elements(count: int, transposed: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Index `[8 columns, rows of all matrices]` by `[matrix, thread, half of the register]`."""
    matrix = np.arange(count)[:, None, None]
    row, column = (LANE // 4)[:, None], (LANE % 4 * 2)[:, None] + np.arange(2)
    if transposed:
        row, column = column, row
    return column, (WARP[:, None] * count + matrix) * 8 + row


def _matrix_rows(group: Warpgroup, addresses: np.ndarray, count: int) -> Access:
    if group.active is not None:
        raise Unsupported("ldmatrix or stmatrix in only some warps of a warpgroup")
    return locate(group, addresses[8 * count > LANE], CHUNK, "shared")


@decodes(f"ldmatrix{_MATRICES}")
def _load_matrices(destinations: Operand, address: Address, *, transposed: str | None) -> Step:
    writes = [writer(each, "b32") for each in as_tuple(destinations)]
    read_address, elements = address_reader(address), _matrix_elements(len(writes), transposed)

    def step(group: Warpgroup) -> None:
        rows = _matrix_rows(group, read_address(group), len(writes)).load(DTYPES["b16"])
        pairs = np.ascontiguousarray(rows[elements]).view(np.uint32)[..., 0]
        for write, values in zip(writes, pairs, strict=True):
            write(group, values)

    return step


@decodes(f"stmatrix{_MATRICES}")
def _store_matrices(address: Address, sources: Operand, *, transposed: str | None) -> Step:
    reads = [reader(each, "b32") for each in as_tuple(sources)]
    read_address, elements = address_reader(address), _matrix_elements(len(reads), transposed)

    def step(group: Warpgroup) -> None:
        access = _matrix_rows(group, read_address(group), len(reads))
        rows = np.empty((8, len(access.offsets)), np.uint16)
        rows[elements] = np.array([read(group) for read in reads])[..., None].view(np.uint16)
        _store(group, access, rows)

    return step


@decodes(r"mapa(?:.shared::cluster)?.(?P<type>u32|u64)")
def _map_to_block(destination: Operand, address: Operand, rank: Operand, *, type: str) -> Step:
    def function(address: np.ndarray, rank: np.ndarray) -> np.ndarray:
        return address % (1 << RANK_SHIFT) | (rank + 1) << RANK_SHIFT

    return elementwise(function, destination, type, (address, type), (rank, "u32"))


@decodes(r"fence.proxy.async(?:.shared::(?:cta|cluster))?")
def _fence_async_proxy() -> Step:
    def step(group: Warpgroup) -> None:
        if group.active is not None:
            raise Unsupported("a proxy fence in only some threads of a warpgroup")
        for chunks in group.unfenced:
            group.block.unfenced[chunks] = False
        group.unfenced.clear()

    return step


@decodes(r"fence.mbarrier_init.release.cluster|prefetch(?:.param)?.tensormap")
def _no_effect(*operands: Operand) -> Step:
    """There are no caches here, and an ordinary store is at once visible to every thread."""
    return lambda group: None
