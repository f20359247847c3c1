"""`fuse`: from a Python function to a jaxpr, and from the rewritten jaxpr back to a function."""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

import jax
import numpy as np

from jaxops.fusion import rewrite
from jaxops.fusion.config import FusionConfig
from jaxops.fusion.mutation import Snapshot, key_of
from jaxops.fusion.notes import FUSED

Function = TypeVar("Function", bound=Callable[..., Any])

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.Ref)
_NO_FUNCTION: Any = object()


@overload
def fuse(fn: Function, config: FusionConfig | None = None) -> Function: ...


@overload
def fuse(*, config: FusionConfig | None = None) -> Callable[[Function], Function]: ...


def fuse(fn: Any = _NO_FUNCTION, config: FusionConfig | None = None) -> Any:
    """A function that computes what `fn` does, with jaxops ops where they fit.

    `fn` is traced, rewritten and jitted once for each signature. The arrays among its arguments are
    traced, and every other leaf, such as a flag, a number or a function, is static. Pass the result
    to `explain` to see what was rewritten, and what nearly was.

    >>> @fuse
    ... def layer(x, weight):
    ...     return jax.nn.relu(x @ weight)
    >>> layer(jnp.array([[1.0, 2.0]]), jnp.array([[1.0, -1.0], [1.0, -1.0]]))
    Array([[3., 0.]], dtype=float32)

    Args:
        fn: a pure function, or a callable pytree such as an Equinox or NNX module. Leave it out to
            get a decorator: `@fuse(config=...)`.
        config: what may be rewritten; by default everything.
    """
    if config is None:
        config = FusionConfig()
    if not isinstance(config, FusionConfig):
        raise TypeError(
            f"fuse: `config` is {config!r}, but must be a jaxops.FusionConfig or None, "
            "as in FusionConfig(attention=False)."
        )
    if fn is _NO_FUNCTION:
        return functools.partial(fuse, config=config)
    if not callable(fn):
        fix = "fuse(f)(x), not fuse(f(x))"
        fix = "@fuse(config=...)" if isinstance(fn, FusionConfig) else fix
        raise TypeError(
            f"fuse: `fn` is of type {type(fn).__name__}, but must be a function. Write {fix}."
        )
    call, owner = _with_owner(fn)

    def traced(inputs: _Parted) -> _Parted:
        def pure(*arrays: Any) -> _Parted:
            own, args, kwargs = _Parted(list(arrays), inputs.static).whole()
            snapshot = Snapshot(fn, own, args, kwargs)
            result = call(own, *args, **kwargs)
            snapshot.refuse_lost_updates(result)
            return _Parted.of(result)

        _name_after(pure, fn)
        jaxpr, results = jax.make_jaxpr(pure, return_shape=True)(*inputs.arrays)
        return _Parted(rewrite.run(jaxpr, inputs.arrays, config), results.static)

    _name_after(traced, fn)
    jitted = jax.jit(traced)

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        inputs = _Parted.of((owner, args, kwargs))
        inputs.static.check_hashable({"fn": owner, "args": args, "kwargs": kwargs})
        return jitted(inputs).whole()

    setattr(fused, FUSED, True)
    return fused


def _with_owner(fn: Any) -> tuple[Callable[..., Any], Any]:
    """A module, or the one that a method is bound to, is an argument: its arrays may change."""
    if isinstance(fn, types.MethodType) and not jax.tree_util.all_leaves([fn.__self__]):
        return fn.__func__, fn.__self__
    if not jax.tree_util.all_leaves([fn]):
        return lambda module, /, *args, **kwargs: module(*args, **kwargs), fn
    return lambda _, /, *args, **kwargs: fn(*args, **kwargs), None


def _name_after(function: Any, fn: Any) -> None:
    function.__name__ = function.__qualname__ = getattr(fn, "__name__", type(fn).__name__)


@dataclass(frozen=True)
class _Static:
    """A pytree without its arrays."""

    structure: Any
    key: tuple[Any, ...]
    leaves: tuple[Any, ...] = field(compare=False)

    def check_hashable(self, trees: dict[str, Any]) -> None:
        try:
            hash(self.key)
        except TypeError:
            for name, tree in trees.items():
                for path, leaf in jax.tree.leaves_with_path(tree):
                    if not isinstance(leaf, _ARRAYS) and not _is_hashable(leaf):
                        raise TypeError(
                            f"fuse: {name}{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, "
                            "but must be an array, a pytree or hashable. Make it immutable, or "
                            "bind it with functools.partial before calling fuse."
                        ) from None
            raise


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Parted:
    """Any pytree, as one that `jit` takes and returns."""

    arrays: list[Any]
    static: _Static = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "_Parted":
        leaves, structure = jax.tree.flatten(tree)
        arrays = [leaf for leaf in leaves if _is_array(leaf)]
        others = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        return cls(arrays, _Static(structure, tuple(map(key_of, others)), others))

    def whole(self) -> Any:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if leaf is None else leaf for leaf in self.static.leaves]
        return jax.tree.unflatten(self.static.structure, leaves)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS) and not isinstance(leaf, str | bytes)
