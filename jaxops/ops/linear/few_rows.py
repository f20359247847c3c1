"""Products with few rows on a CPU, as in decoding. They read the weight once, and never copy it.

XLA:CPU's own product repacks its right operand on every call, and first converts a half-precision
weight to float32 if there is one row. Each form here avoids that for one kind of call.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jaxops.dispatch import Call, Results, partition
from jaxops.dispatch.call import shape_of
from jaxops.ops.arrays import cast, widened
from jaxops.ops.linear import xla
from jaxops.ops.linear.xla import LinearOptions, cast_dtype

MAX_ROWS = 32  # With more, the arithmetic takes longer than reading the weight does.
_MIN_ELEMENTS = 1 << 14  # A smaller weight is in the cache, and one product is one launch.
_TERMS = 16  # More terms leave a smaller temporary, but need more registers.
_BLOCK_ELEMENTS = 1 << 18  # A converted block of the weight stays in the L2 cache.


def has_few(shape: Sequence[Any]) -> bool:
    """Whether an `x` of this shape, which may be symbolic, has few rows."""
    rows = math.prod(shape[:-1])
    return isinstance(rows, int) and 0 < rows <= MAX_ROWS


def lower(
    forward: Callable[..., Results], ctx: mlir.LoweringRuleContext, *operands: Any, call: Call
) -> Sequence[Any]:
    """The `lower_xla` of an op whose `forward` takes the function for its products first."""

    def with_few_rows(*operands: jax.Array) -> Results:
        return forward(product, call.options, **call.vmaps_as_rows(operands))

    x, weight = map(shape_of, ctx.avals_in[:2])
    compute_dtype = weight.dtype if call.options.weight_cast is None else call.options.weight_cast
    suits = (
        partition.is_for_one_cpu(ctx)
        and not call.maps_a_weight
        and has_few(shape_of(ctx.avals_out[0]).shape)
        and all(isinstance(size, int) for size in weight.shape)
        and weight.size >= _MIN_ELEMENTS
        and max(x.dtype.itemsize, compute_dtype.itemsize) <= 4
        and (call.options.precision is None or isinstance(call.options.precision, lax.Precision))
    )
    return mlir.lower_fun(with_few_rows if suits else call.xla)(ctx, *operands)


def product(options: LinearOptions, x: jax.Array, weight: jax.Array, dtype: DTypeLike) -> jax.Array:
    """What `xla.product` gives."""
    compute_dtype = cast_dtype(options.weight_cast, weight)
    # Without the barrier, XLA would compute `x` again for each element of the weight, and would
    # store a converted weight if two products share it.
    rows, weight = lax.optimization_barrier(
        (widened(cast(x, compute_dtype)).reshape(-1, x.shape[-1]), weight)
    )
    axis = int(options.transpose_weight)
    if len(rows) == 1 and weight.dtype == compute_dtype == np.float32:
        # With the weight on the left, XLA runs its own matrix-vector loop.
        y = lax.dot_general(weight, rows[0], (((axis,), (0,)), ((), ())))
    elif options.transpose_weight:  # One fusion converts, multiplies and sums.
        y = (widened(weight)[None] * rows[:, None]).sum(2)
    elif len(rows) == 1 and len(weight) >= _TERMS:
        y = _term_by_term(rows[0], weight)
    elif len(rows) > 1 and weight.dtype == compute_dtype:
        y = xla.product(options, rows, weight, np.float32)
    else:
        y = _block_by_block(rows, weight)
    return cast(y.reshape(*x.shape[:-1], weight.shape[1 - axis]), dtype)


def _term_by_term(row: jax.Array, weight: jax.Array) -> jax.Array:
    """`[in] @ [in, out]`. A sum that is written out is one parallel loop, conversion and all."""
    step, rest = divmod(len(row), _TERMS)

    def term(start: int, size: int) -> jax.Array:
        return widened(weight[start : start + size]) * row[start : start + size, None]

    partial = functools.reduce(operator.add, (term(at * step, step) for at in range(_TERMS)))
    total = lax.optimization_barrier(partial).sum(0)
    return total + term(_TERMS * step, rest).sum(0) if rest else total


def _block_by_block(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """`[rows, in] @ [in, out]`, converting a few rows of the weight at a time."""
    size = min(max(_BLOCK_ELEMENTS // weight.shape[1], 16), len(weight))
    count, rest = divmod(len(weight), size)

    def block(start: int | jax.Array, size: int) -> jax.Array:
        take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return take(rows, start, size, 1) @ widened(take(weight, start, size, 0))

    first = block(count * size, rest)  # Zeros, if nothing is left over.
    return lax.fori_loop(0, count, lambda at, total: total + block(at * size, size), first)
