"""`batch_norm`, in plain JAX: XLA fuses it, and `axis_name` puts collectives inside it."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.ops.arrays import accumulator_dtype, axis_labels, cast
from jaxops.ops.moments import moments

Statistics = tuple[jax.Array, jax.Array]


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
    axis_name: Any = None,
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
        momentum: the weight of the old statistics in the new, as in Flax. PyTorch's is one less
            this.
        epsilon: added to the variance.
        axis: the axis of the features, or a tuple of them.
        axis_name: axes of `shard_map`, `pmap` or `vmap` over which the batch goes on.
        where: a mask that broadcasts to `x`; only what is true counts towards the statistics.

    Returns:
        An array of `x`'s shape and dtype, and the statistics: updated if training, else as they
        came.
    """
    x = _checks.rows("batch_norm", x)
    training = _checks.flag("batch_norm", "training", training)
    if axis is None:
        raise TypeError("batch_norm: `axis` is None, but must be the features' axis, such as -1.")
    features = _checks.axes("batch_norm", axis, x.shape)
    if training and axis_name is not None:
        _check_bound(axis_name)
    given = {"scale": scale, "offset": offset} | _running(statistics, training, x, features)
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
        over=tuple(each for each in range(-x.ndim, 0) if each not in features),
        axis_name=tuple(axis_name) if isinstance(axis_name, list) else axis_name,
    )
    return y, updated or (parameters["statistics[0]"], parameters["statistics[1]"])


@functools.partial(jax.jit, static_argnames=("training", "epsilon", "over", "axis_name"))
def _batch_norm(
    operands: dispatch.Operands,
    momentum: Any,
    *,
    training: bool,
    epsilon: float,
    over: tuple[int, ...],
    axis_name: Any,
) -> tuple[jax.Array, Statistics | None]:
    dtype, keep = accumulator_dtype(operands["x"].dtype), operands.get("keep")
    x = cast(operands["x"], dtype)
    if keep is not None:  # Masked entries are normalised too, but a NaN would spoil the gradients.
        x = jnp.where(keep | jnp.isfinite(x), x, 0)

    def spread(name: str) -> jax.Array:
        return jax.lax.expand_dims(cast(operands[name], dtype), over)

    def blended(name: str, new: jax.Array) -> jax.Array:
        weight = jnp.asarray(momentum).astype(dtype)
        mixed = jnp.where(count > 0, weight * spread(name) + (1 - weight) * new, spread(name))
        return cast(jax.lax.squeeze(mixed, over), operands[name].dtype)

    if training:
        count, pivot, excess, variance = moments(x, over, keep, axis_name)
        centred = x - pivot - excess
        updated = blended("statistics[0]", pivot + excess), blended("statistics[1]", variance)
    else:
        centred, variance, updated = x - spread("statistics[0]"), spread("statistics[1]"), None

    gain = jax.lax.rsqrt(variance + epsilon)
    y = centred * (gain * spread("scale") if "scale" in operands else gain)
    y = y + spread("offset") if "offset" in operands else y
    return cast(y, operands["x"].dtype), updated


def _running(value: Any, training: bool, x: jax.Array, features: tuple[int, ...]) -> dict[str, Any]:
    if value is None and training:
        shape, dtype = [x.shape[axis] for axis in features], accumulator_dtype(x.dtype)
        value = jnp.zeros(shape, dtype), jnp.ones(shape, dtype)
    if value is None:
        raise ValueError(
            "batch_norm: `statistics` is None, but with training=False it must be the "
            "(mean, variance) that training returned."
        )
    if not isinstance(value, tuple | list) or len(value) != 2 or any(v is None for v in value):
        came = jax.tree.map(lambda leaf: "array" if hasattr(leaf, "shape") else leaf, value)
        raise TypeError(
            f"batch_norm: `statistics` is {came}, but must be a pair of arrays, (mean, variance)."
        )
    return {f"statistics[{index}]": each for index, each in enumerate(value)}


def _parameter(name: str, value: Any, x: jax.Array, features: tuple[int, ...]) -> jax.Array:
    parameter = _checks.float_array("batch_norm", name, value)
    if parameter.shape != (shape := tuple(x.shape[axis] for axis in features)):
        raise ValueError(
            f"batch_norm: `{name}` has shape {parameter.shape}, but must have shape {shape}: one "
            f"value for each feature of `x`, whose shape is {x.shape}. For NCHW, pass axis=1."
        )
    return parameter


def _momentum(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer) and not value.shape:
        return value
    if getattr(value, "shape", None) == ():
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"batch_norm: `momentum` is {value!r}, but must be a number.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"batch_norm: `momentum` is {value}, but must be from 0 to 1.")
    return float(value)


def _check_bound(axis_name: Any) -> None:
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"batch_norm: `axis_name` is {axis_name!r}, but no shard_map, pmap or vmap around this "
            "call has that axis. Under jit alone leave it out: sharded arrays are one batch."
        ) from None
