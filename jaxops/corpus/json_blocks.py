"""A faster way through flawless stretches of JSONL, where pyarrow is installed."""

import importlib.util

import numpy as np

_NEWLINE = ord("\n")


def is_available() -> bool:
    return importlib.util.find_spec("pyarrow") is not None


def documents_in(block: bytes, field: str) -> list[bytes] | None:
    """The `field` of each line, as UTF-8. None if anything is unusual, for `json` to judge.

    Arrow is several times as fast as `json`, and lets other threads run. But it knows no lines.
    """
    arrow, json = map(importlib.import_module, ("pyarrow", "pyarrow.json"))

    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n")
    if b"\r" in block or b"\0" in block or not block.endswith(b"\n"):
        return None
    # No object can span two such lines, so as many rows as lines means one object a line.
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == _NEWLINE)
    starts = np.append(0, ends[:-1] + 1)
    if (data[starts] != ord("{")).any() or (data[ends - 1] != ord("}")).any():
        return None
    try:
        arrow.array([block], arrow.binary()).cast(arrow.string())  # Checks that it is UTF-8.
        column = json.read_json(
            arrow.BufferReader(block),
            json.ReadOptions(use_threads=False, block_size=len(block)),
            json.ParseOptions(
                arrow.schema({field: arrow.string()}), unexpected_field_behavior="ignore"
            ),
        ).column(0)
        column.validate(full=True)  # An escape may be half of a character.
    except (arrow.ArrowException, UnicodeError):
        return None
    if len(column) != len(ends) or column.null_count:
        return None
    return column.cast(arrow.binary()).to_pylist()
