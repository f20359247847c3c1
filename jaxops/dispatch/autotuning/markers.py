"""Files that say which candidate autotuning is working on.

A kernel that hangs or crashes takes its process with it, and cannot report that. So a marker is
written before each step and removed after it, and one that is left behind tells later processes to
skip that candidate. A live process keeps touching its marker, to set it apart from a dead one's.
"""

import contextlib
import hashlib
import logging
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Step = Literal["compiling", "launched"]

_logger = logging.getLogger("jaxops")

_HEARTBEAT_SECONDS = 0.5
_ABANDONED_SECONDS = 10.0  # A marker that has not been touched for so long is a dead process's.
# How many abandoned markers rule a candidate out. Compiling takes long enough that a process is
# often killed during it through no fault of the kernel's.
_STRIKES: dict[Step, int] = {"launched": 1, "compiling": 2}


class Marker:
    """One marker, touched until it is removed or left behind, but not while `has_hung()`."""

    def __init__(self, path: Path, candidate: str, has_hung: Callable[[], bool]) -> None:
        self._path, self._has_hung, self._ended = path, has_hung, threading.Event()
        with contextlib.suppress(OSError):  # A folder that cannot be written only means no marker.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(candidate + "\n")
        self._heart = threading.Thread(target=self._beat, name="jaxops-marker", daemon=True)
        self._heart.start()

    def _beat(self) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            if not self._has_hung():
                with contextlib.suppress(OSError):
                    self._path.touch()

    def leave_behind(self) -> None:
        self._ended.set()
        self._heart.join()

    def remove(self) -> None:
        self.leave_behind()
        with contextlib.suppress(OSError):
            self._path.unlink()


@dataclass(frozen=True)
class Markers:
    """The markers of one trial, beside `trial_file`. Each has a file of its own."""

    trial_file: Path

    def place(self, candidate: str, step: Step, has_hung: Callable[[], bool] = bool) -> Marker:
        name = f"{self._prefix(candidate)}-{uuid.uuid4().hex}.{step}"
        return Marker(self.trial_file.with_name(name), candidate, has_hung)

    def why_skipped(self, candidate: str) -> str | None:
        """Why `candidate` must not be tried, if earlier attempts never ended. Warns of it too."""
        for step, strikes in _STRIKES.items():
            paths: list[Path] = []
            with contextlib.suppress(OSError):
                paths = list(self.trial_file.parent.glob(f"{self._prefix(candidate)}-*.{step}"))
            if len(paths) >= strikes and len(dead := list(filter(_is_abandoned, paths))) >= strikes:
                files = " and ".join(map(str, dead))
                why = f"hung or crashed in earlier autotuning (delete {files} to try it again)"
                _logger.warning("jaxops skips the kernel %s, which %s.", candidate, why)
                return why
        return None

    def _prefix(self, candidate: str) -> str:
        return f"{self.trial_file.stem}-{hashlib.sha256(candidate.encode()).hexdigest()[:8]}"


def _is_abandoned(path: Path) -> bool:
    """Waits for a fresh marker to be touched or removed, until it is old enough to be abandoned."""
    try:
        touched = path.stat().st_mtime
        deadline = time.monotonic() + _ABANDONED_SECONDS - max(time.time() - touched, 0)
        while time.monotonic() < deadline:
            time.sleep(0.02)
            if path.stat().st_mtime != touched:
                return False
    except OSError:
        return False
    return True
