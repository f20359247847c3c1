"""The file of a run's outcomes, a line of JSON for each, from which a later run goes on."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from jaxops.cli.check.runner import Outcome, Step

ROOT = Path(__file__).parents[2]
_PACKAGES = ("jaxops", "pallas_kernels", "benchmarks")


def digest_of(paths: Iterable[Path]) -> str:
    """Of the contents of these files, and of the files in these folders."""
    digest = hashlib.sha256()
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:12]


def code_digest() -> str:
    return digest_of(ROOT / package for package in _PACKAGES)


class Record:
    """A run's files. They are named by all that the results depend on, so no two runs mix.

    Attributes:
        path: of the outcomes. Its first line is `conditions`.
        table_path: of the tables for the docs.
    """

    def __init__(self, folder: Path, name: str, conditions: dict[str, str]) -> None:
        heading = json.dumps(conditions)
        digest = hashlib.sha256(heading.encode()).hexdigest()[:12]
        stem = "-".join([*re.findall("[a-z0-9]+", name.lower()), digest])
        self.path, self.table_path = folder / f"{stem}.jsonl", folder / f"{stem}.md"
        if not self.path.exists():
            self._append(heading)
        elif not self.path.read_bytes().endswith(b"\n"):  # A run died in the middle of a line.
            self._append("")

    def read(self) -> dict[Step, Outcome]:
        """Whatever cannot be read is left out, and so runs again."""
        outcomes = {}
        for line in self.path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                fields = json.loads(line)
                step = fields.pop("kernel"), fields.pop("case"), fields.pop("step")
                outcomes[step] = Outcome(**fields)
        return outcomes

    def add(self, step: Step, outcome: Outcome) -> None:
        names = dict(zip(("kernel", "case", "step"), step, strict=True))
        self._append(json.dumps(names | vars(outcome)))

    def write_table(self, markdown: str) -> None:
        draft = self.table_path.with_suffix(".tmp")
        draft.write_text(markdown, "utf-8")
        draft.replace(self.table_path)

    def _append(self, line: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
            file.flush()
            os.fsync(file.fileno())
