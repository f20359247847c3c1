"""The state of a launch: global memory, clusters of blocks, and their warpgroups.

The unit of execution is a warpgroup. Its 128 threads move together, and each register is an array
with one element a thread.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tests.emulator.errors import Fault
from tests.emulator.parsing import SHARED_START

THREADS = 128
WARP, LANE = np.divmod(np.arange(THREADS), 32)  # Of each thread.
CHUNK = 16  # The bytes that swizzling keeps together, and that asynchronous work moves at once.
POISON = 0xFF  # Bytes of it make a NaN of every floating-point type.
BUFFER_SHIFT = 40  # A global address has its buffer's number, from 1, above this bit.
RANK_SHIFT = 24  # A cluster address has its block's rank, from 1, above this bit.


def buffer_address(index: int) -> int:
    """Where buffer `index` starts. Buffers lie far apart, so no overrun reaches another."""
    return (index + 1) << BUFFER_SHIFT


@dataclass(frozen=True)
class Launch:
    """What the host passes to the driver. `grid` counts blocks, not clusters."""

    parameters: tuple[bytes, ...]
    grid: tuple[int, int, int] = (1, 1, 1)
    cluster: tuple[int, int, int] = (1, 1, 1)
    threads: int = THREADS
    shared_bytes: int = 0


class Buffer:
    """An array in global memory, and a count of the bytes that a kernel moves to and from it.

    Threads of a warpgroup that touch the same address in one instruction count once.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any, *, writable: bool = True) -> None:
        self.shape, self.dtype, self.writable = shape, np.dtype(dtype), writable
        self.size = math.prod(shape) * self.dtype.itemsize
        self.bytes = np.full(self.size + -self.size % CHUNK, POISON, np.uint8)
        self.bytes_read = self.bytes_written = 0

    @classmethod
    def holding(cls, array: np.ndarray) -> "Buffer":
        """An operand, which the kernel may only read."""
        buffer = cls(array.shape, array.dtype, writable=False)
        buffer.array[...] = array
        return buffer

    @property
    def array(self) -> np.ndarray:
        return self.bytes[: self.size].view(self.dtype).reshape(self.shape)

    def count_write(self, size: int) -> None:
        if not self.writable:
            raise Fault("a store to an operand of the kernel")
        self.bytes_written += size


@dataclass
class MBarrier:
    """A phase ends when all its arrivals have come and all the bytes that it expects have too."""

    arrivals: int
    pending_arrivals: int
    pending_bytes: int = 0
    phase: int = 0
    # Copies that will report here. Each lands only when a thread cannot go on without it.
    in_flight: list[Callable[[], None]] = field(default_factory=list)

    def update(self, *, arrivals: int = 0, expected_bytes: int = 0) -> None:
        self.pending_arrivals -= arrivals
        self.pending_bytes += expected_bytes
        if self.pending_arrivals < 0:
            raise Fault("more arrivals than the mbarrier's phase expects")
        if self.pending_arrivals == 0 and self.pending_bytes == 0:
            self.phase += 1
            self.pending_arrivals = self.arrivals


@dataclass
class Rendezvous:
    """A named barrier, or the barrier of a cluster."""

    arrived: int = 0
    generation: int = 0

    def arrive(self, expected_threads: int) -> int:
        """Count one warpgroup in, and return the generation that it belongs to."""
        generation = self.generation
        self.arrived += THREADS
        if self.arrived >= expected_threads:
            self.arrived, self.generation = 0, generation + 1
        return generation


@dataclass
class Cluster:
    launch: Launch
    buffers: list[Buffer]
    parameters: np.ndarray
    blocks: list["Block"] = field(default_factory=list)
    barrier: Rendezvous = field(default_factory=Rendezvous)

    def buffer_at(self, address: int) -> tuple[Buffer, int]:
        """The buffer that a global address is in, and the offset in it."""
        number, offset = divmod(address, 1 << BUFFER_SHIFT)
        if not 1 <= number <= len(self.buffers):
            raise Fault(f"the address {address:#x} is out of bounds: it is in no buffer")
        return self.buffers[number - 1], offset


class Block:
    def __init__(self, cluster: Cluster, index: tuple[int, ...]) -> None:
        self.cluster, self.index = cluster, index
        self.shared_end = SHARED_START + cluster.launch.shared_bytes
        self.shared = np.full(self.shared_end + -self.shared_end % CHUNK, POISON, np.uint8)
        self.chunks = self.shared.reshape(-1, CHUNK)
        # The chunks that a thread has stored to, and not yet shown to the async proxy.
        self.unfenced = np.zeros(len(self.chunks), bool)
        self.mbarriers: dict[int, MBarrier] = {}
        self.named_barriers = [Rendezvous() for _ in range(16)]
        self.running_warpgroups = cluster.launch.threads // THREADS

    def resolve(self, address: int) -> tuple["Block", int]:
        """The block that a `shared::cluster` address is in, and the address there."""
        rank, offset = divmod(address, 1 << RANK_SHIFT)
        if rank > len(self.cluster.blocks):
            raise Fault(f"the address {address:#x} is in no block of the cluster")
        block = self.cluster.blocks[rank - 1] if rank else self
        if not block.running_warpgroups:
            raise Fault("an access to the shared memory of a block that has exited")
        return block, offset

    def mbarrier(self, address: int) -> MBarrier:
        block, offset = self.resolve(address)
        if offset not in block.mbarriers:
            raise Fault(f"no mbarrier was initialised at {offset:#x}")
        return block.mbarriers[offset]

    def check_chunks(self, chunks: np.ndarray) -> None:
        if chunks.min() * CHUNK < SHARED_START or (chunks.max() + 1) * CHUNK > self.shared_end:
            raise Fault("an asynchronous access is out of bounds of shared memory")

    def start_async_read(self, chunks: np.ndarray, reader: str) -> tuple[np.ndarray, Callable]:
        """Read as TMA and `wgmma` do, which may be at any time until they are awaited.

        Returns:
            The chunks' bytes, and a function to call once the read has been awaited.
        """
        self.check_chunks(chunks)
        if self.unfenced[chunks].any():
            raise Fault(f"{reader} reads shared memory written with no fence.proxy.async since")
        values = self.chunks.take(chunks, axis=0)

        def finish() -> None:
            if self.chunks.take(chunks, axis=0).tobytes() != values.tobytes():
                raise Fault(f"shared memory changed while {reader} was reading it")

        return values, finish


class AsyncGroups:
    """Work that `commit_group` bundles and `wait_group` awaits, oldest first."""

    def __init__(self) -> None:
        self._open: list[Callable[[], None]] = []
        self._committed: list[list[Callable[[], None]]] = []

    def add(self, finish: Callable[[], None]) -> None:
        self._open.append(finish)

    def commit(self) -> None:
        self._committed.append(self._open)
        self._open = []

    def wait(self, groups_left: int) -> None:
        while len(self._committed) > groups_left:
            for finish in self._committed.pop(0):
                finish()

    @property
    def in_flight(self) -> bool:
        return bool(self._open) or any(self._committed)


class Warpgroup:
    def __init__(self, block: Block, index: int) -> None:
        self.block, self.index = block, index
        self.registers: dict[str, Any] = _special_registers(block, index)
        self.active: np.ndarray | None = None  # The threads that execute; None for all.
        self.position = 0  # Of the instruction being executed.
        self.unfenced: list[np.ndarray] = []  # Its share of `block.unfenced`.
        self.cluster_generation: int | None = None  # Of its arrival at the cluster's barrier.
        self.products, self.bulk_stores, self.copies = AsyncGroups(), AsyncGroups(), AsyncGroups()

    def of_active(self, values: np.ndarray) -> np.ndarray:
        """Select the active threads along the last axis."""
        return values if self.active is None else values[..., self.active]

    def uniform(self, values: np.ndarray) -> int:
        """The one value that the active threads must agree on."""
        first, *others = set(self.of_active(values).tolist())
        if others:
            raise Fault("threads disagree on an operand that must be the same for all")
        return first

    def require_all_threads(self) -> None:
        if self.active is not None:
            raise Fault("only some threads of the warpgroup reach an instruction that needs all")


def swizzle(addresses: np.ndarray, span: int) -> np.ndarray:
    """Permute the chunks in each `span` bytes by the address's 128-byte line. 16 is no swizzle."""
    return addresses ^ ((addresses >> 7) % (span // CHUNK) * CHUNK)


def _special_registers(block: Block, warpgroup: int) -> dict[str, np.ndarray]:
    launch = block.cluster.launch
    cluster_index, within = np.divmod(block.index, launch.cluster)
    vectors = {
        "tid": (warpgroup * THREADS + np.arange(THREADS), 0, 0),
        "ntid": (launch.threads, 1, 1),
        "ctaid": block.index,
        "nctaid": launch.grid,
        "clusterid": cluster_index,
        "nclusterid": np.floor_divide(launch.grid, launch.cluster),
        "cluster_ctaid": within,
        "cluster_nctaid": launch.cluster,
    }
    values = {
        f"%{name}.{axis}": value
        for name, vector in vectors.items()
        for axis, value in zip("xyz", vector, strict=True)
    }
    values["%laneid"] = LANE
    values["%cluster_ctarank"] = block.cluster.blocks.index(block)
    values["%cluster_nctarank"] = len(block.cluster.blocks)
    return {name: np.full(THREADS, value, np.uint32) for name, value in values.items()}
