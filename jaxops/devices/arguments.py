"""Checks that the functions of this package share. Each error names the function and argument."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def count(function: str, name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{function}: `{name}` is {value!r}, but must be an integer.")
    if value < least:
        raise ValueError(f"{function}: `{name}` is {value}, but must be at least {least}.")
    return int(value)


def byte_count(function: str, name: str, value: Any, least: int) -> int:
    """Like `count`, but `8e9` will do."""
    is_whole = isinstance(value, float) and value.is_integer()
    return count(function, name, int(value) if is_whole else value, least)


def flag(function: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{function}: `{name}` is {value!r}, but must be True or False.")
    return bool(value)


def check_callable(function: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(
            f"{function}: `fn` is of type {type(fn).__name__}, but must be a function that maps a "
            "batch to a batch."
        )


def batch_length(function: str, batch: Sequence[Any]) -> int:
    """The length of the leading axis, which all the arrays in the pytrees `batch` must share."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(tuple(batch)):
        name = f"arrays{jax.tree_util.keystr(path)}"
        if not getattr(leaf, "shape", ()) or not hasattr(leaf, "dtype"):
            came = "a scalar" if hasattr(leaf, "dtype") else f"of type {type(leaf).__name__}"
            raise TypeError(
                f"{function}: `{name}` is {came}, but must be an array with a batch axis. Convert "
                "a list with np.asarray, and bind what is not batched with functools.partial."
            )
        if isinstance(leaf, np.ma.MaskedArray) or getattr(leaf.dtype, "kind", "f") in "OSUTMm":
            came = "a masked array" if np.ma.isMaskedArray(leaf) else f"an array of {leaf.dtype}"
            raise TypeError(
                f"{function}: `{name}` is {came}, but must be a plain array of numbers. Pass a "
                "mask as an array of its own, and strings through jaxops.text.from_strings."
            )
        lengths[name] = leaf.shape[0]
    if not lengths:
        raise ValueError(f"{function}: there is no array among the positional arguments.")
    (first, length), *others = lengths.items()
    for name, other in others:
        if other != length:
            raise ValueError(
                f"{function}: `{name}` has {other} rows, but must have {length}, as `{first}` has. "
                "Bind what is not batched, such as parameters, with functools.partial."
            )
    return length


def check_is_a_batch(function: str, results: Any, rows: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(results):
        if np.shape(leaf)[:1] != (rows,):
            raise ValueError(
                f"{function}: `fn` must return one row for each row that it gets, but from {rows} "
                f"rows it made result{jax.tree_util.keystr(path)} of shape {np.shape(leaf)}. "
                "Reduce over the batch afterwards."
            )
