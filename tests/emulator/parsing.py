"""Turn the text of one PTX kernel into instructions with typed operands."""

import re
from collections import ChainMap
from dataclasses import dataclass

from tests.emulator.errors import Unsupported

# The state spaces share one range of addresses, so that `cvta` has nothing to do.
SHARED_START = 1024  # CUDA keeps the first kibibyte of a block's shared memory for itself.
PARAMETERS_START = 1 << 36
UNMODELLED_START = 1 << 38  # Local variables have an address, but nothing can be read there.

_SPECIAL_REGISTER = re.compile(
    r"%(n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)\.[xyz]|%laneid|%cluster_n?ctarank"
)
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):(?!:)|(?P<text>[^;]+);)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")


@dataclass(frozen=True)
class Register:
    name: str
    bits: int  # 1 for a predicate.
    negated: bool = False


@dataclass(frozen=True)
class Address:
    """`[base + offset]`, or for a tensor copy `[map, {coordinates}]`."""

    base: Register | int
    offset: int = 0
    coordinates: tuple["Operand", ...] = ()


# An int holds an immediate's bits, a variable's address or a label's place. A tuple is `{a, b}` or
# `a|b`, and None is the sink `_`.
Operand = Register | Address | int | tuple | None


@dataclass(frozen=True)
class Instruction:
    text: str
    guard: Register | None
    opcode: str  # With its modifiers, as in "ld.shared.v4.b32".
    arguments: str
    scope: ChainMap  # The registers, variables and labels that it can name.

    @property
    def operands(self) -> tuple[Operand, ...]:
        return _operands(self.arguments, self.scope)


@dataclass(frozen=True)
class Program:
    name: str
    parameters: tuple[tuple[int, int], ...]  # Each one's offset and size, in bytes.
    instructions: tuple[Instruction, ...]


def parse(ptx: str) -> Program:
    """The first kernel in `ptx`. Any text may come before and after it."""
    ptx = re.sub(r"//.*|\.loc\s.*", "", ptx)
    entry = re.search(r"\.entry\s+([$\w]+)\s*\(([^)]*)\)[^{]*", ptx)
    if entry is None:
        raise ValueError("the text holds no `.entry`")
    scope: ChainMap = ChainMap()
    for name in re.findall(r"\.extern \.shared .* ([$\w]+)\[\];", ptx[: entry.start()]):
        scope[name] = SHARED_START
    parameters = _declare_parameters(entry[2], scope)

    instructions: list[Instruction] = []
    position = entry.end()
    while statement := _STATEMENT.match(ptx, position):
        position = statement.end()
        if statement["brace"] == "{":
            scope = scope.new_child()
        elif statement["brace"] == "}":
            scope = scope.parents
            if len(scope.maps) == 1:
                return Program(entry[1], parameters, tuple(instructions))
        elif statement["label"]:
            scope[statement["label"]] = len(instructions)
        elif statement["text"].startswith("."):
            _declare(statement["text"], scope)
        else:
            instructions.append(_instruction(" ".join(statement["text"].split()), scope))
    raise ValueError(f"the body of {entry[1]} does not end")


def _declare_parameters(declarations: str, scope: ChainMap) -> tuple[tuple[int, int], ...]:
    parameters, end = [], 0
    for declaration in filter(str.strip, declarations.split(",")):
        match = re.search(r"\.[busf](\d+)\s.*?([$\w]+)(?:\[(\d+)\])?\s*$", declaration)
        start = -(-end // 64) * 64  # The strictest alignment is that of a tensor map.
        size = int(match[1]) // 8 * int(match[3] or 1)
        scope[match[2]] = PARAMETERS_START + start
        parameters.append((start, size))
        end = start + size
    return tuple(parameters)


def _declare(text: str, scope: ChainMap) -> None:
    if match := re.fullmatch(r"\.reg\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", text, re.DOTALL):
        bits = int(match[1] or 1) * (2 if match[2] else 1)
        for name, count in re.findall(r"([%$\w]+)(?:<(\d+)>)?", match[3]):
            for each in [f"{name}{index}" for index in range(int(count))] if count else [name]:
                scope[each] = Register(each, bits)
    elif match := re.fullmatch(r"\.shared .* (__dynamic_shmem__\d+)", text):
        scope[match[1]] = SHARED_START  # LLVM declares Mosaic's dynamic shared memory like this.
    elif match := re.fullmatch(r"\.local .*\s([$\w]+)\[\d+\]", text):
        scope[match[1]] = UNMODELLED_START
    elif not text.startswith(".pragma"):
        raise Unsupported(f"the declaration `{text}`")


def _instruction(text: str, scope: ChainMap) -> Instruction:
    guard, opcode, arguments = re.fullmatch(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text).groups()
    return Instruction(text, guard and _operand(guard, scope), opcode, arguments, scope)


def _operands(text: str, scope: ChainMap) -> tuple[Operand, ...]:
    return tuple(_operand(each.strip(), scope) for each in _OPERAND.findall(text))


def _operand(text: str, scope: ChainMap) -> Operand:
    if text in scope:
        return scope[text]
    if text == "_":
        return None
    if text[0] == "{":
        return _operands(text[1:-1], scope)
    if text[0] == "[":
        place, _, coordinates = text[1:-1].partition(",")
        base, _, offset = place.partition("+")
        vector = _operand(coordinates.strip(), scope) if coordinates else ()
        return Address(_operand(base.strip(), scope), int(offset or "0", 0), vector)
    if "|" in text:
        return _operands(text.replace("|", ","), scope)
    if text[0] == "!":
        return Register(text[1:], 1, negated=True)
    if _SPECIAL_REGISTER.fullmatch(text):
        return Register(text, 32)
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?", text):
        return int(text.removesuffix("U"), 0)
    if (match := re.fullmatch(r"([$\w]+)\+(\d+)", text)) and match[1] in scope:
        return scope[match[1]] + int(match[2])
    raise Unsupported(f"the operand `{text}`")
