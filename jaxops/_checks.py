"""Checks of arguments, for every public function.

All errors have one form, which `message` builds: the function, the argument, what it is, what it
must be, and if there is one, the fix. A wrong type is a `TypeError` and a wrong value a
`ValueError`. Each check takes the function's name and the argument's, and returns the value in
the form that the caller goes on with.
"""

import contextlib
import math
import numbers
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")

MAKE_STATIC = "Under jax.jit, make it a static argument."


def message(function: str, name: str, found: str, rule: str, fix: str = "") -> str:
    """Such as "pad: `length` is -1, but must be at least 0."

    Args:
        found: what is wrong, starting with a verb: "is -1", "has shape (3,)".
        rule: what follows "must": "be at least 0".
        fix: whole sentences.
    """
    return f"{function}: `{name}` {found}, but must {rule}. {fix}".rstrip()


def _wrong_type(function: str, name: str, value: object, rule: str, fix: str) -> TypeError:
    if isinstance(value, jax.core.Tracer):
        return TypeError(message(function, name, "is traced", rule, fix or MAKE_STATIC))
    return TypeError(message(function, name, f"is {value!r}", rule, fix))


# Python values


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def integer(
    function: str,
    name: str,
    value: Any,
    *,
    least: int | None = None,
    most: int | None = None,
    fix: str = "",
) -> int:
    """A Python or NumPy integer within these bounds."""
    if not is_integer(value):
        raise _wrong_type(function, name, value, "be an integer", fix)
    _check_bounds(function, name, value, least, most, fix)
    return int(value)


def byte_count(function: str, name: str, value: object, *, least: int = 0) -> int:
    """Like `integer`, but a whole float such as `8e9` is accepted too."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return integer(function, name, value, least=least)


def number(
    function: str,
    name: str,
    value: object,
    *,
    least: float | None = None,
    most: float | None = None,
    above: float | None = None,
    allow_bool: bool = True,
    fix: str = "",
) -> float:
    """A finite real number within these bounds. A scalar array will do, unless it is traced."""
    if not isinstance(value, float):  # The usual case skips two slow checks in every eager call.
        value = known_scalar(value)
        if not isinstance(value, numbers.Real) or (isinstance(value, bool) and not allow_bool):
            raise _wrong_type(function, name, value, "be a number", fix)
    if not math.isfinite(value):
        raise ValueError(message(function, name, f"is {value}", "be finite", fix))
    if above is not None and float(value) <= above:
        raise ValueError(message(function, name, f"is {value}", f"be greater than {above}", fix))
    _check_bounds(function, name, value, least, most, fix)
    return float(value)


def _check_bounds(
    function: str, name: str, value: Any, least: float | None, most: float | None, fix: str
) -> None:
    if least is not None and value < least:
        raise ValueError(message(function, name, f"is {value}", f"be at least {least}", fix))
    if most is not None and value > most:
        raise ValueError(message(function, name, f"is {value}", f"be at most {most}", fix))


def known_scalar(value: Any) -> Any:
    """A scalar array that is not traced, as a Python number. Anything else is left as it is."""
    is_known = isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer)
    return value.item() if is_known and value.ndim == 0 else value


def flag(function: str, name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _wrong_type(function, name, value, "be True or False", "")
    return bool(value)


def choice(function: str, name: str, value: T, choices: Collection[object], fix: str = "") -> T:
    """One of `choices`, which are strings or None. For a `Literal`, pass `typing.get_args`."""
    if not isinstance(value, str | None) or value not in choices:
        rule = f"be one of {', '.join(map(repr, choices))}"
        raise ValueError(message(function, name, f"is {value!r}", rule, fix))
    return value


def function(function: str, name: str, value: object, fix: str = "") -> Callable[..., Any]:
    if not callable(value):
        found = "is None" if value is None else f"is of type {type(value).__name__}"
        raise TypeError(message(function, name, found, "be a function", fix))
    return value


def float_dtype(function: str, name: str, value: Any, default: np.dtype) -> np.dtype:
    if value is None:
        return default
    with contextlib.suppress(TypeError):
        if jnp.issubdtype(jnp.dtype(value), jnp.floating):
            return jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    raise _wrong_type(function, name, value, "be a floating-point dtype, such as jnp.bfloat16", "")


def precision(function: str, value: Any) -> Any:
    """A hashable `precision`, with JAX's current default filled in.

    Autotuning runs in another thread and a kernel is lowered later, so neither would see that.
    """
    if value is None:
        return jax.default_matmul_precision.value
    value = tuple(value) if isinstance(value, list) else value
    try:
        one = jax.ShapeDtypeStruct((1,), "float32")
        _dot.trace(one, one, precision=value)
    except (ValueError, TypeError):
        rule = 'be one that jax.lax.dot takes, such as "highest" or jax.lax.Precision.DEFAULT'
        fix = "It does not take a dtype."
        raise ValueError(message(function, "precision", f"is {value!r}", rule, fix)) from None
    return value


_dot = jax.jit(jax.lax.dot, static_argnames="precision")


def axes(function: str, axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Axes of `x`, sorted and counted from the end, so that they survive new leading axes."""
    rank = len(shape)
    if axis is None:
        return tuple(range(-rank, 0))
    try:
        given = [operator.index(each) for each in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        found = f"is an array of shape {axis.shape}" if hasattr(axis, "shape") else f"is {axis!r}"
        rule = "be an integer, a tuple of integers or None"
        fix = "Pass a mask as `where=`." if getattr(axis, "ndim", 0) else "It cannot be traced."
        raise TypeError(message(function, "axis", found, rule, fix)) from None
    if not all(-rank <= each < rank for each in given):
        rule = f"be among the {rank} axes of `x`, whose shape is {shape}"
        raise ValueError(message(function, "axis", f"is {axis}", rule))
    from_the_end = sorted({each % rank - rank for each in given})
    if len(from_the_end) < len(given):
        raise ValueError(message(function, "axis", f"is {axis}", "not name an axis of `x` twice"))
    return tuple(from_the_end)


# Arrays


def array(function: str, name: str, value: Any) -> jax.Array:
    """`value` as a JAX array of numbers or booleans."""
    if isinstance(value, jax.Array):
        if not jnp.issubdtype(value.dtype, jax.dtypes.extended):
            return value
    elif (
        isinstance(value, numbers.Number)
        or hasattr(value, "__array__")
        or hasattr(value, "__jax_array__")
    ):
        integers_fit(function, name, value)
        with contextlib.suppress(TypeError):
            return jnp.asarray(value)
    kind = f"an array of {value.dtype}" if hasattr(value, "dtype") else type(value).__name__
    found = "is None" if value is None else f"is {kind}"
    fix = "Convert it with jnp.asarray." if isinstance(value, list | tuple) else ""
    raise TypeError(message(function, name, found, "be an array of numbers", fix))


def integers_fit(function: str, name: str, value: Any) -> None:
    """Refuse integers on the host that JAX would wrap, as it does int64 when x64 is off."""
    if isinstance(value, int):
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(np.int64))
        least = most = value
    else:
        given: Any = getattr(value, "dtype", None)
        is_wide = isinstance(given, np.dtype) and given.kind in "iu" and given.itemsize == 8
        if not is_wide or jax.enable_x64.value or isinstance(value, jax.core.Tracer):
            return
        dtype, values = np.dtype(f"{given.kind}4"), np.asarray(value)
        least, most = int(values.min(initial=0)), int(values.max(initial=0))
    limits = np.iinfo(dtype)
    if least < limits.min or most > limits.max:
        found = f"holds {most if most > limits.max else least}"
        fix = "" if jax.enable_x64.value else "For 64-bit integers, set jax_enable_x64."
        raise ValueError(message(function, name, found, f"fit in {dtype}", fix))


def float_array(function: str, name: str, value: object) -> jax.Array:
    checked = array(function, name, value)
    if not jnp.issubdtype(checked.dtype, jnp.floating):
        found, fix = f"has dtype {checked.dtype}", f"Cast it, as in {name}.astype(jnp.float32)."
        raise TypeError(message(function, name, found, "be floating point", fix))
    return checked


def rows(function: str, x: object) -> jax.Array:
    """The input of a layer: floats of shape `[..., features]`."""
    checked = float_array(function, "x", x)
    if checked.ndim == 0:
        raise ValueError(message(function, "x", "is a scalar", "have shape [..., features]"))
    return checked


def vector(function: str, name: str, value: object, size: int, per: str) -> jax.Array:
    """A parameter of shape `[size]`. `per` says what it has one value for."""
    checked = float_array(function, name, value)
    if checked.shape != (size,):
        rule = f"have shape ({size},): one value for each {per}"
        raise ValueError(message(function, name, f"has shape {checked.shape}", rule))
    return checked


def optional_vector(
    function: str, name: str, value: object, size: int, per: str
) -> jax.Array | None:
    return None if value is None else vector(function, name, value, size, per)


def broadcasts_to(shape: Sequence[int], full: Sequence[int]) -> bool:
    sizes = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(size in (1, whole) for size, whole in sizes)


def broadcastable(
    function: str, name: str, x: jax.Array, shape: Sequence[int], of: str, fix: str = ""
) -> jax.Array:
    """`x`, which must broadcast to `shape`, with leading axes of size 1 up to that rank.

    Args:
        of: says what `shape` is, such as "the shape of `x`".
        fix: by default, the advice to add an axis on the right.
    """
    if not broadcasts_to(x.shape, shape):
        fix = fix or f"Add any that are missing, as in {name}[..., None]."
        fix = f"Axes line up from the right. {fix}"
        found, rule = f"has shape {x.shape}", f"broadcast to {tuple(shape)}, {of}"
        raise ValueError(message(function, name, found, rule, fix))
    return x if x.ndim == len(shape) else jax.lax.expand_dims(x, range(len(shape) - x.ndim))


def mask(function: str, name: str, value: object, fix: str = "") -> jax.Array:
    """An array of booleans or integers, with true for keep. Its dtype is left as it is."""
    checked = array(function, name, value)
    if jnp.issubdtype(checked.dtype, jnp.inexact):
        found, rule = f"has dtype {checked.dtype}", "be boolean or integer, with true for keep"
        raise TypeError(message(function, name, found, rule, fix))
    return checked


def where(function: str, value: object, x: jax.Array) -> jax.Array | None:
    """An optional `where` argument, as booleans of `x`'s rank."""
    if value is None:
        return None
    fix = "Compare it, as in where > 0; only softmax and attention take an additive `bias`."
    checked = mask(function, "where", value, fix)
    checked = checked if checked.dtype == bool else checked.astype(bool)
    return broadcastable(function, "where", checked, x.shape, "the shape of `x`")
