"""`gated_linear` as a primitive, and its derivative, which saves only the two products."""

import functools
import operator
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxops.dispatch import Call, Op, Operands, Results, Signature, bind
from jaxops.ops.arrays import cast, widened
from jaxops.ops.gated_linear import pallas, xla
from jaxops.ops.gated_linear.xla import GatedOptions
from jaxops.ops.linear import few_rows
from jaxops.ops.linear.op import jvp_after_weight_cast, sample_operands, tf32_tolerance
from jaxops.ops.linear.xla import captured_in, product


def _signature(options: GatedOptions) -> Signature:
    weight = "n k" if options.transpose_weight else "k n"
    operands = {"x": "... k", "gate_weight": weight, "up_weight": weight, "captured": "... n"}
    results = ("... n",) * (3 if options.products else 1)
    return Signature(operands, results, reduced=("k",), variadic=("captured",))


def _jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    """The result comes from the float32 products, and its derivative from their rounded copies."""
    options = call.options
    if options.weight_cast is not None:
        return jvp_after_weight_cast(call, operands, tangents)
    y, gate, up = bind(call.op, replace(options, products=True), call.implementation, **operands)

    captured = {name: each for name, each in operands.items() if name.startswith("captured")}
    saved = {"gate": gate, "up": up, **captured}
    of_saved = {name: tangents[name] for name in captured if name in tangents}
    for name in ("gate", "up"):
        if tangents.keys() & {"x", f"{name}_weight"}:
            of_saved[name] = _tangent_of_product(options, f"{name}_weight", operands, tangents)

    @jax.checkpoint  # The backward pass runs the activation again, and saves none of its steps.
    def gated(varied: Operands, fixed: Operands) -> jax.Array:
        every = fixed | varied
        activated, up = widened(every["gate"]), widened(every["up"])
        if options.activation is not None:
            activated = cast(options.activation.as_traced(activated, *captured_in(every)), up.dtype)
        return cast(activated * up, options.out_dtype)

    varied = {name: saved.pop(name) for name in of_saved}
    _, y_tangent = jax.jvp(lambda varied: gated(varied, saved), (varied,), (of_saved,))
    if not options.products:
        return (y,), (y_tangent,)
    of_products = (of_saved.get(name, jnp.zeros_like(gate)) for name in ("gate", "up"))
    return (y, gate, up), (y_tangent, *of_products)


def _tangent_of_product(
    options: GatedOptions, name: str, operands: Operands, tangents: Operands
) -> jax.Array:
    """The tangent of `x @ operands[name]`.

    It stays in the weight's dtype, so that the backward matmuls can use the tensor cores too.
    """
    x, weight = operands["x"], operands[name]
    multiply = functools.partial(product, options.of_product(weight.dtype), dtype=weight.dtype)
    terms = [multiply(tangents["x"], weight)] if "x" in tangents else []
    if name in tangents:
        terms.append(multiply(x, tangents[name]))
    return functools.reduce(operator.add, terms)


GATED_LINEAR = Op(
    "gated_linear",
    _signature,
    xla.forward,
    _jvp,
    kernels=(pallas.FORWARD,),
    sample=sample_operands,
    tolerance=tf32_tolerance,
    lower_xla=functools.partial(few_rows.lower, xla.forward_with),
)
