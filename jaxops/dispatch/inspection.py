"""`explain` and `tune`: lower a function, and watch what its ops choose."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxops.dispatch import measurements
from jaxops.dispatch.call import Call, describe_types, shape_of
from jaxops.dispatch.lowering import logging_choices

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
    """

    op: str
    operands: dict[str, jax.ShapeDtypeStruct]
    implementation: str
    reason: str

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(operand.shape for operand in self.operands.values())

    def __str__(self) -> str:
        operands = describe_types(list(self.operands), list(self.operands.values()))
        return f"{self.op}({operands})\n  {self.implementation}: {self.reason}"


@dataclass(frozen=True)
class Explanation:
    """The ops of a function, in program order. Print it."""

    groups: tuple[Group, ...]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.groups)) or "no jaxops ops"


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Say which implementation each op in `jax.jit(fn)(*args, **kwargs)` gets, and why.

    `fn` is lowered but not run, so the arguments may be `jax.ShapeDtypeStruct`s. As under `jit`,
    lowering for a GPU runs the trials that are not cached yet.
    """
    return _inspect("explain", fn, args, kwargs)


def tune(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Run the trials for every op in `fn` now, and return what `explain` would.

    These trials have no time limit, and run even where `JAXOPS_TRIALS=0`. One that is already
    cached in full is not repeated. If anything new is learnt, functions that were compiled earlier
    are compiled again on their next call. To tune a backward pass, pass `jax.grad(fn)`.
    """
    before = measurements.snapshot()
    explanation = _inspect("tune", fn, args, kwargs)
    if measurements.snapshot() != before:
        _generation.set_global(_generation.get_global() + 1)
    return explanation


def _inspect(name: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> Explanation:
    if not callable(fn):
        raise TypeError(
            f"{name}: `fn` is of type {type(fn).__name__}, but must be a function. "
            f"Write {name}(f, x), not {name}(f(x))."
        )
    # A function that JAX has not seen, or a cached lowering would leave nothing to watch.
    traced = jax.jit(lambda *args, **kwargs: fn(*args, **kwargs)).trace(*args, **kwargs)
    with logging_choices(tuning=name == "tune") as log:
        traced.lower()

    groups = []
    for call, types in _calls_in(traced.jaxpr):
        if choice := log.choices.get((call, types)):  # Dead code is never lowered.
            operands = call.named([shape_of(each) for each in types])
            groups.append(Group(call.op.name, operands, choice.implementation, choice.reason))
    return Explanation(tuple(groups))


def _calls_in(jaxpr: Any) -> Iterator[tuple[Call, tuple[Any, ...]]]:
    """Lowering meets identical calls only once, so the list of them comes from the jaxpr."""
    for equation in jaxpr.eqns:
        if isinstance(call := equation.params.get("call"), Call):
            yield call, tuple(variable.aval for variable in equation.invars)
        for inner in jaxprs_in_params(equation.params):
            yield from _calls_in(inner)
