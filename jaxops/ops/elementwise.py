"""`elementwise`: a function of scalars, applied to arrays. XLA fuses it, so it has no kernel."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops._types import PyTree
from jaxops.ops import user_functions
from jaxops.ops.arrays import axis_labels, cast, widened, with_rank

_message = functools.partial(_checks.message, "elementwise")


def elementwise(fn: Callable[..., PyTree], *arrays: ArrayLike) -> PyTree:
    """`fn` of each set of matching elements, with half precision computed in float32.

    >>> elementwise(jax.grad(lambda x, power: x**power), jnp.array([1.0, 2.0]), 3)
    Array([ 3., 12.], dtype=float32)

    Args:
        fn: takes a scalar from each array, and returns a scalar or a pytree of them. It may use
            `jax.lax.cond`, `while_loop` and `jax.grad`.
        *arrays: they broadcast against one another.

    Returns:
        Arrays of the broadcast shape, each in the dtype that `fn` gives for the dtypes of `arrays`.
    """
    _checks.function("elementwise", "fn", fn, "Pass one such as jnp.add.")
    if not arrays:
        raise ValueError(_message("arrays", "is empty", "hold at least one array"))
    named = {f"arrays[{index}]": value for index, value in enumerate(arrays)}
    operands = {name: _checks.array("elementwise", name, each) for name, each in named.items()}
    shape = _common_shape(operands)
    labels = [axis_labels(each) for each in operands.values()]
    values = list(dispatch.align_labelled(operands, labels).values())

    on_scalars = functools.partial(user_functions.call, fn)
    types = _result_types(on_scalars, values)
    wide = [with_rank(widened(each), len(shape)) for each in values]
    if any(jax.typeof(each).sharding.mesh.explicit_axes for each in wide):
        wide = dispatch.broadcast_alike(*wide)  # A vmapped `cond` needs them sharded alike.
    results = _mapped(lambda *scalars: jax.tree.map(jnp.asarray, on_scalars(*scalars)), shape, wide)
    if any(each.shape != shape for each in jax.tree.leaves(results)):
        found = "returns an array when it gets half precision as float32"
        fix = "For a bitcast to 16 bits, cast its argument back first, with astype."
        raise ValueError(_message("fn", found, "return scalars", fix))
    return jax.tree.map(lambda result, each: cast(result, each.dtype), results, types)


def _mapped(fn: Callable[..., PyTree], shape: Sequence[int], values: Sequence[jax.Array]) -> PyTree:
    """A `vmap` for each axis, over just those values that do not broadcast along it."""
    if not shape:
        return fn(*values)
    axes = [0 if each.shape[0] == shape[0] else None for each in values]
    kept = [
        v if axis == 0 else jax.lax.squeeze(v, [0]) for v, axis in zip(values, axes, strict=True)
    ]
    return jax.vmap(lambda *rest: _mapped(fn, shape[1:], rest), axes)(*kept)


def _common_shape(operands: dict[str, jax.Array]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*(each.shape for each in operands.values()))
    except (ValueError, TypeError):
        shapes = ", ".join(str(each.shape) for each in operands.values())
        found, rule = f"have the shapes {shapes}", "broadcast against one another"
        fix = "Axes line up from the right. Add any that are missing, as in x[:, None]."
        raise ValueError(_message("arrays", found, rule, fix)) from None


def _result_types(fn: Callable[..., PyTree], values: Sequence[jax.Array]) -> PyTree:
    """What `fn` returns for scalars of the original dtypes, which must be scalars too."""

    def scalar_type(value: jax.Array) -> jax.core.ShapedArray:
        each = jax.typeof(value)
        return each.update(shape=(), sharding=each.sharding.update(spec=jax.P()))

    traced, types = jax.make_jaxpr(fn, return_shape=True)(*map(scalar_type, values))
    for each in jax.tree.leaves(types):
        if each.shape:
            fix = "Pass an array that it closes over as one of `arrays`."
            raise ValueError(_message("fn", f"gave shape {each.shape}", "return scalars", fix))
    if _reduces_a_scalar(traced.jaxpr):
        found, rule = "takes a sum, mean or maximum", "work on one element at a time"
        fix = "Reduce first, with jaxops.reduce, and pass the result as one of `arrays`."
        raise ValueError(_message("fn", found, rule, fix))
    return types


def _reduces_a_scalar(jaxpr: Jaxpr) -> bool:
    """Detects mistakes such as `x - x.mean()`, which would be zero everywhere."""
    return any(
        (each.primitive.name.startswith("reduce_") and each.params.get("axes") == ())
        or any(map(_reduces_a_scalar, jaxprs_in_params(each.params)))
        for each in jaxpr.eqns
    )
