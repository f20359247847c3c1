"""Instructions that each thread executes on its own registers.

Approximate instructions, such as `ex2.approx`, are computed to full precision. Float64 is not
modelled.
"""

import functools
from collections.abc import Callable

import numpy as np

from tests.emulator.decoding import (
    DTYPES,
    FLOAT,
    INTEGER,
    Step,
    as_tuple,
    bits_of,
    decodes,
    elementwise,
    reader,
    writer,
)
from tests.emulator.machine import THREADS, Warpgroup
from tests.emulator.parsing import Operand, Register

# Moves


@decodes(rf"mov.(?P<type>pred|{INTEGER}|{FLOAT})")
@decodes(r"cvta(?:.to)?.(?:global|param|local|shared(?:::cta|::cluster)?).(?P<type>u32|u64)")
def _move(destination: Operand, source: Operand, *, type: str) -> Step:
    if isinstance(source, tuple):
        part = f"b{bits_of(type) // len(source)}"
        return elementwise(
            lambda *parts: np.stack(parts, axis=1).view(DTYPES[type])[:, 0],
            destination,
            type,
            *[(each, part) for each in source],
        )
    if isinstance(destination, tuple):
        return _unpack(destination, source, type)
    copy = elementwise(lambda x: x, destination, type, (source, type))
    if not isinstance(source, Register) or source.negated or source.bits != destination.bits:
        return copy

    def rename(group: Warpgroup) -> None:
        # LLVM moves accumulators that `wgmma` is still writing, and ptxas removes those moves.
        if group.active is None and source.name in group.registers:
            group.registers[destination.name] = group.registers[source.name]
        else:
            copy(group)

    return rename


def _unpack(destinations: tuple, source: Operand, type: str) -> Step:
    part = f"b{bits_of(type) // len(destinations)}"
    read, writes = reader(source, type), [writer(each, part) for each in destinations]

    def step(group: Warpgroup) -> None:
        parts = np.ascontiguousarray(read(group)).view(DTYPES[part]).reshape(THREADS, -1)
        for write, values in zip(writes, parts.T, strict=True):
            write(group, values)

    return step


@decodes(rf"selp.(?P<type>{INTEGER}|f32)")
def _select(destination: Operand, a: Operand, b: Operand, which: Operand, *, type: str) -> Step:
    return elementwise(np.where, destination, type, (which, "pred"), (a, type), (b, type))


# Integers and predicates

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_INTEGER_FUNCTIONS = _LOGIC | {
    "not": np.invert,
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "min.relu": lambda a, b: np.maximum(np.minimum(a, b), 0),
    "max.relu": lambda a, b: np.maximum(np.maximum(a, b), 0),
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # Towards zero.
}


@decodes(rf"(?P<name>{'|'.join(_INTEGER_FUNCTIONS)}).(?P<type>pred|{INTEGER})")
def _integer(destination: Operand, *sources: Operand, name: str, type: str) -> Step:
    return elementwise(_INTEGER_FUNCTIONS[name], destination, type, *[(s, type) for s in sources])


@decodes(r"(?:mul|mad).(?P<part>lo|hi|wide).(?P<type>[us](?:16|32|64))")
def _multiply(
    destination: Operand, a: Operand, b: Operand, addend: Operand = 0, *, part: str, type: str
) -> Step:
    bits = bits_of(type)
    doubled = f"{type[0]}{2 * bits}"
    result = doubled if part == "wide" else type
    exact = DTYPES.get(doubled, object)  # Python's integers hold 128 bits.

    def function(a: np.ndarray, b: np.ndarray, addend: np.ndarray) -> np.ndarray:
        if part == "lo":
            return a * b + addend
        product = a.astype(exact) * b.astype(exact)
        return (product >> bits if part == "hi" else product).astype(DTYPES[result]) + addend

    return elementwise(function, destination, result, (a, type), (b, type), (addend, result))


@decodes(rf"sh(?P<direction>[lr]).(?P<type>{INTEGER})")
def _shift(destination: Operand, a: Operand, count: Operand, *, direction: str, type: str) -> Step:
    # NumPy, like PTX, shifts everything out when the count reaches the width.
    shift, bits = np.left_shift if direction == "l" else np.right_shift, bits_of(type)

    def function(a: np.ndarray, count: np.ndarray) -> np.ndarray:
        return shift(a, np.minimum(count, bits).astype(a.dtype))

    return elementwise(function, destination, type, (a, type), (count, "u32"))


@decodes(r"shf.(?P<direction>[lr]).(?P<mode>wrap|clamp).b32")
def _funnel_shift(destination: Operand, *sources: Operand, direction: str, mode: str) -> Step:
    def function(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        both = high.astype(np.uint64) << 32 | low
        count = count % 32 if mode == "wrap" else np.minimum(count, 32)
        return both << count >> 32 if direction == "l" else both >> count

    return elementwise(function, destination, "b32", *[(s, "b32") for s in sources])


def _low_bits(count: np.ndarray) -> np.ndarray:
    return (np.uint64(1) << count.astype(np.uint64)) - np.uint64(1)


@decodes(r"bfe.(?P<type>[us](?:32|64))")
def _extract_bits(
    destination: Operand, a: Operand, start: Operand, length: Operand, *, type: str
) -> Step:
    def function(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = np.minimum(start, 64), np.minimum(length, 64)
        mask = _low_bits(length).astype(a.dtype)
        field = a >> start.astype(a.dtype) & mask
        if type[0] == "u":
            return field
        is_negative = a >> (start + length - 1).astype(np.int16) & 1 == 1
        return np.where(is_negative & (length > 0), field | ~mask, field)

    return elementwise(function, destination, type, (a, type), (start, "u8"), (length, "u8"))


@decodes(r"bfi.(?P<type>b32|b64)")
def _insert_bits(
    destination: Operand, field: Operand, a: Operand, start: Operand, length: Operand, *, type: str
) -> Step:
    def function(
        field: np.ndarray, a: np.ndarray, start: np.ndarray, length: np.ndarray
    ) -> np.ndarray:
        mask = _low_bits(length) << start
        return a & ~mask | field << start & mask

    sources = (field, type), (a, type), (start, "u8"), (length, "u8")
    return elementwise(function, destination, type, *sources)


@decodes(r"prmt.b32")
def _permute_bytes(destination: Operand, *sources: Operand) -> Step:
    def function(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
        choices = np.stack([low, high], axis=1).view(np.int8)
        nibbles = selector[:, None] >> np.arange(0, 16, 4) & 15
        chosen = np.take_along_axis(choices, nibbles & 7, axis=1)
        # A nibble's top bit asks for the byte's sign in all eight bits.
        return np.where(nibbles & 8, chosen >> 7, chosen).view(np.uint32)[:, 0]

    return elementwise(function, destination, "b32", *[(s, "b32") for s in sources])


# Floating point

_FLOAT_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "min": lambda *values: functools.reduce(np.fmin, values),
    "max": lambda *values: functools.reduce(np.fmax, values),
    "min.NaN": lambda *values: functools.reduce(np.minimum, values),
    "max.NaN": lambda *values: functools.reduce(np.maximum, values),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
# NumPy's float32 gives these the bits that the card does, with no detour through float64.
_EXACT_IN_FLOAT32 = {"add", "sub", "mul", "neg", "abs", "min", "max", "min.NaN", "max.NaN"}


def _round(exact: np.ndarray, type: str, mode: str | None) -> np.ndarray:
    """Round to nearest even, or by `mode` towards zero, minus infinity or plus infinity."""
    nearest = exact.astype(DTYPES[type])
    if mode not in ("rz", "rm", "rp"):
        return nearest
    back = nearest.astype(exact.dtype)
    went_too_far = {"rz": abs(back) > abs(exact), "rm": back > exact, "rp": back < exact}[mode]
    towards = np.array({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode], nearest.dtype)
    return np.where(went_too_far, np.nextafter(nearest, towards), nearest)


def _flush_subnormals(values: np.ndarray, type: str) -> np.ndarray:
    smallest_normal = 2.0**-14 if type == "f16" else 2.0**-126
    return np.where(abs(values) < smallest_normal, np.copysign(0, values), values)


def _saturate(values: np.ndarray) -> np.ndarray:
    return np.fmin(np.fmax(values, 0), 1)  # NaN becomes 0.


def _on_halves(function: Callable[..., np.ndarray], type: str) -> Callable[..., np.ndarray]:
    """Apply `function` to both halves of registers that hold two values of `type`."""
    return lambda *pairs: function(
        *[np.ascontiguousarray(pair).view(DTYPES[type]) for pair in pairs]
    )


@decodes(
    rf"(?P<name>{'|'.join(_FLOAT_FUNCTIONS)})(?:.(?P<mode>r[nzmp]|approx|full))?(?P<ftz>.ftz)?"
    rf"(?P<sat>.sat)?.(?P<type>{FLOAT})(?P<paired>x2)?"
)
def _float(
    destination: Operand,
    *sources: Operand,
    name: str,
    mode: str | None,
    ftz: str | None,
    sat: str | None,
    type: str,
    paired: str | None,
) -> Step:
    exact = _FLOAT_FUNCTIONS[name]

    def rounded(*values: np.ndarray) -> np.ndarray:
        values = [each.astype(np.float64) for each in values]
        if ftz:
            result = exact(*[_flush_subnormals(each, type) for each in values])
            result = _flush_subnormals(result, type)
        else:
            result = exact(*values)
        return _round(_saturate(result) if sat else result, type, mode)

    if paired:
        pair = f"b{2 * bits_of(type)}"
        on_pairs = _on_halves(lambda *halves: rounded(*halves).view(DTYPES[pair]), type)
        return elementwise(on_pairs, destination, pair, *[(s, pair) for s in sources])
    is_plain = type == "f32" and name in _EXACT_IN_FLOAT32 and mode in (None, "rn")
    function = exact if is_plain and not (ftz or sat) else rounded
    return elementwise(function, destination, type, *[(s, type) for s in sources])


@decodes(r"(?P<name>add|sub|fma)(?:.rn)?.f32.(?P<type>b?f16)")
def _mixed_precision(destination: Operand, *sources: Operand, name: str, type: str) -> Step:
    """Blackwell's: the last source and the result are float32."""

    def function(*values: np.ndarray) -> np.ndarray:
        return _FLOAT_FUNCTIONS[name](*[each.astype(np.float64) for each in values])

    halves = [(source, type) for source in sources[:-1]]
    return elementwise(function, destination, "f32", *halves, (sources[-1], "f32"))


# Comparisons

_ORDERED = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
}
# Each of these is true of a NaN, and is the negation of an ordered comparison.
_UNORDERED = {"neu": "eq", "geu": "lt", "gtu": "le", "leu": "gt", "ltu": "ge", "equ": "ne"}
_UNORDERED["nan"] = "num"


@decodes(
    rf"setp.(?P<name>{'|'.join([*_ORDERED, *_UNORDERED])})(?:.(?P<logic>and|or|xor))?"
    rf".(?P<type>{INTEGER}|{FLOAT})(?P<paired>x2)?"
)
def _compare(
    destinations: Operand,
    a: Operand,
    b: Operand,
    other: Operand = 1,
    *,
    name: str,
    logic: str | None,
    type: str,
    paired: str | None,
) -> Step:
    """A second destination gets the opposite result, or that of the upper halves."""
    compare = _ORDERED.get(name) or (lambda a, b: ~_ORDERED[_UNORDERED[name]](a, b))
    compare = _on_halves(compare, type) if paired else compare
    read_a, read_b = (reader(each, f"b{2 * bits_of(type)}" if paired else type) for each in (a, b))
    combine, read_other = _LOGIC[logic or "and"], reader(other, "pred")
    writes = [writer(each, "pred") for each in as_tuple(destinations)]

    def step(group: Warpgroup) -> None:
        result, other = compare(read_a(group), read_b(group)), read_other(group)
        results = (result[::2], result[1::2]) if paired else (result, ~result)
        for write, values in zip(writes, results, strict=False):
            write(group, combine(values, other))

    return step


# Conversions

_TO_WHOLE_NUMBER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@decodes(rf"cvt.(?P<to>{INTEGER}).(?P<type>{INTEGER})")
def _convert_integer(destination: Operand, source: Operand, *, to: str, type: str) -> Step:
    return elementwise(lambda x: x, destination, to, (source, type))


@decodes(rf"cvt.(?P<mode>r[nzmp]i).(?P<to>[us](?:8|16|32)).(?P<type>{FLOAT})")
def _convert_to_integer(
    destination: Operand, source: Operand, *, mode: str, to: str, type: str
) -> Step:
    limits = np.iinfo(DTYPES[to])

    def function(values: np.ndarray) -> np.ndarray:
        whole = _TO_WHOLE_NUMBER[mode](values.astype(np.float64))
        return np.clip(np.nan_to_num(whole), limits.min, limits.max)

    return elementwise(function, destination, to, (source, type))


@decodes(
    rf"cvt(?:.(?P<mode>r[nzmp]i?))?(?P<sat>.sat)?.(?P<to>{FLOAT}).(?P<type>{FLOAT}|[us](?:8|16|32))"
)
def _convert_to_float(
    destination: Operand, source: Operand, *, mode: str | None, sat: str | None, to: str, type: str
) -> Step:
    def function(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        if mode in _TO_WHOLE_NUMBER:
            values = _TO_WHOLE_NUMBER[mode](values)
        return _round(_saturate(values) if sat else values, to, mode)

    is_cast = mode in (None, "rn") and not sat and "f32" in (to, type)
    return elementwise((lambda x: x) if is_cast else function, destination, to, (source, type))


@decodes(r"cvt.(?P<mode>rn|rz).(?P<to>b?f16)x2.f32")
def _convert_pair(destination: Operand, high: Operand, low: Operand, *, mode: str, to: str) -> Step:
    def function(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        low, high = (_round(half, to, mode).view(np.uint16) for half in (low, high))
        return high.astype(np.uint32) << 16 | low

    return elementwise(function, destination, "b32", (low, "f32"), (high, "f32"))
