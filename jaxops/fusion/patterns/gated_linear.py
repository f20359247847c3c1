"""`activation(x @ gate) * (x @ up)`, the first half of a gated MLP, rewritten as `gated_linear`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxops import dispatch
from jaxops.fusion.graph.dataflow import Node
from jaxops.fusion.graph.views import (
    Mismatch,
    View,
    common,
    is_float_cast,
    nodes_between,
    source,
    without,
)
from jaxops.fusion.patterns.elementwise import Chain, chains_after
from jaxops.fusion.patterns.linear import ChainFunction, chain_function, check_result_dtype
from jaxops.fusion.patterns.matmul import DOT, Matmul, has_batch_axes
from jaxops.fusion.search import Match, Operand, Pattern, Search
from jaxops.ops.arrays import accumulator_dtype, cast
from jaxops.ops.gated_linear.op import GATED_LINEAR
from jaxops.ops.gated_linear.xla import GatedOptions

_FACTORS = ("x", "gate_weight", "up_weight")


@dataclass(frozen=True)
class _ComputeGated:
    """`x` is `[..., features]`, and each weight is `[features, columns]` or its transpose."""

    options: GatedOptions
    dtype: np.dtype
    function: ChainFunction | None

    def __call__(self, **arrays: jax.Array) -> jax.Array:
        op, options = GATED_LINEAR, self.options
        operands = dispatch.align(op, options, **{n: cast(arrays[n], self.dtype) for n in _FACTORS})
        if self.function is not None:
            unrounded = replace(options, out_dtype=accumulator_dtype(self.dtype))
            (gate,) = dispatch.result_types(op, unrounded, **operands)
            activation, captured = self.function.as_epilogue(op, gate, arrays)
            options, operands = replace(options, activation=activation), operands | captured
        return dispatch.bind(op, options, dispatch.requested(op, None), **operands)[0]


def _propose(node: Node, search: Search) -> Iterator[list[Match]]:
    gate = Matmul.from_result(View.of(node.output))
    if has_batch_axes(node) or not gate.contracted:
        return
    wide = accumulator_dtype(gate.dtype)
    for chain in chains_after(gate.result, search.is_free, search.operands, wide):
        if chain.views and chain.result.made_by == "mul":
            for other in chain.outside_operands(chain.result):
                if (up := source(other, through=is_float_cast)).made_by == DOT:
                    yield [_match(gate, Matmul.from_result(up), chain, search)]


def _match(gate: Matmul, up: Matmul, chain: Chain, search: Search) -> Match:
    sizes = [[factor.size for factor in each.contracted] for each in (gate, up)]
    if (
        has_batch_axes(up.node)
        or sizes[0] != sizes[1]
        or without(gate.result.factors, up.result.factors)
    ):
        raise Mismatch
    for ours, theirs in zip(gate.contracted, up.contracted, strict=True):
        theirs.parts = (ours,)  # So that the two matmuls' operands can be compared.
    x, gate_weight, up_weight = _factors(gate, up)
    if (gate.dtype, gate.precision) != (up.dtype, up.precision):
        raise Mismatch("its matmuls differ in dtype or precision")
    check_result_dtype(gate)
    check_result_dtype(up)

    activation = Chain(chain.start, chain.views[:-1])
    views = activation.elementwise_views
    if activation.parts() and not search.config.elementwise:
        raise Mismatch
    function, captured = chain_function(activation, views) if views else (None, {})

    features, columns = gate.contracted, without(gate_weight.factors, gate.contracted)
    rows = tuple(axis for axis in x.layout if not common(axis, features))
    transposed = bool(common(gate_weight.factors[:1], columns))
    layout, weight_layout = (
        (*rows, columns),
        (columns, features) if transposed else (features, columns),
    )
    operands = {
        "x": Operand(x, (*rows, features)),
        "gate_weight": Operand(gate_weight, weight_layout),
        "up_weight": Operand(up_weight, weight_layout),
        **{name: Operand(each, layout, broadcasts=True) for name, each in captured.items()},
    }
    after_up = nodes_between(up.result.value, chain.result.value, with_leading_shape_ops=True)
    options = GatedOptions(None, transposed, gate.precision, chain.result.dtype)
    return Match.of(
        op=GATED_LINEAR.name,
        parts=["matmul", *activation.parts(), "matmul", "mul"],
        anchor=gate.node,
        nodes=[gate.node, up.node, *chain.nodes, *after_up],
        operands=operands,
        compute=_ComputeGated(options, gate.dtype, function),
        compute_layout=layout,
        result=chain.result,
    )


def _factors(gate: Matmul, up: Matmul) -> tuple[View, View, View]:
    """The operand that the two matmuls share, and the other operand of each."""
    for x, gate_weight in (gate.operands, gate.operands[::-1]):
        for other_x, up_weight in (up.operands, up.operands[::-1]):
            if x.dtype == other_x.dtype and _before_cast(x).is_same(_before_cast(other_x)):
                return x, source(gate_weight), source(up_weight)
    raise Mismatch


def _before_cast(view: View) -> View:
    """Each layer of a library casts its input for itself."""
    view = source(view)
    return source(view.operands()[0]) if view.made_by and is_float_cast(view.node) else view


PATTERN = Pattern(
    name="gated_linear",
    anchors=(DOT,),
    propose=_propose,
    main_operands=_FACTORS,
    is_enabled=lambda config: config.gated_linear,
    matmul_ops={GATED_LINEAR.name: ()},
)
