"""How autotuning detects a wrong kernel: sample operands, a measure of error and a tolerance."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops.dispatch.call import Call
from jaxops.dispatch.op import ArrayType, Results


def sample_operands(call: Call, types: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
    """Random operands that the op can make sense of. A mask keeps most entries."""

    def noise(key: jax.Array, each: jax.ShapeDtypeStruct) -> ArrayType:
        if jnp.issubdtype(each.dtype, jnp.floating):
            return jax.random.normal(key, each.shape, jnp.float32).astype(each.dtype)
        return jax.random.bernoulli(key, 0.8, each.shape) if each.dtype == bool else each

    op_key, *keys = jax.random.split(jax.random.key(0), 1 + len(types))
    operands = call.op.sample(call.options, op_key, call.named(list(map(noise, keys, types))))
    for name, operand in operands.items():
        if isinstance(operand, jax.ShapeDtypeStruct):
            raise NotImplementedError(
                f"{call.op.name} has no sample for its integer operand `{name}`: give one in "
                "`Op.sample`"
            )
    return [operands[name] for name in call.names]


def sample_mask(key: jax.Array, mask: ArrayType) -> jax.Array:
    """A sample of a mask. In one of integers, any single bit means keep, the highest included."""
    if mask.dtype == bool:
        return mask
    keep_key, bit_key = jax.random.split(key)
    bits = jax.random.randint(bit_key, mask.shape, 0, jnp.iinfo(mask.dtype).bits)
    keep = jax.random.bernoulli(keep_key, 0.8, mask.shape)
    return keep.astype(mask.dtype) << bits.astype(mask.dtype)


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
    """Of each row of `x >= 0`, scaled so that the squares neither overflow nor vanish."""
    row_max = x.max(-1, keepdims=True)
    scaled = x / jnp.where(row_max == 0, 1, row_max)
    return row_max * jnp.sqrt(jnp.mean(scaled * scaled, axis=-1, keepdims=True))


def tolerance(call: Call, arrays: Sequence[ArrayType]) -> float:
    """A few roundings in the narrowest dtype, and room for float32 sums in another order.

    In bfloat16 that is 2%. Two correct versions of attention's gradient differ by up to 1.5%.
    """
    floats = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in floats)
    return max(2.5 * epsilon, 1e-4, call.op.tolerance(call.options))
