"""LayerNorm or RMSNorm and the matmuls that it feeds, as one norm + linear op for each."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import jax.numpy as jnp

from jaxops.fusion.graph.constants import FLOATS, number, rounded
from jaxops.fusion.graph.dataflow import Node, Value
from jaxops.fusion.graph.views import (
    MOVES,
    Axis,
    Mismatch,
    View,
    among,
    is_exact_cast,
    is_float_cast,
    reduced,
    size_of,
    source,
    without,
)
from jaxops.fusion.patterns.linear import Normalized, NormedOperand, has_batch_axes, matches_of
from jaxops.fusion.patterns.matmul import DOT, Product
from jaxops.fusion.search import Match, Pattern, Search, between
from jaxops.ops.arrays import accumulator_dtype
from jaxops.ops.norm.xla import Norm

_DEEPEST = 3  # Of the products and quotients that join the rows, their statistic and the scales.
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}


def read_norm(view: View, features: Axis, claimed: Container[Node]) -> Normalized:
    """The norm over `features` that makes `view`. It reads through no node that is `claimed`."""
    result, reader = _plain(view), _Reader(features, claimed)
    readings: list[tuple[View, View | None]] = [(result, None)]
    if result.made_by == "add":
        left, right = result.operands()
        readings = [(_plain(left), source(right)), (_plain(right), source(left))]
    for product, offset in readings:
        for statistic, exponent in _terms(product):
            if (found := reader.statistic(statistic, exponent)) is None:
                continue
            norm, x = found
            roles = reader.roles(product, 1, statistic, norm, x)
            scales = [role for role in roles if isinstance(role, View)]
            if sorted(role for role in roles if isinstance(role, str)) != ["rows", "statistic"]:
                raise Mismatch("what is divided by the deviation is not what that was taken of")
            for name, each in (*(("scale", scale) for scale in scales), ("offset", offset)):
                if each is not None and without(each.factors, features):
                    raise Mismatch(f"the norm's {name} differs from row to row")
            return Normalized(norm, x, scales, offset, result)
    raise Mismatch


def _plain(view: View) -> View:
    return source(view, through=is_float_cast)


def _operands_with_exponents(view: View, exponent: int) -> list[tuple[View, int]]:
    if view.made_by == "integer_pow" and view.node.params["y"] == -1:
        return [(view.operands()[0], -exponent)]
    if view.made_by not in ("mul", "div"):
        return []
    left, right = view.operands()
    return [(left, exponent), (right, exponent if view.made_by == "mul" else -exponent)]


def _terms(product: View) -> Iterator[tuple[View, int]]:
    """All that is multiplied or divided to make `product`, nearest first."""
    level = [(product, 1)]
    for _ in range(_DEEPEST):
        level = [(_plain(x), e) for term in level for x, e in _operands_with_exponents(*term)]
        yield from level


def _beside_a_constant(view: View, name: str) -> tuple[View, float] | None:
    """`(x, c)` if `view` is the commutative op `name` of `x` and a constant `c`."""
    if view.made_by == name:
        for x, other in (operands := view.operands(), operands[::-1]):
            if (constant := number(other.value)) is not None:
                return _plain(x), constant
    return None


def _power(view: View) -> tuple[View, float | None]:
    """`view` as a base and an exponent."""
    name = view.made_by
    if name in ("sqrt", "rsqrt", "square", "integer_pow"):
        return view.operands()[0], _ROOTS.get(name) or view.node.params.get("y", 2)
    if name == "pow":
        return view.operands()[0], number(view.node.inputs[1])
    if name == "mul" and source((pair := view.operands())[0]).is_same(source(pair[1])):
        return pair[0], 2
    return view, 1


@dataclass(frozen=True)
class _Reader:
    features: Axis
    claimed: Container[Node]

    def statistic(self, view: View, exponent: int) -> tuple[Norm, View] | None:
        """The norm and its input, if `view ** exponent` is `1 / sqrt(variance + epsilon)`."""
        if exponent == -1 and (padded := _beside_a_constant(view, "add")):
            if self.statistic(padded[0], -1):
                raise Mismatch("epsilon is added to the deviation, not to the variance")
            return None
        base, power = _power(view)
        if power is None or power * exponent != -0.5:
            return None
        variance, epsilon = _beside_a_constant(_plain(base), "add") or (_plain(base), 0.0)
        if (found := self._variance(variance)) is None:
            return None
        if not 0 <= epsilon < math.inf:
            raise Mismatch(f"its epsilon is {epsilon:g}")
        return Norm(found[0], epsilon), found[1]

    def roles(
        self, view: View, exponent: int, statistic: View, norm: Norm, x: View, depth: int = 0
    ) -> list[str | View]:
        """The terms of a product: "rows", "statistic", "other", and the scales as views."""
        if _plain(view).is_same(statistic):
            return ["statistic" if _power(statistic)[1] == -0.5 / exponent else "other"]
        if self._is_numerator(view, norm, x):
            return ["rows" if exponent == 1 else "other"]
        terms = _operands_with_exponents(_plain(view), exponent) if depth < _DEEPEST else []
        roles = [
            role for term in terms for role in self.roles(*term, statistic, norm, x, depth + 1)
        ]
        if "rows" in roles or "statistic" in roles:
            return roles
        if exponent != 1:
            return ["other"]
        return [] if number(view.value) == 1 else [source(view)]

    def _input(self, view: View) -> View:
        """Before its cast to float32, which the op makes itself."""

        def is_upcast(node: Node) -> bool:
            is_ours = is_exact_cast(node) and node not in self.claimed
            return is_ours and node.output.dtype in (jnp.float32, node.inputs[0].dtype)

        return source(view, through=is_upcast)

    def _is_numerator(self, view: View, norm: Norm, x: View) -> bool:
        if norm.subtract_mean:
            return (centred := self._uncentred(view)) is not None and centred.is_same(x)
        difference = _plain(view)
        if difference.made_by == "sub" and number(difference.node.inputs[1]) == 0:
            return self._input(difference.operands()[0]).is_same(x) or self._input(view).is_same(x)
        return self._input(view).is_same(x)

    def _variance(self, view: View) -> tuple[bool, View] | None:
        """Whether it is taken around the mean, and of what."""
        if (clipped := _beside_a_constant(view, "max")) and clipped[1] == 0:
            view = clipped[0]
        if view.made_by == "select_n" and number(view.node.inputs[0]) == 1:  # As in `jnp.var`.
            view = _plain(view.operands()[2])
        if view.made_by == "sub":
            second_moment, squared_mean = view.operands()
            x, (mean, power) = self._under_mean_square(second_moment), _power(_plain(squared_mean))
            of_mean = self._under_mean(mean) if x is not None and power == 2 else None
            return (True, x) if x and of_mean and self._input(of_mean).is_same(x) else None
        if (x := self._under_mean_square(view)) is None:
            return None
        try:
            uncentred = self._uncentred(x)
        except Mismatch:  # Some other mean was subtracted, before an RMSNorm.
            uncentred = None
        return (False, x) if uncentred is None else (True, uncentred)

    def _uncentred(self, view: View) -> View | None:
        """The `x` of `x - mean(x)`."""
        if (view := _plain(view)).made_by != "sub":
            return None
        x, mean = view.operands()
        x, of_mean = self._input(x), self._under_mean(mean)
        return x if of_mean is not None and self._input(of_mean).is_same(x) else None

    def _under_mean_square(self, view: View) -> View | None:
        squares = self._under_mean(view)
        x, power = _power(_plain(squares)) if squares else (view, None)
        return self._input(x) if power == 2 else None

    def _under_mean(self, view: View) -> View | None:
        view, count = _plain(view), size_of(self.features)
        if not isinstance(count, int):
            return None
        if view.made_by == "div":
            total, constant, wanted = view.operands()[0], number(view.node.inputs[1]), float(count)
        elif scaled := _beside_a_constant(view, "mul"):
            total, constant, wanted = *scaled, float(rounded(1 / count, view.dtype))
        else:
            return None
        if constant is None or (total := _plain(total)).made_by != "reduce_sum":
            return None
        sizes = [total.node.inputs[0].shape[axis] for axis in total.node.params["axes"]]
        if sum(size != 1 for size in sizes) > 1:
            raise Mismatch("the norm is over several axes")
        if math.prod(sizes) != count or among(total.factors, self.features):
            raise Mismatch("the norm is not over the axis that the matmul contracts")
        if constant != wanted:
            raise Mismatch(f"a sum of {count} features is not divided by {count}")
        return reduced(total, self.features)


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    if ("norm_linear", node) in search.seen:
        return
    first = _read(node, search)
    readers = sorted(set(_matmuls_after(first[2].result.value)), key=lambda each: each.index)
    search.seen.update(("norm_linear", reader) for reader in readers)

    matches: list[Match] = []
    for reader in filter(search.is_free, readers):
        if has_batch_axes(reader):
            continue  # It then counts as needing the norm's result.
        product, side, normalized = first if reader is node else _read(reader, search)
        nodes = between(normalized.x.value, product.operands[side].value)
        _check_dtypes(nodes, normalized, product)
        taken = {each for match in matches for each in match.nodes}
        for match in matches_of(product, search, NormedOperand(side, normalized, nodes), taken):
            if not search.why_beyond_limits(match):
                break
        matches.append(match)  # If none fits, the shortest is refused with its reason.
    yield matches


def _read(node: Node, search: Search) -> tuple[Product, int, Normalized]:
    """The product, which of its operands is normalised, and how."""
    product, failure = Product.behind(View.of(node.output)), Mismatch()
    if has_batch_axes(node) or not product.contracted:
        raise failure
    for side, operand in enumerate(product.operands):
        try:
            return product, side, read_norm(operand, product.contracted, search.claimed)
        except Mismatch as mismatch:
            failure = failure if str(failure) else mismatch
    raise failure


def _matmuls_after(value: Value) -> Iterator[Node]:
    for user in value.users:
        if user.name == DOT:
            yield user
        elif user.name in MOVES or is_float_cast(user):
            yield from _matmuls_after(user.output)


def _check_dtypes(nodes: list[Node], normalized: Normalized, product: Product) -> None:
    """The op skips roundings, but only ones as coarse as those of its own input or product."""
    x_dtype = normalized.x.dtype
    wide = accumulator_dtype(x_dtype)
    for node in nodes:
        for dtype in (each.dtype for each in node.outputs if each.dtype in FLOATS):
            if dtype.itemsize > wide.itemsize or dtype not in (x_dtype, wide, product.dtype):
                raise Mismatch(f"a norm of {x_dtype} passes through {dtype}, as the op would not")


NORM_LINEAR = Pattern("norm_linear", (DOT,), _propose)
