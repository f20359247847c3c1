"""State that changes, within a call or between calls. A function runs only while it is traced."""

import contextlib
import functools
import inspect
from dataclasses import dataclass, field
from typing import Any

import jax

_ADVICE = (
    "A fused function runs once for each signature, on copies, so the update would be lost. Return "
    "the new state instead. For NNX, pass the state from nnx.split, call nnx.merge inside, and "
    "return nnx.state(model) beside the result."
)


@dataclass(frozen=True)
class _Identity:
    """Holds on to `value`, so that nothing else can take its address."""

    address: int
    value: Any = field(compare=False)


def key_of(leaf: Any) -> Any:
    """What a static leaf is cached by. It tells 1 from 1.0 and True, and 0.0 from -0.0.

    An object that is hashed by its address has a new key once an attribute is set to a new value.
    """
    if leaf is None or type(leaf).__hash__ is not object.__hash__:
        return type(leaf), repr(leaf) if isinstance(leaf, float | complex) else leaf
    return leaf, *(
        (name, key_of(x) if isinstance(x, int | float | str) else _Identity(id(x), x))
        for name, x in _attributes(leaf).items()
    )


class Snapshot:
    """What a call of `fn` could change, as it is before the call."""

    def __init__(self, fn: Any, owner: Any, args: Any, kwargs: Any) -> None:
        self._fn = fn
        self._arguments = {"fn": owner} | {f"args[{i}]": each for i, each in enumerate(args)}
        self._arguments |= {f"kwargs[{name!r}]": each for name, each in kwargs.items()}
        self._contents = {name: _contents(tree) for name, tree in self._arguments.items()}
        self._tracers = _tracers_held(fn, self._arguments)

    def refuse_lost_updates(self, result: Any) -> None:
        """An update is not lost if `result` has the new value under the same key, as state does."""
        pairs = jax.tree.leaves_with_path(result)
        for path, leaf in pairs:
            if any(isinstance(x, jax.core.Tracer) for x in _leaves(_attributes(leaf))):
                raise TypeError(
                    f"fuse: result{jax.tree_util.keystr(path)} is a {type(leaf).__name__} that "
                    "holds arrays, but is not a pytree. Register its class, as with "
                    "jax.tree_util.register_dataclass, or return the arrays in a dict."
                )
        returned = {(path[-1:], id(leaf)) for path, leaf in pairs if path}
        handed_back = set()
        for name, tree in self._arguments.items():
            (structure, old), (new_structure, new) = self._contents[name], _contents(tree)
            changed = [path for path in old | new if old.get(path) is not new.get(path)]
            lost = [path for path in changed if (path[-1:], id(new.get(path))) not in returned]
            lost = [path for path in lost if not _is_a_cache(path, old)]
            if lost or (structure != new_structure and old.keys() == new.keys()):
                where = name + (jax.tree_util.keystr(lost[0]) if lost else "")
                raise ValueError(f"fuse: the function changes {where}. {_ADVICE}")
            handed_back |= {id(new[path]) for path in changed}
        for name, key in _tracers_held(self._fn, self._arguments):
            if (name, key) not in self._tracers and key not in handed_back:
                raise ValueError(f"fuse: the function stores an array in {name}. {_ADVICE}")


def _is_a_cache(path: Any, old: dict[Any, Any]) -> bool:
    """Whether this is a `functools.cached_property` that was read for the first time."""
    attribute = getattr(type(old.get(path[:-1])), getattr(path[-1], "name", ""), None)
    return path not in old and isinstance(attribute, functools.cached_property)


def _contents(tree: Any) -> tuple[Any, dict[Any, Any]]:
    """The structure of a pytree; and by path its leaves, and the attributes of those."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    contents = dict(pairs)
    for path, leaf in pairs:
        for name, value in _attributes(leaf).items():
            contents[*path, jax.tree_util.GetAttrKey(name)] = value
    return structure, contents


def _attributes(leaf: Any) -> dict[str, Any]:
    if isinstance(leaf, jax.Array | jax.Ref | type) or inspect.ismodule(leaf):
        return {}
    return dict(getattr(leaf, "__dict__", {}))


def _tracers_held(fn: Any, arguments: dict[str, Any]) -> dict[tuple[str, int], Any]:
    """Each tracer within reach of `fn`, by the name of what holds it and its id."""
    held = arguments | {"its object": getattr(fn, "__self__", fn)}
    function = getattr(fn, "__func__", fn)
    if inspect.isfunction(function):
        code, scope = function.__code__, function.__globals__
        held |= {f"`{name}`": scope[name] for name in code.co_names if name in scope}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                held[f"`{name}`"] = cell.cell_contents

    tracers: dict[tuple[str, int], Any] = {}
    for name, tree in held.items():
        with contextlib.suppress(Exception):  # Any global may turn up: unsortable keys, a cycle.
            leaves = _leaves(tree)
            leaves += _leaves([list(_attributes(leaf).values()) for leaf in leaves])
            tracers |= {(name, id(x)): x for x in leaves if isinstance(x, jax.core.Tracer)}
    return tracers


def _leaves(tree: Any) -> list[Any]:
    """Without `is_leaf`, JAX warns of each iterator."""
    return jax.tree.leaves(tree, is_leaf=lambda x: not jax.tree_util.is_tree_node(type(x)))
