"""Named barriers, the barrier of a cluster, and mbarriers."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tests.emulator.decoding import SHARED, Step, address_reader, decodes, reader, writer
from tests.emulator.errors import Fault, Unsupported
from tests.emulator.machine import THREADS, MBarrier, Rendezvous, Warpgroup
from tests.emulator.memory import locate
from tests.emulator.parsing import Address, Operand

_ORDERING = r"(?:.(?:release|acquire|relaxed))?(?:.(?:cta|cluster))?"


def _wait_for(barrier: Rendezvous, generation: int) -> Iterator[bool]:
    while barrier.generation == generation:
        yield False


@decodes(r"bar(?:rier)?(?:.cta)?.(?P<action>sync|arrive)(?:.aligned)?")
def _named_barrier(name: Operand, threads: Operand = None, *, action: str) -> Step:
    read_name = reader(name, "u32")
    read_threads = None if threads is None else reader(threads, "u32")

    def step(group: Warpgroup) -> Iterator[bool]:
        expected = group.block.cluster.launch.threads
        if read_threads:
            expected = group.uniform(read_threads(group))
        if expected % THREADS:
            raise Unsupported("a barrier among parts of warpgroups")
        group.require_all_threads()
        barrier = group.block.named_barriers[group.uniform(read_name(group))]
        generation = barrier.arrive(expected)
        yield True
        if action == "sync":
            yield from _wait_for(barrier, generation)

    return step


@decodes(r"barrier.cluster.arrive(?:.release|.relaxed)?(?:.aligned)?")
def _arrive_in_cluster() -> Step:
    def step(group: Warpgroup) -> Iterator[bool]:
        group.require_all_threads()
        cluster = group.block.cluster
        expected = len(cluster.blocks) * cluster.launch.threads
        group.cluster_generation = cluster.barrier.arrive(expected)
        yield True

    return step


@decodes(r"barrier.cluster.wait(?:.acquire)?(?:.aligned)?")
def _wait_in_cluster() -> Step:
    def step(group: Warpgroup) -> Iterator[bool]:
        generation, group.cluster_generation = group.cluster_generation, None
        if generation is None:
            raise Fault("a wait at the cluster's barrier with no arrival before it")
        return _wait_for(group.block.cluster.barrier, generation)

    return step


def _by_thread(group: Warpgroup, *operands: np.ndarray) -> Iterator[tuple[int, ...]]:
    return zip(*(group.of_active(each).tolist() for each in operands), strict=True)


@decodes(rf"mbarrier.init(?:.{SHARED})?.b64")
def _initialise(address: Address, arrivals: Operand) -> Step:
    read_address, read_arrivals = address_reader(address), reader(arrivals, "u32")

    def step(group: Warpgroup) -> None:
        locate(group, group.of_active(read_address(group)), 8, "shared")
        for at, count in _by_thread(group, read_address(group), read_arrivals(group)):
            if not 0 < count < 1 << 20:
                raise Fault(f"an mbarrier cannot count {count} arrivals")
            group.block.mbarriers[at] = MBarrier(count, count)

    return step


@decodes(rf"mbarrier.arrive(?P<expects>.expect_tx)?{_ORDERING}(?:.shared(?:::cta|::cluster)?)?.b64")
def _arrive(state: Operand, address: Address, amount: Operand = 1, *, expects: str | None) -> Step:
    """`state` is left unset: only the waits by parity, which do not need it, are modelled."""
    read_address, read_amount = address_reader(address), reader(amount, "u32")

    def step(group: Warpgroup) -> Iterator[bool]:
        alike = Counter(_by_thread(group, read_address(group), read_amount(group)))
        for (at, amount), threads in alike.items():
            if expects:
                group.block.mbarrier(at).update(arrivals=threads, expected_bytes=threads * amount)
            else:
                group.block.mbarrier(at).update(arrivals=threads * amount)
        yield True

    return step


@decodes(rf"mbarrier.try_wait.parity{_ORDERING}(?:.{SHARED})?.b64")
def _wait(is_done: Operand, address: Address, parity: Operand, time_limit: Operand = None) -> Step:
    """A card may give up after a while. Here the wait lasts until the phase has ended."""
    read_address, read_parity = address_reader(address), reader(parity, "u32")
    write = writer(is_done, "pred")

    def step(group: Warpgroup) -> Iterator[bool]:
        barrier = group.block.mbarrier(group.uniform(read_address(group)))
        parity = group.uniform(read_parity(group)) % 2
        while barrier.phase % 2 == parity:
            can_land = bool(barrier.in_flight)
            if can_land:
                barrier.in_flight.pop(0)()
            yield can_land
        write(group, np.ones(THREADS, bool))

    return step
