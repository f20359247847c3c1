"""Refusing a function that changes state, since it runs only while it is traced."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import jax

_ADVICE = (
    "A fused function runs once for each signature, on copies, so the update would be lost. Return "
    "the new state instead. For NNX, pass the state from nnx.split, call nnx.merge(graphdef, "
    "state, copy=True) inside, and return nnx.state(model)."
)


@contextlib.contextmanager
def refusing_mutation(fn: Any, owner: Any, args: Any, kwargs: Any) -> Iterator[None]:
    """Raise if the block changes an argument, or leaves an array in something that `fn` holds."""
    arguments = {"fn": owner} | {f"args[{index}]": each for index, each in enumerate(args)}
    arguments |= {f"kwargs[{name!r}]": each for name, each in kwargs.items()}
    before = {name: _contents(tree) for name, tree in arguments.items()}
    tracers_before = _tracers_held(fn, arguments)
    yield

    for name, tree in arguments.items():
        (structure, old), (new_structure, new) = before[name], _contents(tree)
        changed = [path for path, leaf in old.items() if new.get(path) is not leaf]
        if changed or structure != new_structure:
            where = name + (jax.tree_util.keystr(changed[0]) if changed else "")
            raise ValueError(f"fuse: the function changes {where}. {_ADVICE}")
    for key, (name, _) in _tracers_held(fn, arguments).items():
        if key not in tracers_before:
            raise ValueError(f"fuse: the function stores an array in {name}. {_ADVICE}")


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


def _tracers_held(fn: Any, arguments: dict[str, Any]) -> dict[int, tuple[str, Any]]:
    """Each tracer within reach of `fn`, by its id, with the name of what holds it."""
    held = arguments | {"its object": getattr(fn, "__self__", fn)}
    function = getattr(fn, "__func__", fn)
    if inspect.isfunction(function):
        code, scope = function.__code__, function.__globals__
        held |= {f"`{name}`": scope[name] for name in code.co_names if name in scope}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                held[f"`{name}`"] = cell.cell_contents

    tracers: dict[int, tuple[str, Any]] = {}
    for name, tree in held.items():
        with contextlib.suppress(TypeError, ValueError):  # A dict whose keys cannot be sorted.
            leaves = jax.tree.leaves(tree)
            leaves += jax.tree.leaves([list(_attributes(leaf).values()) for leaf in leaves])
            tracers |= {id(x): (name, x) for x in leaves if isinstance(x, jax.core.Tracer)}
    return tracers
