"""Frozen dataclasses that are pytrees, and their copies on a device."""

import dataclasses
import weakref
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

# Tables are NumPy arrays as they are loaded, and JAX arrays on a device.
Array = jax.Array | np.ndarray

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that is a compile-time constant, not a pytree leaf. It must be hashable."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def struct(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields are pytree children unless `static()`."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


_COPIES: "weakref.WeakKeyDictionary[Any, dict[jax.Device | None, Any]]" = (
    weakref.WeakKeyDictionary()
)


def on_device(tables: T, device: jax.Device | None = None) -> T:
    """A struct with its tables on `device`. The copy is made once, and lives as long as `tables`.

    With no `device`, NumPy tables go to the default one, uncommitted, and any others stay where
    they are. Inside `jit`, the copy is concrete all the same.
    """
    if (copy := _COPIES.get(tables, {}).get(device)) is not None:
        return copy
    leaves = jax.tree.leaves(tables)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) or (
        device is None and not all(isinstance(leaf, np.ndarray) for leaf in leaves)
    ):
        return tables
    # The copy outlives the caller's trace, so it must be no part of it.
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        copy = jax.device_put(tables, device)
    return _COPIES.setdefault(tables, {}).setdefault(device, copy)
