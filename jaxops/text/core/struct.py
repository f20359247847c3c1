"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

# Tables are NumPy arrays while a tokenizer loads, and JAX arrays afterwards.
Array = jax.Array | np.ndarray

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that is a compile-time constant, not a pytree leaf. It must be hashable."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def struct(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields are pytree children unless `static()`."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
