"""The stored format: a corpus's folders, manifests and `.npy` files. See docs/corpus.md.

A corpus has one part for each process that wrote it. A part is a folder with a manifest and shards,
and a shard is one file of ids and one of document boundaries.
"""

import dataclasses
import json
import os
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.lib import format as npy

from jaxops.text.load.reading import Json, one_line

FORMAT = "jaxops-corpus"
VERSION = 1
MANIFEST = "manifest.json"
SKIPPED = "skipped.jsonl"
SPLITS_DTYPE = np.dtype("<i8")
HEADER_BYTES = 128  # NumPy pads a header so that the first axis can grow without moving the data.

_LARGEST_COUNT = (1 << 63) - 1
_PART_NAME = re.compile(r"part-(\d{5,})-of-(\d{5,})", re.ASCII)


def part_folder(folder: Path, index: int, count: int) -> Path:
    return folder / f"part-{index:05}-of-{count:05}"


def find_parts(folder: Path) -> list[tuple[int, int]]:
    """The index and count of each part in `folder` that has a manifest, in order."""
    names = (_PART_NAME.fullmatch(path.parent.name) for path in folder.glob(f"*/{MANIFEST}"))
    parts = sorted((int(name[1]), int(name[2])) for name in names if name)
    for index, count in parts:
        if index >= count:
            path = part_folder(folder, index, count)
            raise ValueError(f"{path} is misnamed: a part's number is below the count of parts")
    return parts


def part_counts(folder: Path) -> set[int]:
    """Into how many parts the runs that have a manifest in `folder` were divided."""
    return {count for _, count in find_parts(folder)}


def dtype_for(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


def shard_files(part: Path, index: int) -> tuple[Path, Path]:
    """The files of a shard's ids and of its document boundaries."""
    return part / f"{index:05}.ids.npy", part / f"{index:05}.splits.npy"


@dataclasses.dataclass
class Manifest:
    """What a part was made from, and how much of it is safely on disk.

    A pickled `Corpus` holds a hash of this class's `repr`, so its name and fields must not change.
    """

    tokenizer: dict[str, Json]
    dtype: str
    settings: dict[str, Json]
    inputs: list[dict[str, Json]]
    shards: list[dict[str, int]] = dataclasses.field(default_factory=list)
    skipped: int = 0
    # Where an unfinished run resumes. None once it is complete.
    resume: dict[str, int] | None = None

    @property
    def ids_dtype(self) -> np.dtype:
        return np.dtype(self.dtype).newbyteorder("<")

    def total(self, what: Literal["documents", "tokens"]) -> int:
        return sum(shard[what] for shard in self.shards)

    @classmethod
    def load(cls, part: Path) -> "Manifest":
        path = part / MANIFEST
        try:
            stored = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: it is not JSON ({error})") from None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"{path} was not written by jaxops tokenize")
        if stored.get("version") != VERSION:
            raise ValueError(
                f"{path} has format version {reprlib.repr(stored.get('version'))}, but this "
                f"jaxops reads version {VERSION}. Upgrade jaxops."
            )
        fields = {field.name: stored.get(field.name) for field in dataclasses.fields(cls)}
        manifest = cls(**fields)  # type: ignore[arg-type]
        for name, schema in (_SCHEMA if manifest.resume is None else _UNFINISHED_SCHEMA).items():
            if not _matches(fields[name], schema):
                raise ValueError(f"{path} is damaged: a field is missing or wrong, in {name!r}")
        if stored.get("complete") is not (manifest.resume is None):
            raise ValueError(f"{path} is damaged: 'complete' and 'resume' disagree")
        if manifest.dtype != dtype_for(manifest.tokenizer["vocab_size"]):
            raise ValueError(f"{path} is damaged: 'dtype' and 'vocab_size' disagree")
        if manifest.resume is not None and manifest.resume["file"] >= len(manifest.inputs):
            raise ValueError(f"{path} is damaged: 'resume' is past the last of 'inputs'")
        return manifest

    def save(self, part: Path) -> None:
        """Replace the manifest atomically, so that a kill leaves either the old one or the new."""
        head = {"format": FORMAT, "version": VERSION, "complete": self.resume is None}
        draft = part / f"{MANIFEST}.tmp"
        with draft.open("wb") as file:
            file.write(json.dumps(head | vars(self), indent=1).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(part)  # The shards that it lists must be there first.
        draft.replace(part / MANIFEST)
        _sync_folder(part)

    def difference(self, other: "Manifest") -> str | None:
        """The first difference that could change the tokens, in words, or None."""
        return next(map(one_line, self._differences(other)), None)

    def _differences(self, other: "Manifest") -> Iterator[str]:
        if any(self.tokenizer[key] != other.tokenizer[key] for key in _SCHEMA["tokenizer"]):
            yield "the tokenizer is different"
        for name, value in self.settings.items():
            if value != (changed := other.settings.get(name)):
                yield f"{name} is {reprlib.repr(changed)}, not {reprlib.repr(value)}"
        if len(self.inputs) != len(other.inputs):
            yield f"there are {len(other.inputs)} input files, not {len(self.inputs)}"
        for number, (own, theirs) in enumerate(zip(self.inputs, other.inputs, strict=False), 1):
            if own["name"] != theirs["name"]:
                yield f"input file {number} is {theirs['name']}, not {own['name']}"
            both_read = own["sha256"] and theirs["sha256"]
            if own["bytes"] != theirs["bytes"] or (both_read and own["sha256"] != theirs["sha256"]):
                yield f"the content of {own['name']} is different"
            if both_read and own["format"] != theirs["format"]:
                yield f"{own['name']} is read as {theirs['format']}, not {own['format']}"


def check_shards(part: Path, manifest: Manifest) -> None:
    """Check the size of every listed file. The last shard of an unfinished part may be longer."""
    for index, shard in enumerate(manifest.shards):
        is_open = manifest.resume is not None and index == len(manifest.shards) - 1
        ids, splits = shard_files(part, index)
        _check_size(ids, manifest.ids_dtype, shard["tokens"], may_be_longer=is_open)
        _check_size(splits, SPLITS_DTYPE, shard["documents"] + 1, may_be_longer=is_open)
    unlisted = shard_files(part, len(manifest.shards))[0]
    if manifest.resume is None and unlisted.exists():
        raise ValueError(f"{part / MANIFEST} is damaged: it does not list {unlisted.name}")


_SCHEMA: dict[str, Json] = {
    "tokenizer": {"fingerprint": str, "vocab_size": int},
    "settings": {
        "field": str,
        "unit": str,
        "max_document_bytes": int,
        "separator_id": int | None,
        "split_special_tokens": bool,
        "shard_tokens": int,
    },
    "inputs": [{"name": str, "bytes": int, "format": str | None, "sha256": str | None}],
    "shards": [{"documents": int, "tokens": int}],
    "skipped": int,
}
_UNFINISHED_SCHEMA = _SCHEMA | {"resume": {"file": int, "records": int, "skipped_bytes": int}}


def _matches(value: Json, schema: Json) -> bool:
    if isinstance(schema, dict):
        return isinstance(value, dict) and all(
            key in value and _matches(value[key], inner) for key, inner in schema.items()
        )
    if isinstance(schema, list):
        return isinstance(value, list) and all(_matches(item, schema[0]) for item in value)
    if type(value) is int and not 0 <= value <= _LARGEST_COUNT:
        return False
    return isinstance(value, schema) and isinstance(value, bool) == (schema is bool)


def _sync_folder(folder: Path) -> None:
    """Flush the folder's list of files to disk."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


# The arrays: one-dimensional `.npy` files that grow at the end


def _check_size(path: Path, dtype: np.dtype, length: int, *, may_be_longer: bool = False) -> None:
    expected = HEADER_BYTES + length * dtype.itemsize
    if not path.is_file():
        raise ValueError(f"{path} is missing, though the manifest lists it")
    size = path.stat().st_size
    if size < expected or (size > expected and not may_be_longer):
        raise ValueError(f"{path} is damaged: it has {size} bytes, but should have {expected}")


def map_array(path: Path, dtype: np.dtype, length: int | None = None) -> np.ndarray:
    """A read-only view of the file, as a plain array: a memmap is slow to slice."""
    stop = None if length is None else HEADER_BYTES + length * dtype.itemsize
    return np.memmap(path, np.uint8, "r").view(np.ndarray)[HEADER_BYTES:stop].view(dtype)


def check_boundaries(path: Path, splits: np.ndarray, tokens: int) -> None:
    if splits[0] != 0 or splits[-1] != tokens or (splits[1:] < splits[:-1]).any():
        raise ValueError(f"{path} is damaged: its boundaries do not rise from 0 to {tokens}")


class GrowingArray:
    """Appends after the first `length` items of a file, and drops any that follow them."""

    def __init__(self, path: Path, dtype: np.dtype, length: int) -> None:
        self._dtype, self._length = dtype, length
        path.touch()
        os.truncate(path, HEADER_BYTES + length * dtype.itemsize)
        self._file = path.open("r+b")
        self._file.seek(0, os.SEEK_END)

    def append(self, values: np.ndarray) -> None:
        self._file.write(values.astype(self._dtype).data)
        self._length += len(values)

    def sync(self) -> None:
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._length,)}
        self._file.seek(0)
        npy.write_array_header_1_0(self._file, header)
        self._file.seek(0, os.SEEK_END)
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
