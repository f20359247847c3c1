"""The user's cache folder, and a store in it for what is slow to build: tables and programs.

Entries are pickles and machine code, so reading one runs it. They are read only from a folder that
nobody but the user can write. An entry is one file, replaced atomically, with a checksum that also
covers its key. Writers then need no lock, and whatever goes wrong only costs the time to build it.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import re
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import jax
import jaxlib
import numpy as np

T = TypeVar("T")

MAX_BYTES = 1 << 29  # Of all entries together. GPT-2's tables and programs take about 10 MB.
_MAX_ENTRIES = 2000  # Every write lists them, which must stay quick.
_FILE_NAME = re.compile(r"[a-z]+-[0-9a-f]{64}(\.[0-9a-f]+)?")  # With a suffix while it is written.
_CHECKSUM_BYTES = 4
_PACKAGE = Path(__file__).parent
_IMPORTED_AT = time.time()


def cache_folder() -> Path:
    """The folder for all that jaxops keeps between runs. It may not exist."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    # Unlike Path's, this `expanduser` does not raise for a user who has no home.
    return Path(os.path.expanduser(os.environ.get("JAXOPS_CACHE_DIR") or f"{caches}/jaxops"))


def is_switched_on(variable: str, action: str) -> bool:
    """An environment variable that is on unless it is set to 0. `action` is what 1 means."""
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("", "1", "true", "on", "yes", "0", "false", "off", "no"):
        raise ValueError(f"{variable} is {value!r}, but must be 1 ({action}) or 0 (do not).")
    return value in ("", "1", "true", "on", "yes")


def is_enabled() -> bool:
    """Whether to use the store. Without POSIX's owners and modes, no folder could be trusted."""
    is_wanted = is_switched_on("JAXOPS_TOKENIZER_CACHE", "keep tables and programs on disk")
    return is_wanted and os.name == "posix" and _code_digest() is not None


def entry_name(kind: str, *key: object) -> str:
    """The name of the entry for a picklable `key`, under this jaxops, Python, NumPy and JAX."""
    versions = sys.version, sys.byteorder, np.__version__, jax.__version__, jaxlib.__version__
    pickler = pickle.Pickler(pickled := io.BytesIO())
    pickler.fast = True  # Otherwise the bytes depend on which equal objects are the same object.
    pickler.dump((_code_digest(), versions, key))
    return f"{kind}-{hashlib.sha256(pickled.getvalue()).hexdigest()}"


def read(name: str, restore: Callable[..., T]) -> T | None:
    """`restore(*values)` for the values that were written, or None if that fails in any way."""
    with contextlib.suppress(Exception), _open_store() as store:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(name, "rb", opener=lambda *_: os.open(name, flags, dir_fd=store)) as file:
            status = os.fstat(file.fileno())
            if not _is_private(status) or status.st_size > MAX_BYTES:
                return None
            checksum, pickled = file.read(_CHECKSUM_BYTES), file.read(status.st_size)
            if checksum != _checksum(name, pickled):
                return None
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # What was used last is removed last.
        return restore(*pickle.loads(pickled))
    return None


def write(name: str, values: Callable[[], tuple[object, ...]]) -> None:
    """Store `values()` if that can be done, and remove the oldest entries to make room."""
    with contextlib.suppress(Exception), _open_store(create=True) as store:
        pickled = pickle.dumps(values(), pickle.HIGHEST_PROTOCOL)
        if len(pickled) > MAX_BYTES // 2:
            return
        draft = f"{name}.{os.urandom(8).hex()}"
        try:
            with open(
                draft, "xb", opener=functools.partial(os.open, mode=0o600, dir_fd=store)
            ) as f:
                f.write(_checksum(name, pickled))
                f.write(pickled)
            os.replace(draft, name, src_dir_fd=store, dst_dir_fd=store)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=store)
        _remove_oldest(store)


@contextlib.contextmanager
def _open_store(create: bool = False) -> Iterator[int]:
    """A descriptor of the store's folder, so that it cannot be swapped after it was checked."""
    # Users may share a cache folder for its autotuning results, so each has a store of their own.
    path = cache_folder() / f"tokenizers-{os.geteuid()}"
    if path.parts[0].startswith("~"):
        raise FileNotFoundError("the user has no home")
    if create:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    store = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(os.fstat(store)):
            raise PermissionError(f"others can write to {path}")
        yield store
    finally:
        os.close(store)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(name: str, pickled: bytes) -> bytes:
    return zlib.crc32(pickled, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)


def _remove_oldest(store: int) -> None:
    """Drafts count too, since a writer that was killed leaves one behind."""
    files = []
    for name in filter(_FILE_NAME.fullmatch, os.listdir(store)):
        with contextlib.suppress(FileNotFoundError):  # Another process is doing the same.
            status = os.lstat(name, dir_fd=store)
            files.append((status.st_mtime_ns, status.st_size, name))
    total = 0
    for count, (_, size, name) in enumerate(sorted(files, reverse=True), start=1):
        total += size
        if total > MAX_BYTES or count > _MAX_ENTRIES:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=store)


@functools.cache
def _code_digest() -> str | None:
    """A hash of jaxops' source and data, or None if the files may not be the code that is running.

    The version would not do: it stays the same between commits, and while someone edits.
    """
    digest, paths = hashlib.sha256(), sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.json")])
    try:
        for path in paths:
            content = path.read_bytes()
            if _IMPORTED_AT < path.stat().st_ctime <= time.time():
                return None
            digest.update(f"{path.relative_to(_PACKAGE)} {len(content)} ".encode() + content)
    except OSError:
        return None
    return digest.hexdigest() if Path(__file__) in paths else None  # Not so in a zip file.
