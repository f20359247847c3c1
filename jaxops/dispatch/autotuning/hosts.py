"""The trials of `tune`, and how the hosts of a multi-process job come to agree on them.

Hosts that chose differently would compile different programs, whose collectives might not match.
Their own timings differ, so a program that they share uses only trials that they have merged.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxops.dispatch.autotuning import cache
from jaxops.dispatch.autotuning.cache import Request
from jaxops.dispatch.autotuning.trial import DeviceFault, Trial
from jaxops.dispatch.call import Call

_tuned: dict[Call, dict[str, Trial]] = {}  # By call, then by `str` of the request.


def tuned(call: Call) -> dict[str, Trial]:
    """What `tune` has found for this call on operands of any shape. It is the same on all hosts."""
    return _tuned.get(_unnamed(call), {})


def _unnamed(call: Call) -> Call:
    """A trial serves a call whether or not that names its implementation."""
    return replace(call, implementation=None)


def run(requests: Sequence[Request]) -> bool:
    """Complete these trials, with all other hosts, and return whether anything new was learnt."""
    before = cache.snapshot()
    if jax.process_count() == 1:
        trials = {str(request): cache.complete(request) for request in requests}
        is_new = cache.snapshot() != before
    else:
        trials = _agreed(requests)
        is_new = any(tuned(each.call).get(str(each)) != trials[str(each)] for each in requests)
    for request in requests:
        _tuned.setdefault(_unnamed(request.call), {})[str(request)] = trials[str(request)]
    return is_new


def _agreed(requests: Sequence[Request]) -> dict[str, Trial]:
    """Each host tries its own device, and all merge the results in the same way."""
    own: dict[str, Any] = {}
    try:
        own["trials"] = {str(each): asdict(cache.complete(each)) for each in requests}
    except DeviceFault as fault:  # The others are told, or they would wait for ever.
        own["fault"] = str(fault)
    try:
        reports = [json.loads(text) for text in _all_gather(json.dumps(own))]
    finally:
        if "fault" in own:  # A broken device may fail the exchange too, with a less useful error.
            raise DeviceFault(own["fault"])

    by_request: dict[str, dict[int, Trial]] = {}
    for host, report in enumerate(reports):
        if "fault" in report:
            raise DeviceFault(f"In process {host}, {report['fault']}")
        for name, fields in report["trials"].items():
            by_request.setdefault(name, {})[host] = Trial(**fields)
    return {name: merge(by_host) for name, by_host in by_request.items()}


def merge(by_host: dict[int, Trial]) -> Trial:
    """One trial from each host's. A candidate must pass on all, and is as slow as on the slowest.

    A step waits for its slowest host.
    """
    trials = list(by_host.values())
    seconds = {
        name: max(trial.seconds[name] for trial in trials)
        for name in trials[0].seconds
        if all(name in trial.seconds for trial in trials)
    }
    rejections: dict[str, str] = {}
    failures: dict[str, str] = {}
    interruption = None
    for host, trial in reversed(by_host.items()):  # The first host's reason is the one kept.
        where = f" (in process {host})"
        rejections |= {name: why + where for name, why in trial.rejections.items()}
        failures |= {name: why + where for name, why in trial.failures.items()}
        interruption = trial.interruption + where if trial.interruption else interruption
    timed_somewhere = {name for trial in trials for name in trial.seconds} - {"xla"}
    for name in sorted(timed_somewhere - seconds.keys() - rejections.keys() - failures.keys()):
        if interruption is None:
            failures[name] = "is not supported in every process"
    return Trial(seconds, rejections, failures, interruption)


def _all_gather(text: str) -> list[str]:
    """Every host's ASCII `text`, in the order of their indices."""
    with jax.set_mesh(None):
        width = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        rows = multihost_utils.process_allgather(
            np.frombuffer(text.ljust(width).encode(), np.uint8)
        )
    return [row.tobytes().decode() for row in rows]
