from benchmarks import attention


def test_the_benchmark_compares_forward_and_gradient(monkeypatch):
    def time_once(rivals, rounds):
        return {name: 1e-3 * (1 + index) for index, name in enumerate(rivals)}

    monkeypatch.setattr(attention, "time_interleaved", time_once)
    rows = attention.run([(1, 8, 2, 8)])
    assert [(row["mask"], row["pass"], row["speedup on jax.nn"]) for row in rows] == [
        (mask, direction, 2) for mask in ("causal", "none") for direction in ("forward", "gradient")
    ]
