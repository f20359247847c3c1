"""The parameters of JAX's primitives that `fuse` reads. JAX does not document them.

If a release of JAX drops one, or adds one that may change what the primitive computes, `fuse` does
not recognise those equations. They run unchanged, and only the patterns that need them are lost.
"""

from jax.extend.core import JaxprEqn

# For each primitive that a pattern may replace: the parameters that are read, and the others, which
# only repeat what the type of its result says.
_REPLACED = {
    "broadcast_in_dim": ({"broadcast_dimensions"}, {"shape", "sharding"}),
    "convert_element_type": ({"new_dtype"}, {"weak_type", "sharding"}),
    "dot_general": ({"dimension_numbers", "precision"}, {"preferred_element_type", "out_sharding"}),
    "gather": (
        {"dimension_numbers", "slice_sizes", "mode", "fill_value"},
        {"unique_indices", "indices_are_sorted", "out_sharding"},  # The first two are hints.
    ),
    "integer_pow": ({"y"}, set()),
    "iota": ({"dimension"}, {"dtype", "shape", "sharding"}),
    "reduce_max": ({"axes"}, {"out_sharding"}),
    "reduce_sum": ({"axes"}, {"out_sharding"}),
    "reshape": ({"dimensions"}, {"new_sizes", "sharding"}),
    "slice": ({"start_indices", "limit_indices", "strides"}, set()),
    "transpose": ({"permutation"}, set()),
}

# For each primitive with a body that is searched, the parameter that holds its jaxprs.
BODIES = {
    "jit": "jaxpr",
    "scan": "jaxpr",
    "while": "body_jaxpr",
    "cond": "branches",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
}

# The parameters that are read of the primitives that hold a function. These may have any others.
_HIGHER_ORDER = {name: {body} for name, body in BODIES.items()} | {
    "custom_jvp_call": {"call_jaxpr", "jvp_jaxpr_fun"},
    "custom_vjp_call": {"call_jaxpr"},
    "jit": {
        *("jaxpr", "in_shardings", "out_shardings"),
        *("in_layouts", "out_layouts", "compiler_options_kvs"),
    },
    "shard_map": {"jaxpr", "mesh", "in_specs", "out_specs", "newly_manual_axes", "check_vma"},
}


def recognised_name(equation: JaxprEqn) -> str:
    """The name of its primitive, or if its parameters are not as expected, one that none has."""
    name, params = equation.primitive.name, equation.params
    if name in _REPLACED:
        read, others = _REPLACED[name]
        unknown = params.keys() - read - others
        is_expected = params.keys() >= read and all(params[each] is None for each in unknown)
    else:
        is_expected = params.keys() >= _HIGHER_ORDER.get(name, set())
    return name if is_expected else f"{name} (with unknown parameters)"
