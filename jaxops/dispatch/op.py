"""What an op tells the dispatcher about itself.

Throughout, `options` is the op's own frozen dataclass of static arguments, `operands` maps names
to the arrays that are present, and results are a tuple of arrays. An op never sees `vmap`.
"""

import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

Operands = dict[str, jax.Array]
Results = tuple[jax.Array, ...]
# A shape and a dtype: a `jax.ShapeDtypeStruct`, or JAX's abstract value, which has a sharding too.
ArrayType = Any


@dataclass(frozen=True)
class Signature:
    """Labels for the axes of an op, as in einsum. Batching and sharding both follow from them.

    `...` stands for the leading axes, which the op treats as independent rows. The operands that
    have them are of one rank, with size 1 where they broadcast.

    Attributes:
        operands: the labels of each operand, such as `{"x": "... k", "weight": "k n"}`. The first
            is the op's input, which every call has.
        results: the labels of each result, such as `("... n",)`.
        reduced: the labels of the axes that a kernel must see whole.
        variadic: the operands of which a call may have any number. It names them by number, as
            `captured0` and `captured1` for the entry `captured`.
    """

    operands: Mapping[str, str]
    results: tuple[str, ...]
    reduced: tuple[str, ...]
    variadic: tuple[str, ...] = ()

    def entry(self, name: str) -> str:
        """The key in `operands` that describes the operand `name`."""
        if name in self.operands:
            return name
        if (unnumbered := name.rstrip(string.digits)) in self.variadic:
            return unnumbered
        raise TypeError(f"`{name}` is not among the op's operands, {list(self.operands)}.")

    def of(self, name: str) -> list[str]:
        """The labels of the operand `name`."""
        return self.operands[self.entry(name)].split()


@dataclass(frozen=True, eq=False)
class Kernel:
    """An implementation of an op other than XLA's, such as a Pallas kernel or a library call.

    Attributes:
        name: the `implementation` that asks for it.
        platform: where it runs, as JAX names platforms when lowering: "cuda", "cpu".
        version: part of the autotuning cache's key.
        adapt: `(launch, options, **operands) -> results`. Calls `launch` once, with the operands in
            the kernel's own terms. The three functions below receive the arguments of that call.
        why_unsupported: `(device, *arguments) -> reason or None`, from shapes and dtypes alone.
            `device` is None for the interpreter, and when lowering for a platform that is absent.
        candidates: `(device, *arguments) -> configurations`, best guess first, each with a stable
            `repr`.
        run: `(*arguments, config, interpret) -> what adapt expects of launch`.
        library_version: `() -> version` of the library that it calls, if any. It is part of the
            cache's key too.
        trusted: whether the default may take it where nothing can be timed. That suits a vendor's
            library, which is known to be right and fast.
    """

    name: str
    platform: str
    version: int
    adapt: Callable[..., Results]
    why_unsupported: Callable[..., str | None]
    candidates: Callable[..., Sequence[Any]]
    run: Callable[..., Any]
    library_version: Callable[[], int | None] = lambda: None
    trusted: bool = False

    @property
    def versions(self) -> tuple[int, int | None]:
        return self.version, self.library_version()


@dataclass(frozen=True, eq=False)
class Op:
    """One computation, its derivative, and the ways to run it.

    Attributes:
        name: names the primitive, and the op in `explain` and in errors.
        signature: `(options) -> Signature`.
        xla: `(options, **operands) -> results`, in plain JAX. It defines the results' types, and it
            is what a kernel must agree with.
        jvp: `(call, operands, tangents) -> (results, their tangents)`, where `tangents` holds only
            those that are not zero. It may bind other ops. None differentiates `xla`.
        transpose: for an op with one result that is linear in one operand, returns the op that is
            its transpose. That one takes the same options and operands, with the result's cotangent
            in place of the linear operand. With neither this nor `transpose_rule`, `xla` is
            transposed.
        linear_operand: the name of that operand. By default it is the first in the signature.
        transpose_rule: for an op that is linear in several operands, JAX's own kind of rule:
            `(cotangents, *operands, call) -> a cotangent or None for each operand`.
        kernels: its other implementations.
        sample: `(options, random key, operands) -> operands` for autotuning. Floats and booleans
            arrive as noise. Integers arrive as `jax.ShapeDtypeStruct`s, which it must replace: only
            the op knows which values they can take.
        compared: `(results) -> what autotuning compares`, if not the results themselves.
        tolerance: `(options) -> relative error` that autotuning allows, where that is more than the
            operands' dtypes suggest.
        lower_xla: a lowering rule, `(ctx, *operands, call)`, to use in place of lowering `xla`. It
            can suit the computation to the platform and the shards, and need not be differentiable.
        maps_as_rows: whether a `vmap` that maps no weight adds an axis of rows, so that the
            weights' gradients are summed inside the op. Its operands' rows must not broadcast.
    """

    name: str
    signature: Callable[[Any], Signature]
    xla: Callable[..., Results]
    jvp: Callable[..., tuple[Results, Results]] | None = None
    transpose: "Callable[[], Op] | None" = None
    linear_operand: str | None = None
    transpose_rule: Callable[..., Sequence[Any]] | None = None
    kernels: tuple[Kernel, ...] = ()
    sample: Callable[[Any, jax.Array, Operands], Operands] = lambda options, key, operands: operands
    compared: Callable[[Results], Results] = lambda results: results
    tolerance: Callable[[Any], float] = lambda options: 0.0
    lower_xla: Callable[..., Sequence[Any]] | None = None
    maps_as_rows: bool = False

    def kernel_for(self, implementation: str | None) -> Kernel | None:
        """The kernel that `implementation` names, if this op has it."""
        name = "pallas" if implementation == "interpret" else implementation
        return next((kernel for kernel in self.kernels if kernel.name == name), None)
