"""What `pad` returns."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """Sequences in rows of one length. A pytree, which unpacks as `values, mask`.

    Attributes:
        values: `[rows, length, ...]`, or a dict of such arrays.
        mask: bool `[rows, length]`, false on padding.
        truncated: bool `[rows]`: the sequence was cut.
    """

    values: Any
    mask: Any
    truncated: Any = None

    _iterates_over_fields: ClassVar[bool] = True  # So it is refused as a list of sequences.

    def __iter__(self) -> Iterator[Any]:
        return iter((self.values, self.mask))
