"""LayerNorm or RMSNorm and the matmuls that it feeds, as one norm + linear op for each."""

from collections.abc import Iterator

from jaxops.fusion.axes import Mismatch
from jaxops.fusion.constants import FLOATS
from jaxops.fusion.graph import Node, Value
from jaxops.fusion.match import Match, between
from jaxops.fusion.patterns.linear import NormedOperand, has_batch_axes, matches_of
from jaxops.fusion.reading.norm import Normalized, read_norm
from jaxops.fusion.reading.products import DOT, Product
from jaxops.fusion.search import Pattern, Search
from jaxops.fusion.views import MOVES, View, is_float_cast
from jaxops.ops.arrays import accumulator_dtype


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
