"""`data_parallel`: `shard_map` over a batch of any length."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxops.devices import arguments


def data_parallel(
    fn: Callable[..., Any],
    *,
    mesh: Mesh | None = None,
    axis_name: str = "batch",
    mask_argument: str | None = None,
) -> Callable[..., Any]:
    """`fn`, compiled, with each device taking an equal part of the batch.

    >>> data_parallel(lambda x, gain: gain * x)(np.arange(5), gain=2)
    Array([0, 2, 4, 6, 8], dtype=int32)

    Positional arguments are arrays or pytrees of them, split along the first axis. Keyword
    arguments, such as parameters, go whole to every device. A batch that does not divide is padded
    with copies of its last row, which are dropped from the result. In a job of several processes,
    each passes the same whole batch, or its handle on a global array.

    Args:
        fn: maps a batch to a batch. It may use collectives over `axis_name`.
        mesh: by default the mesh in context, or else one of all the devices of `jax.devices()`.
        axis_name: the axis of the mesh that splits the batch.
        mask_argument: the keyword by which `fn` gets a boolean `[rows]` that is false for padding.
            Whatever mixes rows, such as a batch norm, needs it.
    """
    arguments.check_callable("data_parallel", fn)
    if not isinstance(mesh, Mesh | None):
        raise TypeError(
            f"data_parallel: `mesh` is {mesh!r}, but must be a jax.sharding.Mesh, such as "
            'Mesh(devices, "batch").'
        )
    for name, value in (("axis_name", axis_name), ("mask_argument", mask_argument or "")):
        if not isinstance(value, str):
            raise TypeError(f"data_parallel: `{name}` is {value!r}, but must be a string.")
    by_row = PartitionSpec(axis_name)

    def on_a_shard(batch: Any, whole: dict[str, Any], length: jax.Array) -> Any:
        rows = jax.tree.leaves(batch)[0].shape[0]
        if mask_argument:
            positions = jax.lax.axis_index(axis_name) * rows + jnp.arange(rows, dtype=jnp.int32)
            whole = whole | {mask_argument: positions < length}
        results = fn(*batch, **whole)
        arguments.check_is_a_batch("data_parallel", results, rows)
        return results

    @functools.partial(jax.jit, static_argnums=0)
    def on_all(over: Any, batch: Any, whole: dict[str, Any], length: Any) -> Any:
        specs = (by_row, PartitionSpec(), PartitionSpec())
        operands = _resharded((batch, whole, length), specs, over)
        return jax.shard_map(on_a_shard, mesh=over, in_specs=specs, out_specs=by_row)(*operands)

    def parallel(*batch: Any, **whole: Any) -> Any:
        length = arguments.batch_length("data_parallel", batch)
        if mask_argument in whole:
            raise TypeError(f"data_parallel: `{mask_argument}` is the mask, so do not pass it.")
        _check_traceable(whole)
        over = _mesh_for(mesh, axis_name)
        padding = -length % over.shape[axis_name]
        if padding != 0:
            batch = jax.tree.map(functools.partial(_padded, count=padding), batch)
        if isinstance(over, Mesh):
            batch = jax.tree.map(lambda leaf: _placed(leaf, NamedSharding(over, by_row)), batch)
            everywhere = NamedSharding(over, PartitionSpec())
            whole = jax.tree.map(lambda leaf: _placed(leaf, everywhere), whole)
        results = on_all(over, batch, whole, jnp.int32(length))
        if padding == 0:
            return results
        return jax.tree.map(lambda leaf: _unsplit(leaf)[:length], results)

    # Not `wraps`, which would copy the attributes of a jitted function or of a module.
    return functools.update_wrapper(parallel, fn, updated=())


def _check_traceable(whole: dict[str, Any]) -> None:
    for name, value in whole.items():
        for leaf in jax.tree.leaves(value):
            if not hasattr(leaf, "shape") and not isinstance(leaf, numbers.Number):
                raise TypeError(
                    f"data_parallel: `{name}` holds a {type(leaf).__name__}, but keyword arguments "
                    "are traced, so must be arrays or numbers. Bind it with functools.partial."
                )


def _mesh_for(mesh: Mesh | None, axis_name: str) -> Any:
    over: Any = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    if over.empty:
        return Mesh(jax.devices(), (axis_name,))
    if axis_name not in over.axis_names:
        raise ValueError(
            f"data_parallel: `axis_name` is {axis_name!r}, but must be an axis of the mesh: one of "
            f"{over.axis_names}."
        )
    return over


def _placed(leaf: Any, sharding: NamedSharding) -> Any:
    """Move an array that is committed elsewhere, which `jit` would refuse. It places the rest."""
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return jax.device_put(leaf, sharding) if is_concrete and leaf.committed else leaf


def _padded(leaf: Any, count: int) -> Any:
    """Copies of the last row are input that `fn` takes, which zeros may not be."""
    if not isinstance(leaf, jax.Array):  # On the host, so that no device holds the whole batch.
        return np.concatenate([leaf, np.repeat(leaf[-1:], count, axis=0)])
    leaf = _unsplit(leaf)
    return jnp.concatenate([leaf, jnp.broadcast_to(leaf[-1:], (count, *leaf.shape[1:]))])


def _unsplit(leaf: jax.Array) -> jax.Array:
    """An explicit mesh axis cannot split a length that it does not divide."""
    sharding = jax.typeof(leaf).sharding
    if sharding.spec[0] is None:
        return leaf
    whole_rows = PartitionSpec(None, *(sharding.spec[axis] for axis in range(1, leaf.ndim)))
    return jax.jit(jax.reshard, static_argnums=1)(leaf, NamedSharding(sharding.mesh, whole_rows))


def _resharded(operands: Any, specs: Any, mesh: Any) -> Any:
    """On explicit axes, `shard_map` wants its operands already split as it will split them."""
    if not mesh.explicit_axes:
        return operands

    def on_explicit_axes(spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(
            mesh, spec if set(spec) <= set(mesh.explicit_axes) else PartitionSpec()
        )

    return jax.reshard(operands, tuple(map(on_explicit_axes, specs)))
