"""`run_batched`."""
