"""Asynchronous copies: TMA, Ampere's `cp.async`, and stores to another block's shared memory.

A copy into shared memory poisons its destination when it starts, and lands only when it is awaited.
So a kernel that reads too early, or that still needed what was there, computes with NaN.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tests.emulator.decoding import DTYPES, SHARED, Step, address_reader, as_tuple, decodes, reader
from tests.emulator.errors import Fault, Unsupported
from tests.emulator.machine import CHUNK, POISON, RANK_SHIFT, Block, Buffer, Warpgroup, swizzle
from tests.emulator.memory import Access, locate
from tests.emulator.parsing import Address, Operand

_MAP_BYTES = 128
_MAP_HEADER = struct.Struct("<Q3H")


@dataclass(frozen=True)
class TensorMap:
    """What `cuTensorMapEncodeTiled` is told, with the axes in NumPy's order and in elements."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = CHUNK  # Bytes.

    def to_bytes(self) -> bytes:
        """The 128 opaque bytes that a kernel is passed. This refuses what the driver does."""
        rank, row_bytes = len(self.shape), self.box[-1] * self.itemsize
        steps = [self.address, *(stride * self.itemsize for stride in self.strides[:-1])]
        if any(step % CHUNK for step in steps) or self.strides[-1] != 1:
            raise Fault(f"a tensor map's rows must be contiguous and 16-byte aligned: {self}")
        if rank > 5 or max(self.box) > 256 or row_bytes % CHUNK or CHUNK < self.swizzle < row_bytes:
            raise Fault(f"TMA cannot copy this box: {self}")
        if row_bytes < self.swizzle:
            raise Unsupported("a box that is narrower than its swizzle")
        header = _MAP_HEADER.pack(self.address, self.itemsize, self.swizzle, rank)
        axes = struct.pack(f"<{2 * rank}Q{rank}H", *self.shape, *self.strides, *self.box)
        return (header + axes).ljust(_MAP_BYTES, b"\0")

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def from_bytes(data: bytes) -> "TensorMap":
        address, itemsize, span, rank = _MAP_HEADER.unpack_from(data)
        axes = struct.unpack_from(f"<{2 * rank}Q{rank}H", data, _MAP_HEADER.size)
        return TensorMap(address, itemsize, axes[:rank], axes[rank:-rank], axes[-rank:], span)

    def shared_chunks(self, start: int) -> np.ndarray:
        """Where the box's chunks lie, in order, when it is copied to or from `start`."""
        if start % 128:
            raise Fault("a TMA copy's shared memory is misaligned: it needs 128 bytes")
        return _swizzled_chunks(start, math.prod(self.box) * self.itemsize, self.swizzle)


@functools.lru_cache(maxsize=1024)
def _swizzled_chunks(start: int, size: int, span: int) -> np.ndarray:
    return swizzle(np.arange(start, start + size, CHUNK), span) // CHUNK


@dataclass(frozen=True)
class _Window:
    """The part of a box that is inside its tensor."""

    map: TensorMap
    buffer: Buffer
    elements: np.ndarray  # A view of global memory.
    in_box: tuple[slice, ...]


def _window(group: Warpgroup, map_address: np.ndarray, coordinates: list[np.ndarray]) -> _Window:
    if group.active is None or group.active.sum() != 1:
        raise Unsupported("a TMA copy that several threads issue at once")
    stored = locate(group, group.of_active(map_address), _MAP_BYTES // 2, "param")
    map = TensorMap.from_bytes(stored.memory[stored.offsets[0] :][:_MAP_BYTES].tobytes())
    corner = [group.uniform(each) for each in reversed(coordinates)]
    if len(corner) != len(map.shape):
        raise Fault(f"a {len(corner)}-dimensional copy of a tensor of shape {map.shape}")
    if corner[-1] * map.itemsize % CHUNK:
        raise Fault("a TMA box is misaligned in global memory: it needs 16 bytes")

    buffer, offset = group.block.cluster.buffer_at(map.address)
    strides = [stride * map.itemsize for stride in map.strides]
    last = sum((size - 1) * stride for size, stride in zip(map.shape, strides, strict=True))
    if offset + last + map.itemsize > buffer.size:
        raise Fault(f"a tensor map is out of bounds of its buffer: {map}")
    tensor = np.ndarray(map.shape, f"u{map.itemsize}", buffer.bytes, offset, strides)
    in_tensor, in_box = [], []
    for at, length, size in zip(corner, map.box, map.shape, strict=True):
        start = max(at, 0)
        stop = max(min(at + length, size), start)
        in_tensor.append(slice(start, stop))
        in_box.append(slice(start - at, stop - at))
    return _Window(map, buffer, tensor[tuple(in_tensor)], tuple(in_box))


def _window_reader(tensor: Address) -> Callable[[Warpgroup], _Window]:
    read_map, reads = address_reader(tensor), [reader(each, "s32") for each in tensor.coordinates]
    return lambda group: _window(group, read_map(group), [read(group) for read in reads])


def _start_load(window: _Window, block: Block, start: int, barrier_address: int) -> None:
    chunks, barrier = window.map.shared_chunks(start), block.mbarrier(barrier_address)
    block.check_chunks(chunks)
    block.chunks[chunks] = POISON

    def land() -> None:
        box = np.zeros(window.map.box, window.elements.dtype)
        box[window.in_box] = window.elements
        block.chunks[chunks] = box.view(np.uint8).reshape(-1, CHUNK)
        block.unfenced[chunks] = False
        barrier.update(expected_bytes=-box.nbytes)

    barrier.in_flight.append(land)


@decodes(
    r"cp.async.bulk.tensor.[1-5]d.shared::(?:cta|cluster).global(?:.tile)?"
    r".mbarrier::complete_tx::bytes(?P<multicast>.multicast::cluster)?"
)
def _tensor_load(
    destination: Address,
    tensor: Address,
    barrier: Address,
    ranks: Operand = 0,
    *,
    multicast: str | None,
) -> Step:
    read_window, read_ranks = _window_reader(tensor), reader(ranks, "b16")
    read_destination, read_barrier = address_reader(destination), address_reader(barrier)

    def step(group: Warpgroup) -> Iterator[bool]:
        window = read_window(group)
        window.buffer.bytes_read += window.elements.nbytes
        block, start = group.block.resolve(group.uniform(read_destination(group)))
        targets = [block]
        if multicast:
            mask = group.uniform(read_ranks(group))
            targets = [peer for rank, peer in enumerate(block.cluster.blocks) if mask >> rank & 1]
        for target in targets:
            _start_load(window, target, start, group.uniform(read_barrier(group)) % 2**RANK_SHIFT)
        yield True

    return step


@decodes(r"cp.async.bulk.tensor.[1-5]d.global.shared::cta(?:.tile)?.bulk_group")
def _tensor_store(tensor: Address, source: Address) -> Step:
    read_window, read_source = _window_reader(tensor), address_reader(source)

    def step(group: Warpgroup) -> None:
        window = read_window(group)
        chunks = window.map.shared_chunks(group.uniform(read_source(group)))
        values, finish_reading = group.block.start_async_read(chunks, "a TMA store")
        window.buffer.count_write(window.elements.nbytes)

        def land() -> None:
            finish_reading()
            box = values.view(window.elements.dtype).reshape(window.map.box)
            window.elements[...] = box[window.in_box]

        group.bulk_stores.add(land)

    return step


@decodes(r"cp.async.bulk.commit_group")
def _commit_stores() -> Step:
    return lambda group: group.bulk_stores.commit()


@decodes(r"cp.async.bulk.wait_group(?:.read)?")
def _wait_for_stores(groups_left: int) -> Step:
    return lambda group: group.bulk_stores.wait(groups_left)


@decodes(rf"cp.async.c[ag].{SHARED}.global")
def _copy(destination: Address, source: Address, size: int, source_size: Operand = None) -> Step:
    """Bytes past `source_size` are not read, and arrive as zeros."""
    read_destination, read_source = address_reader(destination), address_reader(source)
    read_source_size = reader(size if source_size is None else source_size, "u32")

    def step(group: Warpgroup) -> None:
        target = locate(group, group.of_active(read_destination(group)), size, "shared")
        sources, sizes = (group.of_active(read(group)) for read in (read_source, read_source_size))
        if (sources % size).any() or (sizes > size).any():
            raise Fault(f"a {size}-byte cp.async is misaligned, or its source is longer than that")
        values, byte = np.zeros((size, len(sources)), np.uint8), np.arange(size)[:, None]
        if (is_read := byte < sizes).any():
            access = locate(group, (sources + byte)[is_read], 1, "global")
            (values[is_read],) = access.load(values.dtype)
        target.store(np.full_like(values, POISON))
        group.copies.add(lambda: target.store(values))

    return step


@decodes(r"cp.async.commit_group")
def _commit_copies() -> Step:
    return lambda group: group.copies.commit()


@decodes(r"cp.async.wait_group")
def _wait_for_copies(groups_left: int) -> Step:
    return lambda group: group.copies.wait(groups_left)


@decodes(r"cp.async.wait_all")
def _wait_for_all_copies() -> Step:
    def step(group: Warpgroup) -> None:
        group.copies.commit()
        group.copies.wait(0)

    return step


@decodes(
    r"st.async(?:.weak|.cluster)?.shared::cluster.mbarrier::complete_tx::bytes(?:.v[24])?"
    r".(?P<type>[bus](?:32|64)|f32)"
)
def _remote_store(address: Address, sources: Operand, barrier: Address, *, type: str) -> Step:
    reads = [reader(each, type) for each in as_tuple(sources)]
    read_address, read_barrier = address_reader(address), address_reader(barrier)
    size = len(reads) * DTYPES[type].itemsize

    def step(group: Warpgroup) -> Iterator[bool]:
        barrier_address = group.uniform(read_barrier(group))
        peer, _ = group.block.resolve(barrier_address)
        ranks, offsets = np.divmod(group.of_active(read_address(group)), 1 << RANK_SHIFT)
        if (ranks != barrier_address >> RANK_SHIFT).any():
            raise Fault("st.async must report to an mbarrier in the block that it writes to")
        # The blocks' memories are alike, so this block's bounds are the peer's.
        target = Access(peer.shared, locate(group, offsets, size, "shared").offsets, size, None)
        values = group.of_active(np.array([read(group) for read in reads]))
        barrier = group.block.mbarrier(barrier_address)
        target.store(np.full((size, len(offsets)), POISON, np.uint8))

        def land() -> None:
            target.store(values)
            barrier.update(expected_bytes=-values.nbytes)

        barrier.in_flight.append(land)
        yield True

    return step
