"""Execute a launch: one cluster after another, and its warpgroups in a random order."""

import math
import random
import re
from collections.abc import Iterator

import numpy as np

# Importing these registers their instructions.
from tests.emulator import barriers, copies, memory, scalar, tensor_cores, warps  # noqa: F401
from tests.emulator.decoding import Step, decode, reader
from tests.emulator.errors import Fault, Unsupported
from tests.emulator.machine import THREADS, Block, Buffer, Cluster, Launch, Warpgroup
from tests.emulator.parsing import Program

# How many synchronisations a warpgroup passes in one turn. Short turns interleave the warpgroups
# finely, and long ones let one run as far ahead of the others as the kernel allows.
_TURN_LENGTHS = (1, 8, 1000)
_WAITS_FOR_OTHERS = re.compile(r"^bar|\.sync|\.try_wait")
_BRANCHES, _EXITS = ("bra", "bra.uni"), ("ret", "exit")


class _Code:
    """A program's instructions, each decoded when a thread first reaches it."""

    def __init__(self, program: Program) -> None:
        self.instructions = program.instructions
        self.guards = [each.guard and reader(each.guard, "pred") for each in self.instructions]
        self.steps: list[Step | None] = [None] * len(self.instructions)

    def priority(self, position: int) -> tuple[bool, int]:
        """Of divergent threads, those furthest behind go first, so that they meet the others."""
        return bool(_WAITS_FOR_OTHERS.search(self.instructions[position].opcode)), position


def execute(program: Program, launch: Launch, buffers: list[Buffer], seed: int = 0) -> None:
    """Execute a kernel. `buffers[i]` is at `buffer_address(i)`, and `seed` decides the order."""
    if launch.threads % THREADS:
        raise Unsupported(f"a block of {launch.threads} threads, which is not whole warpgroups")
    clusters, left_over = np.divmod(launch.grid, launch.cluster)
    if left_over.any() or math.prod(launch.cluster) > 8:
        raise Fault(f"a grid of {launch.grid} cannot be launched in clusters of {launch.cluster}")
    parameters = np.zeros(sum(size + 64 for _, size in program.parameters) // 8 * 8, np.uint8)
    for (offset, size), value in zip(program.parameters, launch.parameters, strict=True):
        parameters[offset : offset + size] = np.frombuffer(value, np.uint8)

    code, generator = _Code(program), random.Random(seed)
    corners = [index * np.array(launch.cluster) for index in np.ndindex(*clusters)]
    generator.shuffle(corners)
    with np.errstate(all="ignore"):
        for corner in corners:
            cluster = Cluster(launch, buffers, parameters)
            for within in np.ndindex(*launch.cluster[::-1]):  # Ranks count along x first.
                cluster.blocks.append(Block(cluster, tuple((corner + within[::-1]).tolist())))
            _execute_cluster(code, cluster, generator)


def _execute_cluster(code: _Code, cluster: Cluster, generator: random.Random) -> None:
    def where(group: Warpgroup) -> str:
        text = code.instructions[group.position].text
        return f"block {group.block.index}, warpgroup {group.index}, at `{text[:200]}`"

    groups = [
        Warpgroup(block, index)
        for block in cluster.blocks
        for index in range(block.running_warpgroups)
    ]
    running = {group: _execute_warpgroup(code, group) for group in groups}
    blocked: set[Warpgroup] = set()
    while running:
        ready = [group for group in running if group not in blocked]
        if not ready:
            raise Fault("deadlock: " + "; ".join(map(where, running)))
        group = generator.choice(ready)
        try:
            for _ in range(generator.choice(_TURN_LENGTHS)):
                if not next(running[group]):
                    blocked.add(group)
                    break
                blocked.clear()
        except StopIteration:
            del running[group]
        except (Fault, Unsupported) as error:
            raise type(error)(f"{error} ({where(group)})") from None


def _execute_warpgroup(code: _Code, group: Warpgroup) -> Iterator[bool]:
    """Yield at each synchronisation: true after progress, and false if it must wait for others."""
    everyone = np.ones(THREADS, bool)
    position, threads = 0, everyone
    paths: dict[int, np.ndarray] = {}  # Where the other threads are, while they diverge.

    def set_aside(position: int, threads: np.ndarray) -> None:
        if threads.any():
            paths[position] = paths.get(position, False) | threads

    while True:
        if paths:
            set_aside(position, threads)
            position = min(paths, key=code.priority)
            threads = paths.pop(position)
            threads = everyone if threads.all() else threads
        here = group.position = position
        position += 1
        active = threads
        if guard := code.guards[here]:
            active = threads & guard(group)
            count = np.count_nonzero(active)
            if count == 0:
                continue
            active = everyone if count == THREADS else active

        step, instruction = code.steps[here], code.instructions[here]
        if step is None:
            if instruction.opcode in _BRANCHES:
                if active is not everyone:
                    set_aside(position, threads & ~active)
                position, threads = instruction.scope[instruction.arguments], active
                continue
            if instruction.opcode in _EXITS:
                set_aside(position, threads & ~active)
                if not paths:
                    return _exit(group)
                threads = ~everyone
                continue
            step = code.steps[here] = decode(instruction)
        group.active = None if active is everyone else active
        if waits := step(group):
            yield from waits


def _exit(group: Warpgroup) -> None:
    """A block's shared memory goes to another block, so nothing may still be using it."""
    queues = {"wgmma": group.products, "a TMA store": group.bulk_stores, "cp.async": group.copies}
    for name, queue in queues.items():
        if queue.in_flight:
            raise Fault(f"a warpgroup exits with {name} in flight")
    block = group.block
    block.running_warpgroups -= 1
    if not block.running_warpgroups and any(each.in_flight for each in block.mbarriers.values()):
        raise Fault("a block exits with a copy into its shared memory in flight")
