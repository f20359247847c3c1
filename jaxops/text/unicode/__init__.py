"""Unicode properties and mappings."""

from jaxops.text.unicode.database import (
    characters,
    combining_classes,
    compositions,
    decompositions,
    edges,
    has_class,
    lowercase,
    members,
)

__all__ = [
    "characters",
    "combining_classes",
    "compositions",
    "decompositions",
    "edges",
    "has_class",
    "lowercase",
    "members",
]
