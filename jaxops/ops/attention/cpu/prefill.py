"""Long sequences, with each tile as one fusion, so that its scores never leave the cache.

XLA:CPU fuses a product, a softmax and another product only if the fusion has one result, operands
of rank 3, and no select or reshape. So the mask is an upper limit on the logits, and each row's
maximum and sum come back in spare columns of the weighted values.

A limit cannot hide NaN. A call with a value that is not finite, or is huge, takes `xla.forward`.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.dispatch import Operands, Results
from jaxops.ops import cpu
from jaxops.ops.attention import xla
from jaxops.ops.attention.cpu.rows import map_rows, span_of
from jaxops.ops.attention.options import AttentionOptions, sequence_lengths
from jaxops.ops.attention.tiles import Block, Blocks, Strip, Visibility

# Small tiles skip more of a causal mask. Large ones spend less time on copying and rescaling.
_MASKED_TILE, _UNMASKED_TILE = 256, 1024
_MIN_KEYS = 512  # Fewer make one or two tiles, which are not worth compiling both forms.
_SPARE_COLUMNS = 16  # Two are used. The rest keep the rows aligned for SIMD.
_LARGEST_OPERAND = 2.0**32
_MASKED = -(2.0**120)  # Below any product of such operands.


def suits(options: AttentionOptions, types: Operands) -> bool:
    queries, keys = sequence_lengths(types)
    is_plain = "bias" not in types and options.soft_cap is None and options.precision is None
    has_fast_product = types["query"].dtype in (np.float32, jnp.bfloat16)
    is_long = keys >= _MIN_KEYS and 4 * queries >= _MIN_KEYS
    return is_plain and has_fast_product and is_long and 0 < abs(options.scale) <= _LARGEST_OPERAND


def forward(options: AttentionOptions, operands: Operands) -> Results:
    def is_moderate(name: str) -> jax.Array:
        return (jnp.abs(operands[name].astype(np.float32)) <= _LARGEST_OPERAND).all()

    return lax.cond(
        is_moderate("query") & is_moderate("key") & is_moderate("value"),
        lambda: map_rows(lambda own, row: _attend(options, own), operands, whole=()),
        lambda: xla.forward(replace(options, residual=True), **operands),
    )


def _attend(options: AttentionOptions, operands: Operands) -> Results:
    """For a batch of one row."""
    visibility, lengths = Visibility(options, operands), sequence_lengths(operands)
    is_unmasked = visibility.mask(*map(Block, lengths)) is None
    side = _UNMASKED_TILE if is_unmasked else _MASKED_TILE
    queries, keys = (Blocks.of_at_most(side, length) for length in lengths)
    dtype = cpu.product_dtype(operands["query"].dtype)
    # In bfloat16, scaling an operand by anything but a power of two would round it.
    is_exact = dtype == np.float32 or abs(math.frexp(options.scale)[0]) == 0.5
    of_keys, of_logits = (options.scale, 1.0) if is_exact else (1.0, options.scale)
    key = operands["key"][0].astype(dtype).transpose(1, 2, 0) * math.copysign(
        of_keys, options.scale
    )
    value = operands["value"][0].astype(dtype).transpose(1, 0, 2)

    def attend_strip(results: Results, block: Block, needed: jax.Array | None) -> Results:
        strip = Strip(options, operands, block, keys, needed)
        query = strip.take("query").astype(dtype)

        def accumulate(index: jax.Array, softmax: Results) -> Results:
            visible = visibility.mask(block, keys[index])
            arrays = query[0], keys[index].take(key, 2), keys[index].take(value, 1)
            partial = _fused_tile(*arrays, None if visible is None else visible[0], abs(of_logits))
            return _merge(softmax, partial, abs(of_logits))

        start = xla.no_keys_yet(query, operands)
        row_max, row_sum, sums = lax.fori_loop(*span_of(needed, keys), accumulate, start)
        is_empty = row_max <= _MASKED
        row_max = jnp.where(is_empty, 0, row_max) * abs(of_logits)
        softmax = row_max, jnp.where(is_empty, 0, row_sum), sums
        return xla.put_results(results, strip, softmax, may_have_empty_rows=True)

    table = visibility.needed_tiles(queries, keys)
    return queries.fold(attend_strip, xla.zero_results(operands), table)


def _fused_tile(
    query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array | None, scale: float
) -> Results:
    """A tile's maximum product, and the sums of its weights and of its weighted values.

    Args:
        query: `[k, g, t, d]`. The results have a batch axis before those three.
        key: `[k, d, s]`.
        value: `[k, s, e]`.
        visible: broadcasts to `[k, g, t, s]`.
        scale: multiplies the products, and is positive.
    """
    (heads, group, queries, _), (_, keys, size) = query.shape, value.shape
    limit = None
    if visible is not None:
        visible = jnp.broadcast_to(visible, (len(visible), group, queries, keys))
        limit = jnp.where(visible, np.float32(np.inf), np.float32(_MASKED))
        limit = limit.reshape(-1, keys) if len(limit) == 1 else limit.reshape(heads, -1, keys)
    columns = np.eye(size + _SPARE_COLUMNS, dtype=np.float32)[size : size + 2]
    # The barriers keep reshapes and selects out of the fusion, and constants from being folded.
    query, key, value, limit, columns = lax.optimization_barrier(
        (query.reshape(heads, group * queries, -1), key, value, limit, tuple(columns))
    )

    products = jnp.matmul(query, key, preferred_element_type=np.float32)
    if limit is not None:
        products = jnp.minimum(products, jnp.broadcast_to(limit, products.shape))
    row_max = products.max(-1)
    shifted = products - lax.broadcast_in_dim(row_max, products.shape, (0, 1))
    weights = jnp.exp(shifted if scale == 1 else shifted * scale)
    sums = jnp.matmul(weights.astype(value.dtype), value, preferred_element_type=np.float32)
    packed = jnp.pad(sums, ((0, 0), (0, 0), (0, _SPARE_COLUMNS)))
    for statistic, column in zip((row_max, weights.sum(-1)), columns, strict=True):
        # Widened first, since arithmetic on an array as small as this would end the fusion.
        wide = lax.broadcast_in_dim(statistic, packed.shape, (0, 1))
        packed += wide * lax.broadcast_in_dim(column, packed.shape, (2,))
    packed = lax.optimization_barrier(packed).reshape(1, heads, group, queries, -1)
    return packed[..., size : size + 1], packed[..., size + 1 : size + 2], packed[..., :size]


def _merge(first: Results, second: Results, scale: float) -> Results:
    """The online softmax of two sets of keys, from each one's."""
    row_max = jnp.maximum(first[0], second[0])
    a, b = (jnp.exp((each[0] - row_max) * scale) for each in (first, second))
    return row_max, first[1] * a + second[1] * b, first[2] * a + second[2] * b
