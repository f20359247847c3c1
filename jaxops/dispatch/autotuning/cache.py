"""The autotuning cache: trials, kept in memory and on disk so that each runs once.

A trial is one small JSON file, named by a hash of its key and replaced atomically. Writers then
need no lock, and whatever cannot be read or written only costs a trial. Only results that will
recur are stored, so the next process tries again what failed or was not reached in time.
"""

import contextlib
import hashlib
import json
import math
import os
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import jax
import jaxlib

from jaxops import _disk_cache, _fork
from jaxops.dispatch.autotuning.markers import Markers
from jaxops.dispatch.autotuning.trial import Candidate, Trial, run_trial
from jaxops.dispatch.call import Call, describe_types

_FORMAT = 2
_LARGEST_FILE = 1 << 24  # Bytes. A trial takes a few thousand.
_DEFAULT_BUDGET_SECONDS = 30.0  # Enough to compile several Mosaic kernels.

_remembered: dict[Path, Trial] = {}
_one_at_a_time = threading.Lock()  # Trials that overlap would spoil each other's timings.


@dataclass(frozen=True)
class Request:
    """What a trial is of: a call on one device's operands, and the candidates that support it."""

    call: Call
    types: tuple[jax.ShapeDtypeStruct, ...]
    device: jax.Device
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        """The same on every host of a job."""
        return f"{self.call.op.name} {self.call!r} {describe_types(self.call.names, self.types)}"

    @property
    def key(self) -> dict[str, object]:
        return {
            "format": _FORMAT,
            "device": self.device.device_kind,
            "platform": self.device.client.platform_version,
            "jax": f"{jax.__version__} {jaxlib.__version__}",
            "call": str(self),
            "candidates": [f"{each} version {each.kernel.versions}" for each in self.candidates],
        }

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(json.dumps(self.key).encode()).hexdigest()[:32]
        return _disk_cache.cache_folder() / f"{self.call.op.name}-{digest}.json"


def find(request: Request, *, measure: bool) -> Trial | None:
    """The trial of this request. If `measure` is true, a process runs once what is missing."""
    if measure:
        _fork.check_backend(request.call.op.name)
    path = request.path
    with _one_at_a_time:
        if path not in _remembered:
            stored = _read(path, request.key)
            if measure:
                _remembered[path] = _continued(request, stored or Trial(), _budget_seconds())
            elif stored is None or stored.untried(request.candidates):
                return stored
            else:
                _remembered[path] = stored
        return _remembered[path]


def complete(request: Request) -> Trial:
    """The trial of this request, after trying with no time limit whatever is not settled."""
    _fork.check_backend("tune")
    path = request.path
    with _one_at_a_time:
        so_far = _remembered.get(path) or _read(path, request.key) or Trial()
        _remembered[path] = _continued(request, so_far.settled(), math.inf)
        return _remembered[path]


def _continued(request: Request, so_far: Trial, budget_seconds: float) -> Trial:
    if not so_far.untried(request.candidates):
        return so_far
    call, types, device, path = request.call, request.types, request.device, request.path
    trial = run_trial(
        call, types, device, request.candidates, budget_seconds, Markers(path), so_far
    )
    if trial.settled() != so_far:
        _write(path, request.key, trial)
    return trial


def snapshot() -> dict[Path, Trial]:
    """Every trial that this process knows of."""
    return dict(_remembered)


def trials_enabled() -> bool:
    return _disk_cache.is_switched_on("JAXOPS_TRIALS", "autotune")


def _budget_seconds() -> float:
    value = os.environ.get("JAXOPS_TRIAL_SECONDS") or _DEFAULT_BUDGET_SECONDS
    with contextlib.suppress(ValueError):
        if float(value) > 0:
            return float(value)
    raise ValueError(f"JAXOPS_TRIAL_SECONDS is {value!r}, but must be a positive number.")


def _read(path: Path, key: dict[str, object]) -> Trial | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        with path.open("rb") as file:
            stored = json.loads(file.read(_LARGEST_FILE))
        trial = Trial(stored["seconds"], stored["rejections"])
        if stored["key"] == key and _is_valid(trial):
            trial.summary().encode()  # It will be printed, which a lone surrogate cannot be.
            return trial
    return None


def _is_valid(trial: Trial) -> bool:
    return (
        (type(trial.seconds), type(trial.rejections)) == (dict, dict)
        and all(type(each) is float and 0 < each < math.inf for each in trial.seconds.values())
        and all(type(each) is str for each in trial.rejections.values())
        and (not trial.seconds or "xla" in trial.seconds)
    )


def _write(path: Path, key: dict[str, object], trial: Trial) -> None:
    stored = {"key": key, "seconds": trial.seconds, "rejections": trial.rejections}
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_text(json.dumps(stored, indent=1))
            draft.replace(path)
