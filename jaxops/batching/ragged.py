"""Sequences of different lengths, stored end to end."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """Row `i` is `values[row_splits[i] : row_splits[i + 1]]`. A pytree.

    >>> rows = Ragged(np.array([7, 8, 9]), np.array([0, 1, 1, 3]))
    >>> rows.tolist(), rows.lengths
    ([[7], [], [8, 9]], array([1, 0, 2]))
    """

    values: Any
    row_splits: Any

    @property
    def lengths(self) -> Any:
        return self.row_splits[1:] - self.row_splits[:-1]

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= (row := operator.index(index)) < len(self):
            raise IndexError(f"there is no row {row} in a Ragged of {len(self)}")
        row %= len(self)
        return self.values[self.row_splits[row] : self.row_splits[row + 1]]

    def __iter__(self) -> Iterator[Any]:
        splits = np.asarray(self.row_splits).tolist()
        return (self.values[start:stop] for start, stop in itertools.pairwise(splits))

    def tolist(self) -> list[list[Any]]:
        return [row.tolist() for row in self]


def run_indices(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each run, end to end."""
    indices = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    indices += np.arange(len(indices))
    return indices


Sequences = Ragged | Iterable[Any] | Mapping[str, Ragged | Iterable[Any]]

# The key of the only field, where the caller gave no dict.
UNNAMED: Any = object()


@dataclasses.dataclass(frozen=True)
class Fields:
    """Sequences end to end: each of `values` is `[lengths.sum(), ...]`."""

    values: dict[Any, np.ndarray]
    lengths: np.ndarray

    @classmethod
    def read(cls, sequences: Sequences, first: int = 0) -> "Fields":
        """Errors number the sequences from `first`."""
        columns = sequences if isinstance(sequences, Mapping) else {UNNAMED: sequences}
        if not columns:
            raise ValueError("sequences is a dict with no fields")
        flat = {key: _flatten(column, key, first) for key, column in columns.items()}
        leader, (_, lengths) = next(iter(flat.items()))
        for key, (_, others) in flat.items():
            rule = f"{_name(leader)} and {_name(key)} must line up, but"
            if len(others) != len(lengths):
                raise ValueError(f"{rule} they have {len(lengths)} and {len(others)} sequences")
            for index in np.flatnonzero(others != lengths)[:1]:
                raise ValueError(
                    f"{rule} sequence {first + index} has lengths {lengths[index]} and "
                    f"{others[index]}"
                )
        return cls({key: values for key, (values, _) in flat.items()}, lengths)

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def fills(self, value: Any) -> dict[Any, np.ndarray]:
        """Each field's padding, from one value for all or a dict in which the default is 0."""
        given = value if isinstance(value, Mapping) else dict.fromkeys(self.values, value)
        for key in given.keys() - self.values.keys():
            raise ValueError(f"value has the field {key!r}, but sequences does not")
        return {
            key: _fill(given.get(key, 0), values.dtype, _name(key))
            for key, values in self.values.items()
        }


def as_given(arrays: dict[Any, np.ndarray]) -> Any:
    """A dict if the caller gave one, or else the only array."""
    return arrays.get(UNNAMED, arrays)


def is_a_series(items: Any) -> bool:
    """Whether iterating gives entries in order, and not characters, keys or a `Padded`'s fields."""
    if isinstance(items, str | bytes | Mapping | Set) or iterates_over_fields(items):
        return False
    return isinstance(items, Iterable) and getattr(items, "shape", None) != ()


def iterates_over_fields(items: Any) -> bool:
    """True for a `Padded`, which unpacks as `values, mask`."""
    return hasattr(type(items), "_iterates_over_fields")


def kind_of(items: Any) -> str:
    return "scalar" if getattr(items, "shape", None) == () else type(items).__name__


def concatenated(arrays: list[np.ndarray], key: Any) -> np.ndarray:
    """NumPy joins uint64 and signed integers as float64, which would round ids."""
    values = np.concatenate(arrays)
    if values.dtype.kind == "f" and all(array.dtype.kind in "biu" for array in arrays):
        raise TypeError(f"{_name(key)} mixes uint64 and signed integers; cast them to one dtype")
    return values


def _name(key: Any) -> str:
    return "sequences" if key is UNNAMED else f"sequences[{key!r}]"


def _traced(name: str) -> TypeError:
    return TypeError(f"{name} is traced, but batching chooses shapes: call it outside jit")


def _fill(value: Any, dtype: np.dtype, name: str) -> np.ndarray:
    given = np.asarray(value)
    if given.ndim or given.dtype.kind in "OSU":
        raise TypeError(f"value must be a number, or a dict of one a field, but it is {value!r}")
    with np.errstate(invalid="ignore", over="ignore"):
        fill = given.astype(dtype)
    is_integer = dtype.kind in "biu" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.integer))
    became_nan = fill != fill and given == given  # As some 8-bit floats do when they overflow.
    if became_nan or (is_integer and fill.item() != given.item()):
        raise ValueError(
            f"value={value!r} does not fit {name}, whose dtype is {dtype}. Cast the sequences, or "
            "give each field its own value in a dict."
        )
    return fill


def _flatten(column: Any, key: Any, first: int) -> tuple[np.ndarray, np.ndarray]:
    """One field's values end to end, and the length of each sequence."""
    name = _name(key)
    arrays = (column.values, column.row_splits) if isinstance(column, Ragged) else (column,)
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        raise _traced(name)
    if isinstance(column, Ragged):
        return _flatten_ragged(column, name)
    if not is_a_series(column):
        raise TypeError(f"{name} must be a list of arrays, but it is a {kind_of(column)}")
    items = list(np.asarray(column) if isinstance(column, jax.Array) else column)
    rows = [as_row(item, name, index) for index, item in enumerate(items, first)]
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))

    # An empty list has no dtype or trailing axes of its own: NumPy would call it float64.
    filled = [row for row in rows if len(row)]
    filled = filled or [
        row for row, item in zip(rows, items, strict=True) if hasattr(item, "dtype")
    ]
    if not filled:
        return np.zeros(0, np.int32), lengths
    try:
        return concatenated(filled, key), lengths
    except ValueError:
        shape = filled[0].shape[1:]
        odd = next(row for row in filled if row.shape[1:] != shape)
        index = next(index for index, row in enumerate(rows, first) if row is odd)
        raise ValueError(
            f"{name} may differ in the first axis only, but sequence {index} has shape "
            f"{odd.shape} and an earlier one {filled[0].shape}"
        ) from None


def as_row(item: Any, name: str, index: int, field: Any = UNNAMED) -> np.ndarray:
    """The sequence `name[index]`, or `name[index][field]`, as an array of numbers."""

    def place() -> str:
        return f"{name}[{index}]" + ("" if field is UNNAMED else f"[{field!r}]")

    try:
        row = np.asarray(item)
    except jax.errors.TracerArrayConversionError:
        raise _traced(name) from None
    except ValueError:
        raise ValueError(f"{place()} is not an array: its items differ in shape") from None
    if row.ndim and row.dtype.kind not in "OSU":
        return row
    if isinstance(item, Mapping):
        advice = " Fields go outside: pass a dict of lists."
    elif row.dtype.kind in "SU":
        advice = " Tokenize text first, with text.tokenize_ragged."
    elif row.dtype.kind != "O" and field is UNNAMED:
        advice = " For one sequence, pass [sequence]."
    else:
        advice = ""
    raise TypeError(f"{place()} must be an array of numbers, but it is {item!r:.60}.{advice}")


def _flatten_ragged(ragged: Ragged, name: str) -> tuple[np.ndarray, np.ndarray]:
    values, splits = np.asarray(ragged.values), np.asarray(ragged.row_splits)
    if not values.ndim or splits.ndim != 1 or not splits.size or splits.dtype.kind not in "iu":
        raise ValueError(
            f"{name} needs values[total, ...] and integer row_splits[rows + 1], but it has "
            f"values{list(values.shape)} and {splits.dtype} row_splits{list(splits.shape)}"
        )
    lengths = np.diff(splits.astype(np.int64))
    if splits[0] < 0 or splits[-1] > len(values) or lengths.min(initial=0) < 0:
        raise ValueError(
            f"the row_splits of {name} must never fall, and lie between 0 and its {len(values)} "
            f"values, but they are {splits}"
        )
    # `take` would copy values that are not contiguous each time it is called.
    return np.ascontiguousarray(values[splits[0] : splits[-1]]), lengths
