"""`matmul`: NumPy's batching and broadcasting, on top of `linear`'s op and kernel."""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks, dispatch
from jaxops.ops import eager
from jaxops.ops.arrays import accumulator_dtype, axis_labels, cast, with_rank
from jaxops.ops.linear.op import MATMUL
from jaxops.ops.linear.xla import LinearOptions
from jaxops.ops.mosaic import XlaOrPallas

_BOOLEAN, _INTEGER, _FLOAT, _COMPLEX = range(4)  # Each kind can represent those before it.
_KINDS = {jnp.integer: _INTEGER, jnp.floating: _FLOAT, jnp.complexfloating: _COMPLEX}


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: jax.lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: XlaOrPallas | None = None,
) -> jax.Array:
    """`a @ b`, accumulated in 32 bits or more and rounded once.

    >>> matmul(jnp.ones((5, 1, 2, 3), jnp.bfloat16), jnp.ones((4, 3, 6))).shape
    (5, 4, 2, 6)

    Args:
        a: `[..., m, k]`, or `[k]`.
        b: `[..., k, n]`, or `[k]`. The leading axes broadcast against those of `a`.
        precision: as in `jax.lax.dot_general`.
        compute_dtype: what both are cast to. By default `a.dtype`, if that is floating point and
            `b` is not complex, and otherwise what the two promote to.
        out_dtype: by default that same dtype, with integers widened to 32 bits.
        implementation: "xla", "pallas", "interpret", or None for the fastest.

    Returns:
        `[..., m, n]`, without `m` if `a` is a vector, and without `n` if `b` is.
    """
    requested = dispatch.requested(MATMUL, implementation)
    a, b = _checks.array("matmul", "a", a), _checks.array("matmul", "b", b)
    _check_shapes(a, b)
    common = _common_dtype(a, b)
    compute_dtype = _checked_dtype("compute_dtype", compute_dtype, common)
    if _kind(compute_dtype) > _kind(common):
        common = compute_dtype
    result = accumulator_dtype(common) if _kind(common) == _INTEGER else common
    out_dtype = _checked_dtype("out_dtype", out_dtype, result)
    options = LinearOptions(None, None, False, _checks.precision("matmul", precision), out_dtype)
    return _compute(options, requested, compute_dtype, (a, b))


@eager.as_one_program
def _compute(
    options: LinearOptions,
    implementation: str | None,
    compute_dtype: np.dtype,
    operands: tuple[jax.Array, jax.Array],
) -> jax.Array:
    a, b = operands
    vector_axes = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    a = cast(a[None] if a.ndim == 1 else a, compute_dtype)
    b = cast(b[:, None] if b.ndim == 1 else b, compute_dtype)

    def product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
        return dispatch.bind(MATMUL, options, implementation, x=rows, weight=matrix)[0]

    y = _over_the_batch(product, *_aligned(a, b))
    return jax.lax.squeeze(y, vector_axes) if vector_axes else y


def _aligned(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`a` and `b` with shardings that agree."""
    labels = [
        (*axis_labels(a)[:-1], "k"),
        (*axis_labels(b)[:-2], "k", "n"),
    ]
    operands = dispatch.vary_alike(dispatch.align_labelled({"a": a, "b": b}, labels, ("k",)))
    return operands["a"], operands["b"]


def _over_the_batch(product: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """`vmap` `product` over the batch axes of `b`. Where `b` broadcasts, `a` just has more rows.

    Nothing is broadcast in memory, and the kernel is launched once for each matrix of `b`.
    """
    a = with_rank(a, max(a.ndim, b.ndim))
    if b.ndim == 2:
        return product(a, b)
    axis = a.ndim - b.ndim
    if b.shape[0] == 1:
        return _over_the_batch(product, a, jax.lax.squeeze(b, [0]))

    def inner(a: jax.Array, b: jax.Array) -> jax.Array:
        return _over_the_batch(product, a, b)

    if a.shape[axis] == 1:
        return jax.vmap(inner, (None, 0), axis)(jax.lax.squeeze(a, [axis]), b)
    return jax.vmap(inner, (axis, 0), axis)(a, b)


def _check_shapes(a: jax.Array, b: jax.Array) -> None:
    for name, operand in (("a", a), ("b", b)):
        if operand.ndim == 0:
            fix = "Scale with `*`."
            raise ValueError(_checks.message("matmul", name, "is a scalar", "have an axis", fix))
    if b.shape[max(b.ndim - 2, 0)] != a.shape[-1]:
        rule = f"be [..., k, n] or [k] with k = {a.shape[-1]}, since `a` has shape {a.shape}"
        fix = "Did you mean b.mT?" if b.shape[-1] == a.shape[-1] else ""
        raise ValueError(_checks.message("matmul", "b", f"has shape {b.shape}", rule, fix))
    for left, right in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False):
        if left != right and 1 not in (left, right):
            found = f"has the leading axes {b.shape[:-2]}"
            rule = f"broadcast against those of `a`, {a.shape[:-2]}"
            fix = "Axes line up from the right. Add any that are missing."
            raise ValueError(_checks.message("matmul", "b", found, rule, fix))


def _kind(dtype: DTypeLike) -> int:
    return next((kind for base, kind in _KINDS.items() if jnp.issubdtype(dtype, base)), _BOOLEAN)


def _common_dtype(a: jax.Array, b: jax.Array) -> np.dtype:
    if _kind(a.dtype) == _FLOAT and _kind(b.dtype) != _COMPLEX:
        return a.dtype
    if _kind(b.dtype) == _FLOAT and _kind(a.dtype) != _COMPLEX:
        return b.dtype
    with jax.numpy_dtype_promotion("standard"):
        common = jnp.result_type(a.dtype, b.dtype)
    return np.dtype(np.int32) if _kind(common) == _BOOLEAN else common


def _checked_dtype(name: str, value: DTypeLike | None, default: np.dtype) -> np.dtype:
    """`value` or `default`. It may be narrower, but may not drop fractions or imaginary parts."""
    if value is None:
        return default
    with contextlib.suppress(TypeError):
        if _kind(jnp.dtype(value)) >= _kind(default):
            return jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    kind = {_FLOAT: "floating-point", _COMPLEX: "complex"}.get(_kind(default), "numeric")
    rule = f"be a {kind} dtype, such as {default}"
    raise TypeError(_checks.message("matmul", name, f"is {value!r}", rule))
