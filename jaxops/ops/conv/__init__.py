"""`conv2d`."""
