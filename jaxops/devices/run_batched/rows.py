"""The host's side of `run_batched`: slicing the inputs into chunks, and storing the results."""

import contextlib
import math
import mmap
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.lib.array_utils import byte_bounds

from jaxops.devices import arguments

_UNLOCKED = contextlib.nullcontext()


class Queue:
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
        queue: those still to do.
        surplus_bytes: how much more a row takes in mapped files than on a device, as float64 does.
        on_stored: called with the count of each lot of rows that is done, by one thread at a time.
    """

    def __init__(self, arrays: Sequence[Any], out: Any, release_pages: bool) -> None:
        leaves = jax.tree.leaves(arrays)
        self._tree: Any = jax.tree.structure(tuple(arrays))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise TypeError(
                "run_batched: an array is traced, but run_batched moves data from the host, so it "
                "cannot be under jit, grad or vmap. Put those inside `fn`, or use jax.lax.map."
            )
        self.length = arguments.batch_length("run_batched", arrays)
        self.queue = Queue(self.length)
        self.on_stored: Callable[[int], Any] = lambda count: None
        self._inputs = list(map(_plain, leaves))
        self._dtypes = list(map(_device_dtype, leaves))
        self._targets: list[Any] = []
        self._out, self._results = out, None
        self._lock = threading.Lock()
        self._releasers, self.surplus_bytes = [], 0
        for leaf in [*leaves, *jax.tree.leaves(out)] if release_pages else []:
            if release := releaser(leaf):
                self._releasers.append(release)
                on_device = leaf[:1].size * _device_dtype(leaf).itemsize
                self.surplus_bytes += bytes_a_row(leaf) - on_device

    def types(self, size: int) -> tuple[Any, ...]:
        """The arguments of `fn` for a chunk of `size` rows, as shapes and dtypes."""
        return self._tree.unflatten(
            jax.ShapeDtypeStruct((size, *leaf.shape[1:]), dtype)
            for leaf, dtype in zip(self._inputs, self._dtypes, strict=True)
        )

    def chunk(self, span: range, size: int) -> list[Any]:
        """`size` rows that end with these. Real rows fill it up, since zeros might be bad input.

        They are the rows before, which takes no copy, or the first row again if those run out.
        """
        start = span.stop - size
        chunk = [leaf[max(start, 0) : span.stop] for leaf in self._inputs]
        chunk = [
            rows if isinstance(rows, jax.Array) else np.asarray(rows, dtype)
            for rows, dtype in zip(chunk, self._dtypes, strict=True)
        ]
        if start < 0:
            return [rows[np.arange(start, span.stop).clip(min=0)] for rows in chunk]
        return chunk

    def expect(self, types: Any, size: int) -> None:
        """Make room for the results, of which a chunk of `size` rows gives these types."""
        arguments.check_is_a_batch("run_batched", types, size)
        if any(map(_is_key, jax.tree.leaves(types))):
            raise TypeError(
                "run_batched: `fn` returns random keys, which NumPy cannot hold. "
                "Return jax.random.key_data(keys)."
            )
        whole = jax.tree.map(
            lambda each: jax.ShapeDtypeStruct((self.length, *each.shape[1:]), each.dtype), types
        )
        if self._results is not None:
            _check_same(self._results, whole, "for another batch size `fn` gave")
        elif self._out is not None:
            _check_same(self._out, whole, "`out` has")
            _check_writable(self._out, self._inputs)
            self._results = self._out
        else:
            self._results = jax.tree.map(lambda each: np.empty(each.shape, each.dtype), whole)
        self._targets = list(map(_plain, jax.tree.leaves(self._results)))

    def store(self, span: range, outputs: Sequence[jax.Array]) -> None:
        """Wait for a chunk's outputs, and keep all but those of the rows that filled it up."""
        # Fetch all before writing any: `out` may be an input, which a failed chunk reads again.
        fetched = [np.asarray(output) for output in outputs]
        for result, rows in zip(self._targets, fetched, strict=True):
            # A store such as Zarr rewrites whole blocks, which chunks share.
            with _UNLOCKED if isinstance(result, np.ndarray) else self._lock:
                result[span.start : span.stop] = rows[-len(span) :]
        start = max(span.stop - len(fetched[0]), 0) if fetched else span.start
        for release in self._releasers:
            release(start, span.stop)
        with self._lock:
            self.on_stored(len(span))

    def results(self) -> Any:
        return self._results


def bytes_of(types: Any) -> int:
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(types))


def _plain(leaf: Any) -> Any:
    """A plain NumPy array, which is the quickest to slice, unless it is lazy or holds keys."""
    is_in_memory = isinstance(leaf, np.ndarray | jax.Array) and not _is_key(leaf)
    return np.asarray(leaf) if is_in_memory else leaf


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _device_dtype(leaf: Any) -> Any:
    if _is_key(leaf):
        return leaf.dtype
    dtype = np.dtype(leaf.dtype)  # Files may be big-endian, which JAX does not take.
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder())


def _check_same(given: Any, expected: Any, source: str) -> None:
    def describe(leaf: Any) -> str:
        is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        return f"{leaf.dtype}{list(leaf.shape)}" if is_array else type(leaf).__name__

    came, wanted = jax.tree.map(describe, given), jax.tree.map(describe, expected)
    if jax.tree.flatten(came) != jax.tree.flatten(wanted):
        raise ValueError(f"run_batched: the results are {wanted}, but {source} {came}.")


def _check_writable(out: Any, inputs: Sequence[Any]) -> None:
    for path, leaf in jax.tree.leaves_with_path(out):
        name = f"out{jax.tree_util.keystr(path)}"
        if isinstance(leaf, jax.Array) or (
            isinstance(leaf, np.ndarray) and not leaf.flags.writeable
        ):
            raise ValueError(
                f"run_batched: `{name}` is read-only, but must be an array that can be written, "
                'such as a np.memmap with mode "w+".'
            )
        if any(_overwrites_other_rows(leaf, each) for each in inputs):
            raise ValueError(
                f"run_batched: `{name}` shares memory with other rows of an input, which it would "
                "overwrite before they are read. Pass the same rows of that input, or a new array."
            )


def _overwrites_other_rows(target: Any, source: Any) -> bool:
    if not isinstance(target, np.ndarray) or not isinstance(source, np.ndarray):
        return False
    pairs = [(target[:1], source[1:]), (target[1:], source[:1])]
    if target.strides[0] != source.strides[0]:  # Otherwise the first row speaks for all.
        pairs.append((target[1:], source[1:]))
    return any(np.shares_memory(*pair) for pair in pairs)


# Touching a page maps its neighbours too, up to a huge page, even those that were just released.
_NEIGHBOURHOOD = 2 << 20


def releaser(array: Any) -> Callable[[int, int], None] | None:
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
        first = max(low - low % _NEIGHBOURHOOD - origin, 0)
        owner.madvise(mmap.MADV_DONTNEED, first, high - origin - first)

    return release


def bytes_a_row(array: np.ndarray) -> int:
    """What touching a row maps: in a view that skips rows or columns, the gap as well."""
    own = array[:1].nbytes
    return max(own, min(abs(array.strides[0]), own + _NEIGHBOURHOOD))
