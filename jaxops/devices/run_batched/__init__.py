"""`run_batched`: a function over more rows than fit on a device, a chunk at a time."""
