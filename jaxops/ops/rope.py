"""`rope`: rotary position embeddings. XLA fuses it into one pass, so it has no kernel."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.ops import eager
from jaxops.ops.arrays import axis_labels, cast, widened

_message = functools.partial(_checks.message, "rope")
_DEFAULT_THETA = 10000.0


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    theta: float = _DEFAULT_THETA,
    scaling: Mapping[str, Any] | None = None,
    rotary_size: int | None = None,
    interleaved: bool = False,
) -> jax.Array:
    """Rotate pair `i` of each head's features by `position * theta ** (-2 * i / rotary_size)`.

    >>> rope(jnp.ones((2, 5, 3, 8)), jnp.arange(5), theta=500000.0).shape
    (2, 5, 3, 8)

    Args:
        x: queries or keys, `[..., length, heads, size]`.
        positions: integers that broadcast to `[..., length]`.
        theta: the base of the wavelengths.
        scaling: the `rope_scaling` or `rope_parameters` of a Hugging Face `config.json`, of the
            type "default", "linear", "llama3" or "yarn". Its `rope_theta` and
            `partial_rotary_factor`, if it has them, stand for `theta` and `rotary_size`.
        rotary_size: how many leading features of each head are rotated. By default all.
        interleaved: pair neighbours, as GPT-J does, and not `i` with `i + rotary_size / 2`.

    Returns:
        An array like `x`. Angles are computed in float32, or in float64 if `x` is.
    """
    x = _checks.float_array("rope", "x", x)
    if x.ndim < 3:
        fix = "For a single head, pass x[..., None, :]."
        rule = "be [..., length, heads, size]"
        raise ValueError(_message("x", f"has shape {x.shape}", rule, fix))
    positions = _checks.array("rope", "positions", positions)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(_message("positions", f"has dtype {positions.dtype}", "be integers"))
    positions = _checks.broadcastable(
        "rope", "positions", positions, x.shape[:-2], "[..., length] of `x`"
    )
    if not isinstance(scaling, Mapping | None):
        rule = "be the dict of a config.json, such as {'rope_type': 'linear', 'factor': 4}"
        raise TypeError(_message("scaling", f"is {scaling!r}", rule))
    theta = _theta(theta, scaling or {})
    size = _rotary_size(rotary_size, scaling or {}, x.shape[-1])
    frequencies, gain = theta ** -(np.arange(0, size, 2) / size), 1.0
    if scaling:
        key = "type" if "type" in scaling and "rope_type" not in scaling else "rope_type"
        untyped = scaling.keys() <= {"rope_theta", "partial_rotary_factor"}
        kind = scaling.get(key, "default" if untyped else None)
        _checks.choice("rope", f"scaling[{key!r}]", kind, _SCALINGS)
        frequencies, gain = _SCALINGS[kind](scaling, frequencies, theta)
    interleaved = _checks.flag("rope", "interleaved", interleaved)
    return _rotate(tuple(frequencies.tolist()), gain, interleaved, (x, positions))


@eager.as_one_program
def _rotate(
    frequencies: tuple[float, ...],
    gain: float,
    interleaved: bool,
    operands: tuple[jax.Array, jax.Array],
) -> jax.Array:
    x, positions = operands
    # The two features of a pair must be on one device, so the last axis is gathered.
    labels = [(*axis_labels(x)[:-1], None), axis_labels(positions[..., None, None])[:-2]]
    x, positions = dispatch.align_labelled({"x": x, "positions": positions}, labels).values()
    wide, size = widened(x), 2 * len(frequencies)

    # A matmul would round the positions to tf32 on a GPU.
    per_position = np.array(frequencies, wide.dtype).reshape(*[1] * (x.ndim - 1), -1)
    angles = cast(positions, wide.dtype)[..., None, None] * per_position
    # Without the barrier XLA computes the sines again for every head.
    cos, sin = jax.lax.optimization_barrier((gain * jnp.cos(angles), gain * jnp.sin(angles)))

    pair_shape, axis = ((size // 2, 2), -1) if interleaved else ((2, size // 2), -2)
    first, second = jnp.unstack(wide[..., :size].reshape(*x.shape[:-1], *pair_shape), axis=axis)
    pairs = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis)
    rotated = cast(pairs.reshape(*x.shape[:-1], size), x.dtype)
    return rotated if size == x.shape[-1] else jnp.concatenate([rotated, x[..., size:]], -1)


def _theta(value: object, scaling: Mapping[str, Any]) -> float:
    theta = _checks.number("rope", "theta", value, above=1)
    own = _field(scaling, "rope_theta", theta, above=1)
    if theta not in (own, _DEFAULT_THETA):
        raise ValueError(_message("theta", f"is {theta}", f"equal scaling['rope_theta'], {own}"))
    return own


def _rotary_size(value: object, scaling: Mapping[str, Any], head_size: int) -> int:
    size = int(head_size * _field(scaling, "partial_rotary_factor", 1.0))
    if value is not None:
        given = _checks.integer("rope", "rotary_size", value, least=0)
        if given != size and scaling.get("partial_rotary_factor") is not None:
            rule = f"equal the {size} that scaling['partial_rotary_factor'] gives"
            raise ValueError(_message("rotary_size", f"is {given}", rule))
        size = given
    if size % 2 or size > head_size:
        rule = f"be even, and at most the head size of `x`, {head_size}"
        raise ValueError(_message("rotary_size", f"is {size}", rule))
    return size


def _field(
    scaling: Mapping[str, Any], key: str, default: float | None = None, above: float = 0
) -> float:
    """A number of `scaling`. It is required unless it has a default."""
    if (value := scaling.get(key)) is not None:
        return _checks.number("rope", f"scaling[{key!r}]", value, above=above)
    if default is None:
        fix = "Where a config.json leaves it out, use its max_position_embeddings."
        fix = fix if key == "original_max_position_embeddings" else ""
        raise ValueError(_message("scaling", f"has no {key!r}", "have it for its type", fix))
    return default


# Scalings stretch a model's context by slowing its rotations. Each gives the new frequencies,
# float64[rotary_size / 2], and a gain for the rotated features.

Scaled = tuple[np.ndarray, float]


def _linear(scaling: Mapping[str, Any], frequencies: np.ndarray, theta: float) -> Scaled:
    return frequencies / _field(scaling, "factor"), 1.0


def _llama3(scaling: Mapping[str, Any], frequencies: np.ndarray, theta: float) -> Scaled:
    """Pairs that turned few times in the original context are slowed, and fast ones are kept."""
    turns = frequencies * _field(scaling, "original_max_position_embeddings") / (2 * math.pi)
    few = _field(scaling, "low_freq_factor")
    many = _field(scaling, "high_freq_factor", above=math.nextafter(few, 0))  # Llama 4's are equal.
    slowed = np.interp(turns, [few, many], [1, 0])
    return _slow_down(frequencies, slowed, _field(scaling, "factor")), 1.0


def _yarn(scaling: Mapping[str, Any], frequencies: np.ndarray, theta: float) -> Scaled:
    """Like Llama 3's, with a ramp over the pair's index, and a gain that sharpens attention."""
    factor, context = _field(scaling, "factor"), _field(scaling, "original_max_position_embeddings")
    count = len(frequencies)

    def index_that_turns(times: float) -> float:
        return count * math.log(context / (2 * math.pi * times), theta)

    start = index_that_turns(_field(scaling, "beta_fast", 32))
    stop = index_that_turns(_field(scaling, "beta_slow", 1))
    if scaling.get("truncate", True):
        start, stop = math.floor(start), math.ceil(stop)
    start, stop = max(start, 0), min(stop, 2 * count - 1)
    slowed = np.clip((np.arange(count) - start) / (stop - start or 0.001), 0, 1)

    def gain_for(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    gain = gain_for(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):  # DeepSeek's.
        gain = gain_for(_field(scaling, "mscale")) / gain_for(_field(scaling, "mscale_all_dim"))
    return _slow_down(frequencies, slowed, factor), _field(scaling, "attention_factor", gain)


def _slow_down(frequencies: np.ndarray, share: np.ndarray, factor: float) -> np.ndarray:
    """Divided by `factor` where `share` is 1, unchanged where it is 0, and mixed in between."""
    return frequencies * (1 - share + share / factor)


_SCALINGS: dict[str, Callable[[Mapping[str, Any], np.ndarray, float], Scaled]] = {
    "default": lambda scaling, frequencies, theta: (frequencies, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
