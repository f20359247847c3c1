"""The primitive behind `encode` and `decode`: a function of rows, under any leading axes.

Tokenizing is full of data-dependent loops, which plain `vmap` makes a hundred times slower. For
this primitive `vmap` only adds a leading axis. The function is traced during lowering, when the
number of rows and the platform are known, and with the user's x64 and `disable_jit` settings off.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from jaxops import _jax_compat
from jaxops._types import PyTree
from jaxops.text.core.arrays import schedule_for
from jaxops.text.core.native import with_whole_loops

# Bytes of input per step, which bounds temporary memory. A step should fit a CPU's cache, and on an
# accelerator be large enough to hide the cost of kernel launches.
STEP_BYTES = {"cpu": 1 << 18, "other": 1 << 24}


class RowFunction(Protocol):
    """A hashable function from tables and `[rows, ...]` arrays to `[rows, ...]` arrays."""

    def __call__(self, tables: PyTree, rows: PyTree, /) -> PyTree: ...


@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's static parameter. Its operands are `leading`, the rows and the tables."""

    function: RowFunction
    tables: PyTreeDef
    rows: PyTreeDef
    result: PyTreeDef
    row_results: tuple[jax.ShapeDtypeStruct, ...]

    def __repr__(self) -> str:
        return repr(self.function)


def map_rows(
    function: RowFunction, tables: PyTree, rows: PyTree, row_result: PyTree, rank: int
) -> PyTree:
    """`function(tables, rows)`, where the arrays of `rows` share `rank` leading axes.

    `row_result` has the shapes and dtypes of the result for one row.
    """
    table_leaves, table_tree = jax.tree.flatten(tables)
    row_leaves, row_tree = jax.tree.flatten(rows)
    results, result_tree = jax.tree.flatten(row_result)
    # Only the type of this is used: it has the leading axes, with the sharding and the varying
    # manual axes of all the operands combined.
    leading = sum(leaf.astype(jnp.int32).sum(range(rank, leaf.ndim)) for leaf in row_leaves)
    call = _Call(function, table_tree, row_tree, result_tree, tuple(results))
    return call.result.unflatten(_map_rows_p.bind(leading, *row_leaves, *table_leaves, call=call))


def _result_types(leading: ShapedArray, *operands: ShapedArray, call: _Call) -> list[ShapedArray]:
    return [_jax_compat.with_trailing_axes(leading, result) for result in call.row_results]


def _run_eagerly(*operands: jax.Array, call: _Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, call: _Call
) -> tuple:
    count = 1 + call.rows.num_leaves
    tables = list(map(_first_copy, operands[count:], dims[count:]))
    if all(dim is None for dim in dims[:count]):
        results = _map_rows_p.bind(*operands[:count], *tables, call=call)
        return results, [None] * len(results)
    rows = map(functools.partial(_jax_compat.mapped_axis_first, axis), operands[:count], dims)
    results = _map_rows_p.bind(*rows, *tables, call=call)
    return results, [0] * len(results)


def _first_copy(table: jax.Array, dim: int | None) -> jax.Array:
    """A table without its mapped axis, along which it cannot vary.

    `vmap` of a `cond` with a predicate for each row broadcasts all that the branches use. XLA
    cancels that against this slice, so nothing is copied. A user's stack of tokenizers is copies
    too: only tokenizers with one fingerprint have the same tree structure.
    """
    if dim is None:
        return table
    if table.shape[dim] == 0:
        return table.sum(dim, dtype=table.dtype)  # There are no rows to read it either.
    if any((sharding := jax.typeof(table).sharding).spec):
        table = jax.sharding.reshard(table, sharding.update(spec=PartitionSpec()))
    return jax.lax.index_in_dim(table, 0, dim, keepdims=False)


def _run(call: _Call, step_bytes: int, leading: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    """Flatten the leading axes, and run the function on about `step_bytes` of rows at a time."""
    count = math.prod(leading.shape)
    known = isinstance(count, int)  # Under `jax.export` it can be symbolic.
    if known and count == 0:
        return [jnp.zeros(leading.shape + each.shape, each.dtype) for each in call.row_results]
    rows = [
        row.reshape(count, *row.shape[leading.ndim :]) for row in operands[: call.rows.num_leaves]
    ]
    tables = call.tables.unflatten(operands[len(rows) :])

    def run_step(rows: list[jax.Array]) -> list[jax.Array]:
        step = functools.partial(call.function, tables, call.rows.unflatten(rows))
        return jax.tree.leaves(with_whole_loops(step))

    row_bytes = sum(math.prod(row.shape[1:]) * row.dtype.itemsize for row in rows)
    # If the number of rows is unknown, smaller steps waste less on padding the last one.
    per_step = max((step_bytes if known else step_bytes // 16) // max(row_bytes, 1), 1)
    steps = (count + per_step - 1) // per_step
    if known and steps == 1:
        results = run_step(rows)
    else:
        per_step = (count + steps - 1) // steps if known else per_step
        taken = jnp.minimum(jnp.arange(steps * per_step), count - 1).reshape(steps, per_step)
        stacked = jax.lax.map(lambda chosen: run_step([row[chosen] for row in rows]), taken)
        results = [each.reshape(-1, *each.shape[2:])[jnp.arange(count)] for each in stacked]
    return [result.reshape(leading.shape + result.shape[1:]) for result in results]


def _mesh_of(ctx: Any) -> AbstractMesh:
    """The program's mesh. If only the number of devices is known, a 1-D mesh of that size."""
    for mesh in ctx.avals_in[0].sharding.mesh, jax.sharding.get_abstract_mesh():
        if not mesh.empty:
            return mesh
    count = 1 if _jax_compat.is_for_one_shard(ctx) else _jax_compat.device_count(ctx)
    return AbstractMesh((count,), ("rows",), (AxisType.Auto,))


def _shard_by_rows(
    function: Callable, call: _Call, mesh: AbstractMesh, leading: ShapedArray
) -> Callable:
    """Give each device whole rows. XLA's own partitioning would communicate in every loop."""
    operand_spec = spec = leading.sharding.spec
    if not mesh.explicit_axes and leading.shape and isinstance(leading.shape[0], int):
        count = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        spec = PartitionSpec(mesh.auto_axes if leading.shape[0] % count == 0 else None)

    def specs(of_rows: PartitionSpec) -> tuple[PartitionSpec, ...]:
        return (of_rows,) * (1 + call.rows.num_leaves) + (PartitionSpec(),) * call.tables.num_leaves

    per_shard = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=specs(spec),
        out_specs=spec,
        axis_names={*mesh.explicit_axes, *mesh.auto_axes},
        check_vma=False,
    )
    if not mesh.explicit_axes:
        return per_shard
    shardings = tuple(NamedSharding(mesh, each) for each in specs(operand_spec))
    return lambda *operands: per_shard(*jax.sharding.reshard(operands, shardings))


def _lower(platform: str, ctx: Any, *operands: Any, call: _Call) -> Any:
    function: Callable = functools.partial(_run, call, STEP_BYTES[platform])
    mesh = _mesh_of(ctx)
    if mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        function = _shard_by_rows(function, call, mesh, ctx.avals_in[0])
    else:
        ctx = _jax_compat.without_operand_shardings(ctx)
    with schedule_for(platform), jax.enable_x64(False), jax.disable_jit(False):
        return mlir.lower_fun(function)(ctx, *operands)


_map_rows_p = Primitive("jaxops_text")
_map_rows_p.multiple_results = True
_map_rows_p.def_abstract_eval(_result_types)
_map_rows_p.def_impl(_run_eagerly)
_compiled = jax.jit(_map_rows_p.bind, static_argnames="call")
_jax_compat.register_batching_rule(_map_rows_p, _batch)
mlir.register_lowering(_map_rows_p, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(_map_rows_p, functools.partial(_lower, "other"))
