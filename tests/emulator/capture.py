"""Compute a JAX function as it is lowered for a card, with its Mosaic kernels emulated.

The function is lowered for CUDA, so dispatch and the kernels take the branches that they take on a
card, and nothing in jaxops or JAX is patched. In the resulting StableHLO, each Mosaic custom call
is compiled to PTX and replaced by a callback into the emulator. XLA compiles the rest for the CPU.
"""

import hashlib
import io
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jax.extend.mlir import ir

from tests import absent_gpu
from tests.emulator.decoding import DTYPES
from tests.emulator.errors import Unsupported
from tests.emulator.host_code import find_launch
from tests.emulator.machine import Buffer, Launch
from tests.emulator.parsing import Program, parse
from tests.emulator.scheduler import execute

_MOSAIC_TARGET = "mosaic_gpu_v2"
_CONFIG, _ALIASES = "mhlo.backend_config", "output_operand_aliases"


@dataclass(frozen=True)
class Kernel:
    """A Mosaic custom call, compiled."""

    program: Program
    launch: Launch
    result_types: tuple[jax.ShapeDtypeStruct, ...]
    report: absent_gpu.Report

    @property
    def name(self) -> str:
        return self.program.name.removesuffix("_mosaic_gpu_kernel")


@dataclass(frozen=True)
class Execution:
    """One launch of a kernel. The buffers have counted its traffic."""

    kernel: Kernel
    operands: list[Buffer]
    results: list[Buffer]


@dataclass(frozen=True)
class Emulation:
    result: Any  # What the function returned, with NumPy arrays for leaves.
    launches: list[Execution]


# Mosaic prints a kernel's PTX only the first time that it compiles it.
_kernels: dict[bytes, Kernel] = {}


def emulate(
    function: Callable[..., Any], *args: Any, card: str = "h100", seed: int = 0
) -> Emulation:
    """`function(*args)` as one `jax.jit` for `card`. `seed` orders the blocks and warpgroups."""
    args = jax.tree.map(np.asarray, args)
    lowered = absent_gpu.lower_for(card, function, *args, keep_unused=True)
    module = _copy(lowered.compiler_ir("stablehlo"))
    launches: list[Execution] = []
    errors: list[Exception] = []

    def launch(kernel: Kernel, arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        operands = [Buffer.holding(np.asarray(array)) for array in arrays]
        results = [Buffer(each.shape, each.dtype) for each in kernel.result_types]
        try:
            if not errors:
                execute(kernel.program, kernel.launch, operands + results, seed)
        except Exception as error:  # XLA would keep only its text.
            errors.append(error)
        launches.append(Execution(kernel, operands, results))
        return tuple(buffer.array for buffer in results)

    # XLA's threads flush subnormals to zero, and so would any thread that they started.
    with ThreadPoolExecutor(1) as worker:
        worker.submit(lambda: None).result()
        callbacks = []
        for call in _mosaic_calls(module):
            kernel = _compile(call, card)
            _redirect_to_callback(call, len(callbacks))
            callbacks.append(lambda *xs, kernel=kernel: worker.submit(launch, kernel, xs).result())
        # JAX passes the large arrays that a function closes over as its first arguments.
        constants = [np.asarray(each) for each in lowered._lowering.const_args]
        leaves = _run_on_cpu(module, callbacks, constants + jax.tree.leaves(args))
    if errors:
        raise errors[0]
    return Emulation(lowered.out_tree.unflatten(leaves), launches)


def _copy(module: ir.Module) -> ir.Module:
    """JAX caches the module that it returns."""
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    return ir.Module.parse(bytecode.getvalue(), context=module.context)


def _operations(module: ir.Module, name: str) -> list[ir.Operation]:
    found = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == name:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _mosaic_calls(module: ir.Module) -> list[ir.Operation]:
    calls = _operations(module, "stablehlo.custom_call")
    return [call for call in calls if call.attributes["call_target_name"].value == _MOSAIC_TARGET]


def _type_of(value: ir.Value) -> jax.ShapeDtypeStruct:
    name = re.sub(r"^i", "s", str(value.type.element_type)).replace("ui", "u")
    return jax.ShapeDtypeStruct(tuple(value.type.shape), DTYPES[name])


def _compile(call: ir.Operation, card: str) -> Kernel:
    if _ALIASES in call.attributes and len(call.attributes[_ALIASES]):
        raise Unsupported("a kernel whose result aliases an operand")
    config = {
        each.name: each.attr.value_bytes
        if isinstance(each.attr, ir.StringAttr)
        else each.attr.value
        for each in call.attributes[_CONFIG]
    }
    # Under a hash of our own, it is new to Mosaic even if another test has compiled it.
    key = config["kernel_hash"] = hashlib.sha256(b"emulated" + config["kernel_hash"]).digest()
    if key not in _kernels:
        operand_types, result_types = (
            tuple(map(_type_of, values)) for values in (call.operands, call.results)
        )
        alone = jax.ffi.ffi_call(_MOSAIC_TARGET, result_types)
        report = absent_gpu.report(card, lambda *xs: alone(*xs, **config), *operand_types)
        program = parse(report.mosaic_log)
        launch = find_launch(report.mosaic_log, program, len(operand_types) + len(result_types))
        _kernels[key] = Kernel(program, launch, result_types, report)
    return _kernels[key]


def _redirect_to_callback(call: ir.Operation, index: int) -> None:
    """Make it the custom call that `jax.pure_callback` lowers to on the CPU."""
    with call.context:
        call.attributes["call_target_name"] = ir.StringAttr.get("xla_ffi_python_cpu_callback")
        call.attributes[_CONFIG] = ir.Attribute.parse(f"{{index = {index} : ui64}}")


def _run_on_cpu(
    module: ir.Module, callbacks: list[Callable[..., Any]], arrays: list[np.ndarray]
) -> list[np.ndarray]:
    from jaxlib.xla_client import DeviceList

    # `cumsum` lowers to this only for a GPU. XLA:CPU can abort on it, unless it is made a loop.
    for scan in _operations(module, "chlo.scan"):
        scan.attributes["is_associative"] = ir.BoolAttr.get(False, context=module.context)
    cpu = jax.local_devices(backend="cpu")[0]
    options = get_compile_options(num_replicas=1, num_partitions=1, device_assignment=[[cpu]])
    options.executable_build_options.use_shardy_partitioner = True
    executable = cpu.client.compile_and_load(
        module,
        executable_devices=DeviceList((cpu,)),
        compile_options=options,
        host_callbacks=callbacks,
    )
    return [np.asarray(each) for each in executable.execute(jax.device_put(arrays, cpu))]
