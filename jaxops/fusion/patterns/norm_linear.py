"""LayerNorm or RMSNorm and the matmuls that it feeds, rewritten as one norm + linear op for each.

Libraries write these norms in many ways, so most of this file recognises the norm.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp

from jaxops.fusion.graph.constants import FLOAT_DTYPES, constant_float, round_to
from jaxops.fusion.graph.dataflow import Node, Value
from jaxops.fusion.graph.views import (
    SHAPE_OPS,
    Axis,
    Mismatch,
    View,
    common,
    is_exact_cast,
    is_float_cast,
    nodes_between,
    reduction_input,
    size_of,
    source,
    without,
)
from jaxops.fusion.patterns.linear import InputNorm, Normalized, linear_matches
from jaxops.fusion.patterns.matmul import DOT, Matmul, has_batch_axes
from jaxops.fusion.search import Match, Pattern, Search
from jaxops.ops.arrays import accumulator_dtype

_MAX_DEPTH = 3  # Of the nested `mul` and `div` nodes in `numerator / deviation * scales`.
_ROOT_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5}

# What a term of that product is. A view is a scale.
_Role = Literal["numerator", "deviation", "other"] | View


class _Deviation(NamedTuple):
    """`view` is `sqrt(variance(x) + epsilon)`, or its reciprocal.

    Without `subtract_mean`, the variance is the mean square, as in RMSNorm.
    """

    view: View
    x: View
    subtract_mean: bool
    epsilon: float


@dataclass(frozen=True)
class _NormReader:
    """Recognises a norm over `features`. Each method returns None if its formula does not match.

    Attributes:
        claimed: the nodes of other groups. A cast that is among them is not part of the norm.
    """

    features: Axis
    claimed: Container[Node]

    def read(self, view: View) -> Normalized:
        """The norm that produces `view`. Raises `Mismatch` if there is none."""
        result = _skip_casts(view)
        candidates: list[tuple[View, View | None]] = [(result, None)]
        if result.made_by == "add":
            left, right = result.operands()
            candidates = [(_skip_casts(left), source(right)), (_skip_casts(right), source(left))]
        for product, offset in candidates:
            for term, exponent in _nested_terms(product):
                if (deviation := self._deviation(term, exponent)) is None:
                    continue
                roles = self._roles(product, 1, deviation)
                scales = [role for role in roles if isinstance(role, View)]
                others = [role for role in roles if isinstance(role, str)]
                if sorted(others) != ["deviation", "numerator"]:
                    raise Mismatch("it divides one array by the deviation of another")
                for name, each in (*(("scale", scale) for scale in scales), ("offset", offset)):
                    if each is not None and without(each.factors, self.features):
                        raise Mismatch(f"the norm's {name} differs from row to row")
                _, x, subtract_mean, epsilon = deviation
                return Normalized(x, subtract_mean, epsilon, scales, offset, result)
        raise Mismatch

    def _deviation(self, view: View, exponent: int) -> _Deviation | None:
        """Matches if `view ** exponent` is `1 / sqrt(variance + epsilon)`."""
        if exponent == -1 and (with_epsilon := _split_constant(view, "add")):
            if self._deviation(with_epsilon[0], -1):
                raise Mismatch("epsilon is added to the deviation, not to the variance")
            return None
        base, power = _as_power(view)
        if power is None or power * exponent != -0.5:
            return None
        base = _skip_casts(base)
        variance, epsilon = _split_constant(base, "add") or (base, 0.0)
        if (found := self._variance_input(variance)) is None:
            return None
        if not 0 <= epsilon < math.inf:
            raise Mismatch(f"its epsilon is {epsilon:g}")
        return _Deviation(view, *found, epsilon)

    def _roles(
        self, view: View, exponent: int, deviation: _Deviation, depth: int = 0
    ) -> list[_Role]:
        """The role of each term of the product `view ** exponent`."""
        if _skip_casts(view).is_same(deviation.view):
            return ["deviation" if _as_power(deviation.view)[1] == -0.5 / exponent else "other"]
        if self._is_numerator(view, deviation):
            return ["numerator" if exponent == 1 else "other"]
        terms = _terms(_skip_casts(view), exponent) if depth < _MAX_DEPTH else []
        roles = [role for term in terms for role in self._roles(*term, deviation, depth + 1)]
        if "numerator" in roles or "deviation" in roles:
            return roles
        if exponent != 1:
            return ["other"]
        return [] if constant_float(view.value) == 1 else [source(view)]

    def _is_numerator(self, view: View, deviation: _Deviation) -> bool:
        """Whether `view` is `x - mean(x)` for LayerNorm, or `x` or `x - 0` for RMSNorm."""
        x = deviation.x
        if deviation.subtract_mean:
            return (uncentred := self._centring_input(view)) is not None and uncentred.is_same(x)
        if self._before_upcast(view).is_same(x):
            return True
        view = _skip_casts(view)
        subtracts_zero = view.made_by == "sub" and constant_float(view.node.inputs[1]) == 0
        return subtracts_zero and self._before_upcast(view.operands()[0]).is_same(x)

    def _before_upcast(self, view: View) -> View:
        """`view` before any cast to float32, since the op makes that cast itself."""

        def is_upcast(node: Node) -> bool:
            can_skip = is_exact_cast(node) and node not in self.claimed
            return can_skip and node.output.dtype in (jnp.float32, node.inputs[0].dtype)

        return source(view, through=is_upcast)

    def _variance_input(self, view: View) -> tuple[View, bool] | None:
        """`(x, True)` for the variance of `x`, and `(x, False)` for its mean square."""
        if (clipped := _split_constant(view, "max")) and clipped[1] == 0:
            view = clipped[0]
        if view.made_by == "select_n" and constant_float(view.node.inputs[0]) == 1:  # `jnp.var`.
            view = _skip_casts(view.operands()[2])
        if view.made_by == "sub":  # `mean(x ** 2) - mean(x) ** 2`
            mean_square, squared_mean = view.operands()
            x = self._mean_square_input(mean_square)
            mean, power = _as_power(_skip_casts(squared_mean))
            return (x, True) if x is not None and power == 2 and self._is_mean(mean, x) else None
        if (x := self._mean_square_input(view)) is None:
            return None
        try:
            uncentred = self._centring_input(x)
        except Mismatch:  # An RMSNorm of an array from which some other mean was subtracted.
            uncentred = None
        return (x, False) if uncentred is None else (uncentred, True)

    def _centring_input(self, view: View) -> View | None:
        """The `x` of `x - mean(x)`."""
        if (view := _skip_casts(view)).made_by != "sub":
            return None
        x, mean = view.operands()
        x = self._before_upcast(x)
        return x if self._is_mean(mean, x) else None

    def _is_mean(self, view: View, x: View) -> bool:
        averaged = self._mean_input(view)
        return averaged is not None and self._before_upcast(averaged).is_same(x)

    def _mean_square_input(self, view: View) -> View | None:
        """The `x` of `mean(x ** 2)`."""
        squares = self._mean_input(view)
        x, power = _as_power(_skip_casts(squares)) if squares else (view, None)
        return self._before_upcast(x) if power == 2 else None

    def _mean_input(self, view: View) -> View | None:
        """The `x` of `sum(x) / count` or `sum(x) * (1 / count)`."""
        view, count = _skip_casts(view), size_of(self.features)
        if not isinstance(count, int):
            return None
        if view.made_by == "div":
            total, constant = view.operands()[0], constant_float(view.node.inputs[1])
            expected = float(count)
        elif scaled := _split_constant(view, "mul"):
            total, constant = scaled
            expected = float(round_to(1 / count, view.dtype))
        else:
            return None
        if constant is None or (total := _skip_casts(total)).made_by != "reduce_sum":
            return None
        sizes = [total.node.inputs[0].shape[axis] for axis in total.node.params["axes"]]
        if sum(size != 1 for size in sizes) > 1:
            raise Mismatch("the norm is over several axes")
        if math.prod(sizes) != count or common(total.factors, self.features):
            raise Mismatch("the norm is not over the axis that the matmul contracts")
        if constant != expected:
            raise Mismatch(f"a sum of {count} features is not divided by {count}")
        return reduction_input(total, self.features)


def _skip_casts(view: View) -> View:
    return source(view, through=is_float_cast)


def _terms(view: View, exponent: int) -> list[tuple[View, int]]:
    """The operands of a product, quotient or reciprocal, with exponents in `view ** exponent`."""
    if view.made_by == "integer_pow" and view.node.params["y"] == -1:
        return [(view.operands()[0], -exponent)]
    if view.made_by not in ("mul", "div"):
        return []
    left, right = view.operands()
    return [(left, exponent), (right, exponent if view.made_by == "mul" else -exponent)]


def _nested_terms(product: View) -> Iterator[tuple[View, int]]:
    """The terms of `product`, then the terms of those, and so on, each with exponent 1 or -1."""
    level = [(product, 1)]
    for _ in range(_MAX_DEPTH):
        level = [(_skip_casts(x), exponent) for term in level for x, exponent in _terms(*term)]
        yield from level


def _split_constant(view: View, name: str) -> tuple[View, float] | None:
    """`(x, c)` if `view` is the commutative op `name` applied to `x` and a constant `c`."""
    if view.made_by == name:
        for x, other in (operands := view.operands(), operands[::-1]):
            if (constant := constant_float(other.value)) is not None:
                return _skip_casts(x), constant
    return None


def _as_power(view: View) -> tuple[View, float | None]:
    """`view` as a base and an exponent, which is None if it is not a constant."""
    name = view.made_by
    if name in ("sqrt", "rsqrt", "square", "integer_pow"):
        return view.operands()[0], _ROOT_EXPONENTS.get(name) or view.node.params.get("y", 2)
    if name == "pow":
        return view.operands()[0], constant_float(view.node.inputs[1])
    if name == "mul" and source((pair := view.operands())[0]).is_same(source(pair[1])):
        return pair[0], 2
    return view, 1


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    """Proposes every matmul that reads the norm at once, since only then is the norm removed."""
    if node in search.visited[PATTERN]:
        return
    first = _read_matmul_and_norm(node, search)
    users = sorted(set(_matmuls_reading(first[2].result.value)), key=lambda user: user.index)
    search.visited[PATTERN].update(users)

    matches: list[Match] = []
    for user in filter(search.is_free, users):
        if has_batch_axes(user):
            continue  # The proposal is then rejected, because this still needs the norm's result.
        matmul, side, normalized = first if user is node else _read_matmul_and_norm(user, search)
        nodes = nodes_between(normalized.x.value, matmul.operands[side].value)
        _check_dtypes(nodes, normalized, matmul)
        reserved = {each for match in matches for each in match.nodes}
        for match in linear_matches(matmul, search, InputNorm(normalized, side, nodes), reserved):
            if not search.why_outside_limits(PATTERN, match):
                break
        matches.append(match)  # If none is within the limits, the search reports the shortest.
    yield matches


def _read_matmul_and_norm(node: Node, search: Search) -> tuple[Matmul, int, Normalized]:
    """The matmul at `node`, the index of its normalised operand, and that norm."""
    matmul, failure = Matmul.from_result(View.of(node.output)), Mismatch()
    if has_batch_axes(node) or not matmul.contracted:
        raise failure
    for side, operand in enumerate(matmul.operands):
        try:
            return matmul, side, _NormReader(matmul.contracted, search.claimed).read(operand)
        except Mismatch as mismatch:
            failure = failure if str(failure) else mismatch
    raise failure


def _matmuls_reading(value: Value) -> Iterator[Node]:
    for user in value.users:
        if user.name == DOT:
            yield user
        elif user.name in SHAPE_OPS or is_float_cast(user):
            yield from _matmuls_reading(user.output)


def _check_dtypes(nodes: list[Node], normalized: Normalized, matmul: Matmul) -> None:
    """The op may skip a rounding to the dtype of its input or its matmul, but to no other."""
    x_dtype = normalized.x.dtype
    wide = accumulator_dtype(x_dtype)
    for node in nodes:
        for dtype in (each.dtype for each in node.outputs if each.dtype in FLOAT_DTYPES):
            if dtype.itemsize > wide.itemsize or dtype not in (x_dtype, wide, matmul.dtype):
                raise Mismatch(f"a norm of {x_dtype} passes through {dtype}, as the op would not")


PATTERN = Pattern(
    name="norm_linear",
    anchors=(DOT,),
    propose=_propose,
    main_operands=("x", "weight"),
    is_enabled=lambda config: config.norm_linear,
    matmul_ops={"layer_norm_linear": (), "rms_norm_linear": ()},
)
