"""Sequences of different lengths, stored end to end.

`Ragged` is the public form. `Fields` is what `pad` and `pack` read their `sequences` into.
"""

import dataclasses
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Generic, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxops import _checks

# Batching returns NumPy arrays, which become JAX arrays in `jit` or `device_put`.
Array = np.ndarray | jax.Array
# For a field that is NumPy's outside `jit` and JAX's inside. A union could be passed as neither.
EitherArray: TypeAlias = Any
ArrayT = TypeVar("ArrayT", bound=Array, covariant=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ragged(Generic[ArrayT]):
    """Rows of different lengths. Row `i` is `values[row_splits[i] : row_splits[i + 1]]`. A pytree.

    >>> rows = Ragged(np.array([7, 8, 9]), np.array([0, 1, 1, 3]))
    >>> rows.tolist(), rows.lengths
    ([[7], [], [8, 9]], array([1, 0, 2]))

    Attributes:
        values: `[total length, ...]`, the rows end to end.
        row_splits: int `[rows + 1]`, where each row starts, and then where the last one ends.
    """

    values: ArrayT
    row_splits: ArrayT

    @property
    def lengths(self) -> ArrayT:
        """int `[rows]`, the length of each row."""
        return cast(ArrayT, self.row_splits[1:] - self.row_splits[:-1])

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, index: int) -> ArrayT:
        if not -len(self) <= (row := operator.index(index)) < len(self):
            raise IndexError(f"there is no row {row} in a Ragged of {len(self)}")
        row %= len(self)
        return cast(ArrayT, self.values[self.row_splits[row] : self.row_splits[row + 1]])

    def __iter__(self) -> Iterator[ArrayT]:
        splits = np.asarray(self.row_splits).tolist()
        rows = (self.values[start:stop] for start, stop in itertools.pairwise(splits))
        return cast("Iterator[ArrayT]", rows)

    def tolist(self) -> list[list[Any]]:
        """The rows as Python lists."""
        return [row.tolist() for row in self]


def run_indices(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each start and length, concatenated."""
    indices = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    indices += np.arange(len(indices))
    return indices


# Reading the `sequences` argument

Sequences = Ragged | Iterable[ArrayLike]
PadValue = complex | np.generic | Array | Mapping[str, complex | np.generic | Array]
FieldArrays = dict[Hashable, np.ndarray]

UNNAMED: Hashable = object()  # The key of the only field, when the caller did not pass a dict.


@dataclasses.dataclass(frozen=True)
class Fields:
    """One or more fields, such as ids and labels, whose sequences have the same lengths.

    Attributes:
        values: for each field, its sequences end to end: `[lengths.sum(), ...]`.
        lengths: int64 `[sequences]`.
    """

    values: FieldArrays
    lengths: np.ndarray

    @classmethod
    def read(
        cls, function: str, sequences: Sequences | Mapping[Any, Sequences], first: int = 0
    ) -> "Fields":
        """Check and flatten the argument of `function`. Errors number sequences from `first`."""
        columns = sequences if isinstance(sequences, Mapping) else {UNNAMED: sequences}
        if not columns:
            raise no_fields_error(function, "sequences")
        flat = {key: _flatten(function, key, column, first) for key, column in columns.items()}
        first_key, (_, lengths) = next(iter(flat.items()))
        for key, (_, own_lengths) in flat.items():
            if len(own_lengths) != len(lengths):
                found, rule = f"has {len(own_lengths)} sequences", f"have {len(lengths)}"
            elif (differs := own_lengths != lengths).any():
                index = differs.argmax()
                found = f"has length {own_lengths[index]} in sequence {first + index}"
                rule = f"have length {lengths[index]}"
            else:
                continue
            rule = f"{rule}, as `{field_name(first_key)}` has"
            raise ValueError(_checks.message(function, field_name(key), found, rule))
        return cls({key: values for key, (values, _) in flat.items()}, lengths)

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def pad_values(self, function: str, value: PadValue) -> FieldArrays:
        """A scalar of each field's dtype. Fields that a dict leaves out get 0."""
        given: Any = value if isinstance(value, Mapping) else dict.fromkeys(self.values, value)
        for key in given.keys() - self.values.keys():
            found, rule = f"has the field {key!r}", "have only fields of `sequences`"
            raise ValueError(_checks.message(function, "value", found, rule))
        return {
            key: _cast_pad_value(function, key, given.get(key, 0), values.dtype)
            for key, values in self.values.items()
        }


def unwrap_unnamed(arrays: FieldArrays) -> np.ndarray | FieldArrays:
    """The dict if the caller passed a dict, and otherwise its only array."""
    return arrays.get(UNNAMED, arrays)


def field_name(key: Hashable, owner: str = "sequences") -> str:
    return owner if key is UNNAMED else f"{owner}[{key!r}]"


def is_list_like(items: object) -> bool:
    """Whether iterating gives entries in order, and not characters, keys or a `Padded`'s fields."""
    if isinstance(items, str | bytes | Mapping | Set) or iterates_over_fields(items):
        return False
    return isinstance(items, Iterable) and getattr(items, "shape", None) != ()


def iterates_over_fields(items: object) -> bool:
    """True for a `Padded`, which unpacks as `values, mask`."""
    return hasattr(type(items), "_iterates_over_fields")


def type_name(items: object) -> str:
    return "scalar" if getattr(items, "shape", None) == () else type(items).__name__


def concatenate(function: str, key: Hashable, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, but it refuses to turn integers into float64, which would round ids."""
    values = np.concatenate(arrays)
    if values.dtype.kind == "f" and all(array.dtype.kind in "biu" for array in arrays):
        found, rule = "mixes uint64 and signed integers", "have a common integer dtype"
        raise TypeError(_checks.message(function, field_name(key), found, rule, "Cast them."))
    return values


def as_sequence(
    function: str, item: object, name: str, index: int, key: Hashable = UNNAMED
) -> np.ndarray:
    """`item` as numbers `[length, ...]`. Errors call it `name[index]`, or `name[index][key]`."""
    rule = "be an array of numbers"
    try:
        sequence = np.asarray(item)
    except jax.errors.TracerArrayConversionError:
        raise _traced_error(function, name) from None
    except ValueError:
        name, found = field_name(key, f"{name}[{index}]"), "has items that differ in shape"
        raise ValueError(_checks.message(function, name, found, rule)) from None
    if sequence.dtype.kind == "f" and _was_rounded(item, sequence):
        name, found = field_name(key, f"{name}[{index}]"), "mixes uint64 and signed integers"
        fix = "Make it an array of one of them."
        raise TypeError(_checks.message(function, name, found, "have one integer dtype", fix))
    if sequence.ndim and sequence.dtype.kind not in "OSU":
        return sequence
    if isinstance(item, Mapping):
        fix = "For several fields, pass a dict of lists and not a list of dicts."
    elif sequence.dtype.kind in "SU":
        fix = "Tokenize text first, with text.tokenize_ragged."
    elif sequence.dtype.kind != "O" and key is UNNAMED:
        fix = "For one sequence, pass [sequence]."
    else:
        fix = ""
    name = field_name(key, f"{name}[{index}]")
    raise TypeError(_checks.message(function, name, f"is {item!r:.60}", rule, fix))


def _was_rounded(item: object, sequence: np.ndarray) -> bool:
    """Whether NumPy made floats of a list of integers, as it does of `[1, 2**63]`."""
    if not isinstance(item, list | tuple) or not sequence.size:
        return False
    is_large = float(np.abs(sequence).max()) >= 2**53  # Below that, float64 holds every integer.
    return bool(is_large) and all(map(_checks.is_integer, jax.tree.leaves(item)))


def no_fields_error(function: str, name: str) -> ValueError:
    found = "is a dict with no fields"
    return ValueError(_checks.message(function, name, found, "have at least one"))


def _traced_error(function: str, name: str) -> TypeError:
    fix = "The result's shape depends on it, so call this outside jit."
    return TypeError(_checks.message(function, name, "is traced", "be concrete", fix))


def _cast_pad_value(function: str, key: Hashable, value: object, dtype: np.dtype) -> np.ndarray:
    given = np.asarray(value)
    if given.ndim or given.dtype.kind in "OSU":
        rule = "be a number, or a dict with a number for each field"
        raise TypeError(_checks.message(function, "value", f"is {value!r}", rule))
    with np.errstate(invalid="ignore", over="ignore"):
        fill = given.astype(dtype)
    is_integer = dtype.kind in "biu" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.integer))
    became_nan = fill != fill and given == given  # As some 8-bit floats do when they overflow.
    if became_nan or (is_integer and fill.item() != given.item()):
        rule = f"fit in {dtype}, the dtype of `{field_name(key)}`"
        fix = "Cast the sequences, or give each field its own value in a dict."
        raise ValueError(_checks.message(function, "value", f"is {value!r}", rule, fix))
    return fill


def _flatten(
    function: str, key: Hashable, column: Sequences, first: int
) -> tuple[np.ndarray, np.ndarray]:
    """One field's values end to end, `[total length, ...]`, and its lengths, `[sequences]`."""
    name = field_name(key)
    if isinstance(column, Ragged):
        values, splits = checked_ragged(function, name, column)
        return values, np.diff(splits)
    if isinstance(column, jax.core.Tracer):
        raise _traced_error(function, name)
    if not is_list_like(column):
        found = f"is a {type_name(column)}"
        raise TypeError(_checks.message(function, name, found, "be a list of arrays"))
    items = list(np.asarray(column) if isinstance(column, jax.Array) else column)
    rows = [as_sequence(function, item, name, index) for index, item in enumerate(items, first)]
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))

    # An empty list has no dtype or trailing axes of its own: NumPy would call it float64.
    typed = [row for row in rows if len(row)]
    typed = typed or [row for row, item in zip(rows, items, strict=True) if hasattr(item, "dtype")]
    if not typed:
        return np.zeros(0, np.int32), lengths
    try:
        return concatenate(function, key, typed), lengths
    except ValueError:
        mismatch = next(row for row in typed if row.shape[1:] != typed[0].shape[1:])
        index = next(index for index, row in enumerate(rows, first) if row is mismatch)
        found = f"has shape {mismatch.shape}"
        rule = f"differ in the first axis only from an earlier one of shape {typed[0].shape}"
        raise ValueError(_checks.message(function, f"{name}[{index}]", found, rule)) from None


def checked_ragged(function: str, name: str, ragged: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """The values of its rows, and int64 `row_splits` that start at 0."""
    if any(isinstance(array, jax.core.Tracer) for array in (ragged.values, ragged.row_splits)):
        raise _traced_error(function, name)
    values, splits = np.asarray(ragged.values), np.asarray(ragged.row_splits)
    if not values.ndim or splits.ndim != 1 or not splits.size or splits.dtype.kind not in "iu":
        found = f"has values{list(values.shape)} and {splits.dtype} row_splits{list(splits.shape)}"
        rule = "have values[total, ...] and integer row_splits[rows + 1]"
        raise ValueError(_checks.message(function, name, found, rule))
    if splits[0] < 0 or splits[-1] > len(values) or (splits[1:] < splits[:-1]).any():
        rule = f"never decrease, and lie between 0 and {len(values)}, the number of values"
        raise ValueError(_checks.message(function, f"{name}.row_splits", f"is {splits}", rule))
    # `np.take` would copy an array that is not contiguous each time it is called.
    return np.ascontiguousarray(values[splits[0] : splits[-1]]), splits.astype(np.int64) - int(
        splits[0]
    )
