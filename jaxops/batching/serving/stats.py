"""The counters and latency percentiles of a `DynamicBatcher`."""

import collections
import dataclasses
import math
import threading
import time

import numpy as np

_LATENCY_WINDOW = 10_000  # Enough for a stable 99th percentile, in bounded memory.


@dataclasses.dataclass(frozen=True)
class Stats:
    """What a batcher has done so far. All but the counts are None until an item is answered.

    Attributes:
        items: how many were answered, with a result or an error.
        failed: how many of those got an error.
        batches: how many were run, including those that failed.
        fill: the fraction of the batches' slots that held a real item. A batch has as many slots as
            its padded size, or `max_batch_size` if there are no `batch_sizes`.
        latency_p50_ms: the median time from `submit` to the answer, of the last 10,000 items.
        latency_p95_ms: their 95th percentile.
        latency_p99_ms: their 99th percentile.
        throughput: items per second, from the first `submit` to the last answer.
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
    """The batcher's thread writes to it, and any thread may read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items = self._failed = self._batches = self._used_slots = self._slots = 0
        self._latencies: collections.deque[float] = collections.deque(maxlen=_LATENCY_WINDOW)
        self._first_arrival, self._last_answer = math.inf, -math.inf

    def record_call(self, items: int, slots: int) -> None:
        with self._lock:
            self._batches += 1
            self._used_slots += items
            self._slots += slots

    def record_answers(self, arrivals: list[float], *, failed: bool) -> None:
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
            fill, latencies = self._used_slots / self._slots, list(self._latencies)
            seconds = self._last_answer - self._first_arrival
        median, p95, p99 = (1e3 * np.percentile(latencies, [50, 95, 99])).tolist()
        return Stats(*counts, fill, median, p95, p99, counts[0] / seconds if seconds else None)
