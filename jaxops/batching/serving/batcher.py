"""`DynamicBatcher`: single requests from many callers, run as batches."""

import asyncio
import atexit
import inspect
import math
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from numbers import Real
from typing import TYPE_CHECKING, Any, Generic, Self

from jaxops import _checks
from jaxops.batching.serving.request_queue import Request, RequestQueue, answer
from jaxops.batching.serving.results import ResultsChecker, ResultsError
from jaxops.batching.serving.stats import Recorder, Stats

if TYPE_CHECKING:  # The defaults are for a lambda, from which a type checker can infer neither.
    from typing_extensions import TypeVar

    Item = TypeVar("Item", default=Any)
    Result = TypeVar("Result", default=Any)
else:
    from typing import TypeVar

    Item, Result = TypeVar("Item"), TypeVar("Result")

_NAME = "DynamicBatcher"


class DynamicBatcher(Generic[Item, Result]):
    """Gathers items into batches, and calls `fn` on them from a background thread.

    >>> with DynamicBatcher(lambda items: [2 * item for item in items]) as batcher:
    ...     batcher.submit(21).result()
    42

    When `fn` raises, each half of the batch is retried, and so on, until the error is traced to
    single items. So `fn` may see an item more than once, and must not modify it. A wrong number of
    results fails the whole batch. A batcher works only in the process that made it.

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
        self._checker = ResultsChecker(fn, self._sizes)
        self._recorder = Recorder()
        self._process = os.getpid()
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
            RuntimeError: the batcher is closed, its thread has died, or this process is a fork.
        """
        self._check_process()
        if timeout is not None:
            timeout = _check_timeout("submit", "timeout", timeout)
        # A future's callback runs on the batcher's thread, which must not wait for itself.
        return self._queue.put(item, timeout, block=threading.current_thread() is not self._thread)

    async def submit_async(self, item: Item) -> Result:
        """Await the item's result. A full queue suspends this task, not the event loop."""
        self._check_process()
        return await asyncio.wrap_future(self._queue.put(item, None, block=False))

    def stats(self) -> Stats:
        """Counts of items and batches, batch fill, latency percentiles and throughput so far."""
        return self._recorder.stats()

    def close(self, *, cancel_pending: bool = False) -> None:
        """Stop taking items, and wait for the queued ones, or cancel them if `cancel_pending`."""
        if os.getpid() != self._process:  # The items are the parent's, and a lock may be held.
            return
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

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"this {_NAME} was made before the process forked, and its thread stayed in the "
                "parent. Make one in each worker process, after it starts."
            )

    def _serve(self) -> None:
        batch: list[Request] | None = None
        try:
            while (batch := self._queue.take()) is not None:
                if batch:  # All of it may have been cancelled.
                    self._run(batch)
                batch = None  # An idle batcher should not keep the last results alive.
        except BaseException as error:  # Such as a `MemoryError`. No caller may be left waiting.
            self._queue.fail(error, batch or [])

    def _run(self, batch: list[Request]) -> None:
        results, error = self._call([request.item for request in batch])
        if isinstance(error, ResultsError):
            error = error.reported
        elif error is not None and len(batch) > 1:
            del error  # Its traceback holds `fn`'s arrays, and it may have run out of memory.
            self._run(batch[: len(batch) // 2])
            self._run(batch[len(batch) // 2 :])
            return
        self._recorder.record_answers(
            [request.arrival for request in batch], failed=error is not None
        )
        for index, request in enumerate(batch):
            answer(request.future, results[index] if error is None else None, error)

    def _call(self, items: list[Item]) -> tuple[list[Result], BaseException | None]:
        size = next((size for size in self._sizes if size >= len(items)), len(items))
        self._recorder.record_call(len(items), size if self._sizes else self._largest)
        try:
            return self._checker.results(items + items[-1:] * (size - len(items))), None
        except StopIteration as stop:  # asyncio cannot pass this one on, and its task would hang.
            error = RuntimeError("fn raised StopIteration")
            error.__cause__ = stop
            return [], error
        except BaseException as error:  # Even `SystemExit` goes to the item's future.
            return [], error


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
    """Infinity stands for the longest wait that a lock supports."""
    longest = threading.TIMEOUT_MAX / 2
    if isinstance(value, Real) and value == math.inf:
        return longest
    return min(_checks.number(function, name, value, least=0, allow_bool=False), longest)
