"""Everything worth knowing from a few minutes on a GPU: `python -m benchmarks.card`."""
