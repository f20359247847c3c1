"""Making sure that a `DynamicBatcher`'s function returns one result for each item.

The count alone does not show it. A list of two outputs for a batch of two, or a `[features, batch]`
array with as many features as items, has the right count and would give callers each other's data.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops import _checks
from jaxops._types import PyTree
from jaxops.batching.ragged import is_list_like, type_name

_RULE = "return a list or an array with one result per item"
_FIX = "For several outputs, return list(zip(*outputs)). In an array, put the batch axis first."


class ResultsError(Exception):
    """`fn` returned something else. No item is to blame, so the batch is not retried in halves.

    Attributes:
        reported: the error that the callers get.
    """

    def __init__(self, kind: type[Exception], found: str, fix: str = "") -> None:
        self.reported = kind(_checks.message("DynamicBatcher", "fn", found, _RULE, fix))


class ResultsChecker:
    """Calls `fn` and checks what it returns.

    Args:
        sizes: the only batch sizes that `fn` takes, sorted, or none if it takes any.
    """

    def __init__(self, fn: Callable[[list[Any]], Iterable[Any]], sizes: Sequence[int]) -> None:
        self._fn = fn
        self._sizes = sizes
        self._last_size: int | None = None  # Of the last batch whose results were accepted.
        self._is_batch_first = False  # True once `fn` has been seen to put the batch axis first.

    def results(self, items: list[Any]) -> list[Any]:
        """One result for each of `items`. It may call `fn` once more to make sure of that."""
        results, count = _as_list(self._fn(list(items))), len(items)
        if len(results) != count:
            found = f"returned {len(results)} results for {count} items"
            raise ResultsError(ValueError, found, _FIX if _has_axis(results, count) else "")
        if self._last_size not in (None, count):  # The number of results follows the batch's size.
            self._is_batch_first = True
        if count > 1 and not self._is_batch_first and _has_axis(results, count):
            # `fn` may write each batch into the same buffer.
            results = [each.copy() if isinstance(each, np.ndarray) else each for each in results]
            if self._is_transposed(items, results):
                found = f"returned {count} results that each hold a part of all {count} items"
                raise ResultsError(ValueError, found, _FIX)
        elif count > 1:
            self._is_batch_first = True
        self._last_size = count
        return results

    def _is_transposed(self, items: list[Any], results: list[Any]) -> bool:
        """Call `fn` on a batch of another size, or else in another order, and see what follows."""
        other_size = next((size for size in self._sizes or [1] if size != len(items)), None)
        try:
            if other_size is None:
                before = list(map(_as_arrays, results))
                after = list(map(_as_arrays, _as_list(self._fn(items[-1:] + items[:-1]))))
                within = jax.tree.map(lambda each: _rotated(each, len(items)), before)
                if _are_close(after, within):  # If both hold, as for zeros, a later batch decides.
                    return not _are_close(after, before[-1:] + before[:-1])
            else:
                other = _as_list(self._fn(items[:1] * other_size))
                if len(other) == len(results) and _has_axis(other, other_size):
                    return True
        except Exception:  # That says nothing against the results, and must not fail their items.
            pass
        self._is_batch_first = True
        return False


def _as_list(returned: Iterable[Any]) -> list[Any]:
    if isinstance(returned, jax.Array):
        returned = np.asarray(returned)  # One transfer, where indexing would make one per item.
    if not is_list_like(returned):
        raise ResultsError(TypeError, f"returned a {type_name(returned)}")
    return list(returned)


def _has_axis(results: Iterable[object], size: int) -> bool:
    """Whether a result, or an entry of one that is a dict, has an axis of this size."""

    def has_axis(result: object) -> bool:
        if isinstance(result, Mapping):
            return _has_axis(result.values(), size)
        if isinstance(result, list | tuple):
            return len(result) == size
        return size in getattr(result, "shape", ())

    return any(map(has_axis, results))


def _as_arrays(result: object) -> list[np.ndarray]:
    return list(map(np.array, result.values() if isinstance(result, Mapping) else [result]))


def _rotated(x: np.ndarray, size: int) -> np.ndarray:
    """`x` rolled by one along its first axis of this size, if it has one."""
    return np.roll(x, 1, x.shape.index(size)) if size in x.shape else x


def _are_close(first: PyTree, second: PyTree) -> bool:
    """Equal apart from rounding, which may depend on an item's place in the batch."""

    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape != b.shape or a.dtype.kind != "f":
            return np.array_equal(a, b)
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        return np.allclose(a, b, rtol=1e-3, atol=1e-6 * largest, equal_nan=True)

    return jax.tree.all(jax.tree.map(is_close, first, second))
