"""The functions that take or return Python strings, and so run outside `jit`."""
