"""The patterns that `fuse` looks for. docs/contributing/fusion.md shows how to add one.

`labels`, `log_probabilities`, `logits`, `masks` and `matmul` hold recognisers that patterns use.
"""

from jaxops.fusion.patterns import (
    attention,
    cross_entropy,
    custom_derivative,
    elementwise,
    gated_linear,
    linear,
    norm_linear,
    softmax,
)

# They are tried in this order, and a node that one takes is not offered to the later ones.
PATTERNS = (
    attention.PATTERN,
    cross_entropy.PATTERN,
    gated_linear.PATTERN,
    norm_linear.PATTERN,
    linear.PATTERN,
    softmax.PATTERN,
    elementwise.PATTERN,
    custom_derivative.PATTERN,
)
