"""From raw bytes to model output inside one `jax.jit`."""
