"""Type aliases that several packages share."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any  # JAX has no public type for one.
