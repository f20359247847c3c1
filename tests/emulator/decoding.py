"""From an instruction to a function that executes it on a warpgroup.

A decoder is registered for a pattern that must match the whole opcode, so no modifier is ever
ignored by accident. It gets the operands by position and the pattern's named groups by keyword.
Decoding happens once, and the step that it returns runs many times.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from tests.emulator.errors import Unsupported
from tests.emulator.machine import THREADS, Warpgroup
from tests.emulator.parsing import Address, Instruction, Operand, Register

# A step that can block is a generator. It yields whether it made progress.
Step = Callable[[Warpgroup], Iterator[bool] | None]
Reader = Callable[[Warpgroup], np.ndarray]
Writer = Callable[[Warpgroup, np.ndarray], None]

DTYPES = {
    "pred": np.dtype(bool),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    **{
        f"{kind}{8 * size}": np.dtype(f"{'i' if kind == 's' else 'u'}{size}")
        for kind in "bus"
        for size in (1, 2, 4, 8)
    },
}
# Pieces of patterns.
INTEGER = r"[bus](?:8|16|32|64)"
FLOAT = r"f32|b?f16"
SHARED = r"shared(?:::cta)?"

_decoders: list[tuple[re.Pattern, Callable[..., Step]]] = []


def decodes(pattern: str) -> Callable[[Callable[..., Step]], Callable[..., Step]]:
    """Register a decoder. In `pattern` a dot stands for itself."""

    def register(decoder: Callable[..., Step]) -> Callable[..., Step]:
        _decoders.append((re.compile(pattern.replace(".", r"\.")), decoder))
        return decoder

    return register


def decode(instruction: Instruction) -> Step:
    decoder, operands = _decoder_for(instruction.opcode), instruction.operands
    if not _takes(decoder, len(operands)):
        raise Unsupported(f"{instruction.opcode} with {len(operands)} operands")
    return decoder(*operands)


@functools.cache
def _decoder_for(opcode: str) -> Callable[..., Step]:
    for pattern, decoder in _decoders:
        if match := pattern.fullmatch(opcode):
            return functools.partial(decoder, **match.groupdict())
    raise Unsupported(f"the instruction {opcode}")


@functools.cache
def _takes(decoder: Callable[..., Step], operands: int) -> bool:
    try:
        inspect.signature(decoder).bind(*range(operands))
    except TypeError:
        return False
    return True


def bits_of(type: str) -> int:
    return 1 if type == "pred" else 8 * DTYPES[type].itemsize


@functools.cache
def _constant(value: int, type: str) -> np.ndarray:
    if type == "pred":
        return np.full(THREADS, value != 0)
    bits = bits_of(type)
    return np.full(THREADS, value % (1 << bits), DTYPES[f"b{bits}"]).view(DTYPES[type])


def _raw_type(register: Register) -> str:
    return "pred" if register.bits == 1 else f"b{register.bits}"


def reader(operand: Operand, type: str) -> Reader:
    """Read an operand as `type`. A wider register is truncated, and one never set is all ones."""
    if isinstance(operand, int):
        constant = _constant(operand, type)
        return lambda group: constant
    if not isinstance(operand, Register) or operand.bits < bits_of(type):
        raise Unsupported(f"{operand} as a source of type {type}")
    name, dtype, unset = operand.name, DTYPES[type], _constant(-1, _raw_type(operand))
    if operand.negated:
        return lambda group: ~group.registers.get(name, unset)
    if operand.bits == bits_of(type):
        return lambda group: group.registers.get(name, unset).view(dtype)
    narrow = DTYPES[f"b{bits_of(type)}"]
    return lambda group: (
        group.registers.get(name, unset).view(unset.dtype).astype(narrow).view(dtype)
    )


def writer(operand: Operand, type: str) -> Writer:
    """Write values of `type` for the active threads. A wider register is sign- or zero-extended.

    Arrays in registers are never changed in place, so registers may share them.
    """
    if operand is None:
        return lambda group, values: None
    if not isinstance(operand, Register) or operand.bits < bits_of(type):
        raise Unsupported(f"{operand} as a destination of type {type}")
    name, raw = operand.name, DTYPES[_raw_type(operand)]
    read_old = reader(operand, _raw_type(operand))

    def write(group: Warpgroup, values: np.ndarray) -> None:
        if group.active is not None:
            values = np.where(group.active, values.view(raw), read_old(group))
        group.registers[name] = values

    if operand.bits == bits_of(type):
        return write
    narrow = DTYPES[type if type[0] == "s" else f"b{bits_of(type)}"]
    return lambda group, values: write(group, values.view(narrow).astype(raw))


def address_reader(address: Address) -> Reader:
    """Read each thread's address, as int64."""
    base, offset = address.base, address.offset
    # An offset wraps round in the width of its register.
    type = "s32" if isinstance(base, Register) and base.bits == 32 else "s64"
    read, shift = reader(base, type), _constant(offset, type)
    return lambda group: (read(group) + shift).astype(np.int64)


def as_tuple(operand: Operand) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def elementwise(
    function: Callable[..., Any], destination: Operand, type: str, *sources: tuple[Operand, str]
) -> Step:
    """The step `destination = function(*sources)`. Each source comes with its type."""
    write, dtype = writer(destination, type), DTYPES[type]
    reads = [reader(*source) for source in sources]

    def step(group: Warpgroup) -> None:
        write(group, function(*[read(group) for read in reads]).astype(dtype, copy=False))

    return step
