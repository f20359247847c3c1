"""`run_batched` over a memory-mapped file: its time against a hand-written loop, and its memory."""

import functools
import mmap
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import time_interleaved
from jaxops import devices

BUDGET = 64 << 20
FEATURES = 256
UNBOUNDED_ROWS = 16384  # For a loop with no budget, which ends with the whole file resident.
_WEIGHT = np.random.default_rng(1).standard_normal((FEATURES, 64), np.float32) / FEATURES
_SQUARE = np.random.default_rng(2).standard_normal((FEATURES, FEATURES), np.float32) / FEATURES**0.5


def _norms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x, 1))


def _layer(x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ _WEIGHT).sum(1)


def _mlp(x: jax.Array) -> jax.Array:
    return jnp.tanh(jnp.tanh(x @ _SQUARE) @ _SQUARE)


# The last two have results as large as their input, so they go to a file.
WORKLOADS = {
    "row norms": _norms,
    "dense layer": _layer,
    "tanh, file to file": jnp.tanh,
    "MLP, file to file": _mlp,
}


def run(budget: int = BUDGET, rounds: int = 5) -> list[dict[str, object]]:
    """The file is ten times `budget`, and is in the file cache, where overhead shows the most."""
    with tempfile.TemporaryDirectory() as folder:
        write_input(Path(folder), 10 * budget)
        return [_row(Path(folder), name, budget, rounds) for name in WORKLOADS]


def write_input(folder: Path, size: int) -> None:
    shape = (size // (4 * FEATURES) + 1, FEATURES)  # One more, so that the last chunk is ragged.
    x = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, shape)
    np.random.default_rng(0).random(dtype=np.float32, out=x)
    np.lib.format.open_memmap(folder / "y.npy", "w+", np.float32, shape)


def _files(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Mapped again for each run, so that no run starts with pages already mapped."""
    out = np.load(folder / "y.npy", mmap_mode="r+") if name.endswith("to file") else None
    return np.load(folder / "x.npy", mmap_mode="r"), out


def _ours(folder: Path, name: str, budget: int, rows: int | None = None) -> np.ndarray:
    x, out = _files(folder, name)
    out = None if out is None else out[:rows]
    return devices.run_batched(WORKLOADS[name], x[:rows], memory_budget=budget, out=out)


def _chunk_rows(folder: Path, name: str, budget: int) -> int:
    """The size that `run_batched` chooses, which is the last that it traces."""
    sizes = []

    def recording(x: jax.Array) -> jax.Array:
        sizes.append(len(x))
        return WORKLOADS[name](x)

    x, out = _files(folder, name)
    devices.run_batched(recording, x, memory_budget=budget, out=out)
    return sizes[-1]


def _by_hand(
    folder: Path, name: str, jitted: Callable[..., jax.Array], size: int, release: bool
) -> np.ndarray:
    x, out = _files(folder, name)
    mapped = [each for each in (x, out) if release and each is not None]
    out = np.empty(len(x), np.float32) if out is None else out
    for start in range(0, len(x), size):
        out[start : start + size] = jitted(x[start : start + size])
        for each in mapped:
            row = each.strides[0]
            each.base.madvise(mmap.MADV_DONTNEED, start * row, size * row)  # type: ignore[union-attr]
    return out


def _row(folder: Path, name: str, budget: int, rounds: int) -> dict[str, object]:
    """The hand-written loop takes the same chunks, and releases their pages to stay in budget."""
    loop = functools.partial(_by_hand, folder, name, jax.jit(WORKLOADS[name]))
    size = _chunk_rows(folder, name, budget)
    baselines = {
        "by hand": functools.partial(loop, size, release=hasattr(mmap, "MADV_DONTNEED")),
        "unbounded": functools.partial(loop, UNBOUNDED_ROWS, release=False),
    }
    expected = np.array(baselines["unbounded"]()[::97])
    if (out := _files(folder, name)[1]) is not None:
        out[::97] = 0
    np.testing.assert_allclose(_ours(folder, name, budget)[::97], expected, rtol=1e-4, atol=1e-5)

    ours = functools.partial(_ours, folder, name, budget)
    seconds = time_interleaved(baselines | {"ours": ours}, rounds)
    growth = peak_growth(folder, name, budget)
    return {
        "function": name,
        "file MiB": (folder / "x.npy").stat().st_size >> 20,
        "budget MiB": budget >> 20,
        "peak growth MiB": growth and growth / 2**20,
        "chunk rows": size,
        "by hand ms": seconds["by hand"] * 1e3,
        "run_batched ms": seconds["ours"] * 1e3,
        "added": f"{seconds['ours'] / seconds['by hand'] - 1:+.0%}",
        "by hand, no budget ms": seconds["unbounded"] * 1e3,
    }


def peak_growth(folder: Path, name: str, budget: int) -> int | None:
    """How far resident memory rises during the run, mapped pages included. Linux only."""
    if not Path("/proc/self/status").exists():
        return None
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_growth_here, folder, name, budget).result()


def _peak_growth_here(folder: Path, name: str, budget: int) -> int:
    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    _ours(folder, name, budget, rows=2)  # Loads the compiler, which is no part of the budget.
    before = resident("VmRSS")
    _ours(folder, name, budget)
    return resident("VmHWM") - before
