"""Ops as JAX primitives.

A primitive, unlike a stack of `custom_vjp` and `custom_vmap`, keeps forward mode, and can leave the
choice of an implementation to its lowering rule: only there are the shape after `vmap`, the
platform and whether this is an export all known.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxops import _jax_compat
from jaxops.dispatch.call import Call
from jaxops.dispatch.lowering import lower
from jaxops.dispatch.op import ArrayType, Op, Operands, Results


def bind(
    op: Op, options: Hashable, implementation: str | None, **operands: jax.Array | None
) -> Results:
    """Apply `op`. The operands' shardings must agree, which `align` sees to; None means absent."""
    call, present = Call.of(op, options, implementation, operands)
    return show_to_checkify(_bind(call, *present))


def show_to_checkify(results: Results) -> Results:
    """Let `checkify.nan_checks` see NaN in an op's results. It checks only JAX's own primitives.

    So each result is added to itself. Nothing reads the sum: it is dead code, which is never run
    unless `checkify` makes use of it.
    """
    if isinstance(results[0], jax.core.Tracer) and _is_building_a_jaxpr():
        for result in results:
            if jnp.issubdtype(result.dtype, jnp.inexact):
                jax.lax.add(result, result)
    return results


def _is_building_a_jaxpr() -> bool:
    """False in an eager `grad` or `vmap`, which has tracers too but computes everything at once."""
    with jax.transfer_guard_host_to_device("allow"):  # There the 0 is sent to the device.
        return isinstance(jax.lax.neg(0), jax.core.Tracer)


def result_types(op: Op, options: Hashable, **operands: jax.Array | None) -> Sequence[ArrayType]:
    """The types that `bind` would return."""
    call, present = Call.of(op, options, None, operands)
    return _result_types(*map(jax.typeof, present), call=call)


def _bind(call: Call, *operands: jax.Array) -> Results:
    return tuple(_primitive_of(call.op).bind(*operands, call=call))


@functools.cache
def _primitive_of(op: Op) -> Primitive:
    primitive = Primitive(f"jaxops_{op.name}")
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_abstract_eval(_result_types)
    _jax_compat.register_batching_rule(primitive, _batch)
    ad.primitive_jvps[primitive] = _jvp
    default_transpose = _transpose if op.transpose else _transpose_of_xla
    ad.primitive_transposes[primitive] = op.transpose_rule or default_transpose
    mlir.register_lowering(primitive, lower)
    return primitive


_compiled = jax.jit(_bind, static_argnums=0)


def _run_eagerly(*operands: jax.Array, call: Call) -> Results:
    # Both settings make `jit` run its function eagerly, which here would recurse for ever.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(call, *operands)
    if jax.debug_nans.value and any(jnp.isnan(result).any() for result in results):
        raise FloatingPointError(f"invalid value (nan) encountered in jaxops.{call.op.name}")
    if jax.debug_infs.value and any(jnp.isinf(result).any() for result in results):
        raise FloatingPointError(f"invalid value (inf) encountered in jaxops.{call.op.name}")
    return results


def _result_types(*types: ArrayType, call: Call) -> Sequence[ArrayType]:
    """Tracing the XLA implementation gives shardings and varying axes too, by JAX's own rules."""
    traced = jax.make_jaxpr(call.xla)(*types)
    return [result.update(weak_type=False) for result in traced.out_avals]


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call
) -> Any:
    """Mapped axes stay axes of their own: folding one into sharded rows would communicate."""
    if all(dim is None for dim in dims):
        results = _bind(call, *operands)
        return results, [None] * len(results)
    if (
        call.op.maps_as_rows
        and all(dims[at] is None for at in call.weight_positions)
        and all(labels.startswith("...") for labels in call.signature.results)
    ):
        return _batch_as_rows(axis, operands, dims, call)

    moved, mapped = [], []
    for name, operand, dim in zip(call.names, operands, dims, strict=True):
        # Transposing swaps the linear operand for the result's cotangent, so both are mapped.
        if dim is not None or name == call.linear_operand:
            operand = _jax_compat.mapped_axis_first(axis, operand, dim)
            mapped.append(name)
        moved.append(operand)
    results = _bind(replace(call, mapped=(tuple(mapped), *call.mapped)), *moved)
    return results, [0] * len(results)


def _batch_as_rows(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], call: Call
) -> Any:
    """The mapped axis becomes the first axis of rows, after those of earlier `vmap`s."""
    moved = list(operands)
    for at, name in enumerate(call.names):
        if at not in call.weight_positions:
            leading = _jax_compat.mapped_axis_first(axis, operands[at], dims[at])
            moved[at] = jnp.moveaxis(leading, 0, sum(name in names for names in call.mapped))
    results = _bind(call, *moved)
    return results, [len(call.mapped)] * len(results)


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> Any:
    nonzero = {
        name: tangent
        for name, tangent in call.named(tangents).items()
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.float0
    }
    if not nonzero:  # As when differentiating with respect to a mask alone.
        results = _bind(call, *operands)
        return list(results), [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    rule = functools.partial(call.op.jvp or _jvp_of_xla, call)
    results, result_tangents = call.vmapped(rule, call.named(operands), nonzero)
    return list(results), list(result_tangents)


def _jvp_of_xla(call: Call, operands: Operands, tangents: Operands) -> tuple[Results, Results]:
    def xla(varied: Operands) -> Results:
        return call.op.xla(call.options, **(operands | varied))

    results = bind(call.op, call.options, call.implementation, **operands)
    return results, jax.jvp(xla, ({name: operands[name] for name in tangents},), (tangents,))[1]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> Sequence[Any]:
    assert call.op.transpose is not None
    assert call.linear_operand is not None
    (cotangent,) = cotangents
    known = call.named(operands) | {call.linear_operand: ad.instantiate_zeros(cotangent)}
    (result,) = show_to_checkify(_bind(replace(call, op=call.op.transpose()), *known.values()))
    return [result if name == call.linear_operand else None for name in call.names]


def _transpose_of_xla(cotangents: Sequence[Any], *operands: Any, call: Call) -> Sequence[Any]:
    """For `jax.linear_transpose` and JAX's solvers. It raises if the op is not linear."""
    named = call.named(operands)
    linear = {name: each.aval for name, each in named.items() if ad.is_undefined_primal(each)}

    def xla(varied: Operands) -> Results:
        return call.xla(*(named | varied).values())

    (transposed,) = jax.linear_transpose(xla, linear)(tuple(map(ad.instantiate_zeros, cotangents)))
    return [transposed.get(name) for name in call.names]
