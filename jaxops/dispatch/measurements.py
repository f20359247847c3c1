"""Trials, remembered in memory and on disk so that each runs once.

A trial is one small JSON file, named by a hash of its key and replaced atomically. Writers then
need no lock, and whatever cannot be read or written only costs a trial.
"""

import contextlib
import hashlib
import json
import math
import os
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib

from jaxops.dispatch.call import Call, describe_types
from jaxops.dispatch.trial import Candidate, Trial, run_trial

_FORMAT = 1
_LARGEST_FILE = 1 << 24  # Bytes. A trial takes a few thousand.
_DEFAULT_BUDGET_SECONDS = 30.0  # Enough to compile several Mosaic kernels.

_remembered: dict[Path, Trial] = {}
_one_at_a_time = threading.Lock()  # Trials that overlap would spoil each other's timings.


def find(
    call: Call,
    types: Sequence[jax.ShapeDtypeStruct],
    device: Any,
    candidates: Sequence[Candidate],
    *,
    measure: bool,
    in_full: bool,
) -> Trial | None:
    """The trial of this call. If there is none and `measure` is true, run it now.

    `in_full` lifts the time limit, and runs again a trial that was cut short.
    """
    key = {
        "format": _FORMAT,
        "device": device.device_kind,
        "platform": device.client.platform_version,
        "jax": f"{jax.__version__} {jaxlib.__version__}",
        "call": f"{call.op.name} {call!r}",
        "operands": describe_types(call.names, types),
        "candidates": [f"{each} version {each.kernel.version}" for each in candidates],
    }
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    path = _folder() / f"{call.op.name}-{digest}.json"

    with _one_at_a_time:
        trial = _remembered.get(path) or _read(path, key)
        unfinished = trial is None or (in_full and not (trial.complete and trial.repeatable))
        if measure and unfinished:
            budget = math.inf if in_full else _budget_seconds()
            trial = run_trial(call, types, device, candidates, budget)
            if trial.repeatable:
                _write(path, key, trial)
        if trial is not None:
            _remembered[path] = trial
        return trial


def snapshot() -> dict[Path, Trial]:
    """Every trial that this process knows of."""
    return dict(_remembered)


def trials_enabled() -> bool:
    value = os.environ.get("JAXOPS_TRIALS", "").strip().lower()
    if value not in ("", "1", "true", "on", "yes", "0", "false", "off", "no"):
        raise ValueError(f"JAXOPS_TRIALS is {value!r}, but must be 1 (run trials) or 0 (do not).")
    return value in ("", "1", "true", "on", "yes")


def _budget_seconds() -> float:
    value = os.environ.get("JAXOPS_TRIAL_SECONDS") or _DEFAULT_BUDGET_SECONDS
    with contextlib.suppress(ValueError):
        if float(value) > 0:
            return float(value)
    raise ValueError(f"JAXOPS_TRIAL_SECONDS is {value!r}, but must be a positive number.")


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    # Unlike Path's, this `expanduser` does not raise for a user who has no home.
    return Path(os.path.expanduser(os.environ.get("JAXOPS_CACHE_DIR") or f"{caches}/jaxops"))


def _read(path: Path, key: dict[str, Any]) -> Trial | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        with path.open("rb") as file:
            stored = json.loads(file.read(_LARGEST_FILE))
        trial = Trial(stored["seconds"], stored["rejections"], stored["complete"])
        if stored["key"] == key and _is_sound(trial):
            trial.summary().encode()  # It will be printed, which a lone surrogate cannot be.
            return trial
    return None


def _is_sound(trial: Trial) -> bool:
    return (
        (type(trial.seconds), type(trial.rejections), type(trial.complete)) == (dict, dict, bool)
        and all(type(each) is float and 0 < each < math.inf for each in trial.seconds.values())
        and all(type(each) is str for each in trial.rejections.values())
        and (not trial.seconds or "xla" in trial.seconds)
    )


def _write(path: Path, key: dict[str, Any], trial: Trial) -> None:
    stored = {
        "key": key,
        "seconds": trial.seconds,
        "rejections": trial.rejections,
        "complete": trial.complete,
    }
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_text(json.dumps(stored, indent=1))
            draft.replace(path)
