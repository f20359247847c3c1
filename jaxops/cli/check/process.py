"""Calling methods in another process, so that a crash or a hang there is only an exception here."""

import contextlib
import functools
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from typing import Any

# The child takes this process's `sys.path`, so it finds the same jaxops whether that is installed,
# in the working directory or put there by a script. Libraries print to standard output, so the
# replies get a copy of it before any is imported, and the original goes to standard error.
_START = """
import os, pickle, sys
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
from jaxops.cli.check.process import serve
serve(sys.stdin.buffer, replies)
"""
# By default each worker would take most of the card's memory, and a thread for every core.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OPENBLAS_NUM_THREADS": "1"}
_SECONDS_TO_EXIT = 10
_LOG_BYTES = 16_384


class WorkerError(Exception):
    """A call that gave no answer.

    Attributes:
        status: "FAILED" for an exception, "CRASHED" for a dead process, or "TIMEOUT".
        log: the end of what the process printed.
    """

    def __init__(self, status: str, message: str, log: str) -> None:
        super().__init__(message)
        self.status, self.log = status, log


class Worker:
    """A process that starts at the first call, and again after any call that fails.

    An exception ends it too, because after a CUDA fault every later launch would fail.
    """

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._environment = os.environ | _SHARING | (environment or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._log: Any = None

    def call(self, target: Any, method: str, *arguments: Any, timeout: float) -> Any:
        """`target.method(*arguments)`. The worker keeps one target for each `target.key`."""
        request = pickle.dumps((target, method, arguments))
        process = self._process or self._start()
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_exchange, args=(process, request, replies), daemon=True).start()
        try:
            status, value = replies.get(timeout=max(timeout, 0))
        except queue.Empty:
            status, value = "TIMEOUT", f"no answer in {timeout:.3g} s"
        if status == "ok":
            return value
        if status == "CRASHED":
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_EXIT)
            last_line = self.log().strip().rpartition("\n")[2]
            value = f"{_ending(process.returncode)}: {last_line}".removesuffix(": ")
        error = WorkerError(status, value, self.log())
        self.close()
        raise error

    def log(self) -> str:
        """The end of what the running process has printed."""
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - _LOG_BYTES, 0))
        return self._log.read().decode(errors="replace")

    def interrupt(self) -> None:
        """End the call that another thread is waiting for."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if (process := self._process) is None:
            return
        self._process = None
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A stuck driver can hold it.
            process.wait(_SECONDS_TO_EXIT)
            for pipe in filter(None, (process.stdin, process.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()
        self._log.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment,
        )
        assert self._process.stdin is not None
        pickle.dump([os.path.abspath(each) for each in sys.path], self._process.stdin)
        return self._process


def _exchange(process: Any, request: bytes, replies: "queue.SimpleQueue[Any]") -> None:
    try:
        process.stdin.write(request)
        process.stdin.flush()
        replies.put(pickle.load(process.stdout))
    except (OSError, EOFError, ValueError, pickle.UnpicklingError):
        replies.put(("CRASHED", None))


def _ending(code: int | None) -> str:
    if code is None:
        return "closed its output"
    return f"{signal.strsignal(-code)}" if code < 0 else f"exit status {code}"


def serve(requests: Any, replies: Any) -> None:
    """The worker's side. Targets are kept, so that what one call compiled serves the next."""
    targets: dict[Any, Any] = {}
    for target, method, arguments in iter(functools.partial(_next, requests), None):
        try:
            reply = "ok", getattr(targets.setdefault(target.key, target), method)(*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = "FAILED", f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()


def _next(requests: Any) -> Any:
    """The next request, or None once the parent has gone."""
    return pickle.load(requests) if requests.peek(1) else None
