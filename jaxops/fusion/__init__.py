"""Rewriting a traced function with jaxops ops.

`function` traces it, `graph` makes a dataflow graph of the jaxpr, `patterns` finds groups in that
with the help of `reading`, and `rewrite` runs the graph with those groups replaced.
"""

from jaxops.fusion.api import fuse
from jaxops.fusion.config import FusionConfig

__all__ = ["FusionConfig", "fuse"]
