"""Benchmarks against peers, on whatever device is there. Run `python -m benchmarks --help`."""
