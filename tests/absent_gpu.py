"""Compile JAX programs, Mosaic GPU kernels included, for a GPU that is not there.

This takes JAX 0.11.2 or later and the wheels of the `cross-compile` dependency group. It takes no
driver and no CUDA toolkit.

A process compiles for one architecture only, because Mosaic keeps its first target. That one is
the H100 unless a caller asks for another first; `in_fresh_process` serves the rest.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec


@dataclass(frozen=True)
class Card:
    """What the compiler asks about a GPU."""

    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    shared_bytes_per_block: int
    threads_per_multiprocessor: int
    bytes_per_second: int


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 166912, 2048, 2039 * 10**9),
    "l4": Card("NVIDIA L4", (8, 9), 58, 101376, 1536, 300 * 10**9),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 101376, 1536, 1008 * 10**9),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 232448, 2048, 3352 * 10**9),
    "b200": Card("NVIDIA B200", (10, 0), 148, 232448, 2048, 7672 * 10**9),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 101376, 1536, 1792 * 10**9),
}


@dataclass(frozen=True)
class Report:
    """What the compiler made of a function. XLA's own choices are not autotuned here."""

    launches: list[str]  # "fusion" or a custom call's target, for each top-level launch in order.
    temp_bytes: int
    registers: list[int]  # A thread, for each Mosaic kernel that this process had not yet compiled.
    spill_bytes: int  # The most that any of those kernels spills.
    hlo: str
    mosaic_log: str  # Those kernels' PTX, what ptxas said of it, and their host code.

    @property
    def mosaic_launches(self) -> int:
        return sum(launch.startswith("mosaic_gpu") for launch in self.launches)


def why_no_interpreter() -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"the kernels need JAX 0.11.2 or later, and this is {jax.__version__}"
    return None


def why_no_cross_compiler() -> str | None:
    if reason := why_no_interpreter():
        return reason
    for wheel in ("jax-cuda13-plugin", "nvidia-cuda-nvcc", "nvidia-nvvm"):
        try:
            importlib.metadata.version(wheel)
        except importlib.metadata.PackageNotFoundError:
            return f"compiling for an absent GPU needs {wheel}, from the cross-compile group"
    return None


def _skip_because(reason: str | None, *, forbidden_by: tuple[str, ...]) -> pytest.MarkDecorator:
    """JAXOPS_REQUIRE_KERNEL_TESTS=1 forbids any skip, and =interpreter those of the interpreter."""
    setting = os.environ.get("JAXOPS_REQUIRE_KERNEL_TESTS", "")
    if setting not in ("", "0", "1", "interpreter"):
        raise ValueError(f"JAXOPS_REQUIRE_KERNEL_TESTS is {setting!r}, not 0, 1 or interpreter")
    if reason and setting in forbidden_by:
        raise RuntimeError(f"JAXOPS_REQUIRE_KERNEL_TESTS={setting} forbids skipping, but {reason}")
    return pytest.mark.skipif(reason is not None, reason=reason or "")


# Marks: use them as decorators, as `pytestmark`, or in `pytest.param(..., marks=...)`.
needs_interpreter = _skip_because(why_no_interpreter(), forbidden_by=("1", "interpreter"))
needs_cross_compiler = _skip_because(why_no_cross_compiler(), forbidden_by=("1",))

_architectures: set[str] = set()  # The cards that this process has compiled for.


def _wheel_binaries() -> Path:
    wheel = importlib.metadata.distribution("nvidia-cuda-nvcc")
    return Path(str(wheel.locate_file("nvidia/cu13/bin")))


@functools.cache
def devices(gpu: str = "h100", count: int = 1) -> list[Any]:
    """Compile-only devices, usable in a `Mesh` and in `jax.default_device`."""
    if _architectures - {gpu}:
        raise RuntimeError(
            f"This process compiles for {_architectures}, and Mosaic keeps its first target. "
            f"Compile for {gpu!r} through `in_fresh_process`."
        )
    card = CARDS[gpu]
    major, minor = card.compute_capability
    present = getattr(jax.devices()[0], "compute_capability", f"{major}.{minor}")
    if present != f"{major}.{minor}":
        pytest.skip(f"this process compiles for its own GPU, which is no {gpu}")
    _architectures.add(gpu)
    # Mosaic prefers any toolkit on the machine. With the wheel's ptxas, all report the same.
    os.environ["PATH"] = os.pathsep.join([str(_wheel_binaries()), os.environ.get("PATH", "")])
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    config = f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          core_count: {card.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
          threads_per_warp: 32 threads_per_block_limit: 1024
          threads_per_core_limit: {card.threads_per_multiprocessor}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {card.shared_bytes_per_block}
          shared_memory_per_core: {card.shared_bytes_per_block + 1024}
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          memory_bandwidth: {card.bytes_per_second}
          l2_cache_size: 52428800 device_memory_size: 80000000000
        }}"""
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=config, topology=f"1x1x{count}"
    )
    return topology.devices


def lower_for(
    gpu: str, function: Callable[..., Any], *args: Any, **jit_options: Any
) -> jax.stages.Lowered:
    """Lower `function` for one such GPU. `args` are pytrees of arrays or `ShapeDtypeStruct`s."""
    (device,) = devices(gpu)
    sharding = NamedSharding(Mesh(np.array([device]), ("_",)), PartitionSpec())
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    with jax.default_device(device):  # Mosaic reads the architecture from the default device.
        return jax.jit(function, **jit_options).lower(*shapes)


def compile_for(
    gpu: str, function: Callable[..., Any], *args: Any, **compiler_options: Any
) -> jax.stages.Compiled:
    """Compile `function` for one such GPU, from arguments as `lower_for` takes them."""
    lowered = lower_for(gpu, function, *args)
    with jax.default_device(devices(gpu)[0]):
        return lowered.compile(compiler_options or None)


@contextlib.contextmanager
def _mosaic_log(file: IO[str]) -> Iterator[None]:
    """Send the PTX, the ptxas log and the host code of each new Mosaic kernel to `file`.

    Mosaic prints them from C++. It can write to a folder instead, but then dumps every pass as
    well, which doubles the time to compile.
    """
    switches = {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS", "HOST_LLVM")}
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(file.fileno(), 1)
    os.environ.update(switches)
    try:
        yield
    finally:
        for name in switches:
            del os.environ[name]
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)


def report(gpu: str, function: Callable[..., Any], *args: Any) -> Report:
    """Compile `function` to SASS and summarise the result."""
    with tempfile.TemporaryFile("w+") as file:
        with _mosaic_log(file):
            compiled = compile_for(gpu, function, *args)
        file.seek(0)
        log = file.read()
    hlo = compiled.as_text()
    return Report(
        launches=_launches(hlo),
        temp_bytes=compiled.memory_analysis().temp_size_in_bytes,
        registers=_registers(log),
        spill_bytes=max(map(int, re.findall(r"(\d+) bytes spill stores", log)), default=0),
        hlo=hlo,
        mosaic_log=log,
    )


def xla_registers(gpu: str, function: Callable[..., Any], *args: Any) -> list[int]:
    """The registers a thread of each kernel that XLA generates. Library calls have none here."""
    with tempfile.TemporaryDirectory() as folder:
        compile_for(gpu, function, *args, xla_dump_to=folder, xla_dump_emitter_re="ptx")
        registers = []
        for path in sorted(Path(folder).glob("*.ptx")):
            (target,) = re.findall(r"^\.target (\w+)", path.read_text(), re.MULTILINE)
            command = [_wheel_binaries() / "ptxas", "-v", f"-arch={target}", "-o", "out", path]
            ptxas = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
            registers += _registers(ptxas.stderr)
    return registers


def assemble(ptx: str) -> None:
    """Raise if ptxas does not accept `ptx` for the target that it names."""
    (target,) = re.findall(r"\.target (\w+)", ptx)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.ptx").write_text(ptx)
        command = [_wheel_binaries() / "ptxas", f"-arch={target}", "-o", "out", "in.ptx"]
        ptxas = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if ptxas.returncode:
        raise ValueError(f"ptxas refuses this PTX: {ptxas.stderr}")


def _registers(ptxas_log: str) -> list[int]:
    return [int(count) for count in re.findall(r"Used (\d+) registers", ptxas_log)]


def _launches(hlo: str) -> list[str]:
    launches = []
    for line in hlo.split("\nENTRY")[1].splitlines():
        if re.search(r" (fusion|custom-call)\(", line):
            target = re.search(r'custom_call_target="([^"]+)"', line)
            launches.append(target[1] if target else "fusion")
    return launches


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` in a process with no target and no GPU. `function` must be importable."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _hide_gpus) as pool:
        return pool.submit(function, *args).result()


def _hide_gpus() -> None:
    jax.config.update("jax_platforms", "cpu")
