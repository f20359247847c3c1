"""The queue of a `DynamicBatcher`: bounded, first in first out, with cancelling in O(1)."""

import collections
import contextlib
import logging
import queue
import threading
import time
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple


class Request(NamedTuple):
    item: Any
    future: Future[Any]
    arrival: float  # By `time.monotonic`.


def answer(future: Future[Any], result: object, error: BaseException | None) -> None:
    """Finish a future. Nothing that its owner did to it, and none of its callbacks, raises here."""
    try:
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
    except InvalidStateError:  # Its owner finished it first, as a watchdog would.
        pass
    except BaseException:  # `Future` logs a callback's `Exception` itself, but not `SystemExit`.
        logging.getLogger("jaxops").exception("a callback of %r raised", future)


def _start(future: Future[Any]) -> bool:
    """Mark a future as running. False if its owner has cancelled or finished it."""
    try:
        return future.set_running_or_notify_cancel()
    except RuntimeError:
        return False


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
        self._fatal_error: BaseException | None = None

    def put(self, item: object, timeout: float | None, *, block: bool = True) -> Future[Any]:
        """Add a request. With `block`, a full queue makes this wait until it is admitted."""
        future: Future[Any] = Future()
        future.add_done_callback(self._remove_if_waiting)
        with self._changed:
            if self._fatal_error is not None:
                raise self._died_error()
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
        return [request for request in batch if _start(request.future)]

    def close(self, cancel_pending: bool) -> None:
        with self._changed:
            self._is_closed = True
            dropped = list(self._requests) if cancel_pending else []
            for future in dropped:
                self._remove(future)
            self._changed.notify()
        # Outside the lock, since cancelling runs callbacks. If one raises, the rest still happens.
        with contextlib.ExitStack() as stack:
            for future in reversed(dropped):
                stack.callback(_start, future)
                stack.callback(future.cancel)

    def fail(self, error: BaseException, running: list[Request]) -> None:
        """Fail every request, now and later, since `error` has ended the batcher's thread."""
        with self._changed:
            self._fatal_error = error
            waiting = [self._remove(future) for future in list(self._requests)]
        for request in running + [each for each in waiting if _start(each.future)]:
            answer(request.future, None, self._died_error())

    def _remove(self, future: Future[Any]) -> Request:
        """Take a request out, and if that frees a place, admit the oldest blocked request."""
        if future in self._blocked:
            self._blocked.pop(future).set()
        else:
            with contextlib.suppress(KeyError):
                self._blocked.popitem(last=False)[1].set()
        return self._requests.pop(future)

    def _remove_if_waiting(self, future: Future[Any]) -> None:
        """Free the place of a request that its owner has cancelled or finished."""
        if future not in self._requests:  # The usual case needs no lock: none is ever put back.
            return
        with self._changed:
            if future not in self._requests:
                return
            self._remove(future)
        if future.cancelled():
            _start(future)  # Until then, `concurrent.futures.wait` would hang.

    def _died_error(self) -> RuntimeError:
        error = RuntimeError(f"this DynamicBatcher's thread has died of {self._fatal_error!r}")
        error.__cause__ = self._fatal_error
        return error

    def _full_error(self) -> queue.Full:
        return queue.Full(f"{self._capacity} items are already waiting, which is max_queue_size")
