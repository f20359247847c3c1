"""The one place that picks an implementation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxops.dispatch import measurements, partition
from jaxops.dispatch.call import Call, describe_types
from jaxops.dispatch.op import Kernel
from jaxops.dispatch.partition import Placement
from jaxops.dispatch.trial import Candidate

# A kernel must beat XLA by this factor. Below it the difference is noise, and the XLA form has an
# advantage that no trial sees: it fuses with its neighbours.
_LEAST_SPEEDUP = 1.03


@dataclass(frozen=True)
class Target:
    """What a call is being lowered for.

    Attributes:
        platforms: usually one; an export may have several.
        device: a device of that platform, real or compile-only, or None if there is none here.
        for_export: whether the result must run elsewhere, without jaxops.
        placement: what is known about each device's shard.
    """

    platforms: tuple[str, ...]
    device: Any
    for_export: bool
    placement: Placement


@dataclass(frozen=True)
class Choice:
    """An implementation and why it was chosen. XLA has no kernel and no configuration."""

    implementation: str
    reason: str
    kernel: Kernel | None = None
    config: Any = None


class Declined(NotImplementedError):
    """The implementation that was named cannot take the call. Any other failure is a bug."""

    reason: str


def declined(call: Call, types: Sequence[Any], reason: str) -> Declined:
    error = Declined(
        f'{call.op.name}: implementation "{call.implementation}" cannot take this call '
        f'({describe_types(call.names, types)}): {reason}. "xla" takes every call.'
    )
    error.reason = reason
    return error


def choose(call: Call, types: Sequence[Any], target: Target, *, tuning: bool) -> Choice:
    """Pick how to compute `call` on operands of these types. `tuning` insists on a full trial."""
    if call.implementation == "xla":
        return Choice("xla", "asked for by name")
    if kernel := call.op.kernel_for(call.implementation):
        return _named(call, kernel, types, target, tuning)
    return _fastest(call, types, target, tuning)


def _named(
    call: Call, kernel: Kernel, types: Sequence[Any], target: Target, tuning: bool
) -> Choice:
    assert call.implementation is not None
    interpret = call.implementation == "interpret"
    device = None if interpret else target.device

    if not interpret and target.platforms != (kernel.platform,):
        reason = f"it runs on {kernel.platform}, and this is for {' and '.join(target.platforms)}"
        hint = '; "interpret" runs it on the CPU' if kernel.name == "pallas" else ""
        raise declined(call, types, reason + hint)
    if _is_empty(types):
        return Choice("xla", "an operand is empty, so there is nothing to launch")
    if target.placement is Placement.MIXED:
        raise declined(call, types, _MIXED_AXES)
    shards = partition.shard_types(call, types)
    if refusal := call.why_unsupported(kernel, device, shards):
        raise declined(call, shards, refusal)

    candidates = [Candidate(kernel, config) for config in call.candidates(kernel, device, shards)]
    if not interpret and _why_no_trial(call, types, target) is None:
        # A name starts no trial, but it profits from one.
        rivals = _rivals(call, shards, target)[0]
        trial = measurements.find(call, shards, device, rivals, measure=tuning, in_full=tuning)
        if trial and (best := trial.fastest(candidates)):
            reason = "asked for by name, in the configuration that a trial found fastest"
            return Choice(call.implementation, reason, kernel, best.config)
    return Choice(call.implementation, "asked for by name", kernel, candidates[0].config)


def _fastest(call: Call, types: Sequence[Any], target: Target, tuning: bool) -> Choice:
    if reason := _why_no_trial(call, types, target):
        return Choice("xla", reason)
    shards = partition.shard_types(call, types)
    rivals, refusals = _rivals(call, shards, target)
    if not rivals:
        return Choice("xla", "; ".join(refusals))

    measure = tuning or measurements.trials_enabled()
    trial = measurements.find(call, shards, target.device, rivals, measure=measure, in_full=tuning)
    if trial is None:
        return Choice("xla", "JAXOPS_TRIALS switches trials off, and none is cached for this call")
    best = trial.fastest(rivals)
    if best is None:
        return Choice("xla", f"no kernel passed the trial: {trial.summary()}")
    seconds, xla_seconds = trial.seconds[str(best)], trial.seconds["xla"]
    times = f"{best.kernel.name} took {seconds * 1e6:.1f} us and XLA {xla_seconds * 1e6:.1f} us"
    if seconds * _LEAST_SPEEDUP > xla_seconds:
        return Choice("xla", f"no kernel was clearly faster in the trial: {times}")
    return Choice(best.kernel.name, f"fastest in the trial: {times}", best.kernel, best.config)


_MIXED_AXES = "the mesh mixes automatic axes with explicit or manual ones"


def _why_no_trial(call: Call, types: Sequence[Any], target: Target) -> str | None:
    """Why a trial here could not soundly decide. Export comes first: its shapes may be symbolic."""
    if target.for_export:
        return "an export is portable, so it holds XLA forms only"
    if not any((kernel.platform,) == target.platforms for kernel in call.op.kernels):
        return f"{call.op.name} has no kernel for {' and '.join(target.platforms)}"
    if _is_empty(types):
        return "an operand is empty, so there is nothing to launch"
    if target.placement is Placement.AUTOMATIC:
        return "automatic mesh axes hide the shape of a shard, so no trial can time it"
    if target.placement is Placement.MIXED:
        return _MIXED_AXES
    if partition.splits_a_reduction(call, types):
        return "the reduced axis is sharded, and a kernel would have to gather it"
    if jax.process_count() > 1:
        return "the hosts of a multi-process job must agree, and their trials might not"
    if target.device is None or target.device.client.runtime_type == "compile_only_runtime":
        return f"there is no real {target.platforms[0]} device here to run a trial on"
    return None


def _rivals(call: Call, shards: Sequence[Any], target: Target) -> tuple[list[Candidate], list[str]]:
    """Each configuration of each kernel that takes the call, and why the other kernels do not."""
    rivals: list[Candidate] = []
    refusals = []
    for kernel in call.op.kernels:
        if (kernel.platform,) != target.platforms:
            continue
        try:
            if refusal := call.why_unsupported(kernel, target.device, shards):
                refusals.append(f"{kernel.name} declines: {refusal}")
                continue
            configs = call.candidates(kernel, target.device, shards)
        except Exception as error:  # The default never fails where XLA would work.
            refusals.append(f"{kernel.name} failed: {error!r}")
            continue
        rivals += [Candidate(kernel, config) for config in configs]
    return rivals, refusals


def _is_empty(types: Sequence[Any]) -> bool:
    return any(size == 0 for each in types for size in each.shape)
