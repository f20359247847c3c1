"""The lowering rule of every op: choose, then emit what was chosen."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.backend import get_default_device
from jax.interpreters import mlir

from jaxops.dispatch import partition
from jaxops.dispatch.call import Call
from jaxops.dispatch.choice import Choice, Target, choose, declined
from jaxops.dispatch.interpreter import interpreted
from jaxops.dispatch.op import Results
from jaxops.dispatch.partition import Placement


@dataclass(frozen=True)
class Log:
    """The choices made while `logging_choices` is open, by call and operand types."""

    tuning: bool
    choices: dict[tuple[Call, tuple[Any, ...]], Choice] = field(default_factory=dict)


_log: ContextVar[Log | None] = ContextVar("jaxops_log", default=None)


@contextlib.contextmanager
def logging_choices(*, tuning: bool) -> Iterator[Log]:
    log = Log(tuning)
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)


def lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Sequence[Any]:
    target, log = _target_of(ctx), _log.get()
    choice = choose(call, ctx.avals_in, target, tuning=log is not None and log.tuning)
    if log is not None:
        log.choices[call, tuple(ctx.avals_in)] = choice
    if choice.kernel is None:
        return mlir.lower_fun(call.xla)(ctx, *operands)

    if choice.implementation != "interpret" and target.placement is not Placement.TYPED:
        ctx = partition.with_stand_in_devices(ctx)
    function: Callable[..., Results]
    if choice.implementation == "interpret":
        # Automatic axes are left to gather: a callback inside `custom_partitioning` crashes.
        function = interpreted(call, choice.kernel, choice.config)
    elif target.placement is Placement.AUTOMATIC:
        function = _configured_for_its_operands(call, choice, target.device)
        function = partition.over_automatic_shards(function, call, ctx)
    else:
        function = call.kernel(choice.kernel, choice.config)
    if target.placement is Placement.TYPED:
        function = partition.over_typed_shards(function, call, ctx)
    with jax.default_device(target.device):  # Mosaic reads the architecture from there.
        return mlir.lower_fun(function)(ctx, *operands)


def _configured_for_its_operands(call: Call, choice: Choice, device: Any) -> Callable[..., Results]:
    """The kernel in its first configuration for a shard whose shape only the compiler knows."""
    kernel = choice.kernel
    assert kernel is not None

    def function(*shards: jax.Array) -> Results:
        if refusal := call.why_unsupported(kernel, device, shards):
            raise declined(call, shards, refusal)
        return call.kernel(kernel, call.candidates(kernel, device, shards)[0])(*shards)

    return function


def _target_of(ctx: mlir.LoweringRuleContext) -> Target:
    module = ctx.module_context
    platforms = tuple(ctx.platforms or module.platforms)
    return Target(
        platforms=platforms,
        device=_device_for(platforms[0], module.backend),
        for_export=module.lowering_parameters.for_export,
        placement=partition.placement_of(ctx),
    )


def _device_for(platform: str, backend: Any) -> Any:
    """The default device if it is of this platform, or else one of the target backend."""
    family = "gpu" if platform in ("cuda", "rocm") else platform
    default = get_default_device()
    if default.platform == family:
        return default
    if backend is not None and backend.platform == family:
        return next(iter(backend.local_devices() or backend.devices()), None)
    return None
