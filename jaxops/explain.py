"""`explain` and `tune`: lower a function, and watch what its ops choose."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxops import _jax_compat
from jaxops.dispatch.autotuning import hosts
from jaxops.dispatch.autotuning.choice import choose, request_for
from jaxops.dispatch.call import Call, describe_types, shape_of
from jaxops.dispatch.lowering import Decision, Log, logging_choices
from jaxops.fusion.notes import FUSED, Fusion, NearMiss, notes_on

# A choice stays in the jit cache. Changing this context makes every jitted function choose again.
_generation = jax.make_user_context(0)


@dataclass(frozen=True)
class Group:
    """One op in a function.

    Attributes:
        op: its name, such as "softmax", or "softmax_backward" in a gradient.
        operands: the shape and dtype of each operand, by name, with the axes that `vmap` added.
        implementation: what runs it.
        reason: why.
        parts: if `fuse` made this op, what it stands for, such as `("matmul", "bias", "relu")`.
        source: if `fuse` made it, the file and line that it came from.
        saved_bytes: the size of the arrays between those parts, which the program no longer has.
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
    """The ops of a function in program order, and what `fuse` left alone in it. Print it."""

    groups: tuple[Group, ...]
    near_misses: tuple[NearMiss, ...] = ()
    _reports: tuple[Any, ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        return "\n".join(map(str, (*(self.groups or ["no jaxops ops"]), *self.near_misses)))

    def draw(self, language: str = "graphviz") -> str:
        """The graph that `fuse` saw, with a frame around each group: "graphviz" or "mermaid"."""
        if not self._reports:
            raise ValueError(
                "draw: only a fused function has a graph to draw. Write explain(fuse(f), x).draw()."
            )
        return self._reports[0].draw(self._reports, language)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Say which implementation each op in `jax.jit(fn)(*args, **kwargs)` gets, and why.

    `fn` is lowered but not run, so the arguments may be `jax.ShapeDtypeStruct`s. As under `jit`,
    lowering for a GPU runs the trials that are not cached yet. On automatic mesh axes it is
    compiled too, since only the compiler knows the shards. Where `fn` is or calls a fused function,
    the result also says where each op came from, and what was nearly rewritten.
    """
    return _inspect("explain", fn, args, kwargs)


def tune(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Run the trials for every op in `fn` now, and return what `explain` would.

    These trials have no time limit, and run even where `JAXOPS_TRIALS=0`. One that is already
    cached in full is not repeated. If anything new is learnt, functions that were compiled earlier
    are compiled again on their next call. To tune a backward pass, pass `jax.grad(fn)`.

    In a multi-process job every process must call this, with the same function. Each tries its own
    device, and all then take the same implementations.
    """
    return _inspect("tune", fn, args, kwargs)


def _inspect(name: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> Explanation:
    if not callable(fn):
        raise TypeError(
            f"{name}: `fn` is of type {type(fn).__name__}, but must be a function. "
            f"Write {name}(f, x), not {name}(f(x))."
        )
    if getattr(fn, FUSED, False):
        fn, args, kwargs = *_of_arrays_only(fn, args, kwargs), {}
    # A function that JAX has not seen, or a cached lowering would leave nothing to watch.
    traced = jax.jit(lambda *args, **kwargs: fn(*args, **kwargs)).trace(*args, **kwargs)
    with logging_choices(tuning=name == "tune") as log:
        lowered = traced.lower()
    if not all(log.decisions.values()):
        lowered.compile(_jax_compat.no_gpu_autotuning_options())
    if log.tuning:
        _run_trials(log)

    reports: dict[Any, None] = {}
    groups = tuple(_groups_in(traced.jaxpr, log, reports))
    misses = tuple(miss for report in reports for miss in report.near_misses())
    return Explanation(groups, misses, tuple(reports))


def _run_trials(log: Log) -> None:
    """Complete the trials that bear on the decisions in `log`, and make those again."""
    made = [decision for decisions in log.decisions.values() for decision in decisions]
    requests = [request_for(each.call, each.types, each.target) for each in made]
    if any(requests) and hosts.run(list(dict.fromkeys(filter(None, requests)))):
        _generation.set_global(_generation.get_global() + 1)

    def again(decision: Decision) -> Decision:
        choice = choose(decision.call, decision.types, decision.target, measure=False)
        return replace(decision, choice=choice or decision.choice)

    for decisions in log.decisions.values():
        decisions[:] = map(again, decisions)


def _of_arrays_only(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """`fn` with all that is not an array bound to it, and the arrays."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = (jax.Array, jax.ShapeDtypeStruct, jax.Ref, np.ndarray)
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def bound(traced: dict[int, Any]) -> list[Any]:
        args, kwargs = jax.tree.unflatten(
            structure, [traced.get(*each) for each in enumerate(leaves)]
        )
        return [
            each for each in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(each, jax.Array)
        ]

    return bound, [arrays]


def _groups_in(
    jaxpr: Any, log: Log, reports: dict[Any, None], within: Fusion | None = None, back: bool = False
) -> Iterator[Group]:
    """Lowering meets identical calls only once, so the list of them comes from the jaxpr.

    Adds the `reports` of the fused functions that it meets. `back` says that it is in a transpose.
    """
    chains = set()
    for equation in jaxpr.eqns:
        fusion, is_back = within, back or _jax_compat.is_transposed(equation)
        for subject in notes_on(equation):
            if isinstance(subject, Fusion):
                fusion = subject
            else:
                reports[subject] = None

        if isinstance(call := equation.params.get("call"), Call):
            types = tuple(variable.aval for variable in equation.invars)
            if decisions := log.decisions.get((call, types)):  # Dead code is never lowered.
                operands = call.named([shape_of(each) for each in types])
                group = Group(call.op.name, operands, *_outcome(decisions, types))
                yield group if fusion is None else _described(group, fusion)
        elif fusion and fusion.operands and not (fusion is within or fusion in chains or is_back):
            chains.add(fusion)
            reason = "left to XLA, which already makes one kernel of it"
            yield _described(Group(fusion.op, fusion.operands, "xla", reason), fusion)
        for inner in jaxprs_in_params(equation.params):
            yield from _groups_in(inner, log, reports, fusion, is_back)


def _outcome(decisions: list[Decision], types: tuple[Any, ...]) -> tuple[str, str]:
    """The implementation and the reason. Equal calls may have been sharded in different ways."""

    def reason(decision: Decision) -> str:
        if [each.shape for each in decision.types] == [each.shape for each in types]:
            return decision.choice.reason
        shard = describe_types(decision.call.names[:1], decision.types[:1])
        return f"{decision.choice.reason} (for a shard of {shard})"

    first, *others = dict.fromkeys((each.choice.implementation, reason(each)) for each in decisions)
    return first[0], "".join([first[1], *(f"; elsewhere {name}: {why}" for name, why in others)])


def _described(group: Group, fusion: Fusion) -> Group:
    """The ops of a derivative come from the same line, but the saving is counted once."""
    saved_bytes = fusion.saved_bytes if group.op == fusion.op else 0
    return replace(group, parts=fusion.parts, source=fusion.source(), saved_bytes=saved_bytes)
