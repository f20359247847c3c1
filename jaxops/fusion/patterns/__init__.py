"""The patterns that `fuse` looks for. docs/contributing/fusion.md shows how to add one.

`logits`, `masks` and `matmul` hold recognisers that several patterns share.
"""

from jaxops.fusion.patterns import (
    attention,
    custom_derivative,
    elementwise,
    linear,
    norm_linear,
    softmax,
)

# They are tried in this order, and a node that one takes is not offered to the later ones.
PATTERNS = (
    attention.PATTERN,
    norm_linear.PATTERN,
    linear.PATTERN,
    softmax.PATTERN,
    elementwise.PATTERN,
    custom_derivative.PATTERN,
)
