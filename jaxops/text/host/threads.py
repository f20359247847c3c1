"""The threads that the host's work runs on, and the memory that they write results to."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import DTypeLike

_HUGE_PAGE = 1 << 21


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Cached, since starting a thread takes as long as a small call. A fork gets a new pool."""
    return ThreadPoolExecutor(max(core_count(), 2), "jaxops.text")


def run_in_threads(tasks: Sequence[Callable[[], object]]) -> None:
    """Run tasks in parallel. This thread runs the first, then any that the pool has not begun."""
    first, *others = tasks
    if not others:
        first()
        return
    try:
        futures = [_pool(os.getpid()).submit(task) for task in others]
    except RuntimeError:  # The interpreter is shutting down, and starts no more work.
        for task in tasks:
            task()
        return
    try:
        first()
        for task, future in zip(others, futures, strict=True):
            if future.cancel():
                task()
            else:
                future.result()
    finally:
        wait([future for future in futures if not future.cancel()])


def empty_on_huge_pages(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`np.empty`, aligned to huge pages if it is large: page faults then take a tenth as long."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE // 2:  # Over half of the page would be wasted.
        return np.empty(shape, dtype)
    # NumPy asks for huge pages from 4 MiB on, and gets them wherever a whole one fits.
    memory = np.empty(size + -size % _HUGE_PAGE + _HUGE_PAGE, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    return memory[start : start + size].view(dtype).reshape(shape)
