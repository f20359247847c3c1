"""Files that say which kernel a trial is launching.

A kernel that hangs or crashes takes its process with it, and cannot report that. So a marker is
written before each launch and removed after it, and one that is left behind tells later processes
to skip that kernel.
"""

import contextlib
import hashlib
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

# A younger marker may be that of another process on its way through the same trial.
_ABANDONED_SECONDS = 10.0


@dataclass(frozen=True)
class Markers:
    """The markers of one trial, beside `trial_file`. Each launch has a file of its own."""

    trial_file: Path

    def place(self, candidate: str) -> Path:
        """Mark a launch. A folder that cannot be written only means no marker."""
        path = self.trial_file.with_name(f"{self._prefix(candidate)}-{uuid.uuid4().hex}.launched")
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(candidate + "\n")
        return path

    @staticmethod
    def remove(path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink()

    def why_skipped(self, candidate: str) -> str | None:
        """Why `candidate` must not be launched, if a launch of it never ended."""
        for path in list(self.trial_file.parent.glob(f"{self._prefix(candidate)}-*.launched")):
            with contextlib.suppress(OSError):  # It was removed meanwhile.
                age = max(time.time() - path.stat().st_mtime, 0)
                deadline = time.monotonic() + _ABANDONED_SECONDS - age
                while path.exists() and time.monotonic() < deadline:
                    time.sleep(0.02)
                if path.exists():
                    return f"hung or crashed in earlier autotuning (delete {path} to try it again)"
        return None

    def _prefix(self, candidate: str) -> str:
        return f"{self.trial_file.stem}-{hashlib.sha256(candidate.encode()).hexdigest()[:8]}"
