"""Everything that jaxops relies on and JAX or XLA does not document, each with its reason.

Nothing here is looked up at import, so a change in JAX can cost the one feature that needs it, but
not `import jaxops`. `tests/test_jax_compat.py` has a test for each, which fails when JAX changes.

`fuse` also reads the parameters of JAX's primitives. That is its subject, so it stays in
`jaxops.fusion`, whose tests cover it.
"""

import contextlib
import functools
import importlib
import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

# Shardings while compiling. `custom_partitioning` hands a kernel XLA's own shardings, and JAX has
# no public way to read or build those.


@functools.cache
def why_shardings_are_unreadable() -> str | None:
    """Why the three functions below would not work on this JAX, if they would not."""
    try:
        with tagging_operations(jaxops_key=""):
            pass
        device = jax.local_devices()[0]
        device_grid(sharding_from_grid(np.arange(2), [2], [device, device]), 1, 2)
    except (AttributeError, ImportError, TypeError) as error:
        return f"JAX {jax.__version__} no longer shows XLA's shardings ({error})"
    return None


def device_grid(sharding: jax.sharding.Sharding, rank: int, device_count: int) -> np.ndarray:
    """Device numbers laid out as an array's shards are, with the replicas along an extra axis."""
    tiling = sharding._to_xla_hlo_sharding(rank)
    if not tiling.is_tiled():
        return np.arange(device_count).reshape(*[1] * rank, -1)
    shape = (*tiling.tile_assignment_dimensions()[:rank], -1)
    return np.reshape(tiling.tile_assignment_devices(), shape)


def sharding_from_grid(
    order: np.ndarray, counts: Sequence[int], devices: Sequence[Any]
) -> jax.sharding.Sharding:
    """The sharding that splits each axis `counts` ways, over the device numbers in `order`.

    Devices that are left over hold replicas, and are next to each other in `order`.
    """
    from jax.extend import sharding

    replicas = order.size // np.prod(counts, dtype=int)
    if replicas == order.size:
        return sharding.GSPMDSharding.get_replicated(devices)
    proto = sharding.get_op_sharding_from_serialized_proto(b"")
    proto.type = type(proto).Type.OTHER
    proto.replicate_on_last_tile_dim = bool(replicas > 1)
    proto.tile_assignment_dimensions = [*counts, int(replicas)] if replicas > 1 else list(counts)
    proto.tile_assignment_devices = order.ravel().tolist()
    return sharding.GSPMDSharding(devices, proto)


def tagging_operations(**attributes: str) -> contextlib.AbstractContextManager[None]:
    """Give what is traced in this block XLA attributes, which count in the compilation cache."""
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(**attributes)


def with_stand_in_devices(ctx: Any) -> Any:
    """A lowering rule's context, changed so that `custom_partitioning` can be lowered in it.

    That wants the program's devices, which JAX withholds from a lowering rule. Only their number
    matters. cuDNN's attention needs this too, since `jax.nn` uses `custom_partitioning` for it.
    """
    from jax.interpreters import mlir

    axis_context = ctx.module_context.axis_context
    if not isinstance(axis_context, mlir.ShardingContext):  # Inside `shard_map` it needs none.
        return ctx
    count = axis_context.num_devices
    stand_ins = mlir.ShardingContext(count, (jax.local_devices()[0],) * count)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=stand_ins))


@contextlib.contextmanager
def keeping_executable_serializable(ctx: Any) -> Iterator[None]:
    """Leave what is lowered in this block able to go through `serialize_executable`.

    `custom_partitioning` attaches its callbacks to the executable, where they cannot be pickled.
    They are needed only until it is compiled.
    """
    attached = ctx.module_context.keepalives
    first = len(attached)
    yield
    if len(attached) > first:
        attached[first:] = [_DroppedWhenPickled(attached[first:])]


class _DroppedWhenPickled(list[object]):
    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[()]]:
        return list, ()


def is_for_one_shard(ctx: Any) -> bool:
    """Whether a lowering rule is inside a `custom_partitioning`, which types do not show."""
    axis_context = ctx.module_context.axis_context
    return hasattr(axis_context, "mesh") and axis_context.manual_axes >= {*axis_context.mesh.shape}


def device_count(ctx: Any) -> int:
    """The number of devices of the program that a lowering rule is called for."""
    axis_context = ctx.module_context.axis_context
    if hasattr(axis_context, "mesh"):  # Inside `shard_map` or `pmap`.
        return axis_context.mesh.size
    return getattr(axis_context, "num_devices", 1)


def without_operand_shardings(ctx: Any) -> Any:
    """A lowering rule's context whose operands have only shapes and dtypes.

    Inside `shard_map` their types vary over manual axes, and every loop carry would have to.
    """
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
    return ctx.replace(avals_in=plain)


def is_compile_only(device: Any) -> bool:
    """Whether `device` only describes a card, for cross-compiling, and so can run nothing."""
    return getattr(device.client, "runtime_type", None) == "compile_only_runtime"


# Primitives under `vmap`. The documented kind of batching rule is not told the size of the mapped
# axis or how it is sharded, and an unmapped operand can be broadcast only with both.


def inputs_read(traced: jax.stages.Traced) -> list[bool]:
    """For each leaf of the arguments, whether any result or effect depends on it."""
    from jax.interpreters import partial_eval

    closed: Any = traced.jaxpr
    return partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))[1]


def register_batching_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    """Register `rule(axis, operands, dims, **params)`. It is called even if nothing is mapped."""
    from jax.interpreters import batching

    with contextlib.suppress(AttributeError):  # This runs at import, so it may only cost `vmap`.
        batching.fancy_primitive_batchers[primitive] = rule


def mapped_axis_first(axis: Any, operand: jax.Array, dim: int | None) -> jax.Array:
    """An operand of such a rule with the mapped axis in front, broadcast if it has none."""
    from jax.interpreters import batching

    return batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)


def with_trailing_axes(leading: Any, trailing: jax.ShapeDtypeStruct) -> Any:
    """The type of an array of `trailing`s that is sharded, and varies, as the type `leading` is."""
    return leading.update(
        shape=leading.shape + trailing.shape,
        dtype=trailing.dtype,
        sharding=leading.sharding.update(spec=jax.sharding.PartitionSpec(*leading.sharding.spec)),
        weak_type=False,
    )


# cuDNN. `jax.nn` rounds the log-sum-exp that it returns to half precision, which is too coarse to
# recompute attention's weights from. The one that it saves for its own gradient is float32.


@functools.cache
def cudnn_version() -> int | None:
    """The version of the cuDNN that `jax.nn` would call, which only JAX's CUDA plugin can tell."""
    for plugin in ("jax_cuda13_plugin", "jax_cuda12_plugin"):
        with contextlib.suppress(Exception):  # Without cuDNN: a RuntimeError or a SystemError.
            return importlib.import_module(f"{plugin}._versions").cudnn_get_version()
    return None


def cudnn_saved_residual(pull_back: Callable[..., Any], output: jax.Array) -> jax.Array:
    """The log-sum-exp, `float32[batch, heads, queries]`, in the `jax.vjp` of cuDNN's attention."""
    (residual,) = (each for each in jax.tree.leaves(pull_back) if _is_residual(each, output))
    return residual


def with_cudnn_saved_results(
    pull_back: Callable[..., Any], output: jax.Array, saved_output: jax.Array, residual: jax.Array
) -> Callable[..., Any]:
    """That `pull_back` with an earlier forward pass's results, so that its own is dead code."""

    def replaced(each: jax.Array) -> jax.Array:
        if _is_residual(each, output):
            return residual
        return saved_output if each is output else each

    return jax.tree.map(replaced, pull_back)


def _is_residual(saved: jax.Array, output: jax.Array) -> bool:
    batch, queries, heads, _ = output.shape
    return (saved.shape, saved.dtype) == ((batch, heads, queries), jnp.float32)


# Name stacks. An equation keeps its `jax.named_scope`s under every transformation and in every
# cache, so they can carry what `fuse` did to `explain`.


def name_stack(equation: Any) -> Any:
    """An equation's scopes and transformations. Stacks can be added, and `.extend`ed by a name."""
    return equation.source_info.name_stack


def scope_names(equation: Any) -> list[str]:
    """The very objects that were passed to `jax.named_scope`, outermost first."""
    return [scope.name for scope in name_stack(equation).stack]


def is_transposed(equation: Any) -> bool:
    """Whether the equation is part of a backward pass."""
    return "transpose(" in str(name_stack(equation))


@contextlib.contextmanager
def tracing_as(traceback: Any, inner_name_stack: Any) -> Iterator[None]:
    """Give the equations traced in this block the source line and scopes of an earlier one."""
    from jax.extend import source_info_util

    whole = source_info_util.current_name_stack() + inner_name_stack
    with source_info_util.user_context(traceback, name_stack=whole):
        yield


# Debug information. It is all that tells `jax.nn.gelu` from a user's function once they are traced.


def jax_folder() -> str:
    return os.path.dirname(jax.__file__) + os.sep


@functools.cache
def _nn_file() -> str | None:
    """The file that defines `jax.nn`'s functions. Without it `explain` lists their primitives."""
    code = getattr(inspect.unwrap(jax.nn.gelu), "__code__", None)
    return code and code.co_filename


def function_name(traced: Any) -> str:
    """The name of the Python function that a jaxpr, or a custom derivative's rule, came from."""
    return traced.debug_info.func_name


def is_defined_by_jax(traced: Any) -> bool:
    return f" at {jax_folder()}" in traced.debug_info.func_src_info  # "name at file:line"


def is_defined_by_jax_nn(traced: Any) -> bool:
    return f" at {_nn_file()}:" in traced.debug_info.func_src_info


def traceback_of(equation: Any) -> Any:
    """The Python stack at which an equation was traced, for the two functions below, or None."""
    return equation.source_info.traceback


def source_lines(traceback: Any) -> list[tuple[str, int]]:
    """The file and line of each frame, innermost first."""
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def jax_nn_function_in(traceback: Any) -> str | None:
    """The name of the outermost function of `jax.nn` on this stack."""
    codes = traceback.raw_frames()[0] if traceback else ()  # Far quicker than `.frames`.
    return next((code.co_name for code in codes[::-1] if code.co_filename == _nn_file()), None)


def jaxpr_up_to(jaxpr: Any, equation: Any) -> Any:
    """The part of `jaxpr` before `equation`, with that equation's operands as its results."""
    before = jaxpr.eqns[: [each is equation for each in jaxpr.eqns].index(True)]
    unnamed_results = jaxpr.debug_info._replace(result_paths=None)
    return jaxpr.replace(eqns=before, outvars=equation.invars, debug_info=unnamed_results)


# Backends. JAX stops at the first plugin that fails to start, and has no way to go on without it.

_BACKEND_FAILURE = re.compile(
    r"Unable to initialize backend '(.+?)': (.*?)(?: \([^(]*\))?$", re.DOTALL
)


def backends_have_started() -> bool:
    """JAX has no public query, but once started it refuses to change how the CPU backend starts."""
    option = "jax_cpu_get_local_topology_timeout_minutes"  # Harmless, should a thread start it now.
    before = jax.config.values.get(option)
    if before is None:
        return False
    try:
        jax.config.update(option, before + 1)
        jax.config.update(option, before)
    except RuntimeError:
        return True
    return False


def clear_with_jax_caches(cache: Any) -> None:
    """Have `jax.clear_caches` call `cache.cache_clear()`. JAX holds only a weak reference."""
    from jax.extend import backend

    with contextlib.suppress(AttributeError):
        backend.register_backend_cache(cache, "jaxops")


def failed_backend(error: RuntimeError) -> tuple[str, str] | None:
    """The backend that `error` is about, and why it failed. Only the message says so."""
    match = _BACKEND_FAILURE.match(str(error))
    return (match[1], match[2]) if match else None


def disable_backend(name: str, reason: str) -> None:
    """Make JAX skip this backend when it next starts, by replacing the backend's factory."""
    from jax.extend import backend

    def fail() -> NoReturn:
        raise RuntimeError(reason)

    backend.register_backend_factory(name, fail, fail_quietly=True)


# XLA:CPU. Results never depend on these, but the tokenizer is 4 to 19 times slower without them.


def as_one_cpu_kernel(function: Callable[..., list[jax.Array]], *operands: Any) -> list[jax.Array]:
    """Call `function` with the attribute that makes XLA:CPU compile it to a single kernel.

    XLA sets the same attribute on the loops that it finds small enough.
    """
    from jax.experimental.xla_metadata import set_xla_metadata

    results = jax.jit(function)(*operands)
    return set_xla_metadata(results, xla_cpu_small_call=True, inlineable=False)


def splits_concurrent_loops() -> bool:
    """Whether XLA:CPU ignores that attribute on a loop whose body has independent kernels."""
    return jax.__version_info__ >= (0, 12, 2)


@functools.cache
def single_core_options() -> dict[str, Any]:
    """Compiler options that keep a CPU program on one core, or none if XLA refuses them."""
    options = {
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_experimental_ynn_fusion_type": "",
    }
    return options if _are_accepted(options) else {}


@functools.cache
def no_gpu_autotuning_options() -> dict[str, Any]:
    """Compiler options that skip XLA's own autotuning, which is slow and waits for other hosts."""
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}
    return options if _are_accepted(options) else {}


def _are_accepted(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
