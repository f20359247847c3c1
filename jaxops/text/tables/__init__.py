"""Look-up tables: built with NumPy when a tokenizer loads, read with JAX when it runs."""
