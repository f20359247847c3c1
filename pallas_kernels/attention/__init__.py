"""Flash attention for Hopper: the pipeline that the forward and backward kernels share."""
