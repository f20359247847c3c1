"""The forward pass as XLA:CPU runs it fastest. `lowering.py` says which calls take which form."""
