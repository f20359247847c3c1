"""Detecting Python state that changes during a call of a fused function, or between calls.

The function's Python code runs only while it is traced. So a change during a call would be lost,
and a change to a static argument between calls has to cause a new trace.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.tree_util import KeyPath, PyTreeDef

from jaxops import _checks
from jaxops._types import PyTree

_ADVICE = (
    "A fused function runs once for each signature, on copies, so the update would be lost. Return "
    "the new state instead. For NNX, pass the state from nnx.split, call nnx.merge inside, and "
    "return nnx.state(model) beside the result."
)


@dataclass(frozen=True)
class _ByIdentity:
    """Compares by `id(value)`. It keeps `value` alive, so that the id is not reused."""

    address: int
    value: object = field(compare=False)


def cache_key(leaf: object) -> Hashable:
    """The jit cache's key for a static leaf. It distinguishes 1, 1.0 and True, and 0.0 and -0.0.

    An object that is hashed by identity gets a new key when one of its attributes is reassigned.
    """
    if leaf is None or type(leaf).__hash__ is not object.__hash__:
        return type(leaf), repr(leaf) if isinstance(leaf, float | complex) else leaf
    return leaf, *(
        (name, cache_key(x) if isinstance(x, int | float | str) else _ByIdentity(id(x), x))
        for name, x in _attributes(leaf).items()
    )


class Snapshot:
    """The state that `fn` could change, recorded before it is called."""

    def __init__(
        self, fn: Callable[..., Any], module: PyTree, args: PyTree, kwargs: PyTree
    ) -> None:
        self._fn = fn
        self._arguments = {"fn": module} | {f"args[{i}]": each for i, each in enumerate(args)}
        self._arguments |= {f"kwargs[{name!r}]": each for name, each in kwargs.items()}
        self._contents = {name: _contents(tree) for name, tree in self._arguments.items()}
        self._tracers = _reachable_tracers(fn, self._arguments)

    def check_for_lost_updates(self, result: PyTree) -> None:
        """Raise an error if the call that returned `result` changed something.

        A change is allowed if `result` has the new value under the same key, as in a state dict.
        """
        pairs = jax.tree.leaves_with_path(result)
        for path, leaf in pairs:
            if any(isinstance(x, jax.core.Tracer) for x in _leaves(_attributes(leaf))):
                name = f"result{jax.tree_util.keystr(path)}"
                found = f"is a {type(leaf).__name__} that holds arrays"
                fix = (
                    "Register its class, as with jax.tree_util.register_dataclass, or return the "
                    "arrays in a dict."
                )
                raise TypeError(_checks.message("fuse", name, found, "be a pytree", fix))
        returned = {(path[-1:], id(leaf)) for path, leaf in pairs if path}
        returned_updates = set()
        for name, tree in self._arguments.items():
            (structure, old), (new_structure, new) = self._contents[name], _contents(tree)
            changed = [path for path in old | new if old.get(path) is not new.get(path)]
            lost = [path for path in changed if (path[-1:], id(new.get(path))) not in returned]
            lost = [path for path in lost if not _is_new_cached_property(path, old)]
            if lost or (structure != new_structure and old.keys() == new.keys()):
                where = name + (jax.tree_util.keystr(lost[0]) if lost else "")
                raise ValueError(f"fuse: the function changes {where}. {_ADVICE}")
            returned_updates |= {id(new[path]) for path in changed}
        for name, key in _reachable_tracers(self._fn, self._arguments):
            if (name, key) not in self._tracers and key not in returned_updates:
                raise ValueError(f"fuse: the function stores an array in {name}. {_ADVICE}")


def _is_new_cached_property(path: KeyPath, old: dict[KeyPath, object]) -> bool:
    """Whether this is a `functools.cached_property` that was read for the first time."""
    attribute = getattr(type(old.get(path[:-1])), getattr(path[-1], "name", ""), None)
    return path not in old and isinstance(attribute, functools.cached_property)


def _contents(tree: PyTree) -> tuple[PyTreeDef, dict[KeyPath, object]]:
    """The structure of a pytree, and a dict by path of its leaves and their attributes."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    contents = dict(pairs)
    for path, leaf in pairs:
        for name, value in _attributes(leaf).items():
            contents[*path, jax.tree_util.GetAttrKey(name)] = value
    return structure, contents


def _attributes(leaf: object) -> dict[str, object]:
    if isinstance(leaf, jax.Array | jax.Ref | type) or inspect.ismodule(leaf):
        return {}
    return dict(getattr(leaf, "__dict__", {}))


def _reachable_tracers(fn: object, arguments: dict[str, PyTree]) -> dict[tuple[str, int], object]:
    """The tracers in the arguments, object, globals and closure of `fn`, by `(holder, id)`."""
    held = arguments | {"its object": getattr(fn, "__self__", fn)}
    function = getattr(fn, "__func__", fn)
    if inspect.isfunction(function):
        code, scope = function.__code__, function.__globals__
        held |= {f"`{name}`": scope[name] for name in code.co_names if name in scope}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                held[f"`{name}`"] = cell.cell_contents

    tracers: dict[tuple[str, int], object] = {}
    for name, tree in held.items():
        with contextlib.suppress(Exception):  # A global may have a cycle or unsortable keys.
            leaves = _leaves(tree)
            leaves += _leaves([list(_attributes(leaf).values()) for leaf in leaves])
            tracers |= {(name, id(x)): x for x in leaves if isinstance(x, jax.core.Tracer)}
    return tracers


def _leaves(tree: PyTree) -> list[object]:
    """`jax.tree.leaves`, without the warning that it gives for a leaf that is an iterator."""
    return jax.tree.leaves(tree, is_leaf=lambda x: not jax.tree_util.is_tree_node(type(x)))
