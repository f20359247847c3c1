"""One-dimensional `.npy` files that grow at the end."""

import os
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

# NumPy pads a header so that the first axis can grow without moving the data.
HEADER_BYTES = 128


def check_size(path: Path, dtype: np.dtype, length: int, *, may_be_longer: bool = False) -> None:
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
    """Goes on after the first `length` items of a file; whatever follows them is dropped."""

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
