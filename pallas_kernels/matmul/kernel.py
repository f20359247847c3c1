"""Launch the matmul pipeline: persistent blocks, each a producer and one or two consumers."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.block import assemble, needs_rounding, scratch_types
from pallas_kernels.matmul.consumer import consume
from pallas_kernels.matmul.plan import MatmulConfig, OperandKind, Problem, stored_dtype
from pallas_kernels.matmul.producer import produce
from pallas_kernels.matmul.prologue import round_to_tf32
from pallas_kernels.mosaic import Ref, launch
from pallas_kernels.support import ceil_div


def _register_limits(config: MatmulConfig) -> tuple[int, int]:
    """Registers per thread for the producer and for the consumers, when there are two of those.

    Three warpgroups start with 168 each. The producer gives up only as many as the accumulator
    needs, because it needs many itself once the compiler has unrolled a short loop over K.
    """
    return (72, 216) if config.columns > 128 else (120, 192)


def matmul(problem: Problem, config: MatmulConfig, interpret: bool) -> dict[str, jax.Array]:
    """Returns "output", `[..., n]`, and if the norm asks for them, "mean" and "rstd", `[...]`."""
    leading = problem.x.shape[:-1]
    # Per-row vectors do not go through TMA, so they are padded to whole tiles.
    padded_rows = ceil_div(problem.m, config.tile_rows) * config.tile_rows
    outputs = {"output": jax.ShapeDtypeStruct((problem.m, problem.n), problem.out_dtype)}
    if problem.norm and problem.norm.return_statistics:
        for name in ("mean", "rstd") if problem.norm.subtract_mean else ("rstd",):
            outputs[name] = jax.ShapeDtypeStruct((padded_rows,), jnp.float32)
    rounds_to_tf32 = needs_rounding(problem, interpret)
    producer_registers, consumer_registers = _register_limits(config)

    def body(operands: dict[str, Ref], outputs: dict[str, Ref], **scratch: Ref) -> None:
        block = assemble(problem, config, rounds_to_tf32, operands | outputs, **scratch)
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == config.consumers)
        def _() -> None:
            if config.consumers > 1:
                plgpu.set_max_registers(producer_registers, action="decrease")
            produce(block)

        @pl.when(warpgroup < config.consumers)
        def _() -> None:
            if config.consumers > 1:
                plgpu.set_max_registers(consumer_registers, action="increase")
            consume(block, warpgroup)

    results = launch(
        body,
        _operands(problem, padded_rows, rounds_to_tf32),
        name="norm_linear" if problem.norm else "linear",
        interpret=interpret,
        compiler_params={"reduction_scratch_bytes": 0},  # No row is shared between warps.
        out_type=outputs,
        scratch_types=scratch_types(problem, config, interpret),
        grid=(config.blocks,),
        grid_names=("block",),
        num_threads=config.consumers + 1,
        thread_name="warpgroup",
    )
    output = results.pop("output").reshape(*leading, problem.n)
    statistics = {name: padded[: problem.m].reshape(leading) for name, padded in results.items()}
    return {"output": output, **statistics}


def _operands(problem: Problem, padded_rows: int, rounds_to_tf32: bool) -> dict[str, jax.Array]:
    """Every operand in the shape that the kernel addresses."""
    leading = problem.x.shape[:-1]
    weight = problem.weight
    if problem.weight_is_k_major and not problem.transpose_weight:
        weight = (round_to_tf32(weight) if rounds_to_tf32 else weight).T  # One fusion does both.
    operands = {
        "x": problem.x.reshape(problem.m, problem.k),
        "weight": weight,
        **problem.norm_operands,
    }
    for name, operand in problem.epilogue_operands.items():
        operand = operand.astype(stored_dtype(operand))
        match OperandKind.of(operand):
            case OperandKind.SCALAR | OperandKind.PER_COLUMN:
                operands[name] = operand.reshape(-1)
            case OperandKind.PER_ROW:
                per_row = jnp.broadcast_to(operand, (*leading, 1)).reshape(-1)
                operands[name] = jnp.pad(per_row, (0, padded_rows - problem.m))
            case OperandKind.FULL:
                whole = jnp.broadcast_to(operand, (*leading, problem.n))
                operands[name] = whole.reshape(problem.m, problem.n)
    return operands
