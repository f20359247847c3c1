"""`fn` compiled for chunks of one size on one device, and how large those chunks should be."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxops.devices.memory import format_bytes
from jaxops.devices.run_batched.rows import Rows, bytes_of

IN_FLIGHT = 2  # Chunks on a device at once: one is computed while the other is moved.

# Of a chunk's inputs and results. Larger ones spread the cost of a launch no better, and leave less
# to overlap. On a CPU, malloc maps fresh pages for every block of 32 MiB or more.
_CHUNK_BYTES = {True: 96 << 20, False: 24 << 20}  # By whether the device is an accelerator.
_CHUNKS_A_DEVICE = 8  # A short job is cut this fine, which bounds its padding and idle devices,
_FEWEST_ROWS = 32  # but no finer than this.

# By jaxpr, which `jit` keeps for as long as the function lives, and then by device.
_executables: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class OverBudgetError(ValueError):
    """The caller's `memory_budget` is too small for the chunks that a device must take."""


class Program:
    """`fn` traced for chunks of `size` rows.

    The arrays that it closes over become arguments. As constants they would be copied into the
    executable, and those on an accelerator could not follow the work to the CPU.
    """

    def __init__(self, jitted: jax.stages.Wrapped, rows: Rows, size: int) -> None:
        self.size, self._types = size, rows.types(size)
        traced = jitted.trace(*self._types)
        results = traced.out_info
        rows.expect(results, size)
        self._closed: Any = traced.jaxpr
        self.constants = list(self._closed.consts)
        self.moved_bytes = bytes_of((self._types, results))
        self._surplus_bytes = size * rows.surplus_bytes

    def compiled_for(self, device: Any) -> Any:
        """A function `(constants, inputs) -> outputs`, all flat lists of arrays on `device`."""
        by_device = _executables.setdefault(self._closed, {})
        if device not in by_device:
            jaxpr = self._closed.jaxpr

            def flat(constants: list[Any], inputs: list[Any]) -> Any:
                return jax.core.eval_jaxpr(jaxpr, constants, *inputs)

            types = [jax.typeof(each) for each in self.constants], jax.tree.leaves(self._types)
            with jax.default_device(device):
                by_device[device] = jax.jit(flat, keep_unused=True).lower(*types).compile()
        return by_device[device]

    def estimated_bytes(self, is_accelerator: bool) -> int:
        """Before compiling, with the largest value standing for the temporaries."""
        largest = max(_value_bytes(self._closed.jaxpr), default=0)
        return self._footprint(self.moved_bytes, largest, is_accelerator)

    def needed_bytes(self, device: Any, is_accelerator: bool) -> int:
        """What running takes of the device's memory, besides the constants."""
        analysis = self.compiled_for(device).memory_analysis()
        if analysis is None:
            return self.estimated_bytes(is_accelerator)
        chunk = bytes_of(self._types) + analysis.output_size_in_bytes
        return self._footprint(chunk, analysis.temp_size_in_bytes, is_accelerator)

    def _footprint(self, chunk: int, temporaries: int, is_accelerator: bool) -> int:
        if is_accelerator:
            return IN_FLIGHT * chunk + temporaries
        # The host's own copy of a chunk takes the same memory, and programs may run side by side.
        return IN_FLIGHT * (2 * chunk + self._surplus_bytes + temporaries)


def fitted(
    trace: Callable[[int], Program],
    size: int,
    device: Any,
    is_accelerator: bool,
    budget: int | None,
) -> Program:
    """The program for the largest power of two up to `size` that is worth using and fits `budget`.

    Tracing is cheap, so shapes narrow the size down first, and most functions compile only once.
    If not even one row fits, this is the program for one row.
    """
    program = trace(size)
    size = _scaled(size, _CHUNK_BYTES[is_accelerator], program.moved_bytes)
    if budget is None:
        return trace(size)
    by_estimate = _scaled(program.size, budget, program.estimated_bytes(is_accelerator))
    program = trace(min(size, by_estimate))
    while program.size > 1 and (needed := program.needed_bytes(device, is_accelerator)) > budget:
        program = trace(_scaled(program.size, budget, needed))
    return program


def first_size(rows: Rows, is_accelerator: bool, parts: int) -> int:
    """From the inputs alone. Powers of two let jobs of other lengths share their programs."""
    by_bytes = _CHUNK_BYTES[is_accelerator] // max(bytes_of(rows.types(1)), 1)
    by_length = max(rows.length // (_CHUNKS_A_DEVICE * parts), _FEWEST_ROWS)
    return no_more_than_needed(_power_of_two_in(min(by_bytes, by_length)), rows)


def no_more_than_needed(size: int, rows: Rows) -> int:
    return min(size, _power_of_two_in(2 * rows.length - 1))


def check_fits(program: Program, device: Any, is_accelerator: bool, budget: int) -> None:
    if (needed := program.needed_bytes(device, is_accelerator)) > budget:
        fix = "Raise it" if program.size == 1 else "Raise it, or leave out `batch_size`"
        raise OverBudgetError(
            f"run_batched: `memory_budget` leaves {format_bytes(budget)} for {device}, but chunks "
            f"of {program.size} rows need {format_bytes(needed)}. {fix}."
        )


def _scaled(size: int, allowed: int, needed: int) -> int:
    return size if needed <= allowed else _power_of_two_in(size * allowed // needed)


def _power_of_two_in(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def _value_bytes(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield bytes_of([each.aval for each in equation.outvars if hasattr(each.aval, "dtype")])
        for inner in jaxprs_in_params(equation.params):
            yield from _value_bytes(inner)
