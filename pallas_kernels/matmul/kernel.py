"""Launch the matmul: operands in the shapes that the kernel addresses, and the right main loop."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.matmul import mma, tcgen05, wgmma
from pallas_kernels.matmul.block import (
    SHARE_AXIS,
    assemble,
    common_barriers,
    needs_rounding,
    shared_memory,
)
from pallas_kernels.matmul.epilogue import apply_epilogue
from pallas_kernels.matmul.plan import MatmulConfig, has_tma_epilogue, kernel_problem
from pallas_kernels.matmul.problem import OperandKind, Problem, stored_dtype
from pallas_kernels.matmul.prologue import round_to_tf32
from pallas_kernels.mosaic import Ref, launch
from pallas_kernels.support import ceil_div

_MAIN_LOOPS = {"mma": mma, "wgmma": wgmma, "tcgen05": tcgen05}


def matmul(problem: Problem, config: MatmulConfig, interpret: bool) -> dict[str, jax.Array]:
    """Returns `problem.outputs`, `[..., n]`, and if the norm asks, "mean" and "rstd", `[...]`."""
    if interpret and config.instruction == "mma":
        raise NotImplementedError("the interpreter has neither `mma` nor `cp.async`")
    if interpret:  # It has no clusters, and a second launch adds up the same shares.
        config = dataclasses.replace(config, in_cluster=False)
    in_kernel = kernel_problem(problem, config)
    results = _launch(in_kernel, config, interpret)

    leading, shares = problem.x.shape[:-1], (config.split,) if in_kernel.is_partial else ()
    outputs = {
        name: results.pop(name)[..., : problem.m, : problem.n].reshape(*shares, *leading, problem.n)
        for name in in_kernel.outputs
    }
    if in_kernel.is_partial:
        outputs = _finish(problem, outputs.values())
    statistics = {name: padded[: problem.m].reshape(leading) for name, padded in results.items()}
    return outputs | statistics


def _finish(problem: Problem, partial_sums: Iterable[jax.Array]) -> dict[str, jax.Array]:
    """Add up the shares of K in their order, and apply the epilogue. XLA makes it one launch."""
    products = [sum(shares[1:], shares[0]) for shares in partial_sums]
    shape = products[0].shape
    operands = {n: jnp.broadcast_to(each, shape) for n, each in problem.epilogue_operands.items()}
    with jax.enable_x64(False):  # As when the kernel is traced.
        values = apply_epilogue(problem, products, operands)
        return {name: values[name].astype(dtype) for name, dtype in problem.outputs.items()}


def _launch(problem: Problem, config: MatmulConfig, interpret: bool) -> dict[str, jax.Array]:
    main_loop = _MAIN_LOOPS[config.instruction]
    padded_rows = ceil_div(problem.m, config.tile_rows) * config.tile_rows
    extent = problem.m, problem.n
    if interpret and not has_tma_epilogue(problem, config):  # Its threads cannot stop at an edge.
        extent = padded_rows, ceil_div(problem.n, config.columns) * config.columns
    shares = (config.split,) if config.writes_partial_sums else ()
    outputs = {
        name: jax.ShapeDtypeStruct((*shares, *extent), dtype)
        for name, dtype in problem.outputs.items()
    }
    if problem.norm and problem.norm.return_statistics:
        for name in ("mean", "rstd") if problem.norm.subtract_mean else ("rstd",):
            outputs[name] = jax.ShapeDtypeStruct((padded_rows,), jnp.float32)

    shared = shared_memory(problem, config, interpret)
    if config.instruction == "tcgen05":
        shared["accumulators"] = tcgen05.tensor_memory(problem, config)
    barriers = main_loop.barriers(problem, config, interpret) | common_barriers(problem, config)
    grid: dict[str, Any] = {"grid": (*shares, config.blocks)}
    grid["grid_names"] = (SHARE_AXIS, "block") if shares else ("block",)
    if config.in_cluster:
        grid |= {"cluster": (config.split,), "cluster_names": (SHARE_AXIS,)}

    def body(operands: dict[str, Ref], outputs: dict[str, Ref], **scratch: Ref) -> None:
        block = assemble(problem, config, interpret, operands | outputs, **scratch)
        main_loop.run_warpgroup(block, lax.axis_index("warpgroup"))

    return launch(
        body,
        _factors(problem, interpret) | _epilogue_operands(problem, padded_rows, extent),
        name=_name(problem),
        interpret=interpret,
        compiler_params={"reduction_scratch_bytes": 0},  # No row is shared between warps.
        out_type=outputs,
        scratch_types={"shared": shared, "barriers": barriers},
        num_threads=main_loop.warpgroups(config),
        thread_name="warpgroup",
        **grid,
    )


def _name(problem: Problem) -> str:
    if problem.up_weight is not None:
        return "gated_linear"
    return "norm_linear" if problem.norm else "linear"


def _factors(problem: Problem, interpret: bool) -> dict[str, jax.Array]:
    def as_the_kernel_reads(weight: jax.Array) -> jax.Array:
        if problem.transpose_weight or not problem.weight_is_k_major:
            return weight
        # One fusion does both.
        return (round_to_tf32(weight) if needs_rounding(problem, interpret) else weight).T

    weights = {name: as_the_kernel_reads(weight) for name, weight in problem.weights.items()}
    return {"x": problem.x.reshape(problem.m, problem.k), **weights, **problem.norm_operands}


def _epilogue_operands(
    problem: Problem, padded_rows: int, extent: tuple[int, int]
) -> dict[str, jax.Array]:
    """Each as a vector, or as a matrix with the output's `extent`."""
    leading, operands = problem.x.shape[:-1], {}

    def padded(array: jax.Array, *shape: int) -> jax.Array:
        missing = [(0, size - had) for size, had in zip(shape, array.shape, strict=True)]
        return array if array.shape == shape else jnp.pad(array, missing)

    for name, operand in problem.epilogue_operands.items():
        operand = operand.astype(stored_dtype(operand))
        match OperandKind.of(operand):
            case OperandKind.SCALAR:
                operands[name] = operand.reshape(-1)
            case OperandKind.PER_COLUMN:
                operands[name] = padded(operand.reshape(-1), extent[1])
            case OperandKind.PER_ROW:  # It is loaded with no check of its bounds.
                per_row = jnp.broadcast_to(operand, (*leading, 1)).reshape(-1)
                operands[name] = padded(per_row, padded_rows)
            case OperandKind.FULL:
                whole = jnp.broadcast_to(operand, (*leading, problem.n))
                operands[name] = padded(whole.reshape(problem.m, problem.n), *extent)
    return operands
