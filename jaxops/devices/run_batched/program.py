"""`fn` compiled for chunks of one size on one device, and how large those chunks should be."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxops import _checks, _jax_compat
from jaxops.devices.memory import format_bytes
from jaxops.devices.parallel import types_for_twice_the_rows
from jaxops.devices.run_batched.rows import Rows, bytes_of

CHUNKS_IN_FLIGHT = 2  # On each device: one is computed while the other is transferred.

# The most that a chunk's inputs and results may take. Larger chunks amortize a launch no better,
# and overlap less with transfers. On a CPU, malloc maps new pages for each block of 32 MiB or more.
_CHUNK_BYTES = {True: 96 << 20, False: 24 << 20}  # By whether the device is an accelerator.

# A short job still gets this many chunks per device, which limits padding and idle time, as long as
# each chunk keeps at least `_MIN_CHUNK_ROWS`.
_CHUNKS_PER_DEVICE = 8
_MIN_CHUNK_ROWS = 32

# Keyed by jaxpr, which `jit` keeps for as long as the function lives, and then by device.
_executables: weakref.WeakKeyDictionary[object, dict[jax.Device, jax.stages.Compiled]]
_executables = weakref.WeakKeyDictionary()


class OverBudgetError(ValueError):
    """The caller's `memory_budget` is too small for the chunks that a device must take."""


class Program:
    """`fn` traced for chunks of `size` rows.

    The arrays that it closes over become arguments. As constants they would be copied into the
    executable, and those on an accelerator could not move if the CPU takes over.
    """

    def __init__(self, jitted: jax.stages.Wrapped, rows: Rows, size: int) -> None:
        self.size, self._types = size, rows.types(size)
        traced = jitted.trace(*self._types)
        results = traced.out_info
        is_first = rows.results is None
        rows.prepare_results(results, size)
        if is_first:
            rows.are_read = _jax_compat.inputs_read(traced)
            larger = types_for_twice_the_rows(
                lambda: jitted.trace(*rows.types(2 * size)).out_info, results, size
            )
            if larger is not None:
                rows.prepare_results(larger, 2 * size)
        self._closed_jaxpr: Any = traced.jaxpr
        self.constants = list(self._closed_jaxpr.consts)
        self.transfer_bytes = bytes_of((self._types, results))
        self._extra_mapped_bytes = size * rows.extra_mapped_bytes

    def compiled_for(self, device: jax.Device) -> jax.stages.Compiled:
        """A function `(constants, inputs) -> outputs`, all flat lists of arrays on `device`."""
        by_device = _executables.setdefault(self._closed_jaxpr, {})
        if device not in by_device:
            jaxpr = self._closed_jaxpr.jaxpr

            def flat(constants: list[jax.Array], inputs: list[jax.Array]) -> list[jax.Array]:
                return jax.core.eval_jaxpr(jaxpr, constants, *inputs)

            types = [jax.typeof(each) for each in self.constants], jax.tree.leaves(self._types)
            with jax.default_device(device):
                by_device[device] = jax.jit(flat, keep_unused=True).lower(*types).compile()
        return by_device[device]

    def estimated_bytes(self, is_accelerator: bool) -> int:
        """`needed_bytes` without compiling: the largest intermediate stands for all temporaries."""
        largest = max(_intermediate_bytes(self._closed_jaxpr.jaxpr), default=0)
        return self._footprint(self.transfer_bytes, largest, is_accelerator)

    def needed_bytes(self, device: jax.Device, is_accelerator: bool) -> int:
        """The device memory that running takes, not counting the constants."""
        analysis = self.compiled_for(device).memory_analysis()
        if analysis is None:
            return self.estimated_bytes(is_accelerator)
        chunk = bytes_of(self._types) + analysis.output_size_in_bytes
        return self._footprint(chunk, analysis.temp_size_in_bytes, is_accelerator)

    def _footprint(self, chunk: int, temporaries: int, is_accelerator: bool) -> int:
        if is_accelerator:
            return CHUNKS_IN_FLIGHT * chunk + temporaries
        # On a CPU the host's copy of a chunk counts too, and chunks may run concurrently.
        return CHUNKS_IN_FLIGHT * (2 * chunk + self._extra_mapped_bytes + temporaries)


def largest_that_fits(
    trace: Callable[[int], Program],
    size: int,
    device: jax.Device,
    is_accelerator: bool,
    budget: int | None,
) -> Program:
    """The program for the largest power of two up to `size` within `_CHUNK_BYTES` and `budget`.

    Tracing is cheap, so a first estimate comes from shapes, and most functions compile only once.
    If not even one row fits, this is the program for one row.
    """
    program = trace(size)
    size = _shrink_to_fit(size, _CHUNK_BYTES[is_accelerator], program.transfer_bytes)
    if budget is None:
        return trace(size)
    by_estimate = _shrink_to_fit(program.size, budget, program.estimated_bytes(is_accelerator))
    program = trace(min(size, by_estimate))
    while program.size > 1 and (needed := program.needed_bytes(device, is_accelerator)) > budget:
        program = trace(_shrink_to_fit(program.size, budget, needed))
    return program


def initial_size(rows: Rows, is_accelerator: bool, parts: int) -> int:
    """A chunk size from the inputs alone: a power of two, so that other jobs reuse the program."""
    by_bytes = _CHUNK_BYTES[is_accelerator] // max(bytes_of(rows.types(1)), 1)
    by_length = max(rows.length // (_CHUNKS_PER_DEVICE * parts), _MIN_CHUNK_ROWS)
    return cap_at_input(_floor_power_of_two(min(by_bytes, by_length)), rows)


def cap_at_input(size: int, rows: Rows) -> int:
    """`size`, but no more than the number of rows rounded up to a power of two."""
    return min(size, _floor_power_of_two(2 * rows.length - 1))


def check_fits(program: Program, device: jax.Device, is_accelerator: bool, budget: int) -> None:
    if (needed := program.needed_bytes(device, is_accelerator)) > budget:
        found = f"leaves {format_bytes(budget)} for {device}"
        rule = f"leave the {format_bytes(needed)} that chunks of {program.size} rows need"
        fix = "Raise it." if program.size == 1 else "Raise it, or leave out `batch_size`."
        raise OverBudgetError(_checks.message("run_batched", "memory_budget", found, rule, fix))


def _shrink_to_fit(size: int, allowed: int, needed: int) -> int:
    """`size` if it fits, or else the power of two that fits if memory is proportional to size."""
    return size if needed <= allowed else _floor_power_of_two(size * allowed // needed)


def _floor_power_of_two(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def _intermediate_bytes(jaxpr: Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield bytes_of([each.aval for each in equation.outvars if hasattr(each.aval, "dtype")])
        for inner in jaxprs_in_params(equation.params):
            yield from _intermediate_bytes(inner)
