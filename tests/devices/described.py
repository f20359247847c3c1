"""Mock devices, with the fields that XLA's clients give them, and fresh Python processes."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax

from jaxops.devices import discovery, memory, nvidia

GIB = 2**30
_CLIENT = SimpleNamespace(process_index=lambda: 0)


def device(id, kind, stats=None, process=0, **attributes):
    def memory_stats():
        if process or isinstance(stats, str):
            raise jax.errors.JaxRuntimeError(stats if not process else "FAILED_PRECONDITION")
        return stats

    return SimpleNamespace(
        id=id,
        device_kind=kind,
        process_index=process,
        client=_CLIENT,
        local_hardware_id=None if process else id,
        memory_stats=memory_stats,
        **attributes,
    )


def allocator(in_use, limit, pool=None):
    """In GiB. With no `pool`, the limit is preallocated."""
    return {
        "bytes_in_use": in_use * GIB,
        "peak_bytes_in_use": (in_use + 1) * GIB,
        "bytes_limit": limit * GIB,
        "num_allocs": 7,
        "pool_bytes": (limit if pool is None else pool) * GIB,
    }


def h100(id, in_use=0, pool=None, process=0, capability="9.0"):
    return device(
        id,
        "NVIDIA H100",
        allocator(in_use, 60, pool),
        process,
        compute_capability=capability,
        core_count=132,
        device_memory_bytes_limit=80 * GIB,
    )


def machine(monkeypatch, cards=None, **platforms):
    """Make these the backends, beside a CPU with 100 GiB free. `cards` is the driver's view."""
    platforms = {"cpu": [device(0, "cpu")]} | platforms
    clients = {name: SimpleNamespace(devices=each.copy) for name, each in platforms.items()}
    monkeypatch.setattr(discovery, "backend", SimpleNamespace(backends=lambda: clients))
    monkeypatch.setattr(memory, "host_memory", lambda: (128 * GIB, 100 * GIB))
    monkeypatch.setattr(nvidia, "card", lambda ordinal: (cards or {}).get(ordinal, nvidia.Card()))


def start_python(*arguments, **environment):
    """A fresh process on the CPU alone, with none of this one's JAX settings and no proxy."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("JAX_", "XLA_")) and "proxy" not in name.lower()
    }
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=inherited | {"JAX_PLATFORMS": "cpu"} | environment,
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out
