"""An error in place of a hang, in a process that was forked after JAX had started.

A fork copies JAX's backend but not its threads, so the child waits for ever for the first thing
that it compiles. A fork from before the backend started is fine: the child starts its own.
"""

import os
import threading

from jaxops import _jax_compat

_started_before_last_fork = False


def check_backend(function: str) -> None:
    """Raise if JAX cannot run in this process. Call it before anything compiles or computes."""
    if _has_dead_backend:
        raise RuntimeError(
            f"{function}: this process was forked after JAX had started, and JAX would hang in it. "
            'Start workers with "spawn", as in multiprocessing.get_context("spawn") or '
            'DataLoader(multiprocessing_context="spawn"), or fork them before anything uses JAX. '
            "Loading a tokenizer does not use it."
        )


def _before_fork() -> None:
    """Ask in the parent: the answer needs a lock, which in the child nobody might release."""
    global _started_before_last_fork
    _started_before_last_fork = _jax_compat.backends_have_started()


def _after_fork_in_child() -> None:
    global _has_dead_backend
    _has_dead_backend = _started_before_last_fork


def _was_forked_before_import() -> bool:
    """Whether there is a backend but no thread besides Python's. Only Linux lists the threads."""
    try:
        thread_count = len(os.listdir("/proc/self/task"))
    except OSError:
        return False
    return 0 < thread_count <= threading.active_count() and _jax_compat.backends_have_started()


_has_dead_backend = _was_forked_before_import()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
