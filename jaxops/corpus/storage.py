"""The stored format: a corpus's folders, manifests and `.npy` files. See docs/corpus.md.

A corpus has one part for each process that wrote it. A part is a folder with a manifest and shards,
and a shard is a file of ids, one of document boundaries and, for conversations, one of masks.
"""

import dataclasses
import io
import json
import os
import re
import reprlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy

from jaxops.text.load.reading import Json, one_line

FORMAT = "jaxops-corpus"
VERSIONS = 1, 2  # Only a part with masks is of version 2, so that older releases read the others.
MANIFEST = "manifest.json"
SKIPPED = "skipped.jsonl"
SPLITS_DTYPE = np.dtype("<i8")
HEADER_BYTES = 128  # NumPy pads a header so that the first axis can grow without moving the data.

_CHECKSUM_BLOCK_BYTES = 1 << 24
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


def shard_file(part: Path, index: int, kind: str) -> Path:
    """The file of a shard's "ids", "splits" or "mask"."""
    return part / f"{index:05}.{kind}.npy"


class StoredArray(NamedTuple):
    """One file of a shard, as the manifest describes it."""

    path: Path
    dtype: np.dtype
    length: int
    checksum: int | None


@dataclasses.dataclass
class Manifest:
    """What a part was made from, and how much of it is safely on disk.

    A pickled `Corpus` holds a hash of this class's `repr`, so what that shows must not change.
    """

    tokenizer: dict[str, Json]
    dtype: str
    settings: dict[str, Json]
    inputs: list[dict[str, Json]]
    shards: list[dict[str, int]] = dataclasses.field(default_factory=list)
    skipped: int = 0
    # Where an unfinished run resumes. None once it is complete.
    resume: dict[str, int] | None = None
    # For each shard, the CRC-32 of each array, or None if a release without checksums began it. A
    # CRC continues from its last value, so a resumed run need not read, or trust, what is there.
    # Such a release drops this field when it resumes, and so leaves no stale checksum.
    checksums: list[dict[str, int] | None] = dataclasses.field(default_factory=list, repr=False)

    @property
    def has_masks(self) -> bool:
        return "chat_template" in self.settings

    @property
    def version(self) -> int:
        return 2 if self.has_masks else 1

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("ids", "splits", "mask") if self.has_masks else ("ids", "splits")

    def arrays(self, part: Path, index: int) -> dict[str, StoredArray]:
        """The files of a shard, by kind."""
        shard, checksums = self.shards[index], self.checksums[index] or {}
        layouts = {
            "ids": (self.ids_dtype, shard["tokens"]),
            "splits": (SPLITS_DTYPE, shard["documents"] + 1),
            "mask": (np.dtype(bool), shard["tokens"]),
        }
        return {
            kind: StoredArray(shard_file(part, index, kind), *layouts[kind], checksums.get(kind))
            for kind in self.kinds
        }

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
        if stored.get("version") not in VERSIONS:
            raise ValueError(
                f"{path} has format version {reprlib.repr(stored.get('version'))}, but this "
                f"jaxops reads versions up to {VERSIONS[-1]}. Upgrade jaxops."
            )
        fields = {field.name: stored.get(field.name) for field in dataclasses.fields(cls)}
        manifest = cls(**fields)  # type: ignore[arg-type]
        for name, schema in (_SCHEMA if manifest.resume is None else _UNFINISHED_SCHEMA).items():
            if not _matches(fields[name], schema):
                raise ValueError(f"{path} is damaged: a field is missing or wrong, in {name!r}")
        if stored["version"] != manifest.version:
            raise ValueError(f"{path} is damaged: 'version' and 'settings' disagree")
        if not _matches(manifest.settings.get("begin_id"), int | None):
            raise ValueError(f"{path} is damaged: a field is missing or wrong, in 'settings'")
        if "checksums" not in stored:
            manifest.checksums = [None] * len(manifest.shards)
        elif not manifest._has_valid_checksums():
            raise ValueError(f"{path} is damaged: 'checksums' and 'shards' disagree")
        if stored.get("complete") is not (manifest.resume is None):
            raise ValueError(f"{path} is damaged: 'complete' and 'resume' disagree")
        if manifest.dtype != dtype_for(manifest.tokenizer["vocab_size"]):
            raise ValueError(f"{path} is damaged: 'dtype' and 'vocab_size' disagree")
        if manifest.resume is not None and manifest.resume["file"] >= len(manifest.inputs):
            raise ValueError(f"{path} is damaged: 'resume' is past the last of 'inputs'")
        return manifest

    def _has_valid_checksums(self) -> bool:
        schema = dict.fromkeys(self.kinds, int)
        return (
            isinstance(self.checksums, list)
            and len(self.checksums) == len(self.shards)
            and all(each is None or _matches(each, schema) for each in self.checksums)
        )

    def save(self, part: Path) -> None:
        """Replace the manifest atomically, so that a kill leaves either the old one or the new."""
        head = {"format": FORMAT, "version": self.version, "complete": self.resume is None}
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
        if self.has_masks != other.has_masks:
            yield f"--chat is {'given' if other.has_masks else 'left out'}"
        if self.settings.get("chat_template") != other.settings.get("chat_template"):
            yield "the chat template is different"
        for name in self.settings | other.settings:  # Some are stored only when they are given.
            if (value := self.settings.get(name)) != (changed := other.settings.get(name)):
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
    for index in range(len(manifest.shards)):
        is_open = manifest.resume is not None and index == len(manifest.shards) - 1
        for array in manifest.arrays(part, index).values():
            _check_size(array, may_be_longer=is_open)
    unlisted = shard_file(part, len(manifest.shards), "ids")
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


def _check_size(array: StoredArray, *, may_be_longer: bool = False) -> None:
    path, expected = array.path, HEADER_BYTES + array.length * array.dtype.itemsize
    if not path.is_file():
        raise ValueError(f"{path} is missing, though the manifest lists it")
    size = path.stat().st_size
    if size < expected or (size > expected and not may_be_longer):
        raise ValueError(f"{path} is damaged: it has {size} bytes, but should have {expected}")


def map_array(array: StoredArray) -> np.ndarray:
    """A read-only view of the file, as a plain array: a memmap is slow to slice."""
    stop = HEADER_BYTES + array.length * array.dtype.itemsize
    mapped = np.memmap(array.path, np.uint8, "r").view(np.ndarray)
    return mapped[HEADER_BYTES:stop].view(array.dtype)


def check_boundaries(splits: StoredArray, tokens: int) -> None:
    values = map_array(splits)
    if values[0] != 0 or values[-1] != tokens or (values[1:] < values[:-1]).any():
        raise ValueError(f"{splits.path} is damaged: its boundaries do not rise from 0 to {tokens}")


def check_content(array: StoredArray, below: int | None = None) -> None:
    """Read a whole file. Check its header, its checksum if it has one, and any bound on values."""
    _check_size(array)
    checksum, highest = 0, 0
    with array.path.open("rb") as file:
        if file.read(HEADER_BYTES) != _header(array.dtype, array.length):
            raise ValueError(f"{array.path} is damaged: its header is not that of its array")
        while block := file.read(_CHECKSUM_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
            highest = max(highest, int(np.frombuffer(block, array.dtype).max()))
    if array.checksum not in (None, checksum):
        raise ValueError(f"{array.path} is damaged: its checksum is not the one in the manifest")
    if below is not None and highest >= below:
        raise ValueError(f"{array.path} is damaged: it has id {highest} in a vocabulary of {below}")


def _header(dtype: np.dtype, length: int) -> bytes:
    fields = {"descr": dtype.str, "fortran_order": False, "shape": (length,)}
    npy.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()


class GrowingArray:
    """Appends after the first `length` items of a file, and drops any that follow them."""

    def __init__(self, array: StoredArray) -> None:
        path, self._dtype, self._length, self.checksum = array
        path.touch()
        os.truncate(path, HEADER_BYTES + self._length * self._dtype.itemsize)
        self._file = path.open("r+b")
        self._file.seek(0, os.SEEK_END)

    def append(self, values: np.ndarray) -> None:
        data = values.astype(self._dtype).data
        self._file.write(data)
        self._length += len(values)
        if self.checksum is not None:
            self.checksum = zlib.crc32(data, self.checksum)

    def sync(self) -> None:
        self._file.seek(0)
        self._file.write(_header(self._dtype, self._length))
        self._file.seek(0, os.SEEK_END)
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
