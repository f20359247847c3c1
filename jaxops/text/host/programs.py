"""Compiled programs, kept in memory and on disk, and the tables on the device that they read.

JAX's own persistent cache is off by default, and a hit in it still costs tracing and lowering. An
entry here is found from the tables' structure and shapes alone, and is ready to run.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import platform
import re
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from jaxops import _checks, _disk_cache, _jax_compat
from jaxops.text.core.struct import on_device
from jaxops.text.stages.pipeline import Pipeline

# JAX's settings that reach the compiler. Those that change tracing, such as x64, are either fixed
# by the caller or make no difference to a program whose dtypes and shapes are all explicit.
_COMPILER_SETTINGS = re.compile(
    "optimization|_effort|fitting|xla_profile|pgle|shardy|remat_pass|cpu_flush"
)
_COMPILER_VARIABLES = "XLA_FLAGS", "LIBTPU_INIT_ARGS"
# The lines of /proc/cpuinfo that identify a processor and its instructions, on x86, Arm and POWER.
_PROCESSOR_LINE = re.compile(r"(vendor_id|cpu family|model|flags|Features|CPU \w+|cpu\s*:)")


@dataclasses.dataclass(frozen=True)
class Tables:
    """A pipeline's arrays on one device. Pipelines whose `Tables` are equal share programs."""

    structure: PyTreeDef
    types: tuple[tuple[tuple[int, ...], str], ...]  # The shape and dtype of each array.
    device: jax.Device
    arrays: list[jax.Array] = dataclasses.field(compare=False)


_tables: weakref.WeakKeyDictionary[Pipeline, dict[jax.Device, Tables]] = weakref.WeakKeyDictionary()


def tables_on(device: jax.Device, pipeline: Pipeline) -> Tables:
    """The pipeline's lasting copy on `device`, flattened once and not in every call."""
    by_device = _tables.setdefault(pipeline, {})
    if device not in by_device:
        with jax.enable_x64(False):
            arrays, structure = jax.tree.flatten(on_device(pipeline, device))
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            rule, fix = "be used outside jit", "Inside jit, use encode."
            raise TypeError(_checks.message("tokenize", "tokenizer", "is traced", rule, fix))
        types = tuple((array.shape, array.dtype.name) for array in arrays)
        by_device[device] = Tables(structure, types, device, arrays)
    return by_device[device]


@contextlib.contextmanager
def own_settings(device: jax.Device) -> Iterator[None]:
    """Undo the caller's settings, so that one program serves every call and every thread."""
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    with (
        jax.set_mesh(None) if has_mesh else contextlib.nullcontext(),
        jax.enable_x64(False),
        jax.disable_jit(False),
        jax.default_device(device),
    ):
        yield


class Programs:
    """`function(pipeline, *inputs, **options)`, compiled for each case that is asked for.

    Args:
        function: it and the others must depend only on jaxops' code and on the device.
        inputs: gives their shapes and dtypes for a size of chunk. Zeros must be valid inputs.
        compiler_options: called only if something has to be compiled.
        donated: the index of an input whose memory the program takes over.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Callable[[int], tuple],
        compiler_options: Callable[[], dict[str, Any]],
        donated: int | None = None,
    ) -> None:
        self._function, self._inputs, self._compiler_options = function, inputs, compiler_options
        self._donated = () if donated is None else (1 + donated,)
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}
        self._locks: dict[Hashable, threading.Lock] = {}
        _jax_compat.clear_with_jax_caches(self)

    def cache_clear(self) -> None:
        self._compiled, self._locks = {}, {}

    def get(self, tables: Tables, size: int, **options: Hashable) -> jax.stages.Compiled:
        """The program, which takes `tables.arrays` and the inputs."""
        key = tables.structure, tables.types, tables.device, size, *sorted(options.items())
        if (found := self._compiled.get(key)) is not None:
            return found
        with self._locks.setdefault(key, threading.Lock()):  # One thread compiles, and others wait.
            if (found := self._compiled.get(key)) is None:
                found = self._compiled[key] = self._restore_or_compile(tables, size, options)
            return found

    def _restore_or_compile(
        self, tables: Tables, size: int, options: dict[str, Hashable]
    ) -> jax.stages.Compiled:
        if not _disk_cache.is_enabled():
            return self._compile(tables, size, options)
        device = tables.device
        call = (
            self._function.__name__,
            tables.structure,
            tables.types,
            size,
            sorted(options.items()),
        )
        name = _disk_cache.entry_name("program", call, _compiler_for(device))
        restore = functools.partial(
            serialize_executable.deserialize_and_load,
            backend=device.client,
            execution_devices=[device],
        )
        if (restored := _disk_cache.read(name, restore)) is not None:
            return restored
        # Named after the entry, it is in JAX's persistent cache only if this very entry was lost.
        compiled = self._compile(tables, size, options, suffix=f"_{name[-16:]}")

        def serialize() -> tuple:
            serialized = serialize_executable.serialize(compiled)
            # A CPU program that came out of JAX's persistent cache is serialized without its
            # machine code. Running it then raises, and nothing is stored.
            if jax.config.values["jax_compilation_cache_dir"]:
                zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._inputs(size))
                jax.block_until_ready(restore(*serialized)(tables.arrays, *zeros))
            return serialized

        _disk_cache.write(name, serialize)
        return compiled

    def _compile(
        self, tables: Tables, size: int, options: dict[str, Hashable], suffix: str = ""
    ) -> jax.stages.Compiled:
        structure = tables.structure

        def run(arrays: list[jax.Array], *inputs: Any) -> Any:
            return self._function(structure.unflatten(arrays), *inputs, **options)

        run.__name__ = self._function.__name__ + suffix
        program = jax.jit(
            run, donate_argnums=self._donated, compiler_options=self._compiler_options()
        )
        placed = functools.partial(jax.ShapeDtypeStruct, sharding=tables.arrays[0].sharding)
        inputs = jax.tree.map(lambda x: placed(x.shape, x.dtype), self._inputs(size))
        return program.lower(tables.arrays, *inputs).compile()


def _compiler_for(device: jax.Device) -> dict[str, object]:
    """All that decides what XLA makes of a program, besides the versions of JAX and jaxops."""
    settings = sorted(jax.config.values.items())
    return {
        "device": (device.platform, device.id, device.device_kind, device.client.platform_version),
        "card": [getattr(device, name, None) for name in ("compute_capability", "core_count")],
        "processor": _processor(),
        "settings": [
            f"{name}={value}" for name, value in settings if _COMPILER_SETTINGS.search(name)
        ],
        "variables": [os.environ.get(name, "").split() for name in _COMPILER_VARIABLES],
    }


@functools.cache
def _processor() -> list[str]:
    """XLA uses every instruction that the processor has, and machines may share a home folder."""
    try:
        with open("/proc/cpuinfo") as file:
            lines = list(filter(_PROCESSOR_LINE.match, itertools.takewhile(str.strip, file)))
    except OSError:
        lines = []
    # Where the instructions are not listed, a program is good only on the machine that made it.
    has_instructions = any(line.startswith(("flags", "Features")) for line in lines)
    return [
        platform.system(),
        platform.machine(),
        *lines,
        "" if has_instructions else platform.node(),
    ]
