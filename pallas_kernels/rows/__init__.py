"""The schedule that all row-wise kernels share: reduce each row, then rewrite it."""
