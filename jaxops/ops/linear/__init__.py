"""`linear`, `layer_norm_linear` and `rms_norm_linear`."""
