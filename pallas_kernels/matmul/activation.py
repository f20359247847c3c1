"""Apply a traced activation to one tile, with rewrites for the primitives that Mosaic lacks."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.typing import DTypeLike


class Activation(Protocol):
    """An elementwise function that runs each of its primitives as `bind(primitive, *inputs, ...)`.

    `jaxops.ops.epilogue.Activation` is one. It has checked already that they are elementwise.
    """

    def __call__(
        self, y: jax.Array, *captured: jax.Array, bind: Callable[..., jax.Array]
    ) -> jax.Array: ...


class SpecialFunctions(NamedTuple):
    """What a kernel takes from the special function unit, which is right to 2 ulp."""

    reciprocal: Callable[[jax.Array], jax.Array] = jnp.reciprocal
    exp2: Callable[[jax.Array], jax.Array] = jnp.exp2


_IN_PLAIN_JAX = SpecialFunctions()
_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, jnp.bool_)

# Elementwise primitives that Mosaic lacks, and that have no rewrite here.
UNSUPPORTED = frozenset(
    """
    acosh add_any bessel_i0e bessel_i1e digamma erf_inv lgamma nextafter reduce_precision rem
    """.split()  # noqa: SIM905
)


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """Horner's rule, with the highest power first."""
    first, second, *others = coefficients
    return functools.reduce(lambda so_far, each: so_far * x + each, others, first * x + second)


class Gelu(enum.Enum):
    """`jax.nn.gelu` as a whole, which takes half the instructions of its traced primitives.

    Either form is `max(y, 0) - |y| * tail(|y|)`, where `tail` is that of a distribution. Its log2
    is smooth, and each value here is a minimax polynomial for it that decreases all the way.
    """

    TANH = (
        *(-2.5370788e-05, 4.1771762e-04, -2.2845247e-03, 3.2877957e-03),
        *(4.567303e-03, -4.9967617e-02, -0.45956188, -1.1510792, -1.0),
    )
    EXACT = (
        *(-9.0945963e-07, 1.5110291e-05, -6.5206346e-05, -4.4151276e-04),
        *(7.4730865e-03, -5.2781817e-02, -0.459117, -1.1511147, -1.0),
    )

    def apply(self, y: jax.Array, special: SpecialFunctions) -> jax.Array:
        size = jnp.minimum(abs(y), 16.0)  # The tail is 0 by then, and infinity times 0 is NaN.
        return jnp.maximum(y, 0.0) - size * special.exp2(_polynomial(self.value, size))


# tanh(x) / x as a ratio of polynomials in x². They are a minimax fit of the relative error for x²
# up to the limit, where tanh(x) rounds to 1.
_TANH_NUMERATOR = (1.3419826e-08, 2.0661266e-05, 0.0034989961, 0.1338398, 1.0)
_TANH_DENOMINATOR = (7.804731e-07, 0.00032910387, 0.025890207, 0.467173, 1.0)
_TANH_LIMIT = 81.0


def _tanh(x: jax.Array, special: SpecialFunctions) -> jax.Array:
    """With one special function, where the library's takes two.

    `tanh.approx` is one too, but has 11 bits, and `1 + tanh` in a GELU's tail would lose them all.
    """
    square = jnp.minimum(x * x, _TANH_LIMIT)
    numerator = x * _polynomial(_TANH_NUMERATOR, square)
    ratio = numerator * special.reciprocal(_polynomial(_TANH_DENOMINATOR, square))
    return lax.clamp(-1.0, ratio, 1.0)


def _logistic(x: jax.Array, special: SpecialFunctions) -> jax.Array:
    """Without a full division, which takes a dozen instructions and a branch."""
    return special.reciprocal(1 + special.exp2(x * -math.log2(math.e)))


_WITH_SPECIAL_FUNCTIONS = {"tanh": _tanh, "logistic": _logistic}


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
    # asinh(x) = log1p(this). For large x the square would overflow, and asinh(x) = log(2x).
    excess = size + x * x / (1 + jnp.sqrt(1 + x * x))
    return jnp.sign(x) * jnp.where(size < 2**20, _log1p(excess), jnp.log(size) + math.log(2))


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


# Primitives that are computed in float32, whatever their dtype.
_IN_FLOAT32: dict[str, Callable[..., jax.Array]] = {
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


def apply_to_tile(
    activation: Activation | Gelu,
    y: jax.Array,
    *captured: jax.Array,
    special: SpecialFunctions = _IN_PLAIN_JAX,
) -> jax.Array:
    """`activation(y, *captured)` as float32. All the arrays are `[rows, columns]`.

    Raises:
        NotImplementedError: if it uses a primitive or a dtype that the kernel does not support.
    """
    if isinstance(activation, Gelu):
        return activation.apply(y, special)
    result = activation(y, *captured, bind=functools.partial(_bind, special))
    _check_dtypes("a constant", result)
    return result.astype(jnp.float32)


def why_unsupported_activation(
    activation: Activation | Gelu, captured_dtypes: Sequence[DTypeLike]
) -> str | None:
    for dtype in captured_dtypes:
        if dtype not in _DTYPES:
            return f"the activation captures an array of {dtype}, which the kernel cannot load"
    tiles = [jax.ShapeDtypeStruct((64, 32), dtype) for dtype in (jnp.float32, *captured_dtypes)]
    try:
        with jax.enable_x64(False):  # As when the kernel is traced.
            jax.eval_shape(lambda *tiles: apply_to_tile(activation, *tiles), *tiles)
    except NotImplementedError as error:
        return f"the activation uses {error}, which the kernel does not support"
    return None


def _bind(
    special: SpecialFunctions, primitive: Primitive, *inputs: jax.Array, **params: Any
) -> jax.Array:
    """`primitive.bind(*inputs, **params)`, in operations that Mosaic can lower."""
    name, dtype = primitive.name, inputs[0].dtype
    if name in UNSUPPORTED or (name == "select_n" and len(inputs) != 3):
        raise NotImplementedError(f"`{name}`")
    _check_dtypes(f"`{name}`", *inputs)

    if name == "convert_element_type":
        result = _convert(inputs[0], params["new_dtype"])
    elif name in _WITH_SPECIAL_FUNCTIONS:
        result = _WITH_SPECIAL_FUNCTIONS[name](inputs[0].astype(jnp.float32), special).astype(dtype)
    elif name not in _IN_FLOAT32:
        result = primitive.bind(*inputs, **params)
    elif dtype == jnp.int32:
        raise NotImplementedError(f"`{name}` with dtype int32")
    else:
        options = {key: params[key] for key in ("y", "rounding_method") if key in params}
        result = _IN_FLOAT32[name](*(each.astype(jnp.float32) for each in inputs), **options)
        result = result if name == "is_finite" else result.astype(dtype)
    _check_dtypes(f"`{name}`", result)
    return result


def _convert(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype not in _DTYPES:  # With x64 off, `astype` would turn 64 bits into 32 instead.
        raise NotImplementedError(f"a conversion to {dtype}")
    if x.dtype == dtype:
        return x
    wide = x.astype(jnp.float32)  # Mosaic can convert every dtype to and from float32.
    return wide != 0 if dtype == jnp.bool_ else wide.astype(dtype)


def _check_dtypes(what: str, *values: jax.Array) -> None:
    for value in values:
        if value.dtype not in _DTYPES:
            raise NotImplementedError(f"{what} with dtype {value.dtype}")
