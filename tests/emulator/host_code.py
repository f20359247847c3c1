"""Find a kernel's launch by evaluating the host function that Mosaic compiles beside it.

That function is straight-line LLVM IR. It takes the buffers' addresses, has the runtime fill in
each tensor map, and passes on the grid and the kernel's parameters.
"""

import re
import struct
from typing import Any

from tests.emulator.copies import TensorMap
from tests.emulator.errors import Unsupported
from tests.emulator.machine import Launch, buffer_address
from tests.emulator.parsing import Program

# The bytes in an element, by Mosaic's number for a tensor map's type.
_TMA_ITEMSIZES = {1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2, 9: 4, 10: 8}
_FIELD = re.compile(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+")


def find_launch(llvm: str, program: Program, buffers: int) -> Launch:
    """Evaluate the first function in `llvm` for `buffers` operands and results."""
    function = re.search(r"^define .*?\((.*?)\).*?\{\n(.*?)^\}", llvm, re.MULTILINE | re.DOTALL)
    host = _Host(program)
    addresses = host.allocate(8 * buffers)
    struct.pack_into(f"<{buffers}Q", host.memory, addresses, *map(buffer_address, range(buffers)))
    *handles, last = re.findall(r"%\w+", function[1])
    host.values = dict.fromkeys(handles, 0) | {last: addresses}
    for line in function[2].splitlines():
        name, opcode, rest = re.fullmatch(r"\s*(?:(%\w+) = )?(\w+) (.*)", line).groups()
        result = host.evaluate(opcode, rest)
        if isinstance(result, Launch):
            return result
        host.values[name] = result
    raise Unsupported("host code that launches no kernel")


def _fields(text: str) -> list[str]:
    fields = (field.strip() for field in _FIELD.findall(text))
    return [field for field in fields if not field.startswith("align ")]


def _size_of(type: str) -> int:
    """Structures have no padding here: they hold only pointers and arrays of tensor maps."""
    if type.startswith("{"):
        return sum(map(_size_of, _fields(type[1:-1])))
    if array := re.fullmatch(r"\[(\d+) x (.*)\]", type):
        return int(array[1]) * _size_of(array[2])
    return 8 if type == "ptr" else int(type.removeprefix("i")) // 8


class _Host:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.memory = bytearray()
        self.values: dict[str, Any] = {}  # Integers, and aggregates as dicts by index path.

    def allocate(self, size: int) -> int:
        self.memory += bytes(size)
        return len(self.memory) - size

    def value(self, field: str) -> Any:
        """The value of a field such as `i64 72` or `ptr %5`."""
        word = field.split()[-1]
        if word in ("undef", "poison"):
            return {}
        return self.values[word] if word.startswith("%") else int(word)

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack_from(f"<{count}q", self.memory, address)

    def evaluate(self, opcode: str, text: str) -> Any:
        match opcode, _fields(re.sub(r"^((inbounds|nuw|nsw) )+", "", text)):
            case "alloca", [type, *count]:
                return self.allocate(_size_of(type) * (self.value(*count) if count else 1))
            case "load", [type, pointer]:
                start = self.value(pointer)
                return int.from_bytes(self.memory[start : start + _size_of(type)], "little")
            case "store", [value, pointer]:
                start, size = self.value(pointer), _size_of(value.rpartition(" ")[0])
                bits = self.value(value) % (1 << 8 * size)
                self.memory[start : start + size] = bits.to_bytes(size, "little")
                return None
            case "getelementptr", [type, pointer, index]:
                return self.value(pointer) + self.value(index) * _size_of(type)
            case "getelementptr", [type, pointer, "i32 0", member] if type.startswith("{"):
                before = _fields(type[1:-1])[: self.value(member)]
                return self.value(pointer) + sum(map(_size_of, before))
            case "insertvalue", [aggregate, value, *path]:
                return self.value(aggregate) | {tuple(path): self.value(value)}
            case "extractvalue", [aggregate, *path]:
                return self.value(aggregate)[tuple(path)]
            case "ptrtoint" | "inttoptr", [cast]:
                return self.value(cast.partition(" to ")[0])
            case "add", [a, b]:
                return self.value(a) + self.value(b)
            case "mul", [a, b]:
                return self.value(a) * self.value(b)
            case "call", [call]:
                name, arguments = re.search(r"@(\w+)\((.*)\)", call).groups()
                return self.call(name, [self.value(each) for each in _fields(arguments)])
        raise Unsupported(f"the host instruction `{opcode} {text}`")

    def call(self, name: str, arguments: list[int]) -> Launch | None:
        if name == "mosaic_gpu_init_tma_desc":
            at, address, type, rank, shape, strides, swizzle, box = arguments
            axes = (self.words(each, rank) for each in (shape, strides, box))
            data = TensorMap(address, _TMA_ITEMSIZES[type], *axes, swizzle).to_bytes()
            self.memory[at : at + len(data)] = data
            return None
        # The first is JAX 0.11.2's name.
        if name not in ("mosaic_gpu_launch_kernel", "mosaic_gpu_build_kernel_spec"):
            raise Unsupported(f"the host function {name}")
        grid, cluster, block = (tuple(arguments[start : start + 3]) for start in (1, 4, 7))
        if block[1:] != (1, 1):
            raise Unsupported(f"a block of {block} threads")
        sizes = [size for _, size in self.program.parameters]
        starts = self.words(arguments[13], len(sizes))
        return Launch(
            parameters=tuple(
                bytes(self.memory[start : start + size])
                for start, size in zip(starts, sizes, strict=True)
            ),
            grid=grid,
            cluster=cluster if any(cluster) else (1, 1, 1),
            threads=block[0],
            shared_bytes=arguments[10],
        )
