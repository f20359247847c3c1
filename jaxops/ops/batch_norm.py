"""`batch_norm`, in plain JAX: XLA fuses it, and with `axis_name` it contains collectives."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.ops.arrays import accumulator_dtype, axis_labels, cast
from jaxops.ops.moments import moments

Statistics = tuple[jax.Array, jax.Array]

_MEAN, _VARIANCE = "statistics[0]", "statistics[1]"
_message = functools.partial(_checks.message, "batch_norm")


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    statistics: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    training: bool,
    momentum: ArrayLike = 0.99,
    epsilon: float = 1e-5,
    axis: int | Sequence[int] = -1,
    axis_name: Hashable | list[Hashable] = None,
    where: ArrayLike | None = None,
) -> tuple[jax.Array, Statistics]:
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, for each feature.

    >>> batch_norm(jnp.array([[1.0], [5.0]]), training=True, momentum=0.5)[1]
    (Array([1.5], dtype=float32), Array([2.5], dtype=float32))

    Args:
        x: an array with the features along `axis`. The statistics are over all its other axes.
        scale: `[features]`, or None for ones.
        offset: `[features]`, or None for zeros.
        statistics: the running `(mean, variance)`. In training, None starts them at zeros and ones.
        training: true normalises by the batch's own statistics, and false by `statistics`.
        momentum: the weight of the old statistics in the moving average, as in Flax. PyTorch's
            `momentum` is `1 - momentum`.
        epsilon: added to the variance.
        axis: the axis of the features, or a tuple of them.
        axis_name: axes of `shard_map`, `pmap` or `vmap` to synchronise the statistics over.
        where: a mask that broadcasts to `x`; only what is true counts towards the statistics.

    Returns:
        An array of `x`'s shape and dtype, and the statistics: updated if training, and
        otherwise unchanged.
    """
    x = _checks.rows("batch_norm", x)
    training = _checks.flag("batch_norm", "training", training)
    if axis is None:
        raise TypeError(_message("axis", "is None", "be the features' axis, such as -1"))
    features = _checks.axes("batch_norm", axis, x.shape)
    axis_names = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    if training and axis_names is not None:
        _check_axis_name(axis_names)
    given = {"scale": scale, "offset": offset} | _running_statistics(
        statistics, training, x, features
    )
    parameters = {
        name: _parameter(name, value, x, features)
        for name, value in given.items()
        if value is not None
    }
    operands = {"x": x} | parameters
    labels = [axis_labels(x), *[tuple(map(str, features))] * len(parameters)]
    if (keep := _checks.where("batch_norm", where, x)) is not None:
        operands["keep"] = keep
        labels.append(axis_labels(keep))

    y, updated = _batch_norm(
        dispatch.align_labelled(operands, labels),
        _momentum(momentum),
        training=training,
        epsilon=_checks.number("batch_norm", "epsilon", epsilon, least=0),
        batch_axes=tuple(each for each in range(-x.ndim, 0) if each not in features),
        axis_name=axis_names,
    )
    return y, updated or (parameters[_MEAN], parameters[_VARIANCE])


# Not `eager.as_one_program`: without a `jit` here, tracing and an eager `grad` are slower.
@functools.partial(jax.jit, static_argnames=("training", "epsilon", "batch_axes", "axis_name"))
def _batch_norm(
    operands: dispatch.Operands,
    momentum: ArrayLike,
    *,
    training: bool,
    epsilon: float,
    batch_axes: tuple[int, ...],
    axis_name: Hashable,
) -> tuple[jax.Array, Statistics | None]:
    dtype, keep = accumulator_dtype(operands["x"].dtype), operands.get("keep")
    x = cast(operands["x"], dtype)
    if keep is not None:  # Masked entries are normalised too, but a NaN would spoil the gradients.
        x = jnp.where(keep | jnp.isfinite(x), x, 0)

    def broadcast(name: str) -> jax.Array:
        return jax.lax.expand_dims(cast(operands[name], dtype), batch_axes)

    def moving_average(name: str, new: jax.Array) -> jax.Array:
        weight = jnp.asarray(momentum).astype(dtype)
        mixed = jnp.where(count > 0, weight * broadcast(name) + (1 - weight) * new, broadcast(name))
        return cast(jax.lax.squeeze(mixed, batch_axes), operands[name].dtype)

    if training:
        count, pivot, correction, variance = moments(x, batch_axes, keep, axis_name)
        centred = x - pivot - correction
        updated = moving_average(_MEAN, pivot + correction), moving_average(_VARIANCE, variance)
    else:
        centred, variance, updated = x - broadcast(_MEAN), broadcast(_VARIANCE), None

    gain = jax.lax.rsqrt(variance + epsilon)
    y = centred * (gain * broadcast("scale") if "scale" in operands else gain)
    y = y + broadcast("offset") if "offset" in operands else y
    return cast(y, operands["x"].dtype), updated


def _running_statistics(
    value: object, training: bool, x: jax.Array, features: tuple[int, ...]
) -> dict[str, ArrayLike]:
    """The mean and the variance, under the names that errors give them."""
    if value is None and training:
        shape, dtype = [x.shape[axis] for axis in features], accumulator_dtype(x.dtype)
        value = jnp.zeros(shape, dtype), jnp.ones(shape, dtype)
    if value is None:
        rule = "be the (mean, variance) that training returned, since training=False"
        raise ValueError(_message("statistics", "is None", rule))
    if not isinstance(value, tuple | list) or len(value) != 2 or any(v is None for v in value):
        found = jax.tree.map(lambda leaf: "array" if hasattr(leaf, "shape") else leaf, value)
        rule = "be a pair of arrays, (mean, variance)"
        raise TypeError(_message("statistics", f"is {found}", rule))
    return {_MEAN: value[0], _VARIANCE: value[1]}


def _parameter(name: str, value: object, x: jax.Array, features: tuple[int, ...]) -> jax.Array:
    parameter = _checks.float_array("batch_norm", name, value)
    if parameter.shape != (shape := tuple(x.shape[axis] for axis in features)):
        found = f"has shape {parameter.shape}"
        rule = f"have shape {shape}: one value for each feature of `x`, whose shape is {x.shape}"
        raise ValueError(_message(name, found, rule, "For NCHW, pass axis=1."))
    return parameter


def _momentum(value: Any) -> ArrayLike:
    if getattr(value, "shape", None) == ():
        if isinstance(value, jax.core.Tracer):
            return value
        value = value.item()
    fix = "It may be traced, if it is a scalar." if isinstance(value, jax.core.Tracer) else ""
    return _checks.number("batch_norm", "momentum", value, least=0, most=1, fix=fix)


def _check_axis_name(axis_name: Hashable) -> None:
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        rule = "name an axis of a shard_map, pmap or vmap around this call"
        fix = "Under jit alone leave it out: a sharded array is one batch."
        raise ValueError(_message("axis_name", f"is {axis_name!r}", rule, fix)) from None
