"""`explain` and `tune`: lower a function, and report the implementation that each op gets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxops import _checks, _jax_compat
from jaxops._types import PyTree
from jaxops.dispatch.autotuning.tune import tune_logged_calls
from jaxops.dispatch.call import Call, describe_types, shape_of
from jaxops.dispatch.lowering import Decision, Log, logging_choices
from jaxops.fusion.graph.dataflow import Aval, open_jaxpr
from jaxops.fusion.notes import FUSED_ATTRIBUTE, FusedGroup, NearMiss, notes_on
from jaxops.fusion.report import Language, Report, draw_reports


@dataclass(frozen=True)
class Group:
    """One op in a function.

    Attributes:
        op: its name, such as "softmax", or "softmax_backward" in a gradient.
        operands: the shape and dtype of each operand, by name, with the axes that `vmap` added.
        implementation: the one that was chosen, such as "xla" or "pallas".
        reason: why it was chosen.
        parts: if `fuse` made this op, what it replaced, such as `("matmul", "bias", "relu")`.
        source: if `fuse` made it, the file and line that it came from.
        saved_bytes: the size of the intermediate arrays that fusing those parts removed.
    """

    op: str
    operands: dict[str, jax.ShapeDtypeStruct]
    implementation: str
    reason: str
    parts: tuple[str, ...] = ()
    source: str | None = None
    saved_bytes: int = 0

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(operand.shape for operand in self.operands.values())

    def __str__(self) -> str:
        operands = describe_types(list(self.operands), list(self.operands.values()))
        lines = [f"{self.op}({operands})", f"{self.implementation}: {self.reason}"]
        if self.source is not None:
            saved = f"; saves {self.saved_bytes:,} bytes" if self.saved_bytes else ""
            lines.insert(1, f"{self.source}: {', '.join(self.parts)}{saved}")
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Explanation:
    """The ops of a function in program order, and the near misses of `fuse`. It prints as text."""

    groups: tuple[Group, ...]
    near_misses: tuple[NearMiss, ...] = ()
    _reports: tuple[Report, ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        return "\n".join(map(str, (*(self.groups or ["no jaxops ops"]), *self.near_misses)))

    def draw(self, language: Language = "graphviz") -> str:
        """The graph that `fuse` saw, with a frame around each group: "graphviz" or "mermaid"."""
        if not self._reports:
            raise ValueError(
                "draw: only a fused function has a graph to draw. Write explain(fuse(f), x).draw()."
            )
        return draw_reports(self._reports, language)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Say which implementation each op in `jax.jit(fn)(*args, **kwargs)` gets, and why.

    `fn` is lowered but not run, so the arguments may be `jax.ShapeDtypeStruct`s. As under `jit`,
    lowering for a GPU autotunes the ops that have no cached result. On automatic mesh axes `fn` is
    also compiled, since only the compiler knows the shapes of the shards. If `fn` is or calls a
    fused function, the result also gives the source line of each op, and the near misses.
    """
    return _inspect("explain", fn, args, kwargs)


def tune(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Autotune every op in `fn` now, and return what `explain` would.

    Unlike autotuning on first use, this has no time limit and runs even with `JAXOPS_TRIALS=0`. A
    complete result in the cache is reused. If there is any new result, functions that were compiled
    earlier are compiled again on their next call. To tune a backward pass, pass `jax.grad(fn)`.

    In a multi-process job every process must call this with the same function. Each measures its
    own device, and then all agree on the same implementations.
    """
    return _inspect("tune", fn, args, kwargs)


def _inspect(
    name: Literal["explain", "tune"], fn: Callable[..., Any], args: PyTree, kwargs: PyTree
) -> Explanation:
    _checks.function(name, "fn", fn, f"Write {name}(f, x), not {name}(f(x)).")
    if getattr(fn, FUSED_ATTRIBUTE, False):
        fn, arrays = _bind_static_arguments(fn, args, kwargs)
        args, kwargs = [arrays], {}
    # The lambda is new to JAX. With a cached lowering, no op would make a choice to record.
    traced = jax.jit(lambda *args, **kwargs: fn(*args, **kwargs)).trace(*args, **kwargs)
    with logging_choices(tuning=name == "tune") as log:
        lowered = traced.lower()
    if not all(log.decisions.values()):
        lowered.compile(_jax_compat.no_gpu_autotuning_options())
    if log.tuning:
        tune_logged_calls(log)

    reports: dict[Report, None] = {}  # An ordered set.
    groups = tuple(_groups_in(open_jaxpr(traced.jaxpr), log, reports))
    misses = tuple(miss for report in reports for miss in report.near_misses())
    return Explanation(groups, misses, tuple(reports))


def _bind_static_arguments(
    fn: Callable[..., Any], args: PyTree, kwargs: PyTree
) -> tuple[Callable[..., list[jax.Array]], Mapping[int, object]]:
    """`fn` as a function from arrays to arrays, which `jit` accepts, and the arrays to pass it."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = (jax.Array, jax.ShapeDtypeStruct, jax.Ref, np.ndarray)
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def bound(traced: dict[int, jax.Array]) -> list[jax.Array]:
        args, kwargs = jax.tree.unflatten(
            structure, [traced.get(*each) for each in enumerate(leaves)]
        )
        return [
            each for each in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(each, jax.Array)
        ]

    return bound, arrays


def _groups_in(
    jaxpr: Jaxpr,
    log: Log,
    reports: dict[Report, None],
    outer_group: FusedGroup | None = None,
    in_backward_pass: bool = False,
) -> Iterator[Group]:
    """The ops in `jaxpr`, in order. `log` cannot list them, as identical calls are lowered once.

    Args:
        reports: receives the report of each fused function in `jaxpr`.
        outer_group: the group of the equation that `jaxpr` is nested in.
    """
    listed_chains = {outer_group}
    for equation in jaxpr.eqns:
        fused, is_backward = outer_group, in_backward_pass or _jax_compat.is_transposed(equation)
        for note in notes_on(equation):
            if isinstance(note, FusedGroup):
                fused = note
            elif isinstance(note, Report):
                reports[note] = None

        if isinstance(call := equation.params.get("call"), Call):
            types = tuple(variable.aval for variable in equation.invars)
            if decisions := log.decisions.get((call, types)):  # Dead code is never lowered.
                operands = call.named([shape_of(each) for each in types])
                group = Group(call.op.name, operands, *_outcome(decisions, types))
                yield group if fused is None else _with_origin(group, fused)
        elif fused and fused.operands and fused not in listed_chains and not is_backward:
            listed_chains.add(fused)
            reason = "left to XLA, which already makes one kernel of it"
            yield _with_origin(Group(fused.op, fused.operands, "xla", reason), fused)
        for inner in jaxprs_in_params(equation.params):
            yield from _groups_in(inner, log, reports, fused, is_backward)


def _outcome(decisions: list[Decision], types: tuple[Aval, ...]) -> tuple[str, str]:
    """The implementation and the reason. Equal calls that are sharded differently may differ."""

    def reason(decision: Decision) -> str:
        if [each.shape for each in decision.types] == [each.shape for each in types]:
            return decision.choice.reason
        shard = describe_types(decision.call.names[:1], decision.types[:1])
        return f"{decision.choice.reason} (for a shard of {shard})"

    first, *others = dict.fromkeys((each.choice.implementation, reason(each)) for each in decisions)
    return first[0], "".join([first[1], *(f"; elsewhere {name}: {why}" for name, why in others)])


def _with_origin(group: Group, fused: FusedGroup) -> Group:
    """The ops of a group's derivative get its parts and source too, but not its saved bytes."""
    saved_bytes = fused.saved_bytes if group.op == fused.op else 0
    return replace(group, parts=fused.parts, source=fused.source(), saved_bytes=saved_bytes)
