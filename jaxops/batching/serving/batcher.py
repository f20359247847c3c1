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

from jaxops import _checks
from jaxops.batching.ragged import is_list_like, type_name
from jaxops.batching.serving.request_queue import Request, RequestQueue
from jaxops.batching.serving.stats import Recorder, Stats

# Not type variables, which a type checker could not infer from a lambda.
Item = Any
Result = Any

_NAME = "DynamicBatcher"


class _TupleOfBatchesError(ValueError):
    """`fn` returned a tuple of whole batches, such as `(logits, values)`.

    Such a batch is not retried in halves: at a size equal to the tuple's length, the tuple's
    members would be mistaken for the items' results.
    """


class DynamicBatcher:
    """Gathers items into batches, and calls `fn` on them from a background thread.

    >>> with DynamicBatcher(lambda items: [2 * item for item in items]) as batcher:
    ...     batcher.submit(21).result()
    42

    When `fn` raises, each half of the batch is retried, and so on, until the error is traced to
    single items. So `fn` may see an item more than once, and must not modify it.

    Args:
        fn: takes a list of items and returns one result per item, as a list or an array.
        max_batch_size: a batch runs as soon as it has this many items, or the largest of
            `batch_sizes` if that is fewer.
        timeout_ms: a smaller batch runs once its first item has waited this long.
        batch_sizes: the only sizes that `fn` is called with, so that it compiles once for each.
            A batch is padded by repeating its last item, and those results are dropped.
        max_queue_size: how many items may wait to run before `submit` blocks. By default 32 full
            batches.
    """

    def __init__(
        self,
        fn: Callable[[list[Item]], Iterable[Result]],
        *,
        max_batch_size: int = 32,
        timeout_ms: float = 10,
        batch_sizes: Iterable[int] | None = None,
        max_queue_size: int | None = None,
    ) -> None:
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            rule = "be a synchronous function of a list of items"
            raise TypeError(_checks.message(_NAME, "fn", f"is {fn!r}", rule))
        self._fn = fn
        self._sizes = _check_sizes(batch_sizes)
        largest = _checks.integer(_NAME, "max_batch_size", max_batch_size, least=1)
        self._largest = min([largest, *self._sizes[-1:]])
        if max_queue_size is None:
            max_queue_size = 32 * self._largest
        self._queue = RequestQueue(
            _checks.integer(_NAME, "max_queue_size", max_queue_size, least=1),
            self._largest,
            _check_timeout(_NAME, "timeout_ms", timeout_ms) / 1e3,
        )
        self._recorder = Recorder()
        # Python joins other threads before `atexit`, so only a daemon can be closed from there.
        self._thread = threading.Thread(target=self._serve, name=_NAME, daemon=True)
        atexit.register(self.close)
        self._thread.start()

    def submit(self, item: Item, *, timeout: float | None = None) -> Future[Result]:
        """Queue an item and return its future, which can be cancelled until its batch starts.

        Args:
            item: what `fn` gets in its list.
            timeout: the seconds to wait for room in a full queue; by default, as long as it takes.

        Raises:
            queue.Full: there was no room in that time.
            RuntimeError: the batcher is closed.
        """
        if timeout is not None:
            timeout = _check_timeout("submit", "timeout", timeout)
        # A future's callback runs on the batcher's thread, which must not wait for itself.
        return self._queue.put(item, timeout, block=threading.current_thread() is not self._thread)

    async def submit_async(self, item: Item) -> Result:
        """Await the item's result. A full queue suspends this task, not the event loop."""
        return await asyncio.wrap_future(self._queue.put(item, None, block=False))

    def stats(self) -> Stats:
        """Counts of items and batches, batch fill, latency percentiles and throughput so far."""
        return self._recorder.stats()

    def close(self, *, cancel_pending: bool = False) -> None:
        """Stop taking items, and wait for the queued ones, or cancel them if `cancel_pending`."""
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
        self._recorder.record_answers(
            [request.arrival for request in batch], failed=error is not None
        )
        for index, request in enumerate(batch):
            if error is None:
                request.future.set_result(results[index])
            else:
                request.future.set_exception(error)

    def _call(self, items: list[Item]) -> tuple[list[Result], BaseException | None]:
        size = next((size for size in self._sizes if size >= len(items)), len(items))
        self._recorder.record_call(len(items), size if self._sizes else self._largest)
        try:
            return _as_results(self._fn(items + items[-1:] * (size - len(items))), size), None
        except StopIteration as stop:  # asyncio cannot pass this one on, and its task would hang.
            error = RuntimeError("fn raised StopIteration")
            error.__cause__ = stop
            return [], error
        except BaseException as error:  # Even `SystemExit` goes to the item's future.
            return [], error


def _as_results(returned: Iterable[Result], count: int) -> list[Result]:
    if isinstance(returned, jax.Array):
        returned = np.asarray(returned)  # One transfer, where indexing would make one per item.
    rule = "return a list or an array with one result per item"
    if not is_list_like(returned):
        raise TypeError(_checks.message(_NAME, "fn", f"returned a {type_name(returned)}", rule))
    results = list(returned)
    if len(results) == count:
        return results
    found = f"returned {len(results)} results for {count} items"
    lengths = {getattr(result, "shape", ())[:1] for result in results}
    if isinstance(returned, tuple) and lengths == {(count,)}:
        fix = "For several arrays, return list(zip(*arrays))."
        raise _TupleOfBatchesError(_checks.message(_NAME, "fn", found, rule, fix))
    raise ValueError(_checks.message(_NAME, "fn", found, rule))


def _check_sizes(batch_sizes: Iterable[int] | None) -> list[int]:
    if batch_sizes is None:
        return []
    if not isinstance(batch_sizes, Iterable):
        found = f"is {batch_sizes!r}"
        raise TypeError(_checks.message(_NAME, "batch_sizes", found, "be a list of sizes"))
    sizes = sorted(
        _checks.integer(_NAME, f"batch_sizes[{index}]", size, least=1)
        for index, size in enumerate(batch_sizes)
    )
    if not sizes:
        fix = "Pass None to allow every size."
        raise ValueError(_checks.message(_NAME, "batch_sizes", "is empty", "hold a size", fix))
    return sizes


def _check_timeout(function: str, name: str, value: object) -> float:
    """Unlike `_checks.number` this accepts infinity, as the longest wait that a lock supports."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(_checks.message(function, name, f"is {value!r}", "be a number"))
    if not float(value) >= 0:
        raise ValueError(_checks.message(function, name, f"is {value}", "be at least 0"))
    return min(float(value), threading.TIMEOUT_MAX / 2)
