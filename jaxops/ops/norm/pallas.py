"""The adapter to the norms' backward kernel. The forward pass needs none: XLA fuses it well."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops.dispatch import Results
from jaxops.ops.mosaic import mosaic_kernel
from pallas_kernels.rows import norm_backward


def _backward(
    launch: Callable[..., jax.Array],
    options: tuple[()],
    tangent: jax.Array,
    x: jax.Array,
    rstd: jax.Array,
    mean: jax.Array | None = None,
    scale: jax.Array | None = None,
) -> Results:
    x = jnp.broadcast_to(x, tangent.shape)  # `vmap` may have mapped only the cotangent.
    mean, rstd = jax.tree.map(lambda each: jnp.broadcast_to(each, x.shape[:-1]), (mean, rstd))
    return (launch(x, mean, rstd, scale, tangent),)


BACKWARD = mosaic_kernel(norm_backward, _backward)
