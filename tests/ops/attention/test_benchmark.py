import jax.numpy as jnp
import pytest

from benchmarks import attention
from tests.ops.attention.reference import normal

ARRAYS = [jnp.asarray(normal(seed, (1, 8, 2, 8))) for seed in range(4)]


def test_a_benchmark_row_reports_the_speedup(monkeypatch):
    def fixed_times(functions, rounds):
        return {name: 1e-3 * (1 + index) for index, name in enumerate(functions)}

    monkeypatch.setattr(attention, "time_interleaved", fixed_times)
    row = attention._compare(ARRAYS, is_causal=True, gradients=True)
    assert (row["mask"], row["pass"], row["speedup on jax.nn"]) == ("causal", "gradient", 2)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(attention.jaxops, "attention", lambda query, *_, **__: query)
    with pytest.raises(AssertionError, match="differ"):
        attention._compare(ARRAYS, is_causal=False, gradients=False)
