"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

# NumPy while a tokenizer is being built, and JAX from then on.
Array = jax.Array | np.ndarray

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that shapes the compiled program instead of being passed to it."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def struct(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields are pytree children unless `static()`."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
