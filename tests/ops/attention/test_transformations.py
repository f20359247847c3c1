"""Blockwise attention under JAX's transformations, on sharded inputs and in an export."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxops
from tests import absent_gpu
from tests.ops.attention import reference
from tests.ops.attention.reference import assert_matches, operands
from tests.ops.reference import assert_close, float64, in_x64

pytestmark = pytest.mark.usefixtures("small_tiles")
needs_four_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

RULES = {"is_causal": True, "soft_cap": 3.0, "segment_ids": np.arange(24) // 10 - 1}


def ours(arrays):
    return jaxops.attention(**arrays, **RULES)


def textbook(arrays):
    return reference.attention(**arrays, **RULES)[0]


def gradient(op):
    return jax.grad(lambda arrays: jnp.sum(jnp.sin(op(arrays))))


def forward_mode(op):
    return lambda arrays: jax.jvp(op, (arrays,), (jax.tree.map(jnp.cos, arrays),))


def gradient_of_nested_vmaps(op):
    """One maps the query and the other the key, so neither maps the value or the bias."""

    def over(name, op):
        def mapped(arrays):
            both = jnp.stack([arrays[name], arrays[name] / 2], 1)
            return jax.vmap(lambda x: op(arrays | {name: x}), 1)(both)

        return mapped

    return gradient(over("query", over("key", op)))


def checkpointed_in_scan(op):
    def twice(arrays):
        step = jax.checkpoint(lambda query, _: (op(arrays | {"query": query}), None))
        return jax.lax.scan(step, arrays["query"], length=2)[0]

    return gradient(twice)


TRANSFORMS = {
    "jvp": forward_mode,
    "jvp of grad": lambda op: forward_mode(gradient(op)),
    "grad of grad": lambda op: gradient(lambda arrays: gradient(op)(arrays)["key"]),
    "grad of nested vmaps": gradient_of_nested_vmaps,
    "checkpoint in scan": checkpointed_in_scan,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    arrays = operands(batch=1, queries=24, heads=2, key_heads=1)
    if name in ("jvp", "grad of nested vmaps"):  # A bias doubles the time to compile.
        arrays["bias"] = reference.normal(4, (24, 24))
    transform = TRANSFORMS[name]
    assert_close(jax.jit(transform(ours))(arrays), in_x64(transform(textbook), arrays))


def test_vmap_over_lengths_still_skips_tiles():
    arrays, lengths = operands(), np.int32([[5, 20], [0, 9]])
    mapped = jax.jit(jax.vmap(lambda n: jaxops.attention(**arrays, key_value_seq_lengths=n)))
    expected = [reference.attention(**float64(arrays), key_value_seq_lengths=n)[0] for n in lengths]
    assert "stablehlo.case" in mapped.lower(lengths).as_text()
    assert_close(mapped(lengths), np.stack(expected))


def with_gradients(arrays, cotangent, lengths, **keywords):
    op = functools.partial(jaxops.attention, key_value_seq_lengths=lengths, **keywords)
    output, pull, residual = jax.vjp(lambda a: op(**a, return_residual=True), arrays, has_aux=True)
    return output, residual, pull(cotangent)[0]


LENGTHS = np.int32([24, 9])
BATCH_AND_HEADS = P("x", None, "y")


def sharded_call(arrays, mesh, query_spec, key_spec, place=jax.device_put):
    """The arguments of `with_gradients`."""

    def put(x, spec):
        return place(x, NamedSharding(mesh, spec))

    placed = {n: put(x, query_spec if n == "query" else key_spec) for n, x in arrays.items()}
    return placed, put(reference.cotangent_for(arrays), query_spec), put(LENGTHS, P(query_spec[0]))


def mesh_of(devices, axis_type):
    return Mesh(np.reshape(devices[:4], (2, 2)), ("x", "y"), axis_types=(axis_type,) * 2)


@needs_four_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("key_heads", [2, 1])
def test_sharded_over_batch_and_heads_without_a_gather(axis_type, key_heads):
    arrays, mesh = operands(queries=24, key_heads=key_heads), mesh_of(jax.devices(), axis_type)
    arguments = sharded_call(
        arrays, mesh, BATCH_AND_HEADS, BATCH_AND_HEADS if key_heads > 1 else P("x")
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients).lower(*arguments).compile()
    actual = compiled(*arguments)
    assert "all-gather" not in compiled.as_text()
    assert actual[0].sharding.is_equivalent_to(arguments[1].sharding, 4)
    assert_matches(actual, arrays, key_value_seq_lengths=LENGTHS)


@needs_four_devices
def test_sharded_along_the_sequences_and_the_head_size():
    arrays, spec = operands(queries=24), P(None, "x", None, "y")
    arguments = sharded_call(arrays, mesh_of(jax.devices(), AxisType.Explicit), spec, spec)
    arrays["bias"] = arguments[0]["bias"] = reference.normal(4, (24, 24))  # On no mesh.
    actual = jax.jit(with_gradients)(*arguments)
    assert actual[0].sharding.spec == spec
    assert_matches(actual, arrays, key_value_seq_lengths=LENGTHS)


@needs_four_devices
def test_shard_map():
    arrays = operands(queries=24)
    mapped = jax.shard_map(
        with_gradients,
        mesh=mesh_of(jax.devices(), AxisType.Auto),
        in_specs=(BATCH_AND_HEADS, BATCH_AND_HEADS, P("x")),
        out_specs=BATCH_AND_HEADS,
    )
    actual = jax.jit(mapped)(arrays, reference.cotangent_for(arrays), LENGTHS)
    assert_matches(actual, arrays, key_value_seq_lengths=LENGTHS)


@absent_gpu.needs_cross_compiler
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_kernels_run_on_each_shard_without_a_gather(axis_type):
    devices = absent_gpu.devices("h100", 4)
    arguments = sharded_call(
        operands(size=64, dtype=jnp.bfloat16),
        mesh_of(devices, axis_type),
        BATCH_AND_HEADS,
        BATCH_AND_HEADS,
        place=lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
    )
    function = jax.jit(functools.partial(with_gradients, implementation="pallas"))
    with jax.default_device(devices[0]):
        hlo = function.lower(*arguments).compile().as_text()
    assert hlo.count('custom_call_target="mosaic_gpu') == 3
    assert "all-gather" not in hlo
    assert "all-reduce" not in hlo


def test_export_with_a_symbolic_batch_is_portable():
    arrays = operands(queries=24, dtype=jnp.float16)
    arguments = arrays, reference.cotangent_for(arrays), LENGTHS
    (batch,) = jax.export.symbolic_shape("batch")
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), arguments)
    function = jax.jit(functools.partial(with_gradients, is_causal=True))
    exported = jax.export.export(function, platforms=["cpu", "cuda"])(*types)
    assert "mosaic" not in exported.mlir_module()
    assert_matches(exported.call(*arguments), arrays, key_value_seq_lengths=LENGTHS, is_causal=True)


def test_eagerly_with_every_debugging_aid():
    arrays, lengths = operands(queries=9), np.int32([0, 5])
    with jax.debug_nans(True), jax.disable_jit(), jax.checking_leaks(), jax.enable_checks(True):
        actual = with_gradients(arrays, reference.cotangent_for(arrays), lengths)
    assert_matches(actual, arrays, key_value_seq_lengths=lengths)
