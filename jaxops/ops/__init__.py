"""A module an op: its argument checks, its XLA form, its derivative and its kernel."""
