"""A primitive that runs a function of rows under any leading axes and any transformation.

Tokenizing is full of data-dependent loops, which plain `vmap` makes a hundred times slower. Here
`vmap` only adds a leading axis. The function is traced when the program is lowered, where the
number of rows and the platform are known, and where the user's settings can be kept out.
"""

import dataclasses
import functools
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxops.text.core.arrays import schedule_for
from jaxops.text.core.native import with_whole_loops

# Bytes of input handled at a time. On the CPU they should stay in its cache; elsewhere they should
# outweigh the launches. Either way this bounds the temporary memory.
STEP_BYTES = {"cpu": 1 << 18, "other": 1 << 24}


class RowFunction(Protocol):
    """Hashable. Maps tables, and arrays with one leading axis, to arrays with that axis."""

    def __call__(self, tables: Any, rows: Any, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class _Call:
    function: RowFunction
    tables: Any  # The three are tree structures.
    rows: Any
    result: Any
    row_results: tuple[jax.ShapeDtypeStruct, ...]

    def __repr__(self) -> str:
        return repr(self.function)


def map_rows(function: RowFunction, tables: Any, rows: Any, row_result: Any, rank: int) -> Any:
    """`function(tables, rows)`, where the arrays of `rows` share `rank` leading axes.

    `row_result` has the shapes and dtypes of the result for one row.
    """
    table_leaves, table_tree = jax.tree.flatten(tables)
    row_leaves, row_tree = jax.tree.flatten(rows)
    results, result_tree = jax.tree.flatten(row_result)
    # Its values are unused. Its type has the leading axes, sharded and varying as any operand's.
    frame = sum(leaf.astype(jnp.int32).sum(range(rank, leaf.ndim)) for leaf in row_leaves)
    call = _Call(function, table_tree, row_tree, result_tree, tuple(results))
    return call.result.unflatten(_map_rows_p.bind(frame, *row_leaves, *table_leaves, call=call))


def _result_types(frame: Any, *operands: Any, call: _Call) -> list[Any]:
    return [
        frame.update(
            shape=frame.shape + result.shape,
            dtype=result.dtype,
            sharding=frame.sharding.update(spec=PartitionSpec(*frame.sharding.spec)),
            weak_type=False,
        )
        for result in call.row_results
    ]


def _run_eagerly(*operands: Any, call: _Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


def _batch(axis: Any, operands: Any, dims: Any, *, call: _Call) -> Any:
    count = 1 + call.rows.num_leaves
    if any(dim is not None for dim in dims[count:]):
        raise ValueError("vmap cannot map over a tokenizer: give it in_axes=None, or close over it")
    if all(dim is None for dim in dims):
        return _map_rows_p.bind(*operands, call=call), [None] * len(call.row_results)
    rows = [
        batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
        for operand, dim in zip(operands[:count], dims, strict=False)
    ]
    return _map_rows_p.bind(*rows, *operands[count:], call=call), [0] * len(call.row_results)


def _run(call: _Call, step_bytes: int, frame: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    count = math.prod(frame.shape)
    known = isinstance(count, int)  # Or it is symbolic, for export.
    if known and count == 0:
        return [jnp.zeros(frame.shape + each.shape, each.dtype) for each in call.row_results]
    rows = [
        row.reshape(count, *row.shape[frame.ndim :]) for row in operands[: call.rows.num_leaves]
    ]
    tables = call.tables.unflatten(operands[len(rows) :])

    def run_step(rows: list[jax.Array]) -> list[jax.Array]:
        step = functools.partial(call.function, tables, call.rows.unflatten(rows))
        return jax.tree.leaves(with_whole_loops(step))

    row_bytes = sum(math.prod(row.shape[1:]) * row.dtype.itemsize for row in rows)
    # Without a number of rows to go by, small steps waste least on padding.
    per_step = max((step_bytes if known else step_bytes // 16) // max(row_bytes, 1), 1)
    steps = (count + per_step - 1) // per_step
    if known and steps == 1:
        results = run_step(rows)
    else:
        per_step = (count + steps - 1) // steps if known else per_step
        taken = jnp.minimum(jnp.arange(steps * per_step), count - 1).reshape(steps, per_step)
        stacked = jax.lax.map(lambda chosen: run_step([row[chosen] for row in rows]), taken)
        results = [each.reshape(-1, *each.shape[2:])[jnp.arange(count)] for each in stacked]
    return [result.reshape(frame.shape + result.shape[1:]) for result in results]


def _mesh_of(ctx: Any) -> Any:
    """The mesh that the program is spread over, or one made up if only its size is known."""
    for mesh in ctx.avals_in[0].sharding.mesh, jax.sharding.get_abstract_mesh():
        if not mesh.empty:
            return mesh
    count = getattr(ctx.module_context.axis_context, "num_devices", 1)
    return AbstractMesh((count,), ("rows",), (AxisType.Auto,))


def _on_own_rows(function: Any, call: _Call, mesh: Any, frame: Any) -> Any:
    """Each device takes whole rows. Left to split the stream, XLA would talk in every loop."""
    typed = spec = frame.sharding.spec
    if not mesh.explicit_axes and frame.shape and isinstance(frame.shape[0], int):
        count = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        spec = PartitionSpec(mesh.auto_axes if frame.shape[0] % count == 0 else None)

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
    shardings = tuple(NamedSharding(mesh, each) for each in specs(typed))
    return lambda *operands: per_shard(*jax.sharding.reshard(operands, shardings))


def _lower(platform: str, ctx: Any, *operands: Any, call: _Call) -> Any:
    function: Any = functools.partial(_run, call, STEP_BYTES[platform])
    mesh = _mesh_of(ctx)
    if mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        function = _on_own_rows(function, call, mesh, ctx.avals_in[0])
    else:  # Inside `shard_map`, loops would have to say which of their carries vary.
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        ctx = ctx.replace(avals_in=plain)
    with schedule_for(platform), jax.enable_x64(False), jax.disable_jit(False):
        return mlir.lower_fun(function)(ctx, *operands)


_map_rows_p = Primitive("jaxops_text")
_map_rows_p.multiple_results = True
_map_rows_p.def_abstract_eval(_result_types)
_map_rows_p.def_impl(_run_eagerly)
_compiled = jax.jit(_map_rows_p.bind, static_argnames="call")
batching.fancy_primitive_batchers[_map_rows_p] = _batch
mlir.register_lowering(_map_rows_p, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(_map_rows_p, functools.partial(_lower, "other"))
