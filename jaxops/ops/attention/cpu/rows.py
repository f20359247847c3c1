"""One row of the batch at a time, so that each skips the keys that are masked for itself."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.dispatch import Operands, Results
from jaxops.ops.attention.tiles import Blocks


def map_rows(
    function: Callable[[Operands, jax.Array], Results], operands: Operands, whole: tuple[str, ...]
) -> Results:
    """`function(operands, row)` with batch axes of size 1, except on the operands in `whole`."""
    batch = len(operands["query"])
    if batch == 1:
        return function(operands, jnp.int32(0))

    def of_row(row: jax.Array) -> Results:
        own = {
            name: lax.dynamic_index_in_dim(each, row, allow_negative_indices=False)
            for name, each in operands.items()
            if name not in whole and len(each) > 1
        }
        return tuple(result[0] for result in function(operands | own, row))

    return lax.map(of_row, lax.iota(jnp.int32, batch))


def span_of(needed: jax.Array | None, blocks: Blocks) -> tuple[jax.Array, jax.Array]:
    """The index of the first block that is `needed`, and one past the last. None means all."""
    index = lax.iota(jnp.int32, blocks.count)
    needed = index >= 0 if needed is None else needed
    return jnp.where(needed, index, blocks.count).min(), jnp.where(needed, index + 1, 0).max()
