"""`sample`, its argument checks, and the mapping of one row's draw over all rows."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import _checks, dispatch
from jaxops.dispatch.sharding import mesh_axes_by_axis, mesh_of
from jaxops.ops import eager
from jaxops.ops.arrays import axis_labels
from jaxops.ops.sample import xla

_message = functools.partial(_checks.message, "sample")

# Each setting's largest value, and its range in words. The smallest is 0.
_RANGES = {
    "temperature": (np.finfo(np.float64).max, "be finite and at least 0, which is greedy"),
    "top_k": (math.inf, "be at least 0, which filters nothing"),
    "top_p": (1, "be from 0 to 1, where 1 filters nothing"),
    "min_p": (1, "be from 0 to 1, where 0 filters nothing"),
}


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> jax.Array:
    """Draw a token for each row, after `where`, temperature, top-k, top-p and min-p, in that order.

    Each setting is a scalar or one for each row, and may be traced. Logits that tie with the last
    one kept are kept too.

    >>> logits = jnp.array([[1.0, 3.0, 2.0], [9.0, 0.0, 1.0]])
    >>> sample(jax.random.key(0), logits, temperature=jnp.array([0.0, 0.7]), top_p=0.9).tolist()
    [1, 0]

    Args:
        key: one random key, typed or legacy. For a key a row, use `jax.vmap`.
        logits: `[..., vocabulary]`. A token at `-inf` is never drawn.
        temperature: divides the logits. 0 is greedy, and takes the first of the largest.
        top_k: keep this many of the likeliest tokens. 0 keeps all.
        top_p: keep the fewest likeliest tokens whose probabilities reach this sum. 1 keeps all.
        min_p: keep the tokens that are at least this fraction as likely as the likeliest.
        where: broadcasts to `logits`, and is true for the tokens that may be drawn.

    Returns:
        `int32[...]`. It is -1 for a row with no token to draw, or with a NaN that `where` keeps.
    """
    key = _key(key)
    logits = _checks.float_array("sample", "logits", logits)
    if logits.ndim == 0:
        raise ValueError(_message("logits", "is a scalar", "have shape [..., vocabulary]"))
    operands = {"logits": logits, "temperature": _setting("temperature", temperature, logits)}
    for name, value in {"top_k": top_k, "top_p": top_p, "min_p": min_p}.items():
        if value is not None:
            operands[name] = _setting(name, value, logits)
    if where is not None:
        where = _checks.mask("sample", "where", where, "Add an additive mask to the logits.")
        of = "the shape of `logits`"
        operands["where"] = _checks.broadcastable("sample", "where", where, logits.shape, of)
    return _sample_rows((key, operands))


@eager.as_one_program
def _sample_rows(arguments: tuple[jax.Array, dispatch.Operands]) -> jax.Array:
    key, operands = jax.lax.stop_gradient(arguments)
    logits = operands.pop("logits")
    rows = logits.shape[:-1]
    operands = {"logits": logits, "seed": jax.random.bits(key, (*rows, 2), np.uint32)} | {
        name: jnp.broadcast_to(each, logits.shape if name == "where" else rows)
        for name, each in operands.items()
    }
    # Every operand is split as the rows of `logits` are, and the vocabulary is gathered.
    row_labels = axis_labels(logits)[:-1]
    labels = [(*row_labels, None)[: each.ndim] for each in operands.values()]
    operands = dispatch.vary_alike(dispatch.align_labelled(operands, labels))

    draw = xla.sample_row
    for _ in rows:
        draw = jax.vmap(draw)
    mesh = mesh_of([jax.typeof(each) for each in operands.values()])
    specs = {name: jax.typeof(each).sharding.spec for name, each in operands.items()}
    axes = {axis for each in mesh_axes_by_axis(specs["logits"]) for axis in each}
    if not axes:
        return draw(**operands)
    # So that each device's loops wait only for its own rows.
    on_shards = jax.shard_map(
        lambda operands: draw(**dispatch.vary_alike(operands)),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=specs["temperature"],
        axis_names=axes,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return on_shards(operands)


def _key(value: Any) -> jax.Array:
    dtype = getattr(value, "dtype", None)
    rule = "be one random key, such as jax.random.key(0)"
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32):
        found = f"is {value!r}" if dtype is None else f"has dtype {dtype}"
        raise TypeError(_message("key", found, rule))
    if value.ndim != (dtype == np.uint32):  # A legacy key is a vector.
        fix = "For a key a row, use jax.vmap."
        raise ValueError(_message("key", f"has shape {value.shape}", rule, fix))
    if dtype != np.uint32:
        return value
    try:
        return jax.random.wrap_key_data(value)
    except TypeError:
        raise ValueError(_message("key", f"has shape {value.shape}", rule)) from None


def _setting(name: str, value: Any, logits: jax.Array) -> jax.Array:
    """A setting that broadcasts to the rows. Its range is checked if its values are known."""
    with np.errstate(over="ignore"):  # A temperature past float32's range becomes infinite.
        setting = _checks.array("sample", name, value)
    is_integer = jnp.issubdtype(setting.dtype, jnp.integer)
    if not is_integer and (name == "top_k" or not jnp.issubdtype(setting.dtype, jnp.floating)):
        rule = "be an integer" if name == "top_k" else "be a real number"
        raise TypeError(_message(name, f"has dtype {setting.dtype}", rule))
    rows = logits.shape[:-1]
    if not _checks.broadcasts_to(setting.shape, rows):
        rule = f"be a scalar or broadcast to {rows}, the rows of `logits`"
        raise ValueError(_message(name, f"has shape {setting.shape}", rule))

    given = value if isinstance(value, int | float | np.ndarray | np.generic) else setting
    if not isinstance(given, jax.core.Tracer) and getattr(given, "is_fully_addressable", True):
        values, (most, rule) = np.asarray(jax.device_get(given)), _RANGES[name]
        wide = values.astype(np.float64)
        wrong = values[~((wide >= 0) & (wide <= most))]
        if wrong.size:
            raise ValueError(_message(name, f"{'holds' if values.ndim else 'is'} {wrong[0]}", rule))
    return setting
