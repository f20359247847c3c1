"""Trace a user's activation into operations that Mosaic can apply to one tile.

A tile is only part of the output, so anything that is not elementwise would give a wrong answer
without an error. Hence a list of what is allowed, and not of what is not.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

Activation = Callable[..., jax.Array]  # (y, *captured), all of one shape.

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, jnp.bool_)
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_EXACT = {
    *("add", "sub", "mul", "neg", "abs", "sign", "max", "min", "clamp", "square"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"),
    *("convert_element_type", "broadcast_in_dim"),
}


def _log1p(x: jax.Array) -> jax.Array:
    ratio = x / (2 + x)  # log1p(x) = 2 atanh(ratio), whose series is short near zero.
    square = ratio * ratio
    series = 2 * ratio * (1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7))))
    return jnp.where(abs(x) < 0.25, series, jnp.log(1 + x))


def _expm1(x: jax.Array) -> jax.Array:
    half = jnp.tanh(x / 2)
    return jnp.where(abs(x) < 1, 2 * half / (1 - half), jnp.exp(x) - 1)


def _asinh(x: jax.Array) -> jax.Array:
    size = abs(x)
    beyond_one = size + x * x / (1 + jnp.sqrt(1 + x * x))
    return jnp.sign(x) * jnp.where(size < 2**20, _log1p(beyond_one), jnp.log(size) + math.log(2))


def _floor(x: jax.Array) -> jax.Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _pow(x: jax.Array, exponent: jax.Array) -> jax.Array:
    magnitude = jnp.where(exponent == 0, 1.0, jnp.exp(exponent * jnp.log(abs(x))))
    parity = exponent - 2 * _floor(exponent / 2)
    sign = jnp.where(parity == 0, 1.0, jnp.where(parity == 1, -1.0, np.nan))
    return jnp.where(x < 0, sign * magnitude, magnitude)


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    # Mosaic takes no exponent below 2.
    power = lax.integer_pow(x, abs(y)) if abs(y) > 1 else x if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


# These are computed in float32.
_REAL: dict[str, Callable[..., jax.Array]] = {
    "div": lax.div,
    "exp": lax.exp,
    "exp2": lax.exp2,
    "log": lax.log,
    "sqrt": lax.sqrt,
    "rsqrt": lax.rsqrt,
    "tanh": lax.tanh,
    "logistic": lax.logistic,
    "erf": lax.erf,
    "sin": lax.sin,
    "cos": lax.cos,
    "atan2": lax.atan2,
    "round": lax.round,
    # Mosaic lacks these, so they are written with those above.
    "integer_pow": _integer_pow,
    "erfc": lambda x: 1 - lax.erf(x),
    "log1p": _log1p,
    "expm1": _expm1,
    "pow": _pow,
    "cbrt": lambda x: jnp.sign(x) * jnp.exp(jnp.log(abs(x)) / 3),
    "tan": lambda x: jnp.sin(x) / jnp.cos(x),
    "atan": lambda x: lax.atan2(x, jnp.ones_like(x)),
    "asin": lambda x: lax.atan2(x, jnp.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: lax.atan2(jnp.sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "cosh": lambda x: (jnp.exp(x) + jnp.exp(-x)) / 2,
    "asinh": _asinh,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "is_finite": lambda x: abs(x) < np.inf,
}


def apply_to_tile(activation: Activation, y: jax.Array, *captured: jax.Array) -> jax.Array:
    """`activation(y, *captured)` in float32, or `NotImplementedError` if a tile cannot do it."""
    traced = jax.make_jaxpr(activation)(y, *captured)
    if [result.shape for result in traced.out_avals] != [y.shape]:
        raise NotImplementedError("does not return one array of its argument's shape")
    (result,) = _evaluate(traced, y.shape, y, *captured)
    return jnp.asarray(result).astype(jnp.float32)


def why_not_elementwise(activation: Activation, captured_dtypes: Sequence[Any]) -> str | None:
    for dtype in captured_dtypes:
        if dtype not in _DTYPES:
            return f"the activation captures an array of {dtype}, which the kernel cannot load"
    tiles = [jax.ShapeDtypeStruct((64, 32), dtype) for dtype in (jnp.float32, *captured_dtypes)]
    try:
        with jax.enable_x64(False):  # As when the kernel is traced.
            jax.eval_shape(lambda *tiles: apply_to_tile(activation, *tiles), *tiles)
    except NotImplementedError as error:
        return f"the activation {error}"
    except (TypeError, ValueError) as error:
        return f"the activation fails on a float32 tile of the output: {error}"
    return None


def _evaluate(traced: Any, tile: tuple[int, ...], *arguments: Any) -> list[Any]:
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    if any(isinstance(value, jax.core.Tracer) or np.ndim(value) for value in constants):
        raise NotImplementedError("closes over an array that was not passed as an operand")
    values = dict(zip(jaxpr.constvars, map(np.asarray, constants), strict=True))
    values |= zip(jaxpr.invars, arguments, strict=True)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs = [read(atom) for atom in equation.invars]
        if equation.primitive.name in _CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            outputs = _evaluate(inner, tile, *inputs)
        else:
            outputs = [_apply(equation, tile, inputs)]
        values |= zip(equation.outvars, outputs, strict=True)
    return [read(atom) for atom in jaxpr.outvars]


def _convert(value: Any, dtype: Any) -> Any:
    if not isinstance(value, jax.core.Tracer):
        return np.asarray(value, dtype)  # A constant, which may be 64 bits wide.
    if value.dtype == dtype:
        return value
    wide = value.astype(jnp.float32)  # Mosaic converts everything to and from this.
    return wide != 0 if dtype == jnp.bool_ else wide.astype(dtype)


def _apply(equation: Any, tile: tuple[int, ...], inputs: list[Any]) -> Any:
    name, params = equation.primitive.name, equation.params
    if name in ("stop_gradient", "copy"):
        return inputs[0]
    if name not in _EXACT | _REAL.keys() or (name == "select_n" and len(inputs) != 3):
        raise NotImplementedError(f"uses `{name}`, which the epilogue cannot apply to a tile")
    result = equation.outvars[0].aval
    if result.shape not in ((), tile):
        raise NotImplementedError(f"is not elementwise: its `{name}` changes the shape")
    if result.dtype not in _DTYPES or (name in _REAL and result.dtype == jnp.int32):
        raise NotImplementedError(f"uses `{name}` on {result.dtype}, which the epilogue cannot")

    if name == "convert_element_type":
        return _convert(inputs[0], result.dtype)
    if name in _REAL:
        options = {key: params[key] for key in ("y", "rounding_method") if key in params}
        inputs = [jnp.asarray(value).astype(jnp.float32) for value in inputs]
        return _REAL[name](*inputs, **options).astype(result.dtype)
    return equation.primitive.bind(*inputs, **params)
