import jax
import numpy as np
import pytest

import jaxops
from tests.ops.attention.reference import operands

ARRAYS = operands(batch=3, queries=3, keys=5)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"query": ones(3, 3, 5, 8)}, ValueError, "`query` has 5 heads.*the 2 heads of `key`"),
        ({"query": ones(3, 8)}, ValueError, r"`query` has shape \(3, 8\)"),
        ({"query": ones(3, 3, 4, 8, dtype=np.int32)}, TypeError, "`query` has dtype int32"),
        ({"key": ones(2, 5, 2, 8)}, ValueError, "`key` has shape .* batch size and head size"),
        ({"key": ones(3, 5, 2, 4)}, ValueError, "`key` has shape .* batch size and head size"),
        (
            {"query": ones(3, 3, 4, 8, dtype=np.float16)},
            TypeError,
            "`key` has dtype float32.*narrower",
        ),
        ({"value": ones(3, 5, 2, 8, dtype=np.int8)}, TypeError, "`value` has dtype int8"),
        ({"sinks": ones(2)}, ValueError, r"`sinks` has shape \(2,\).*\(4,\)"),
        ({"sinks": ones(4, dtype=bool)}, TypeError, "`sinks` has dtype bool"),
        ({"value": ones(3, 6, 2, 8)}, ValueError, "`value` has shape .* shape of `key`"),
        ({"mask": ones(1, 5)}, TypeError, "`mask` has dtype float32.*`bias`"),
        ({"mask": ones(3, 5, dtype=bool)}, ValueError, "`mask` .* ambiguous"),
        ({"mask": ones(3, 3, 5, dtype=bool)}, ValueError, "`mask` .* must broadcast"),
        ({"bias": ones(1, 3, 4, 3, 5)}, ValueError, "`bias` .* must broadcast"),
        ({"bias": ones(5, dtype=bool)}, TypeError, "`bias` has dtype bool.*`mask`"),
        ({"local_window_size": (2, -1)}, ValueError, "`local_window_size` .* negative"),
        ({"local_window_size": 1.5}, TypeError, "`local_window_size` is 1.5"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "`local_window_size` .* pair"),
        ({"query_seq_lengths": [1, 2]}, ValueError, r"`query_seq_lengths` has shape \(2,\)"),
        ({"key_value_seq_lengths": ones(3)}, TypeError, "`key_value_seq_lengths` has dtype"),
        ({"query_offset": 0.5}, TypeError, "`query_offset` has dtype"),
        ({"segment_ids": ones(3, 3, dtype=np.int32)}, ValueError, "`segment_ids` .* pair"),
        ({"segment_ids": [1, 1, 2]}, ValueError, "`segment_ids` is a list of 3"),
        ({"scale": ones(4)}, ValueError, "`scale` .* scalar"),
        ({"scale": np.nan}, ValueError, "`scale` is nan"),
        ({"soft_cap": 0}, ValueError, "`soft_cap` is 0"),
        ({"is_causal": ones(3, 5)}, TypeError, "`is_causal`"),
        ({"precision": "exact"}, ValueError, "`precision` is 'exact'"),
        ({"implementation": "flash"}, ValueError, "`implementation` is 'flash'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_argument(keywords, error, message):
    with pytest.raises(error, match=f"^attention: {message}"):
        jaxops.attention(**(ARRAYS | keywords))


@pytest.mark.parametrize(
    "window", [np.float32(1), np.bool_(True), np.int32([1, 2, 3]), np.int32([[1], [2]])]
)
def test_a_traced_window_is_checked_too(window):
    with pytest.raises(TypeError, match=r"^attention: `local_window_size` .* pair of integers"):
        jax.eval_shape(lambda each: jaxops.attention(**ARRAYS, local_window_size=each), window)


@pytest.mark.parametrize("name", ["pallas", "cudnn"])
def test_a_named_implementation_never_falls_back(name):
    traced = jax.jit(lambda: jaxops.attention(**ARRAYS, implementation=name)).trace()
    with pytest.raises(NotImplementedError, match="it runs on cuda, and this is for cpu"):
        traced.lower(lowering_platforms=("cpu",))
