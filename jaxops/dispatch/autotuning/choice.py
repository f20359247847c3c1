"""Choosing the implementation of a call, from its name or from autotuning."""

import functools
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxops import _jax_compat
from jaxops.dispatch import partition
from jaxops.dispatch.autotuning import cache, hosts
from jaxops.dispatch.autotuning.cache import Request
from jaxops.dispatch.autotuning.markers import Markers
from jaxops.dispatch.autotuning.trial import Candidate, Trial, describe_failure
from jaxops.dispatch.call import Call, describe_types, shape_of
from jaxops.dispatch.op import ArrayType, Kernel
from jaxops.dispatch.partition import Placement

# A kernel must beat XLA by this factor. Below it the difference is noise, and XLA has an
# advantage that timing one op does not show: it fuses the op with its neighbours.
_LEAST_SPEEDUP = 1.03

_EMPTY = "an operand is empty, so there is nothing to launch"
_MIXED_AXES = "the mesh mixes automatic axes with explicit or manual ones"


@dataclass(frozen=True)
class Target:
    """What a call is being lowered for.

    Attributes:
        platforms: usually one; an export may have several.
        device: a device of that platform, real or compile-only, or None if there is none here.
        for_export: whether the result must run elsewhere, without jaxops.
        placement: what is known about each device's shard.
        splits_reduction: whether an axis that a kernel must see whole is split among devices.
        spans_hosts: whether other processes may be compiling the same program, to run together.
    """

    platforms: tuple[str, ...]
    device: jax.Device | None
    for_export: bool
    placement: Placement
    splits_reduction: bool
    spans_hosts: bool

    @property
    def has_real_device(self) -> bool:
        return self.device is not None and not _jax_compat.is_compile_only(self.device)


@dataclass(frozen=True)
class Choice:
    """An implementation and why it was chosen. XLA has no kernel and no configuration."""

    implementation: str
    reason: str
    kernel: Kernel | None = None
    config: Hashable = None


class UnsupportedCall(NotImplementedError):
    """The implementation that was named cannot take the call. Any other failure is a bug."""

    reason: str


def declined(call: Call, types: Sequence[ArrayType], reason: str) -> UnsupportedCall:
    error = UnsupportedCall(
        f'{call.op.name}: implementation "{call.implementation}" cannot take this call '
        f'({describe_types(call.names, types)}): {reason}. "xla" takes every call.'
    )
    error.reason = reason
    return error


def choose(
    call: Call, types: Sequence[ArrayType], target: Target, *, measure: bool
) -> Choice | None:
    """Pick how to compute `call` on operands of these types. `measure` lets it start a trial.

    Returns:
        None on automatic mesh axes, if the answer depends on the shard. Ask again with that.
    """
    if call.implementation == "xla":
        return Choice("xla", "asked for by name")
    if kernel := call.op.kernel_for(call.implementation):
        return _named(call, kernel, types, target)
    return _default(call, types, target, measure)


def request_for(call: Call, types: Sequence[ArrayType], target: Target) -> Request | None:
    """The trial that would bear on this choice, if one could run."""
    if call.implementation in ("xla", "interpret") or _why_only_xla(call, types, target):
        return None
    if target.placement is Placement.AUTOMATIC or not target.has_real_device:
        return None
    return _request(call, _shards(call, types, target), target)[0]


def _named(call: Call, kernel: Kernel, types: Sequence[ArrayType], target: Target) -> Choice | None:
    assert call.implementation is not None
    interpret = call.implementation == "interpret"
    device = None if interpret else target.device

    if not interpret and target.platforms != (kernel.platform,):
        reason = f"it runs on {kernel.platform}, and this is for {' and '.join(target.platforms)}"
        hint = '; "interpret" runs it on the CPU' if kernel.name == "pallas" else ""
        raise declined(call, types, reason + hint)
    if _is_empty(types):
        return Choice("xla", _EMPTY)
    if target.placement is Placement.MIXED:
        raise declined(call, types, _MIXED_AXES)
    shards = _shards(call, types, target)
    unsupported = call.why_unsupported(kernel, device, shards)
    if target.placement is Placement.AUTOMATIC and not interpret:
        smallest = partition.smallest_shard_types(call, types)
        if not (unsupported and call.why_unsupported(kernel, device, smallest)):
            return None
    if unsupported:
        raise declined(call, shards, unsupported)

    candidates = [Candidate(kernel, config) for config in call.candidates(kernel, device, shards)]
    request = request_for(call, types, target)
    # A named kernel uses cached timings, but starts no autotuning.
    trial = request and _trial(request, target, measure=False)
    if trial and (best := trial.fastest(candidates)):
        reason = "asked for by name, in the configuration that autotuning found fastest"
        return Choice(call.implementation, reason, kernel, best.config)
    return Choice(call.implementation, "asked for by name", kernel, candidates[0].config)


def _default(
    call: Call, types: Sequence[ArrayType], target: Target, measure: bool
) -> Choice | None:
    if reason := _why_only_xla(call, types, target):
        return Choice("xla", reason)
    request, reasons = _request(call, _shards(call, types, target), target)
    if target.placement is Placement.AUTOMATIC and not request.candidates:
        request = _request(call, partition.smallest_shard_types(call, types), target)[0]
    if not request.candidates:
        return Choice("xla", "; ".join(reasons))

    if target.placement is Placement.AUTOMATIC:
        # Putting off the choice has its costs, so it is done only where a kernel has a chance.
        may_be_timed = target.has_real_device and (not target.spans_hosts or hosts.tuned(call))
        if may_be_timed or any(each.kernel.trusted for each in request.candidates):
            return None
        return Choice("xla", _why_no_trial(target))

    trial = _trial(request, target, measure=measure and cache.trials_enabled())
    if trial is None:
        return _untimed(request, request.candidates, target, _why_no_trial(target))
    best = trial.fastest(request.candidates)
    if best is None:
        reason = f"no kernel passed autotuning: {trial.summary()}"
        return _untimed(request, trial.untried(request.candidates), target, reason)
    seconds, xla_seconds = trial.seconds[str(best)], trial.seconds["xla"]
    times = f"{best.kernel.name} took {seconds * 1e6:.1f} us and XLA {xla_seconds * 1e6:.1f} us"
    if seconds * _LEAST_SPEEDUP > xla_seconds:
        return Choice("xla", f"no kernel was clearly faster in autotuning: {times}")
    return Choice(best.kernel.name, f"fastest in autotuning: {times}", best.kernel, best.config)


def _why_only_xla(call: Call, types: Sequence[ArrayType], target: Target) -> str | None:
    """Why the default can take no kernel here. Export comes first: its shapes may be symbolic."""
    if target.for_export:
        return "an export is portable, so it holds no kernels"
    if not any((kernel.platform,) == target.platforms for kernel in call.op.kernels):
        return f"{call.op.name} has no kernel for {' and '.join(target.platforms)}"
    if _is_empty(types):
        return _EMPTY
    if target.placement is Placement.MIXED:
        return _MIXED_AXES
    if target.placement is Placement.AUTOMATIC and (reason := partition.why_no_automatic_axes()):
        return reason
    if target.splits_reduction:
        return "the reduced axis is sharded, and a kernel would have to gather it"
    return None


def _trial(request: Request, target: Target, *, measure: bool) -> Trial | None:
    if not target.has_real_device:
        return None
    if jax.process_count() > 1 and (agreed := hosts.tuned(request.call).get(str(request))):
        return agreed
    return None if target.spans_hosts else cache.find(request, measure=measure)


def _why_no_trial(target: Target) -> str:
    if not target.has_real_device:
        return f"there is no real {target.platforms[0]} device here to autotune on"
    if target.spans_hosts:
        return "the hosts of a job must agree, so only `jaxops.tune` on all of them autotunes"
    return "JAXOPS_TRIALS switches autotuning off, and nothing is cached for this call"


def _untimed(
    request: Request, candidates: Sequence[Candidate], target: Target, reason: str
) -> Choice:
    """The first of `candidates` that is trusted without a trial, or else XLA."""
    for candidate in candidates:
        if not candidate.kernel.trusted or target.device is None:
            continue
        # Markers differ between hosts, so a program that hosts share must ignore them.
        is_own = target.has_real_device and not target.spans_hosts
        why_not = Markers(request.path).why_skipped(str(candidate)) if is_own else None
        if why_not := why_not or _why_not_compiling(request, candidate, jax.enable_x64.value):
            reason += f"; {candidate} {why_not}"
        else:
            kernel = candidate.kernel
            return Choice(
                kernel.name, f"taken without timing, since {reason}", kernel, candidate.config
            )
    return Choice("xla", reason)


@functools.lru_cache(maxsize=256)
def _why_not_compiling(request: Request, candidate: Candidate, x64: bool) -> str | None:
    """Compiles the candidate alone, since a failure in the user's program could not be undone."""

    def compile_alone() -> None:
        sharding = NamedSharding(Mesh(np.array([request.device]), ("device",)), PartitionSpec())
        function = request.call.kernel(candidate.kernel, candidate.config)
        with jax.default_device(request.device), jax.enable_x64(x64):
            jax.jit(function, in_shardings=sharding).lower(*request.types).compile()

    with ThreadPoolExecutor(1) as fresh_thread:  # Outside the caller's trace and mesh.
        error = fresh_thread.submit(compile_alone).exception()
    return describe_failure(error) if isinstance(error, Exception) else None


def _request(call: Call, shards: Sequence[ArrayType], target: Target) -> tuple[Request, list[str]]:
    """Each configuration of each kernel that takes the call, and why the other kernels do not.

    Trusted kernels come first, so that a trial which runs out of time has reached them.
    """
    candidates: list[Candidate] = []
    reasons = []
    for kernel in sorted(call.op.kernels, key=lambda kernel: not kernel.trusted):
        if (kernel.platform,) != target.platforms:
            continue
        try:
            if unsupported := call.why_unsupported(kernel, target.device, shards):
                reasons.append(f"{kernel.name} does not support the call: {unsupported}")
                continue
            configs = call.candidates(kernel, target.device, shards)
        except Exception as error:  # The default never fails where XLA would work.
            reasons.append(f"{kernel.name} failed: {error!r}")
            continue
        candidates += [Candidate(kernel, config) for config in configs]
    return Request(call, tuple(shards), target.device, tuple(candidates)), reasons


def _shards(call: Call, types: Sequence[ArrayType], target: Target) -> list[jax.ShapeDtypeStruct]:
    if target.placement is Placement.TYPED:
        return partition.shard_types(call, types)
    return list(map(shape_of, types))


def _is_empty(types: Sequence[ArrayType]) -> bool:
    return any(size == 0 for each in types for size in each.shape)
