"""The PTX instructions that Pallas lacks: accesses that stop at an array's edge, and a few more.

Pallas's own `cp.async` cannot fill with zeros, and refuses to compile for RTX 50. Everything here
goes through `plgpu.inline_mgpu`, which the interpreter cannot run.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.matmul.problem import SWIZZLE_BYTES
from pallas_kernels.mosaic import Layout, Ref
from pallas_kernels.support import itemsize

MMA_DEPTH = 16  # The values of K in one `mma`.
_CHUNK = 16  # The bytes of one `cp.async`, and the unit of swizzling.
_SCALAR = plgpu.Layout.WG_SPLAT(())
# JAX 0.11.2 does not ask whether a reference is written.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
# For a vector of so many bits: the type in `ld` and `st`, and its registers' widths and constraint.
_TRANSFERS = {
    16: ("b16", (16,), "h"),
    32: ("b32", (32,), "r"),
    64: ("v2.b32", (32,) * 2, "r"),
    128: ("v4.b32", (32,) * 4, "r"),
}


def synchronize_block() -> None:
    _emit("bar.sync 0;")


def synchronize_warpgroup() -> None:
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def commit_copies() -> None:
    """Make a group of this thread's copies since the last call."""
    _emit("cp.async.commit_group;")


def wait_for_copies(groups_left: int) -> None:
    """Wait until at most so many of this thread's groups are in flight."""
    _emit(f"cp.async.wait_group {groups_left};")


def start_copy(
    array: Ref,
    corner: Sequence[jax.Array],
    buffer: Ref,
    *,
    transforms: tuple[Any, ...],
    ragged: Sequence[bool],
    threads: int,
    only_if: jax.Array,
    stacked_along: int = 0,
) -> None:
    """Start copying the window of `array` at `corner` to `buffer`, with zeros past its edges.

    Args:
        buffer: a vector in shared memory, or a matrix whose rows are 128 bytes and swizzled, or a
            stack of such matrices.
        transforms: those of `buffer`.
        ragged: for each axis, whether the window may reach past the end.
        threads: all those of the block, each of which must call this.
        only_if: a predicate. A branch would keep ptxas from mixing the copies with other work.
        stacked_along: the axis of `array` along which a stack's matrices are adjacent.
    """
    matrices, rows, columns = (1, 1, *buffer.shape)[-3:]
    per_chunk = _CHUNK // itemsize(buffer)
    across = columns // per_chunk
    down = threads // across  # A multiple of 8, so that all of a thread's rows swizzle alike.
    assert rows == 1 or (across == 8 and rows % down == 0), (buffer.shape, threads)
    rank = len(corner)

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY, plgpu.RefType(transforms), [_SCALAR] * rank, _SCALAR))
    def copy(_: object, source: ir.Value, target: ir.Value, corner: list[Any], wanted: Any) -> None:
        thread = mgpu.thread_idx()
        row, chunk = arith.divui(thread, _int(across)), arith.remui(thread, _int(across))
        own = (row, arith.muli(chunk, _int(per_chunk)))[-rank:]
        window = _Window(source, corner, own, itemsize(buffer))
        place = arith.xori(thread, arith.remui(row, _int(8))) if rows > 1 else thread
        start = llvm.ptrtoint(_integer(32), utils.memref_ptr(target))
        start = arith.addi(start, arith.muli(place, _int(_CHUNK)))
        takes_part = wanted.registers.item()
        if rows < down:
            in_buffer = arith.cmpi(arith.CmpIPredicate.ult, row, _int(rows))
            takes_part = arith.andi(takes_part, in_buffer)
        for matrix, first in itertools.product(range(matrices), range(0, rows, down)):
            offset = [first, 0][-rank:]
            offset[stacked_along] += matrix * (rows, columns)[stacked_along]
            size = arith.select(window.contains(offset, ragged), _int(_CHUNK), _int(0))
            _asm(
                f"@$3 cp.async.cg.shared.global [$0], [$1], {_CHUNK}, $2;",
                "r,l,r,b",
                arith.addi(start, _int((matrix * rows + first) * across * _CHUNK)),
                window.address(offset),
                size,
                takes_part,
            )

    copy(array, buffer, list(corner), only_if)


def load_fragments(
    buffer: Ref, start: int, layout: Layout, *, transforms: tuple[Any, ...], k_axes: tuple[int, int]
) -> jax.Array:
    """A factor of one `mma` step, with `ldmatrix`: the values of K from `start` on.

    Pallas cannot slice a swizzled row, and a whole panel's fragments take too many registers.

    Args:
        buffer: a matrix of 16-bit values in shared memory, whose rows are 128 bytes and swizzled.
        k_axes: which axis is K, in `buffer` and in the result.
    """
    in_buffer, in_result = k_axes
    shape = (MMA_DEPTH, buffer.shape[1 - in_buffer])[:: -1 if in_result else 1]
    order = 1 if in_buffer == in_result else -1  # From the result's axes to the buffer's.
    # A register holds two neighbours along K.
    text = f"ldmatrix.sync.aligned.m8n8.x4{'' if in_buffer else '.trans'}.shared.b16"

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(transforms),),
        return_type=plgpu.ShapeDtypeStruct(shape, buffer.dtype, layout),
    )
    def load(_: object, source: ir.Value) -> mgpu.FragmentedArray:
        tiled = layout.to_mgpu()
        registers = np.empty(tiled.registers_shape(shape), object)
        indices = list(np.ndindex(registers.shape))
        # Each register is a warp's part of one 8×8 matrix. These are their corners, four at a time.
        corners = np.array([tiled.tiling.untile_indices(each)[::order] for each in indices])
        corners[:, in_buffer] += start
        corners = corners.reshape(-1, 4, 2)
        assert (corners - corners[:, :1] == corners[0] - corners[0, 0]).all()

        # Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
        lane = arith.remui(mgpu.thread_idx(), _int(8))
        matrix = arith.remui(arith.divui(mgpu.thread_idx(), _int(8)), _int(4))
        own = []
        for axis, index in enumerate(next(tiled.thread_idxs(shape))[::order]):
            offset = _int(0)
            for each, distance in enumerate((corners[0] - corners[0, 0])[:, axis].tolist()):
                is_own = arith.cmpi(arith.CmpIPredicate.eq, matrix, _int(each))
                offset = arith.select(is_own, _int(distance), offset)
            of_warp = arith.andi(arith.index_cast(_integer(32), index), _int(-8))
            own.append(arith.addi(of_warp, offset))
        first_row = arith.muli(arith.addi(own[0], lane), _int(SWIZZLE_BYTES))
        first_row = arith.addi(llvm.ptrtoint(_integer(32), utils.memref_ptr(source)), first_row)

        pair = ir.VectorType.get((2,), source.type.element_type)
        for group, (row, column) in enumerate(corners[:, 0].tolist()):
            chunk = arith.xori(arith.divui(arith.addi(own[1], _int(column)), _int(8)), lane)
            address = arith.addi(first_row, arith.muli(chunk, _int(_CHUNK)))
            instruction = f"{text} {_list(0, 4)}, [$4+{row * SWIZZLE_BYTES}];"
            words = _asm(instruction, "=r,=r,=r,=r,r", address, results=[_integer(32)] * 4)
            for index, word in zip(indices[4 * group :], words, strict=False):
                registers[index] = utils.bitcast(word, pair)
        return mgpu.FragmentedArray(_registers=registers, _layout=tiled, _is_signed=None)

    return load(buffer)


def load_clipped(
    array: Ref, corner: Sequence[jax.Array], shape: tuple[int, ...], layout: Layout
) -> jax.Array:
    """The window of `array` at `corner`, with zeros past its edges.

    The layout's vectors must be aligned in `array`, and so wholly inside it or wholly outside.
    """

    @plgpu.inline_mgpu(
        arg_types=(_READ_ONLY, [_SCALAR] * len(corner)),
        return_type=plgpu.ShapeDtypeStruct(shape, array.dtype, layout),
    )
    def load(_: object, source: ir.Value, corner: list[Any]) -> mgpu.FragmentedArray:
        tiled = layout.to_mgpu()
        vector_type = ir.VectorType.get((tiled.vector_length,), source.type.element_type)
        suffix, widths, constraint = _TRANSFERS[mgpu.bitwidth(vector_type)]
        count, types = len(widths), [_integer(width) for width in widths]
        zeros = "".join(f"mov.b{width} ${index}, 0; " for index, width in enumerate(widths))
        text = f"{zeros}@${count + 1} ld.global.nc.{suffix} {_list(0, count)}, [${count}];"
        registers = np.empty(tiled.registers_shape(shape), object)
        for index, *access in _accesses(source, corner, shape, tiled):
            words = _asm(text, f"={constraint}," * count + "l,b", *access, results=types)
            packed = vector.from_elements(ir.VectorType.get((count,), types[0]), words)
            registers[index] = vector.bitcast(vector_type, packed)
        is_signed = True if jnp.issubdtype(array.dtype, jnp.integer) else None
        return mgpu.FragmentedArray(_registers=registers, _layout=tiled, _is_signed=is_signed)

    return load(array, list(corner))


def store_clipped(
    array: Ref, corner: Sequence[jax.Array], values: jax.Array, layout: Layout
) -> None:
    """Store the part of `values` that is inside `array`. See `load_clipped` for the layout."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [_SCALAR] * len(corner), layout))
    def store(_: object, target: ir.Value, corner: list[Any], values: Any) -> None:
        suffix, widths, constraint = _TRANSFERS[mgpu.bitwidth(values.registers.flat[0].type)]
        count = len(widths)
        text = f"@$1 st.global.{suffix} [$0], {_list(2, count)};"
        words_type = ir.VectorType.get((count,), _integer(widths[0]))
        for index, *access in _accesses(target, corner, values.shape, values.layout):
            packed = vector.bitcast(words_type, values.registers[index])
            words = [vector.extract(packed, [], [word]) for word in range(count)]
            _asm(text, "l,b" + f",{constraint}" * count, *access, *words)

    store(array, list(corner), plgpu.layout_cast(values, layout))


def approximate(function: str, layout: Layout, x: jax.Array) -> jax.Array:
    """One instruction of the special function unit, on float32. Subnormals are flushed to zero."""

    def each(value: ir.Value) -> ir.Value:
        text = f"{function}.approx.ftz.f32 $0, $1;"
        return llvm.inline_asm(value.type, [value], text, "=f,f")

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
    )
    def apply(_: object, x: Any) -> mgpu.FragmentedArray:
        registers = np.empty_like(x.registers)
        for index, register in np.ndenumerate(x.registers):
            values = [vector.extract(register, [], [i]) for i in range(x.layout.vector_length)]
            registers[index] = vector.from_elements(register.type, [each(v) for v in values])
        return mgpu.FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=None)

    return apply(plgpu.layout_cast(x, layout))


class _Window:
    """The elements of a global array at constant offsets from a thread's first one."""

    def __init__(
        self, array: ir.Value, corner: Sequence[Any], own: Sequence[ir.Value], element_bytes: int
    ) -> None:
        strides, _ = array.type.get_strides_and_offset()
        self.strides = [stride * element_bytes for stride in strides]
        self.start = llvm.ptrtoint(_integer(64), utils.memref_ptr(array))
        self.room = []
        for scalar, offset, size, stride in zip(
            corner, own, array.type.shape, self.strides, strict=True
        ):
            index = arith.addi(scalar.registers.item(), offset)
            self.room.append(arith.subi(_int(size), index))
            step = arith.muli(arith.extui(_integer(64), index), _int(stride, 64))
            self.start = arith.addi(self.start, step)

    def address(self, offset: Sequence[int]) -> ir.Value:
        return arith.addi(self.start, _int(int(np.dot(offset, self.strides)), 64))

    def contains(self, offset: Sequence[int], axes: Sequence[bool]) -> ir.Value:
        inside = _int(1, 1)
        for distance, room, is_checked in zip(offset, self.room, axes, strict=True):
            if is_checked:
                fits = arith.cmpi(arith.CmpIPredicate.slt, _int(distance), room)
                inside = arith.andi(inside, fits)
        return inside


def _accesses(
    array: ir.Value, corner: Sequence[Any], shape: tuple[int, ...], layout: Any
) -> Iterator[tuple[Any, ...]]:
    """For each register of a window: its index, its address, and whether it is inside `array`."""
    own = [arith.index_cast(_integer(32), each) for each in next(layout.thread_idxs(shape))]
    window = _Window(array, corner, own, mgpu.bytewidth(array.type.element_type))
    for index in np.ndindex(layout.registers_shape(shape)):
        offset = layout.tiling.untile_indices(index)
        yield index, window.address(offset), window.contains(offset, [True] * len(shape))


def _emit(text: str) -> None:
    @plgpu.inline_mgpu()
    def emit(_: object) -> None:
        _asm(text, "")

    emit()


def _asm(
    text: str, constraints: str, *operands: ir.Value, results: Sequence[ir.Type] = ()
) -> list[ir.Value]:
    """Inline PTX, which the compiler leaves in order with other accesses to memory."""
    result_type = ir.Type.parse("!llvm.void")
    if results:
        result_type = results[0] if len(results) == 1 else llvm.StructType.get_literal(results)
    value = llvm.inline_asm(result_type, operands, text, constraints, has_side_effects=True)
    if len(results) == 1:
        return [value]
    return [llvm.extractvalue(each, value, [index]) for index, each in enumerate(results)]


def _list(first: int, count: int) -> str:
    names = ", ".join(f"${first + index}" for index in range(count))
    return f"{{{names}}}" if count > 1 else names


def _integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _int(value: int, bits: int = 32) -> ir.Value:
    return mgpu.c(value, _integer(bits))
