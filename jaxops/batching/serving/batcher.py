"""`DynamicBatcher`: single requests from many callers, run as batches."""

import asyncio
import atexit
import inspect
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from numbers import Real
from typing import Any, Self

import jax
import numpy as np

from jaxops.batching.arguments import check_count
from jaxops.batching.ragged import is_a_series, kind_of
from jaxops.batching.serving.request_queue import Request, RequestQueue
from jaxops.batching.serving.stats import Recorder, Stats


class _TupleOfBatchesError(ValueError):
    """Halving would reach a batch as long as the tuple, and hand its members out as results."""


class DynamicBatcher:
    """Gathers items into batches, and calls `fn` on them from one thread of its own.

    >>> with DynamicBatcher(lambda items: [2 * item for item in items]) as batcher:
    ...     batcher.submit(21).result()
    42

    When `fn` raises, each half of the batch is run again, and so on, until the error is that of a
    single item. So `fn` may see an item more than once, and must not change it.

    Args:
        fn: takes a list of items and returns one result an item, as a list or an array.
        max_batch_size: a batch runs as soon as it has this many items, or the largest of
            `batch_sizes` if that is fewer.
        timeout_ms: or else once its first item has waited this long.
        batch_sizes: the only sizes that `fn` is called with, so that it compiles once for each.
            A batch is filled up by repeating its last item, and those results are dropped.
        max_queue_size: how many items may wait to run before `submit` blocks. By default 32 full
            batches.
    """

    def __init__(
        self,
        fn: Callable[[list[Any]], Any],
        *,
        max_batch_size: int = 32,
        timeout_ms: float = 10,
        batch_sizes: Iterable[int] | None = None,
        max_queue_size: int | None = None,
    ) -> None:
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise TypeError(f"fn must be a plain function of a list of items, but it is {fn!r}")
        self._fn = fn
        self._sizes = _check_sizes(batch_sizes)
        largest = check_count("max_batch_size", max_batch_size)
        self._largest = min([largest, *self._sizes[-1:]])
        if max_queue_size is None:
            max_queue_size = 32 * self._largest
        self._queue = RequestQueue(
            check_count("max_queue_size", max_queue_size),
            self._largest,
            _check_time("timeout_ms", timeout_ms) / 1e3,
        )
        self._recorder = Recorder()
        # Python joins other threads before `atexit`, so only a daemon can be closed from there.
        self._thread = threading.Thread(target=self._serve, name="DynamicBatcher", daemon=True)
        atexit.register(self.close)
        self._thread.start()

    def submit(self, item: Any, *, timeout: float | None = None) -> Future[Any]:
        """A future of the item's result. It can be cancelled until its batch starts.

        Args:
            item: what `fn` gets in its list.
            timeout: the seconds to wait for room in a full queue; by default, as long as it takes.

        Raises:
            queue.Full: there was no room in that time.
            RuntimeError: the batcher is closed.
        """
        if timeout is not None:
            timeout = _check_time("timeout", timeout)
        # A future's callback runs on the batcher's thread, which must not wait for itself.
        return self._queue.put(item, timeout, block=threading.current_thread() is not self._thread)

    async def submit_async(self, item: Any) -> Any:
        """The item's result. A full queue holds up this task only, never the event loop."""
        return await asyncio.wrap_future(self._queue.put(item, None, block=False))

    def stats(self) -> Stats:
        """Items, batches, fill, latency percentiles and throughput, so far."""
        return self._recorder.stats()

    def close(self, *, cancel_pending: bool = False) -> None:
        """Take no more items, and return once all are answered, or cancelled if not yet running."""
        self._queue.close(cancel_pending)
        if threading.current_thread() is not self._thread:
            self._thread.join()
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _serve(self) -> None:
        while (batch := self._queue.take()) is not None:
            if batch:  # All of it may have been cancelled.
                self._run(batch)
            del batch  # An idle batcher should not keep the last results alive.

    def _run(self, batch: list[Request]) -> None:
        results, error = self._call([request.item for request in batch])
        if error is not None and len(batch) > 1 and not isinstance(error, _TupleOfBatchesError):
            del error  # Its traceback holds `fn`'s arrays, and it may have run out of memory.
            self._run(batch[: len(batch) // 2])
            self._run(batch[len(batch) // 2 :])
            return
        self._recorder.answered([request.arrival for request in batch], failed=error is not None)
        for index, request in enumerate(batch):
            if error is None:
                request.future.set_result(results[index])
            else:
                request.future.set_exception(error)

    def _call(self, items: list[Any]) -> tuple[list[Any], BaseException | None]:
        size = next((size for size in self._sizes if size >= len(items)), len(items))
        self._recorder.called(len(items), size if self._sizes else self._largest)
        try:
            return _as_results(self._fn(items + items[-1:] * (size - len(items))), size), None
        except StopIteration as stop:  # asyncio cannot pass this one on, and its task would hang.
            error = RuntimeError("fn raised StopIteration")
            error.__cause__ = stop
            return [], error
        except BaseException as error:  # Even `SystemExit` is the caller's to see.
            return [], error


def _as_results(returned: Any, count: int) -> list[Any]:
    if isinstance(returned, jax.Array):
        returned = np.asarray(returned)  # One transfer, where indexing would make one an item.
    if not is_a_series(returned):
        raise TypeError(
            f"fn must return a list or an array with one result an item, but it returned a "
            f"{kind_of(returned)}"
        )
    results = list(returned)
    if len(results) == count:
        return results
    message = f"fn must return one result an item, but gave {len(results)} for {count}"
    lengths = {getattr(result, "shape", ())[:1] for result in results}
    if isinstance(returned, tuple) and lengths == {(count,)}:
        raise _TupleOfBatchesError(f"{message}. For several arrays, return list(zip(*arrays)).")
    raise ValueError(message)


def _check_sizes(batch_sizes: Iterable[int] | None) -> list[int]:
    if batch_sizes is None:
        return []
    if not isinstance(batch_sizes, Iterable):
        raise TypeError(f"batch_sizes must be a list of sizes, but it is {batch_sizes!r}")
    sizes = sorted(check_count("each of batch_sizes", size) for size in batch_sizes)
    if not sizes:
        raise ValueError("batch_sizes is empty; pass None to allow every size")
    return sizes


def _check_time(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but it is {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be 0 or more, but it is {value}")
    return min(float(value), threading.TIMEOUT_MAX / 2)
