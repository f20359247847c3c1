"""`fuse`: tracing a Python function, and wrapping the rewritten jaxpr as a function."""

import functools
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

import jax
import numpy as np

from jaxops import _checks
from jaxops._types import PyTree
from jaxops.fusion.config import FusionConfig
from jaxops.fusion.mutation import Snapshot, cache_key
from jaxops.fusion.notes import FUSED_ATTRIBUTE
from jaxops.fusion.rewrite import evaluate_fused

Function = TypeVar("Function", bound=Callable[..., Any])

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, jax.Ref)
_NO_FUNCTION: Any = object()


@overload
def fuse(fn: Function, config: FusionConfig | None = None) -> Function: ...


@overload
def fuse(*, config: FusionConfig | None = None) -> Callable[[Function], Function]: ...


def fuse(fn: Any = _NO_FUNCTION, config: FusionConfig | None = None) -> Any:
    """Rewrite `fn` to use jaxops ops for its attention, norms, matmuls, softmaxes and loss.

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
        rule, fix = (
            "be a jaxops.FusionConfig or None",
            "An example is FusionConfig(attention=False).",
        )
        raise TypeError(_checks.message("fuse", "config", f"is {config!r}", rule, fix))
    if fn is _NO_FUNCTION:
        return functools.partial(fuse, config=config)
    fix = "@fuse(config=...)" if isinstance(fn, FusionConfig) else "fuse(f)(x), not fuse(f(x))"
    _checks.function("fuse", "fn", fn, f"Write {fix}.")
    call, module = _split_module(fn)

    def traced(inputs: _Partitioned) -> _Partitioned:
        def pure(*arrays: jax.Array) -> _Partitioned:
            traced_module, args, kwargs = _Partitioned(list(arrays), inputs.static).combine()
            snapshot = Snapshot(fn, traced_module, args, kwargs)
            result = call(traced_module, *args, **kwargs)
            snapshot.check_for_lost_updates(result)
            return _Partitioned.of(result)

        _copy_name(pure, fn)
        jaxpr, results = jax.make_jaxpr(pure, return_shape=True)(*inputs.arrays)
        return _Partitioned(evaluate_fused(jaxpr, inputs.arrays, config), results.static)

    _copy_name(traced, fn)
    jitted = jax.jit(traced)

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        inputs = _Partitioned.of((module, args, kwargs))
        inputs.static.check_hashable({"fn": module, "args": args, "kwargs": kwargs})
        return jitted(inputs).combine()

    setattr(fused, FUSED_ATTRIBUTE, True)
    return fused


def _split_module(fn: Callable[..., Any]) -> tuple[Callable[..., Any], PyTree]:
    """`(call, module)` such that `fn(...)` is `call(module, ...)`. A plain function has None.

    A callable pytree, or the pytree that a method is bound to, has to be an argument of the jitted
    function, because its arrays may change between calls.
    """
    if isinstance(fn, types.MethodType) and not jax.tree_util.all_leaves([fn.__self__]):
        return fn.__func__, fn.__self__
    if not jax.tree_util.all_leaves([fn]):
        return lambda module, /, *args, **kwargs: module(*args, **kwargs), fn
    return lambda _, /, *args, **kwargs: fn(*args, **kwargs), None


def _copy_name(wrapper: Callable[..., Any], fn: Callable[..., Any]) -> None:
    """So that errors and profiles show the name of the user's function."""
    wrapper.__name__ = wrapper.__qualname__ = getattr(fn, "__name__", type(fn).__name__)


@dataclass(frozen=True)
class _Static:
    """A pytree without its arrays. `leaves` has None in their place, and is compared by `key`."""

    structure: jax.tree_util.PyTreeDef
    key: tuple[Hashable, ...]
    leaves: tuple[object, ...] = field(compare=False)

    def check_hashable(self, trees: dict[str, PyTree]) -> None:
        """If a leaf is not hashable, raise an error that says where it is in `trees`."""
        try:
            hash(self.key)
        except TypeError:
            rule = "be an array, a pytree or hashable"
            fix = "Make it immutable, or bind it with functools.partial before calling fuse."
            for name, tree in trees.items():
                for path, leaf in jax.tree.leaves_with_path(tree):
                    if not isinstance(leaf, _ARRAY_TYPES) and not _is_hashable(leaf):
                        where = name + jax.tree_util.keystr(path)
                        found = f"is a {type(leaf).__name__}"
                        raise TypeError(_checks.message("fuse", where, found, rule, fix)) from None
            raise


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Partitioned:
    """A pytree split into its arrays and its other leaves, which `jit` then treats as static."""

    arrays: list[jax.Array]
    static: _Static = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> "_Partitioned":
        leaves, structure = jax.tree.flatten(tree)
        arrays = [leaf for leaf in leaves if _is_array(leaf)]
        others = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        return cls(arrays, _Static(structure, tuple(map(cache_key, others)), others))

    def combine(self) -> PyTree:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if leaf is None else leaf for leaf in self.static.leaves]
        return jax.tree.unflatten(self.static.structure, leaves)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, _ARRAY_TYPES) and not isinstance(leaf, str | bytes)
