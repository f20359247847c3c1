"""A chain after a matmul, in the terms of `linear`: bias, activation, residual."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.dispatch import vary_over
from jaxops.fusion.axes import Axis, without
from jaxops.fusion.constants import uniform
from jaxops.fusion.graph import Value
from jaxops.fusion.reading.chains import WITH_OWN_DERIVATIVE, Chain
from jaxops.fusion.views import CAST, MOVES, View, source


class _Constant(NamedTuple):
    """Compared by its bytes, so that NaN equals itself and -0.0 is not 0.0."""

    dtype: np.dtype
    data: bytes


class _Step(NamedTuple):
    """An integer input counts from `y` through the steps' results. A name is a captured array."""

    name: str
    primitive: Any
    params: tuple[tuple[str, Any], ...]
    inputs: tuple[int | str | _Constant, ...]


@dataclass(frozen=True)
class Steps:
    """The chain's own ops in their own dtypes, on `y` of any shape."""

    dtype: np.dtype
    steps: tuple[_Step, ...]

    def __call__(self, y: jax.Array, captured: dict[str, jax.Array]) -> jax.Array:
        values = [y.astype(self.dtype)]
        varying = jax.typeof(y).manual_axis_type.varying

        def read(name: int | str | _Constant) -> jax.Array:
            if isinstance(name, int):
                return values[name]
            if isinstance(name, str):
                return vary_over(jnp.broadcast_arrays(y, captured[name])[1], varying)
            return jax.lax.full_like(y, np.frombuffer(name.data, name.dtype)[0], name.dtype)

        for step in self.steps:
            inputs, params = list(map(read, step.inputs)), dict(step.params)
            if step.name == CAST:
                values.append(inputs[0].astype(params["new_dtype"]))
            elif step.name in WITH_OWN_DERIVATIVE:
                values.append(WITH_OWN_DERIVATIVE[step.name](*inputs))
            else:
                values.append(step.primitive.bind(*inputs, **params))
        return values[-1]


class Epilogue(NamedTuple):
    """`steps(y + bias, captured) + residual`."""

    bias: View | None
    steps: Steps | None
    captured: dict[str, View]
    residual: View | None
    parts: list[str]

    @classmethod
    def of(cls, chain: Chain, columns: Axis) -> "Epilogue":
        views = [view for view in chain.views if view.node.name not in MOVES]
        bias = residual = None
        if views and (added := _addend(chain, views[0])) and not without(added.factors, columns):
            # The sum may stand in for the product only if nothing else reads that.
            before = [chain.start, *chain.views[: chain.views.index(views[0])]]
            if all(len(view.value.users) == 1 for view in before):
                bias, views = added, views[1:]
        if views and (residual := _addend(chain, views[-1])):
            views = views[:-1]

        middle = Chain(chain.start, tuple(views)).parts()
        parts = ["bias"] * bool(bias) + middle + ["residual"] * bool(residual)
        captured: dict[str, View] = {}
        steps = _steps(chain, views, captured) if views else None
        return cls(bias, steps, captured, residual, parts)


def _addend(chain: Chain, view: View) -> View | None:
    extras = chain.extras(view) if view.made_by == "add" else []
    return extras[0] if extras else None


def _steps(chain: Chain, views: Sequence[View], captured: dict[str, View]) -> Steps:
    """Translate the nodes of `views`, adding what they read from outside to `captured`."""
    places: dict[Value, int] = {chain.start.value: 0}
    wanted = {view.value for view in views}
    steps: list[_Step] = []

    def name_of(operand: View) -> int | str | _Constant:
        if operand.value in places:
            return places[operand.value]
        if (constant := uniform(operand.value)) is not None:
            return _Constant(operand.dtype, constant.tobytes())
        operand = source(operand)
        names = (name for name, other in captured.items() if other.is_same(operand))
        captured[name := next(names, f"captured{len(captured)}")] = operand
        return name

    for view in chain.views:
        node = view.node
        if view.value not in wanted:  # A move, the bias or the residual.
            places[view.value] = next(places[each] for each in node.inputs if each in places)
            continue
        params = () if node.name in WITH_OWN_DERIVATIVE else tuple(node.params.items())
        inputs = tuple(map(name_of, view.operands()))
        steps.append(_Step(node.name, node.equation.primitive, params, inputs))
        places[view.value] = len(steps)
    return Steps(chain.start.dtype, tuple(steps))
