"""What a row kernel computes, and how rows are cut into tiles and chunks. Imports no Mosaic."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax

from pallas_kernels.support import (
    MAX_INDEX,
    WARP,
    WARPGROUP,
    Gpu,
    Shaped,
    ceil_div,
    itemsize,
    power_of_two_above,
    power_of_two_below,
)

Shape = tuple[int, ...]

VECTOR_BYTES = 16  # The widest load that every card has.
LINE_BYTES = 128  # The threads of a row should cover a cache line with each load.
DATA_REGISTERS = 128  # Of a thread's 255. Addresses and temporaries need the rest.
MAX_CLUSTER = 8  # CUDA's largest portable cluster size.
SHARED_RESERVE = 12 * 1024  # For reductions, a cluster's inboxes and alignment.
END_COLUMNS = WARP  # Loaded at each end of an unaligned row. Under two vectors of them count.
# Aligned loads take all of a block's threads. On shorter rows, too many would repeat another's.
SHORTEST_REALIGNED = 1536
SMALL_COPY_BYTES = 2**20  # Stays in any card's L2 cache.


@dataclass(frozen=True)
class RowConfig:
    """One configuration of a row kernel. A block is one warpgroup, and takes whole tiles."""

    rows_per_tile: int
    threads_per_row: int
    vector: int  # Elements in each vectorised load.
    chunk: int = 0  # Columns in each step of a loop over the row; 0 holds the row in registers.
    stash: bool = False  # Keep the chunks in shared memory for the second pass.
    cluster: int = 1  # Blocks that share the chunks of one row.

    @property
    def stride(self) -> int:
        """The columns that a row's threads cover with one load each."""
        return self.threads_per_row * self.vector


@dataclass(frozen=True)
class Columns:
    """A row as `chunks` whole chunks and then `rest` columns, which stay in registers.

    If the length is not a multiple of the vector width, rows start at unaligned addresses. The
    chunks then start at the row's first aligned column, and scalar loads cover the two ends.
    """

    chunks: int
    rest: int  # At least one stride, so that the last load can overlap the one before it.
    has_ends: bool

    @classmethod
    def of(cls, length: int, config: RowConfig) -> "Columns":
        has_ends = length % config.vector != 0
        if has_ends:  # Keep the whole vectors that fit at any alignment.
            length = (length - config.vector + 1) // config.vector * config.vector
        chunks = (length - config.stride) // config.chunk if config.chunk else 0
        return cls(chunks, length - chunks * config.chunk, has_ends)


def merge_axes(shapes: Sequence[Shape]) -> list[Shape]:
    """View shapes that broadcast to the first as `[..., rows, columns]`, with few axes.

    Neighbouring leading axes merge when each operand has both of them or neither.
    """
    rank = max(map(len, shapes))
    *leading, columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    runs = itertools.groupby(
        (sizes for sizes in leading if sizes[0] > 1), key=lambda sizes: [n > 1 for n in sizes]
    )
    merged = [tuple(map(math.prod, zip(*run, strict=True))) for _, run in runs]
    return list(zip(*(merged or [(1,) * len(shapes)]), columns, strict=True))


def shifted_pitch(length: int, vector: int) -> int:
    """The distance between the `vector` copies of an operand that unaligned rows share.

    It is one short of a multiple of `vector`, so column `k` of copy `k` is aligned. A row whose own
    first aligned column is `k` reads that copy.
    """
    return ceil_div(length + 1, vector) * vector - 1


def why_no_schedule(x: Shaped, gpu: Gpu) -> str | None:
    if gpu.compute_capability < (8, 0):
        return f"the row kernels need compute capability 8.0 or later, and this card has {gpu}"
    if not x.shape:
        return "the operand is a scalar, and has no rows"
    if (size := math.prod(x.shape)) > MAX_INDEX:
        return f"the operand has {size:,} elements, and the row kernels index fewer than 2**31"
    return None


def schedules(
    operands: Sequence[Shaped],
    gpu: Gpu,
    *,
    live_values: int,
    folded: Sequence[Shaped] = (),
    may_copy_shared: bool = False,
) -> tuple[RowConfig, ...]:
    """The candidate configurations, best guess first. The first operand has the result's shape.

    Args:
        live_values: how many registers the kernel needs for each element that it holds.
        folded: more operands, which the program's `fold` removes.
        may_copy_shared: whether wide loads at odd lengths are worth an XLA launch, which makes
            shifted copies of the operands that rows share.
    """
    kept, operands = len(operands), [*operands, *folded]
    shapes = merge_axes([operand.shape for operand in operands])
    *_, rows, length = shapes[0]
    pairs = list(zip(operands, shapes, strict=True))
    stashed = [operand for operand, shape in pairs[:kept] if shape == shapes[0]]
    shared = [operand for operand, shape in pairs if shape != shapes[0] and shape[-1] == length]
    widest_vector = VECTOR_BYTES // itemsize(operands[0])
    vector = math.gcd(length, widest_vector)
    # Each row has its own alignment, so an operand that rows share needs a copy for each.
    copied_bytes = widest_vector * sum(map(_bytes, shared))
    allowed_bytes = max(SMALL_COPY_BYTES, _bytes(operands[0]) // 2) if may_copy_shared else 0
    can_realign = length >= SHORTEST_REALIGNED and copied_bytes <= min(
        allowed_bytes, MAX_INDEX // 2
    )
    most_per_thread = power_of_two_below(DATA_REGISTERS // live_values)

    configs = []
    if length <= most_per_thread * WARPGROUP:
        if can_realign and vector < widest_vector:
            configs.append(RowConfig(1, WARPGROUP, widest_vector))
        line = LINE_BYTES // itemsize(operands[0])
        for per_thread in (most_per_thread // 2, most_per_thread // 4, most_per_thread):
            configs.append(_in_registers(rows, length, vector, line, per_thread))
    else:
        vector = widest_vector if can_realign else vector
        streamed = RowConfig(1, WARPGROUP, vector, chunk=most_per_thread // 2 * WARPGROUP)
        configs += _for_long_rows(streamed, shapes[0], sum(map(itemsize, stashed)), gpu)
    return tuple(dict.fromkeys(configs))


def _bytes(operand: Shaped) -> int:
    return math.prod(operand.shape) * itemsize(operand)


def _in_registers(rows: int, length: int, vector: int, line: int, per_thread: int) -> RowConfig:
    """Give each thread about `per_thread` elements: of several rows, if they are short."""
    threads = max(power_of_two_above(ceil_div(length, per_thread)), min(line // vector, WARP))
    threads = min(threads, power_of_two_below(length // vector), WARPGROUP)
    held = ceil_div(length, threads * vector) * vector
    # Each further row costs registers for its statistics and its address, however short it is.
    rows_per_thread = min(power_of_two_below(per_thread // held), 4)
    tile_rows = min(WARPGROUP // threads * rows_per_thread, power_of_two_below(rows))
    return RowConfig(tile_rows, threads, vector)


def _for_long_rows(
    streamed: RowConfig, shape: Shape, bytes_per_column: int, gpu: Gpu
) -> Iterator[RowConfig]:
    """Candidates that keep the row in a block's or cluster's shared memory, or read it twice."""
    rows, chunks = math.prod(shape[:-1]), Columns.of(shape[-1], streamed).chunks
    room = gpu.shared_bytes - SHARED_RESERVE

    def stash_bytes(cluster: int) -> int:
        return ceil_div(chunks, cluster) * streamed.chunk * bytes_per_column

    stashed = replace(streamed, stash=True)
    # A block that fills shared memory has its multiprocessor to itself, and nothing then hides
    # the latency of its loads.
    if stash_bytes(1) <= room // 2:
        yield stashed
    yield streamed
    if stash_bytes(1) <= room:
        yield stashed
    if gpu.has_clusters:
        # The smallest cluster that leaves room for four blocks and gives every multiprocessor one.
        sizes = (
            size
            for size in (2, 4)
            if stash_bytes(size) <= room // 4 and rows * size >= gpu.multiprocessors
        )
        cluster = min(next(sizes, MAX_CLUSTER), power_of_two_below(chunks))
        if cluster > 1 and stash_bytes(cluster) <= room:
            yield replace(stashed, cluster=cluster)


Statistics = tuple[jax.Array, ...]  # Each is float32 `[rows]`.


def _add(left: Statistics, right: Statistics) -> Statistics:
    return tuple(a + b for a, b in zip(left, right, strict=True))


@dataclass(frozen=True)
class RowProgram:
    """Reduce each row to a few statistics, then compute each output from them.

    The functions get a `Tile` and, by name, that tile of each operand. Where the row stays in
    registers, the compiler computes only once what they have in common.
    """

    name: str
    summarize: Callable[..., Statistics]  # (tile, **operands)
    finish: Callable[..., jax.Array]  # (tile, statistics, **operands)
    empty: tuple[float, ...]  # The statistics of no columns.
    merge: Callable[[Statistics, Statistics], Statistics] = _add  # Elementwise and associative.
    # Combines operands as soon as they are loaded, so that the second pass needs fewer of them.
    fold: Callable[..., dict[str, jax.Array]] = dict  # (**operands)
