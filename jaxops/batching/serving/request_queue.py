"""The queue of a `DynamicBatcher`: bounded, first in first out, with cancelling in O(1)."""

import collections
import contextlib
import queue
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple


class Request(NamedTuple):
    item: object
    future: Future[Any]
    arrival: float  # By `time.monotonic`.


class RequestQueue:
    """Admits up to `capacity` requests. Later ones keep their order, but their callers block.

    A batch is due at `batch_size` requests, or when the oldest has waited `max_wait` seconds.
    """

    def __init__(self, capacity: int, batch_size: int, max_wait: float) -> None:
        self._capacity = capacity
        self._batch_size = batch_size
        self._max_wait = max_wait
        # Keyed by future, so that a cancelled request gives up its place at once.
        self._requests: collections.OrderedDict[Future[Any], Request] = collections.OrderedDict()
        # The requests beyond the capacity, each with the event that is set when it is admitted.
        self._blocked: collections.OrderedDict[Future[Any], threading.Event] = (
            collections.OrderedDict()
        )
        self._changed = threading.Condition()
        self._is_closed = False

    def put(self, item: object, timeout: float | None, *, block: bool = True) -> Future[Any]:
        """Add a request. With `block`, a full queue makes this wait until it is admitted."""
        future: Future[Any] = Future()
        future.add_done_callback(self._remove_if_cancelled)
        with self._changed:
            if self._is_closed:
                raise RuntimeError("this DynamicBatcher is closed")
            admitted = None
            if len(self._requests) >= self._capacity:
                if timeout == 0:
                    raise self._full_error()
                admitted = self._blocked[future] = threading.Event()
            self._requests[future] = Request(item, future, time.monotonic())
            if len(self._requests) in (1, self._batch_size):
                self._changed.notify()
        if admitted and block:
            try:
                was_admitted = admitted.wait(timeout)
            except BaseException:
                future.cancel()
                raise
            if not was_admitted and future.cancel():
                raise self._full_error()
        return future

    def take(self) -> list[Request] | None:
        """Wait for a batch to be due, and mark it as running. None once closed and empty."""
        with self._changed:
            while len(self._requests) < self._batch_size and not self._is_closed:
                oldest = next(iter(self._requests.values()), None)
                remaining = oldest and oldest.arrival + self._max_wait - time.monotonic()
                if remaining is not None and remaining <= 0:
                    break
                self._changed.wait(remaining)
            if not self._requests:
                return None
            count = min(len(self._requests), self._batch_size)
            batch = [self._remove(next(iter(self._requests))) for _ in range(count)]
        return [request for request in batch if request.future.set_running_or_notify_cancel()]

    def close(self, cancel_pending: bool) -> None:
        with self._changed:
            self._is_closed = True
            dropped = list(self._requests) if cancel_pending else []
            for future in dropped:
                self._remove(future)
            self._changed.notify()
        for future in dropped:  # Outside the lock: cancelling runs the caller's callbacks.
            future.cancel()
            future.set_running_or_notify_cancel()

    def _remove(self, future: Future[Any]) -> Request:
        """Take a request out, and if that frees a place, admit the oldest blocked request."""
        if future in self._blocked:
            self._blocked.pop(future).set()
        else:
            with contextlib.suppress(KeyError):
                self._blocked.popitem(last=False)[1].set()
        return self._requests.pop(future)

    def _remove_if_cancelled(self, future: Future[Any]) -> None:
        if not future.cancelled():
            return
        with self._changed:
            if future not in self._requests:
                return
            self._remove(future)
        future.set_running_or_notify_cancel()  # Until then, `concurrent.futures.wait` would hang.

    def _full_error(self) -> queue.Full:
        return queue.Full(f"{self._capacity} items are already waiting, which is max_queue_size")
