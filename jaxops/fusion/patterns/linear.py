"""Matmul, bias, an elementwise chain and a residual, as `linear`."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import dispatch
from jaxops.dispatch import vary_over
from jaxops.fusion.graph.constants import uniform
from jaxops.fusion.graph.dataflow import Node, Value
from jaxops.fusion.graph.views import (
    CAST,
    MOVES,
    Axis,
    Mismatch,
    View,
    among,
    flat,
    moved,
    source,
    without,
)
from jaxops.fusion.patterns.elementwise import ELEMENTWISE, WITH_OWN_DERIVATIVE, Chain, chains_after
from jaxops.fusion.patterns.logits import numbered, total_scale
from jaxops.fusion.patterns.matmul import DOT, Product
from jaxops.fusion.search import Match, Operand, Pattern, Search, needed_elsewhere
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.linear import activation
from jaxops.ops.linear import op as forward
from jaxops.ops.norm.xla import Norm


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


@dataclass(frozen=True)
class _Linear:
    """Binds the op itself: the public functions round a float32 scale or bias to half precision."""

    options: forward.LinearOptions
    dtype: np.dtype
    steps: Steps | None

    def __call__(self, x: jax.Array, weight: jax.Array, **others: jax.Array) -> jax.Array:
        options, op = self.options, _op_for(self.options.norm)
        operands = {name: others.get(name) for name in ("offset", "bias", "residual")}
        operands |= {"x": x if options.norm else cast(x, self.dtype)}
        operands |= {"weight": cast(weight, self.dtype)}
        if scales := numbered("scale", others):
            several = len(scales) > 1
            operands["scale"] = (
                total_scale(scales, [False] * len(scales), x.dtype) if several else scales[0]
            )
        operands = dispatch.align(op, options, **operands)

        if (steps := self.steps) is not None:
            affine = replace(options, out_dtype=accumulator_dtype(self.dtype))
            (y,) = dispatch.result_types(op, affine, **operands | {"residual": None})
            function, captured = activation.trace(op.name, lambda y: steps(y, others), y)
            options = replace(options, activation=function)
            operands |= {f"captured{index}": each for index, each in enumerate(captured)}
        return dispatch.bind(op, options, dispatch.requested(op, None), **operands)[0]


def _op_for(norm: Norm | None) -> dispatch.Op:
    if norm is None:
        return forward.LINEAR
    return forward.LAYER_NORM_LINEAR if norm.subtract_mean else forward.RMS_NORM_LINEAR


class Normalized(NamedTuple):
    """`result` is `norm(x)`, times each of `scales`, plus `offset`."""

    norm: Norm
    x: View
    scales: list[View]
    offset: View | None
    result: View


class NormedOperand(NamedTuple):
    """The operand `side` of a product is `normalized`, by `nodes` from the norm's input on."""

    side: int
    normalized: Normalized
    nodes: list[Node]


def matches_of(
    product: Product,
    search: Search,
    normed: NormedOperand | None = None,
    taken: Container[Node] = (),
) -> Iterator[Match]:
    """`product` with each epilogue that it could have, longest first.

    Args:
        normed: a norm that is to be part of the op.
        taken: nodes that are about to be claimed.
    """
    dtype, out_dtype = product.dtype, product.result.dtype
    wide = accumulator_dtype(dtype)
    # A float16 product's gradient is taken in float16, where a float32 cotangent may not fit.
    if out_dtype != dtype and (out_dtype != wide or dtype == jnp.float16):
        raise Mismatch(f"the op cannot keep a product of {dtype} whose result is {out_dtype}")

    normalized = normed.normalized if normed else None
    norm = normalized.norm if normalized else None

    def is_free(node: Node) -> bool:
        return search.is_free(node) and node not in taken

    for chain in chains_after(product.result, is_free, search.pinned, wide):
        side = normed.side if normed else _side_of_the_rows(product, chain)
        x, weight = product.operands[side], product.operands[1 - side]
        inner, columns = product.contracted, without(weight.factors, product.contracted)
        rows = tuple(axis for axis in x.layout if not among(axis, inner))
        epilogue = Epilogue.of(chain, columns)
        if not search.config.elementwise and set(epilogue.parts) - {"bias", "residual"}:
            continue

        weight = source(weight)
        transposed = bool(among(weight.factors[:1], columns))
        result = (*rows, columns)
        operands = {
            "x": Operand(normalized.x if normalized else x, (*rows, inner)),
            "weight": Operand(weight, (columns, inner) if transposed else (inner, columns)),
        }
        parts = ["matmul", *epilogue.parts]
        if normalized:
            vectors = {f"scale{index}": each for index, each in enumerate(normalized.scales)}
            vectors |= {"offset": normalized.offset} if normalized.offset else {}
            operands |= {name: Operand(each, (inner,)) for name, each in vectors.items()}
            parts.insert(0, "layer norm" if normalized.norm.subtract_mean else "rms norm")
        if epilogue.bias:
            operands["bias"] = Operand(epilogue.bias, (columns,))
        by_row = epilogue.captured | ({"residual": epilogue.residual} if epilogue.residual else {})
        operands |= {name: Operand(each, result, broadcasts=True) for name, each in by_row.items()}

        options = forward.LinearOptions(
            norm, None, transposed, product.precision, chain.result.dtype
        )
        yield Match.of(
            _op_for(norm).name,
            parts,
            product.node,
            [*(normed.nodes if normed else ()), product.node, *chain.nodes],
            operands,
            _Linear(options, dtype, epilogue.steps),
            result,
            chain.result,
        )


def _side_of_the_rows(product: Product, chain: Chain) -> int:
    """Which operand is `x`. Either gives the right result, but the wrong one costs transposes.

    The weight is the side along which the bias varies, or else the one whose axis ends up last.
    """
    left = without(product.operands[0].factors, product.contracted)
    first = next((view for view in chain.views if view.node.name not in MOVES), None)
    for extra in chain.extras(first) if first and first.made_by == "add" else ():
        if extra.factors and not without(extra.factors, left) and left != product.result.factors:
            return 1
    view = chain.result
    while len(users := view.value.users) == 1 and users[0].name == "transpose":
        view = moved(view, users[0])
    return int(bool(among(flat(view.layout[-1:]), left)))


def has_batch_axes(node: Node) -> bool:
    return any(node.inputs[0].shape[axis] != 1 for axis in node.params["dimension_numbers"][1][0])


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    product = Product.behind(View.of(node.output))
    if not product.contracted:  # An outer product is elementwise work.
        return
    followers = [user for user in node.output.users if search.is_free(user)]
    has_epilogue = any(user.name in ELEMENTWISE and user.name != CAST for user in followers)
    if has_batch_axes(node):
        if has_epilogue and ("attention", node) not in search.seen:
            raise Mismatch("the matmul has batch axes, so there is no one weight")
        return
    yield from ([match] for match in matches_of(product, search))
    # What follows a product that is reduced as well is a norm or a softmax, and no epilogue.
    is_reduced = any(user.name.startswith("reduce_") for user in node.output.users)
    if has_epilogue and not is_reduced and node.output not in search.pinned:
        inside = {user for user in followers if user.name in ELEMENTWISE}
        if reason := needed_elsewhere(node.output, inside, "the product"):
            raise Mismatch(reason)


LINEAR = Pattern("linear", (DOT,), _propose)
