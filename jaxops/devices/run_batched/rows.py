"""The host's side of `run_batched`: slicing the inputs into chunks, and storing the results."""

import contextlib
import itertools
import math
import mmap
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.lib.array_utils import byte_bounds

from jaxops import _checks
from jaxops._types import PyTree
from jaxops.devices.parallel import batch_length, check_result_rows

# Anything with a shape, a dtype and slicing: a NumPy or JAX array, or a lazy one such as Zarr's.
Sliceable = Any
Chunk = list[np.ndarray | jax.Array]  # The leaves of the inputs, each `[chunk size, ...]`.

_NO_LOCK = contextlib.nullcontext()


class RowQueue:
    """The rows that no device has taken yet. Any thread may use it."""

    def __init__(self, length: int) -> None:
        self._spans = deque([range(length)] if length else [])
        self._lock = threading.Lock()
        self._closed = False

    def __bool__(self) -> bool:
        return bool(self._spans) and not self._closed

    def take(self, most: int) -> range | None:
        with self._lock:
            if not self:
                return None
            span = self._spans.popleft()
            if len(span) > most:
                self._spans.appendleft(span[most:])
            return span[:most]

    def give_back(self, spans: Sequence[range]) -> None:
        with self._lock:
            self._spans.extendleft(reversed(spans))

    def close(self) -> None:
        self._closed = True


class Rows:
    """The inputs and results of one run.

    Attributes:
        length: how many rows there are.
        queue: the rows that are still to do.
        extra_mapped_bytes: how much more a row takes in memory-mapped files than on a device, as
            when float64 is cast to float32.
        are_read: whether `fn` reads each input. The integers of one that it ignores may wrap.
        results: the output arrays, once `prepare_results` has been called.
        on_stored: called with the row count of each finished chunk, by one thread at a time.
    """

    def __init__(self, arrays: Sequence[PyTree], out: PyTree, release_pages: bool) -> None:
        leaves = jax.tree.leaves(arrays)
        self._tree: Any = jax.tree.structure(tuple(arrays))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            rule = "be concrete, since the data is sent from the host"
            fix = "Put jit, grad and vmap inside `fn`, or use jax.lax.map."
            raise TypeError(_checks.message("run_batched", "arrays", "is traced", rule, fix))
        self.length = batch_length("run_batched", arrays)
        self.queue = RowQueue(self.length)
        self.on_stored: Callable[[int], object] = lambda count: None
        self._inputs = list(map(_as_numpy, leaves))
        self._dtypes = list(map(_device_dtype, leaves))
        self.are_read = [True] * len(leaves)
        self._targets: list[Sliceable] = []
        self._out = out
        self.results: PyTree = None
        self._lock = threading.Lock()
        self._releasers, self.extra_mapped_bytes = [], 0
        for leaf in [*leaves, *jax.tree.leaves(out)] if release_pages else []:
            if release := _page_releaser(leaf):
                self._releasers.append(release)
                on_device = leaf[:1].size * _device_dtype(leaf).itemsize
                self.extra_mapped_bytes += _mapped_bytes_per_row(leaf) - on_device

    def types(self, size: int) -> tuple[PyTree, ...]:
        """The arguments of `fn` for a chunk of `size` rows, as shapes and dtypes."""
        return self._tree.unflatten(
            jax.ShapeDtypeStruct((size, *leaf.shape[1:]), dtype)
            for leaf, dtype in zip(self._inputs, self._dtypes, strict=True)
        )

    def chunk(self, span: range, size: int) -> Chunk:
        """The `size` rows that end where `span` does.

        A short span is padded in front with real rows, since zeros might be invalid input: with the
        rows before it, which takes no copy, and with copies of row 0 if there are too few.
        """
        start = span.stop - size
        chunk = [leaf[max(start, 0) : span.stop] for leaf in self._inputs]
        for rows in itertools.compress(chunk, self.are_read):
            _checks.integers_fit("run_batched", "arrays", rows)
        chunk = [
            rows if isinstance(rows, jax.Array) else np.asarray(rows, dtype)
            for rows, dtype in zip(chunk, self._dtypes, strict=True)
        ]
        if start < 0:
            return [rows[np.arange(start, span.stop).clip(min=0)] for rows in chunk]
        return chunk

    def prepare_results(self, types: PyTree, size: int) -> None:
        """Allocate the results or check `out`, given the `types` of a chunk of `size` rows."""
        check_result_rows("run_batched", types, size)
        if any(map(_is_key, jax.tree.leaves(types))):
            found, rule = "returns random keys", "return arrays that NumPy can hold"
            fix = "Return jax.random.key_data(keys)."
            raise TypeError(_checks.message("run_batched", "fn", found, rule, fix))
        whole = jax.tree.map(
            lambda each: jax.ShapeDtypeStruct((self.length, *each.shape[1:]), each.dtype), types
        )
        if self.results is not None:
            _check_types("fn", "gave, for another batch size,", self.results, whole)
        elif self._out is not None:
            _check_types("out", "has", self._out, whole)
            _check_writable(self._out, self._inputs)
            self.results = self._out
        else:
            self.results = jax.tree.map(lambda each: np.empty(each.shape, each.dtype), whole)
        self._targets = list(map(_as_numpy, jax.tree.leaves(self.results)))

    def store(self, span: range, outputs: Sequence[jax.Array]) -> None:
        """Wait for a chunk's outputs, and store them without the padding rows."""
        # Fetch all before writing any: `out` may be an input, which a failed chunk reads again.
        fetched = [np.asarray(output) for output in outputs]
        for result, rows in zip(self._targets, fetched, strict=True):
            # A store such as Zarr rewrites whole blocks, which two chunks may share.
            with _NO_LOCK if isinstance(result, np.ndarray) else self._lock:
                result[span.start : span.stop] = rows[-len(span) :]
        start = max(span.stop - len(fetched[0]), 0) if fetched else span.start
        for release in self._releasers:
            release(start, span.stop)
        with self._lock:
            self.on_stored(len(span))


def bytes_of(types: PyTree) -> int:
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(types))


def _as_numpy(leaf: Sliceable) -> Sliceable:
    """A plain NumPy array, which is the quickest to slice, unless it is lazy or holds keys."""
    is_in_memory = isinstance(leaf, np.ndarray | jax.Array) and not _is_key(leaf)
    return np.asarray(leaf) if is_in_memory else leaf


def _is_key(leaf: Sliceable) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _device_dtype(leaf: Sliceable) -> np.dtype:
    if _is_key(leaf):
        return leaf.dtype
    dtype = np.dtype(leaf.dtype)  # Files may be big-endian, which JAX does not take.
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder())


def _check_types(name: str, verb: str, given: PyTree, expected: PyTree) -> None:
    def describe(leaf: Sliceable) -> str:
        is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        return f"{leaf.dtype}{list(leaf.shape)}" if is_array else type(leaf).__name__

    actual, wanted = jax.tree.map(describe, given), jax.tree.map(describe, expected)
    if jax.tree.flatten(actual) != jax.tree.flatten(wanted):
        found, rule = f"{verb} {actual}", f"match the results, which are {wanted}"
        raise ValueError(_checks.message("run_batched", name, found, rule))


def _check_writable(out: PyTree, inputs: Sequence[Sliceable]) -> None:
    for path, leaf in jax.tree.leaves_with_path(out):
        name = f"out{jax.tree_util.keystr(path)}"
        if isinstance(leaf, jax.Array) or (
            isinstance(leaf, np.ndarray) and not leaf.flags.writeable
        ):
            rule = 'be writable, such as a np.memmap with mode "w+"'
            raise ValueError(_checks.message("run_batched", name, "is read-only", rule))
        if any(_overwrites_other_rows(leaf, each) for each in inputs):
            found = "shares memory with other rows of an input"
            rule = "not overwrite rows before they are read"
            fix = "Pass the same rows of that input, or a new array."
            raise ValueError(_checks.message("run_batched", name, found, rule, fix))


def _overwrites_other_rows(target: object, source: object) -> bool:
    if not isinstance(target, np.ndarray) or not isinstance(source, np.ndarray):
        return False
    pairs = [(target[:1], source[1:]), (target[1:], source[:1])]
    if target.strides[0] != source.strides[0]:  # With equal strides, row 0 decides for all.
        pairs.append((target[1:], source[1:]))
    return any(np.shares_memory(*pair) for pair in pairs)


# Releasing the pages of memory-mapped files, which otherwise count as this process's memory

# Touching a page also maps those around it, up to a huge page, even ones that were just released.
_HUGE_PAGE_BYTES = 2 << 20


def _page_releaser(array: Sliceable) -> Callable[[int, int], None] | None:
    """A function that unmaps the rows `start:stop` of `array`, if it views a file.

    Nothing is lost: the pages stay in the file cache, written or not, and return when touched.
    """
    owner, mode = array, None
    while isinstance(owner, np.ndarray):
        owner, mode = owner.base, getattr(owner, "mode", mode)
    # With mode "c" the pages are the only copy of what was written to them.
    if not isinstance(owner, mmap.mmap) or mode not in ("r", "r+", "w+") or not array.size:
        return None
    if not array.ndim or not hasattr(mmap, "MADV_DONTNEED"):
        return None
    origin = np.frombuffer(owner, np.uint8).ctypes.data
    (row_low, row_high), stride = byte_bounds(array[:1]), array.strides[0]

    def release(start: int, stop: int) -> None:
        ends = start * stride, (stop - 1) * stride  # The stride may be negative.
        low, high = row_low + min(ends), row_high + max(ends)
        first = max(low - low % _HUGE_PAGE_BYTES - origin, 0)
        owner.madvise(mmap.MADV_DONTNEED, first, high - origin - first)

    return release


def _mapped_bytes_per_row(array: np.ndarray) -> int:
    """The bytes that reading a row maps, including the gap in a view that skips rows or columns."""
    own = array[:1].nbytes
    return max(own, min(abs(array.strides[0]), own + _HUGE_PAGE_BYTES))
