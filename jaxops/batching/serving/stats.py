"""What a `DynamicBatcher` has done so far."""

import collections
import dataclasses
import math
import threading
import time

import numpy as np

_LATENCY_WINDOW = 10_000  # Enough for a steady 99th percentile; a server runs for months.


@dataclasses.dataclass(frozen=True)
class Stats:
    """A figure that has nothing to go on yet is None.

    Attributes:
        items: how many were answered, with a result or an error.
        failed: how many of those got an error.
        batches: calls of `fn`, those that failed included.
        fill: the share of the batches' places that held an item of their own. A batch has its
            padded size in places, or `max_batch_size` if there are no `batch_sizes`.
        latency_p50_ms: the median time from `submit` to the answer, of the last 10,000 items.
        latency_p95_ms: their 95th percentile.
        latency_p99_ms: their 99th percentile.
        throughput: items a second, from the first `submit` to the last answer.
    """

    items: int
    failed: int
    batches: int
    fill: float | None = None
    latency_p50_ms: float | None = None
    latency_p95_ms: float | None = None
    latency_p99_ms: float | None = None
    throughput: float | None = None


class Recorder:
    """Counts on the batcher's thread, for any thread to read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items = self._failed = self._batches = self._taken = self._places = 0
        self._latencies: collections.deque[float] = collections.deque(maxlen=_LATENCY_WINDOW)
        self._first_arrival, self._last_answer = math.inf, -math.inf

    def called(self, items: int, places: int) -> None:
        with self._lock:
            self._batches += 1
            self._taken += items
            self._places += places

    def answered(self, arrivals: list[float], *, failed: bool) -> None:
        now = time.monotonic()
        with self._lock:
            self._items += len(arrivals)
            self._failed += len(arrivals) * failed
            self._latencies.extend(now - arrival for arrival in arrivals)
            self._first_arrival, self._last_answer = min(self._first_arrival, *arrivals), now

    def stats(self) -> Stats:
        with self._lock:
            counts = self._items, self._failed, self._batches
            if not self._items:
                return Stats(*counts)
            fill, latencies = self._taken / self._places, list(self._latencies)
            seconds = self._last_answer - self._first_arrival
        median, p95, p99 = (1e3 * np.percentile(latencies, [50, 95, 99])).tolist()
        return Stats(*counts, fill, median, p95, p99, counts[0] / seconds if seconds else None)
