"""Spreading the host's work over its cores."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Kept, since starting a thread takes as long as a small call. A forked process has its own."""
    return ThreadPoolExecutor(max(core_count(), 2), "jaxops.text")


def side_by_side(tasks: Sequence[Callable[[], object]]) -> None:
    """Run every task, the first in this thread, and also those that no other has got to by then."""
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
