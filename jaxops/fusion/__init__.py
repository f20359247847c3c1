"""`fuse`: rewriting a traced function with jaxops ops.

`api` traces the function and `graph` turns the jaxpr into a dataflow graph. `search` tries the
`patterns` on that graph, `rewrite` evaluates it with the matches replaced, and `report` records
what happened for `explain`.
"""

from jaxops.fusion.api import fuse
from jaxops.fusion.config import FusionConfig

__all__ = ["FusionConfig", "fuse"]
