"""The lowering rule of every op: choose, then emit what was chosen."""

import contextlib
import hashlib
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend.backend import get_default_device
from jax.interpreters import mlir

from jaxops import _jax_compat
from jaxops.dispatch import partition
from jaxops.dispatch.autotuning import cache, hosts
from jaxops.dispatch.autotuning.choice import Choice, Target, choose
from jaxops.dispatch.call import Call
from jaxops.dispatch.interpreter import interpreted
from jaxops.dispatch.op import ArrayType, Results
from jaxops.dispatch.partition import Placement


@dataclass(frozen=True)
class Decision:
    """A choice, and what it was made for. On automatic mesh axes, `types` are a shard's."""

    call: Call
    types: tuple[ArrayType, ...]
    target: Target
    choice: Choice


@dataclass(frozen=True)
class Log:
    """What was decided while `logging_choices` was open.

    Attributes:
        tuning: whether trials are left for `tune` to run afterwards.
        decisions: by call and operand types. On automatic mesh axes the list is empty until the
            program is compiled, and then has an entry for each place where the call is made.
    """

    tuning: bool
    decisions: dict[tuple[Call, tuple[ArrayType, ...]], list[Decision]] = field(
        default_factory=dict
    )


_log: ContextVar[Log | None] = ContextVar("jaxops_log", default=None)


@contextlib.contextmanager
def logging_choices(*, tuning: bool) -> Iterator[Log]:
    """Record the choices of whatever is lowered in this block, which must then not be run."""
    log = Log(tuning)
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)


def lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Sequence[Any]:
    target, log, global_types = _target_of(ctx, call), _log.get(), tuple(ctx.avals_in)
    is_tuning = log is not None and log.tuning

    def decide(types: Sequence[ArrayType], target: Target) -> Choice | None:
        # `tune` needs the shards even where, until it has run, the hosts could take only XLA.
        target_now = replace(target, spans_hosts=False) if is_tuning else target
        choice = choose(call, types, target_now, measure=not is_tuning)
        if log is not None:
            decisions = log.decisions.setdefault((call, global_types), [])
            if choice is not None:
                decisions.append(Decision(call, tuple(types), target, choice))
        return choice

    def for_shard(
        shards: Sequence[ArrayType], splits_reduction: bool
    ) -> Callable[..., Results] | None:
        known = replace(target, placement=Placement.LOCAL, splits_reduction=splits_reduction)
        choice = decide(shards, known)
        if log is not None or choice is None or choice.kernel is None:
            return None  # A program that is compiled only to find its shards needs no kernels.
        return _function_of(call, choice)

    choice = decide(global_types, target)
    if choice is not None and choice.kernel is None:
        if call.op.lower_xla:
            return call.op.lower_xla(ctx, *operands, call=call)
        return mlir.lower_fun(call.xla)(ctx, *operands)

    if call.implementation != "interpret" and target.placement is not Placement.TYPED:
        ctx = _jax_compat.with_stand_in_devices(ctx)
    function: Callable[..., Results]
    if choice is None:
        key = _compilation_cache_key(call) if log is None else uuid.uuid4().hex
        function = partition.over_automatic_shards(for_shard, call, ctx, key)
    else:
        function = _function_of(call, choice)
    if target.placement is Placement.TYPED:
        function = partition.over_typed_shards(function, call, ctx)
    # Mosaic reads the architecture from the default device.
    with jax.default_device(target.device), _jax_compat.keeping_executable_serializable(ctx):
        return mlir.lower_fun(function)(ctx, *operands)


def _function_of(call: Call, choice: Choice) -> Callable[..., Results]:
    assert choice.kernel is not None
    if choice.implementation == "interpret":
        # Automatic axes are left to gather: a callback inside `custom_partitioning` crashes.
        return interpreted(call, choice.kernel, choice.config)
    return call.kernel(choice.kernel, choice.config)


def _compilation_cache_key(call: Call) -> str:
    """What JAX's persistent cache must know of a kernel that is chosen only while compiling."""
    settings = jax.config.values
    is_cached = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if is_cached and not settings.get("jax_remove_custom_partitioning_ptr_from_cache_key", True):
        warnings.warn(
            "JAX's persistent compilation cache misses on programs with jaxops kernels on "
            "automatic mesh axes. To use it, call "
            'jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True).',
            RuntimeWarning,
            stacklevel=2,
        )
    versions = [kernel.versions for kernel in call.op.kernels]
    facts = (call.op.name, call, call.implementation, versions, cache.trials_enabled())
    return hashlib.sha256(repr((facts, sorted(hosts.tuned(call).items()))).encode()).hexdigest()


def _target_of(ctx: mlir.LoweringRuleContext, call: Call) -> Target:
    module = ctx.module_context
    platforms = tuple(ctx.platforms or module.platforms)
    return Target(
        platforms=platforms,
        device=_device_for(platforms[0], module.backend),
        for_export=module.lowering_parameters.for_export,
        placement=partition.placement_of(ctx),
        splits_reduction=partition.splits_a_reduction(call, ctx.avals_in),
        spans_hosts=jax.process_count() > 1 and _jax_compat.device_count(ctx) > 1,
    )


def _device_for(platform: str, backend: Any) -> jax.Device | None:
    """The default device if it is of this platform, or else one of the target backend."""
    family = "gpu" if platform in ("cuda", "rocm") else platform
    default = get_default_device()
    if default.platform == family:
        return default
    if backend is not None and backend.platform == family:
        return next(iter(backend.local_devices() or backend.devices()), None)
    return None
