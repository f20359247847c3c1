"""`data_parallel`: `shard_map` over a batch of any length."""

import functools
import numbers
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxops import _checks, _fork, _jax_compat
from jaxops._types import PyTree

_NAME = "data_parallel"


def data_parallel(
    fn: Callable[..., PyTree],
    *,
    mesh: Mesh | None = None,
    axis_name: str = "batch",
    mask_argument: str | None = None,
) -> Callable[..., PyTree]:
    """Wrap `fn` in `jit` and `shard_map`, so that each device takes an equal part of the batch.

    >>> data_parallel(lambda x, gain: gain * x)(np.arange(5), gain=2)
    Array([0, 2, 4, 6, 8], dtype=int32)

    Positional arguments are arrays or pytrees of them, split along the first axis. Keyword
    arguments, such as parameters, are replicated. A batch that does not divide evenly is padded
    with copies of its last row, which are dropped from the result. In a multi-process job, every
    process passes the same whole batch, or a global array.

    Args:
        fn: maps a batch to a batch. It may use collectives over `axis_name`.
        mesh: by default the mesh in context, or else one of all the devices of `jax.devices()`.
        axis_name: the axis of the mesh that splits the batch.
        mask_argument: the keyword by which `fn` gets a boolean `[rows]` that is false for padding.
            Anything that combines rows, such as a batch norm, needs it.
    """
    _checks.function(_NAME, "fn", fn, "It maps a batch to a batch.")
    if not isinstance(mesh, Mesh | None):
        rule = 'be a jax.sharding.Mesh, such as Mesh(devices, "batch")'
        raise TypeError(_checks.message(_NAME, "mesh", f"is {mesh!r}", rule))
    for name, value in (("axis_name", axis_name), ("mask_argument", mask_argument or "")):
        if not isinstance(value, str):
            raise TypeError(_checks.message(_NAME, name, f"is {value!r}", "be a string"))
    by_row = PartitionSpec(axis_name)

    def on_one_shard(batch: PyTree, keywords: dict[str, PyTree], length: jax.Array) -> PyTree:
        rows = jax.tree.leaves(batch)[0].shape[0]
        mask = {}
        if mask_argument:
            positions = jax.lax.axis_index(axis_name) * rows + jnp.arange(rows, dtype=jnp.int32)
            mask = {mask_argument: positions < length}
        results = fn(*batch, **keywords, **mask)
        check_result_rows(_NAME, results, rows)

        def on_twice_the_rows() -> PyTree:
            doubled, doubled_mask = jax.tree.map(lambda x: jnp.concatenate([x, x]), (batch, mask))
            return fn(*doubled, **keywords, **doubled_mask)

        larger = types_for_twice_the_rows(lambda: jax.eval_shape(on_twice_the_rows), results, rows)
        if larger is not None:
            check_result_rows(_NAME, larger, 2 * rows)
        return results

    @functools.partial(jax.jit, static_argnums=0)
    def on_mesh(
        active_mesh: Mesh | AbstractMesh,
        batch: PyTree,
        keywords: dict[str, PyTree],
        length: jax.Array,
    ) -> PyTree:
        specs = (by_row, PartitionSpec(), PartitionSpec())
        operands = _reshard_explicit_axes((batch, keywords, length), specs, active_mesh)
        sharded = jax.shard_map(on_one_shard, mesh=active_mesh, in_specs=specs, out_specs=by_row)
        return sharded(*operands)

    def parallel(*batch: PyTree, **keywords: PyTree) -> PyTree:
        _fork.check_backend(_NAME)
        length = batch_length(_NAME, batch)
        if mask_argument in keywords:
            found, rule = "is the mask, and was passed", "be left for data_parallel to pass"
            raise TypeError(_checks.message(_NAME, mask_argument, found, rule))
        _check_traceable(keywords)
        active_mesh = _mesh_for(mesh, axis_name)
        padding = -length % active_mesh.shape[axis_name]
        if padding != 0:
            batch = jax.tree.map(functools.partial(_pad_rows, count=padding), batch)
        if isinstance(active_mesh, Mesh):
            batch = _move_committed(batch, NamedSharding(active_mesh, by_row))
            keywords = _move_committed(keywords, NamedSharding(active_mesh, PartitionSpec()))
        arguments = (active_mesh, batch, keywords, jnp.int32(length))
        _check_integers(batch, keywords, lambda: on_mesh.trace(*arguments))
        results = on_mesh(*arguments)
        if padding == 0:
            return results
        return jax.tree.map(lambda leaf: _replicate_rows(leaf)[:length], results)

    # Not `wraps`, which would copy the attributes of a jitted function or of a module.
    return functools.update_wrapper(parallel, fn, updated=())


def _check_traceable(keywords: dict[str, PyTree]) -> None:
    for name, value in keywords.items():
        for leaf in jax.tree.leaves(value):
            if not hasattr(leaf, "shape") and not isinstance(leaf, numbers.Number):
                found, rule = f"holds a {type(leaf).__name__}", "hold only arrays and numbers"
                fix = "Keyword arguments are traced, so bind it with functools.partial."
                raise TypeError(_checks.message(_NAME, name, found, rule, fix))


def _check_integers(
    batch: PyTree, keywords: dict[str, PyTree], trace: Callable[[], jax.stages.Traced]
) -> None:
    """Refuse integers that JAX would wrap, unless `fn` ignores them, as it may a column of ids."""
    trees = [("arrays", batch), *sorted(keywords.items())]  # In the order that `jit` flattens them.
    leaves = [(name, leaf) for name, tree in trees for leaf in jax.tree.leaves(tree)]
    for index, (name, leaf) in enumerate(leaves):
        try:
            if not isinstance(leaf, jax.Array):
                _checks.integers_fit(_NAME, name, leaf)
        except ValueError:
            if (
                isinstance(leaf, int) or _jax_compat.inputs_read(trace())[index]
            ):  # `jit` takes no such `int`.
                raise


def _mesh_for(mesh: Mesh | None, axis_name: str) -> Mesh | AbstractMesh:
    active_mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    if active_mesh.empty:
        return Mesh(jax.devices(), (axis_name,))
    if axis_name not in active_mesh.axis_names:
        rule = f"be an axis of the mesh: one of {active_mesh.axis_names}"
        raise ValueError(_checks.message(_NAME, "axis_name", f"is {axis_name!r}", rule))
    return active_mesh


def _move_committed(arrays: PyTree, sharding: NamedSharding) -> PyTree:
    """`jit` refuses an array that is committed to other devices. It moves the others itself."""

    def move(leaf: object) -> object:
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return jax.device_put(leaf, sharding)
        return leaf

    return jax.tree.map(move, arrays)


def _pad_rows(leaf: np.ndarray | jax.Array, count: int) -> np.ndarray | jax.Array:
    """Append `count` copies of the last row, which is valid input for `fn`. Zeros may not be."""
    if not isinstance(leaf, jax.Array):  # On the host, so that no device holds the whole batch.
        return np.concatenate([leaf, np.repeat(leaf[-1:], count, axis=0)])
    leaf = _replicate_rows(leaf)
    return jnp.concatenate([leaf, jnp.broadcast_to(leaf[-1:], (count, *leaf.shape[1:]))])


def _replicate_rows(leaf: jax.Array) -> jax.Array:
    """Replicate the first axis, since an explicit mesh axis cannot shard an uneven length."""
    sharding = jax.typeof(leaf).sharding
    if sharding.spec[0] is None:
        return leaf
    spec = PartitionSpec(None, *(sharding.spec[axis] for axis in range(1, leaf.ndim)))
    return jax.jit(jax.reshard, static_argnums=1)(leaf, NamedSharding(sharding.mesh, spec))


def _reshard_explicit_axes(
    operands: PyTree, specs: Sequence[PartitionSpec], mesh: Mesh | AbstractMesh
) -> PyTree:
    """On explicit axes, `shard_map` needs its operands to be sharded as `in_specs` says."""
    if not mesh.explicit_axes:
        return operands

    def on_explicit_axes(spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(
            mesh, spec if set(spec) <= set(mesh.explicit_axes) else PartitionSpec()
        )

    return jax.reshard(operands, tuple(map(on_explicit_axes, specs)))


# Checks of batches, which `run_batched` shares


def batch_length(function: str, batch: Sequence[PyTree]) -> int:
    """The length of the leading axis, which all the arrays in `batch` must share."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(tuple(batch)):
        name = f"arrays{jax.tree_util.keystr(path)}"
        if not getattr(leaf, "shape", ()) or not hasattr(leaf, "dtype"):
            found = "is a scalar" if hasattr(leaf, "dtype") else f"is of type {type(leaf).__name__}"
            rule = "be an array with a batch axis"
            fix = "Convert a list with np.asarray; bind what is not batched with functools.partial."
            raise TypeError(_checks.message(function, name, found, rule, fix))
        is_masked = isinstance(leaf, np.ma.MaskedArray)
        if is_masked or getattr(leaf.dtype, "kind", "f") in "OSUTMm":
            found = "is a masked array" if is_masked else f"is an array of {leaf.dtype}"
            rule = "be a plain array of numbers"
            fix = "Pass a mask as its own array, and strings through jaxops.text.from_strings."
            raise TypeError(_checks.message(function, name, found, rule, fix))
        lengths[name] = leaf.shape[0]
    if not lengths:
        rule = "hold at least one, as a positional argument"
        raise ValueError(_checks.message(function, "arrays", "holds no array", rule))
    (first, length), *others = lengths.items()
    for name, other in others:
        if other != length:
            found, rule = f"has {other} rows", f"have {length}, as `{first}` has"
            fix = "Bind what is not batched, such as parameters, with functools.partial."
            raise ValueError(_checks.message(function, name, found, rule, fix))
    return length


def types_for_twice_the_rows(trace: Callable[[], PyTree], results: PyTree, rows: int) -> PyTree:
    """`trace()`, which gives those result types, or None if `fn` is written for one size only.

    One size cannot show that `results` have a row for each row: `x.sum(0)` and `x.T` of a square
    `x` seem to. A function for one size fails to trace, or reshapes as `x.reshape(8, -1)` does.
    """

    def is_reshaped(result: jax.Array, larger: jax.ShapeDtypeStruct) -> bool:
        changes = set(zip(np.shape(result), larger.shape, strict=False))
        return np.shape(result) != larger.shape and (rows, 2 * rows) not in changes

    try:
        larger = trace()
        return None if any(jax.tree.leaves(jax.tree.map(is_reshaped, results, larger))) else larger
    except Exception:
        return None


def check_result_rows(function: str, results: PyTree, rows: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(results):
        if np.shape(leaf)[:1] != (rows,):
            result = f"result{jax.tree_util.keystr(path)}"
            found = f"made {result} of shape {np.shape(leaf)} from {rows} rows"
            rule = "return one row for each row that it gets"
            fix = "Reduce over the batch afterwards."
            raise ValueError(_checks.message(function, "fn", found, rule, fix))
