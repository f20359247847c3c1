"""How a trial tells a right kernel from a wrong one: sample operands, an error and a tolerance."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.dispatch.call import Call
from jaxops.dispatch.op import Results


@jax.jit
def relative_error(results: Results, expected: Results) -> jax.Array:
    """The error of the worst row, along the last axis, of any result.

    Rows are judged apart because their sizes differ widely: in causal attention the first query's
    output is a hundred times the last one's. A row's error is the root mean square of its errors
    over that of its values, in which rounding averages out and a small bias shows. One wrong
    element would not show there, so each element counts too, at half its relative error.
    """

    def worst(result: jax.Array, truth: jax.Array) -> jax.Array:
        # Below the dtype's normal numbers, where float16 puts a long softmax, error is absolute.
        smallest = float(jnp.finfo(result.dtype).tiny)
        result, truth = (jnp.atleast_1d(each).astype(jnp.float32) for each in (result, truth))
        same = (result == truth) | (jnp.isnan(result) & jnp.isnan(truth))
        difference = jnp.where(same, 0, jnp.abs(result - truth))
        size = jnp.where(jnp.isfinite(truth), jnp.abs(truth), 0)

        row_size = _root_mean_square(size)
        # A row that cancels to nearly zero has the rounding errors of an ordinary row.
        row_size = jnp.maximum(row_size, row_size.mean() / 4) + smallest
        of_rows = _root_mean_square(difference / row_size)
        error = jnp.maximum(of_rows, difference / (size + row_size) / 2)
        return jnp.max(jnp.where(jnp.isnan(error), jnp.inf, error))

    return jnp.stack([worst(*pair) for pair in zip(results, expected, strict=True)]).max()


def _root_mean_square(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True))


def tolerance(call: Call, arrays: Sequence[Any]) -> float:
    """A few roundings in the narrowest dtype, and room for float32 sums in another order."""
    floats = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in floats)
    return max(2 * epsilon, 1e-4, call.op.tolerance(call.options))
