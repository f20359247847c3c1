"""A matmul and its epilogue (bias, elementwise chain, residual), rewritten as the `linear` op.

`norm_linear` builds its matches here too, since its ops are `linear` with a norm in front.
"""

import functools
import operator
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxops import dispatch
from jaxops.dispatch.op import ArrayType
from jaxops.fusion.graph.constants import constant_scalar
from jaxops.fusion.graph.dataflow import Node, Value
from jaxops.fusion.graph.views import (
    CAST,
    Axis,
    Mismatch,
    View,
    after_shape_op,
    all_factors,
    common,
    source,
    without,
)
from jaxops.fusion.patterns import attention
from jaxops.fusion.patterns.elementwise import (
    CUSTOM_JVP_FUNCTIONS,
    ELEMENTWISE_OPS,
    Chain,
    chains_after,
)
from jaxops.fusion.patterns.matmul import DOT, Matmul, has_batch_axes
from jaxops.fusion.search import Match, Operand, Pattern, Search, numbered, why_needed_outside
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.epilogue import Activation, NotElementwise, trace
from jaxops.ops.linear.op import LAYER_NORM_LINEAR, LINEAR, RMS_NORM_LINEAR, LinearOptions
from jaxops.ops.norm.xla import Norm

# The epilogue


class _Constant(NamedTuple):
    """A scalar that is compared by its bytes, so that NaN equals itself and -0.0 is not 0.0."""

    dtype: np.dtype
    data: bytes


# An integer is an earlier result: 0 for `y`, 1 for the first instruction's, and so on. A string is
# the name of a captured array.
_Input = int | str | _Constant


class _Instruction(NamedTuple):
    name: str
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    inputs: tuple[_Input, ...]


@dataclass(frozen=True)
class ChainFunction:
    """A chain as a hashable function of `y`, of any shape. Each op keeps its original dtype."""

    input_dtype: np.dtype
    instructions: tuple[_Instruction, ...]

    def __call__(self, y: jax.Array, captured: Mapping[str, jax.Array]) -> jax.Array:
        results = [y.astype(self.input_dtype)]
        varying = jax.typeof(y).manual_axis_type.varying

        def read(operand: _Input) -> jax.Array:
            if isinstance(operand, int):
                return results[operand]
            if isinstance(operand, str):
                return dispatch.vary_over(jnp.broadcast_arrays(y, captured[operand])[1], varying)
            scalar = np.frombuffer(operand.data, operand.dtype)[0]
            return jax.lax.full_like(y, scalar, operand.dtype)

        for instruction in self.instructions:
            inputs, params = list(map(read, instruction.inputs)), dict(instruction.params)
            if instruction.name == CAST:
                results.append(inputs[0].astype(params["new_dtype"]))
            elif instruction.name in CUSTOM_JVP_FUNCTIONS:
                results.append(CUSTOM_JVP_FUNCTIONS[instruction.name](*inputs))
            else:
                results.append(instruction.primitive.bind(*inputs, **params))
        return results[-1]

    def as_epilogue(
        self, op: dispatch.Op, y: ArrayType, captured: Mapping[str, jax.Array]
    ) -> tuple[Activation, dispatch.Operands]:
        """This function as the activation of `op`, and the operands that it adds to the call."""
        try:
            traced, arrays = trace(op.name, lambda y: self(y, captured), y)
        except NotElementwise as culprit:  # Only if JAX has changed one of the primitives.
            raise Mismatch(f"the op's epilogue cannot hold {culprit}") from None
        return traced, {f"captured{index}": each for index, each in enumerate(arrays)}


class _Epilogue(NamedTuple):
    """A chain after a matmul `y`, as `function(y + bias, captured) + residual`."""

    bias: View | None
    function: ChainFunction | None
    captured: dict[str, View]
    residual: View | None
    parts: list[str]

    @classmethod
    def of(cls, chain: Chain, columns: Axis) -> "_Epilogue":
        views = chain.elementwise_views
        bias = residual = None
        if views and (added := _addend(chain, views[0])) and not without(added.factors, columns):
            # `function` sees only `y + bias`, so nothing else in the chain may read `y` itself.
            before = [chain.start, *chain.views[: chain.views.index(views[0])]]
            if all(len(view.value.users) == 1 for view in before):
                bias, views = added, views[1:]
        if views and (residual := _addend(chain, views[-1])):
            views = views[:-1]

        middle = Chain(chain.start, tuple(views)).parts()
        parts = ["bias"] * bool(bias) + middle + ["residual"] * bool(residual)
        function, captured = chain_function(chain, views) if views else (None, {})
        return cls(bias, function, captured, residual, parts)


def _addend(chain: Chain, view: View) -> View | None:
    """The array from outside the chain that the node of `view` adds, if it adds one."""
    operands = chain.outside_operands(view) if view.made_by == "add" else []
    return operands[0] if operands else None


def chain_function(chain: Chain, views: Sequence[View]) -> tuple[ChainFunction, dict[str, View]]:
    """The nodes of `views` as a function, and the arrays that it captures from outside."""
    result_index: dict[Value, int] = {chain.start.value: 0}
    included = {view.value for view in views}
    instructions: list[_Instruction] = []
    captured: dict[str, View] = {}

    def as_input(operand: View) -> _Input:
        if operand.value in result_index:
            return result_index[operand.value]
        if (constant := constant_scalar(operand.value)) is not None:
            return _Constant(operand.dtype, constant.tobytes())
        operand = source(operand)
        names = (name for name, other in captured.items() if other.is_same(operand))
        captured[name := next(names, f"captured{len(captured)}")] = operand
        return name

    for view in chain.views:
        node = view.node
        if view.value not in included:  # A shape op, the bias or the residual: pass its input on.
            indices = (result_index[each] for each in node.inputs if each in result_index)
            result_index[view.value] = next(indices)
            continue
        params = () if node.name in CUSTOM_JVP_FUNCTIONS else tuple(node.params.items())
        inputs = tuple(map(as_input, view.operands()))
        instructions.append(_Instruction(node.name, node.equation.primitive, params, inputs))
        result_index[view.value] = len(instructions)
    return ChainFunction(chain.start.dtype, tuple(instructions)), captured


# The replacement


@dataclass(frozen=True)
class _ComputeLinear:
    """Binds the op directly, since `jaxops.linear` would round a float32 bias to half precision.

    `x` is `[..., features]`, and `weight` is `[features, columns]` or its transpose.
    """

    options: LinearOptions
    dtype: np.dtype
    function: ChainFunction | None

    def __call__(self, x: jax.Array, weight: jax.Array, **others: jax.Array) -> jax.Array:
        options, op = self.options, _op_for(self.options.norm)
        given = {name: others.get(name) for name in ("offset", "bias", "residual")}
        given |= {"x": x if options.norm else cast(x, self.dtype)}
        given |= {"weight": cast(weight, self.dtype)}
        if scales := numbered("scale", others):
            wide = (scale.astype(accumulator_dtype(x.dtype)) for scale in scales)
            given["scale"] = functools.reduce(operator.mul, wide) if scales[1:] else scales[0]
        operands = dispatch.align(op, options, **given)

        if self.function is not None:
            unrounded = replace(options, out_dtype=accumulator_dtype(self.dtype))
            (y,) = dispatch.result_types(op, unrounded, **operands | {"residual": None})
            activation, captured = self.function.as_epilogue(op, y, others)
            options, operands = replace(options, activation=activation), operands | captured
        return dispatch.bind(op, options, dispatch.requested(op, None), **operands)[0]


def _op_for(norm: Norm | None) -> dispatch.Op:
    if norm is None:
        return LINEAR
    return LAYER_NORM_LINEAR if norm.subtract_mean else RMS_NORM_LINEAR


# The pattern


class Normalized(NamedTuple):
    """`result` is the LayerNorm or RMSNorm of `x`, times each of `scales`, plus `offset`."""

    x: View
    subtract_mean: bool
    epsilon: float
    scales: list[View]
    offset: View | None
    result: View


class InputNorm(NamedTuple):
    """A norm that produces a matmul's `operands[side]`, and the nodes that compute it."""

    normalized: Normalized
    side: int
    nodes: list[Node]


def linear_matches(
    matmul: Matmul,
    search: Search,
    input_norm: InputNorm | None = None,
    reserved: Container[Node] = (),
) -> Iterator[Match]:
    """A match for `matmul` with each epilogue that it could have, longest first.

    Args:
        input_norm: a norm to include in the op.
        reserved: nodes that other matches of the same proposal have taken.
    """
    check_result_dtype(matmul)
    dtype, wide = matmul.dtype, accumulator_dtype(matmul.dtype)
    normalized = input_norm.normalized if input_norm else None
    norm = Norm(normalized.subtract_mean, normalized.epsilon) if normalized else None

    def is_free(node: Node) -> bool:
        return search.is_free(node) and node not in reserved

    for chain in chains_after(matmul.result, is_free, search.operands, wide):
        side = input_norm.side if input_norm else _side_of_x(matmul, chain)
        x, weight = matmul.operands[side], matmul.operands[1 - side]
        features, columns = matmul.contracted, without(weight.factors, matmul.contracted)
        rows = tuple(axis for axis in x.layout if not common(axis, features))
        epilogue = _Epilogue.of(chain, columns)
        if not search.config.elementwise and set(epilogue.parts) - {"bias", "residual"}:
            continue

        weight = source(weight)
        transposed = bool(common(weight.factors[:1], columns))
        layout = (*rows, columns)
        operands = {
            "x": Operand(normalized.x if normalized else x, (*rows, features)),
            "weight": Operand(weight, (columns, features) if transposed else (features, columns)),
        }
        parts = ["matmul", *epilogue.parts]
        if normalized:
            vectors = {f"scale{index}": each for index, each in enumerate(normalized.scales)}
            vectors |= {"offset": normalized.offset} if normalized.offset else {}
            operands |= {name: Operand(each, (features,)) for name, each in vectors.items()}
            parts.insert(0, "layer norm" if normalized.subtract_mean else "rms norm")
        if epilogue.bias:
            operands["bias"] = Operand(epilogue.bias, (columns,))
        arrays = epilogue.captured | ({"residual": epilogue.residual} if epilogue.residual else {})
        operands |= {name: Operand(each, layout, broadcasts=True) for name, each in arrays.items()}

        options = LinearOptions(norm, None, transposed, matmul.precision, chain.result.dtype)
        yield Match.of(
            op=_op_for(norm).name,
            parts=parts,
            anchor=matmul.node,
            nodes=[*(input_norm.nodes if input_norm else ()), matmul.node, *chain.nodes],
            operands=operands,
            compute=_ComputeLinear(options, dtype, epilogue.function),
            compute_layout=layout,
            result=chain.result,
        )


def check_result_dtype(matmul: Matmul) -> None:
    dtype, out_dtype = matmul.dtype, matmul.result.dtype
    # The ops differentiate a float16 matmul in float16, where a float32 cotangent could overflow.
    if out_dtype != dtype and (out_dtype != accumulator_dtype(dtype) or dtype == jnp.float16):
        raise Mismatch(f"the op cannot keep a product of {dtype} whose result is {out_dtype}")


def _side_of_x(matmul: Matmul, chain: Chain) -> int:
    """Which operand is `x`. Either gives the right result, but the wrong one costs transposes.

    The weight is the operand along whose axis the bias varies, or else whose axis ends up last.
    """
    left = without(matmul.operands[0].factors, matmul.contracted)
    first = next(iter(chain.elementwise_views), None)
    for bias in chain.outside_operands(first) if first and first.made_by == "add" else ():
        if bias.factors and not without(bias.factors, left) and left != matmul.result.factors:
            return 1
    view = chain.result
    while len(users := view.value.users) == 1 and users[0].name == "transpose":
        view = after_shape_op(view, users[0])
    return int(bool(common(all_factors(view.layout[-1:]), left)))


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    matmul = Matmul.from_result(View.of(node.output))
    if not matmul.contracted:  # An outer product is elementwise work.
        return
    users = node.output.users
    elementwise = [user for user in users if search.is_free(user) and user.name in ELEMENTWISE_OPS]
    has_epilogue = any(user.name != CAST for user in elementwise)
    if has_batch_axes(node):
        if has_epilogue and node not in search.visited[attention.PATTERN]:
            raise Mismatch("the matmul has batch axes, so there is no one weight")
        return
    yield from ([match] for match in linear_matches(matmul, search))

    # No proposal was accepted. If the product is also reduced, its elementwise users are part of a
    # norm or a softmax, and so there is no near miss to report.
    is_reduced = any(user.name.startswith("reduce_") for user in users)
    is_near_miss = has_epilogue and not is_reduced and node.output not in search.operands
    if is_near_miss and (reason := why_needed_outside(node.output, elementwise, "the product")):
        raise Mismatch(reason)


PATTERN = Pattern(
    name="linear",
    anchors=(DOT,),
    propose=_propose,
    main_operands=("x", "weight"),
    is_enabled=lambda config: config.linear,
    matmul_ops={"linear": ()},
)
