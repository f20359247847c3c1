"""Tasks whose candidates do what their names say, for testing the runner."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from jaxops.cli.check.runner import Outcome


@dataclass(frozen=True)
class FakeTask:
    """Each call writes a line to `diary` when it starts, and another when it ends."""

    key: tuple[str, str]
    names: tuple[str, ...]
    diary: Path
    is_timed: bool = True

    def candidates(self):
        return {name: "no such card" if name == "declines" else None for name in self.names}

    def compile(self, name):
        self._note(f"compile {name}")
        if name == "raises":
            raise NotImplementedError("no lowering rule")

    def check(self, name):
        self._note(f"check {name}")
        print("a library's chatter")
        if name == "crashes":
            print("illegal | address", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "hangs":
            time.sleep(600)
        return Outcome("WRONG" if name == "is wrong" else "ok", figures={"pid": os.getpid()})

    def time(self, names):
        self._note("start timing")
        time.sleep(0.1)
        self._note("stop timing")
        return Outcome("ok", figures={"seconds": {"xla": 4e-6} | dict.fromkeys(names, 2e-6)})

    def _note(self, event):
        with self.diary.open("a") as file:
            file.write(f"{self.key[0]}: {event}\n")
