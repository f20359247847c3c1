"""One use of an op, and the functions that compute it under any nest of `vmap`s."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxops.dispatch.op import ArrayType, Kernel, Op, Operands, Results, Signature

T = TypeVar("T")

Labels = tuple[str | None, ...]
# The labels that `Call.labels` makes up. The space keeps them apart from those of any signature.
_ROW, _VMAP = "row ", "vmap "


@dataclass(frozen=True)
class Call:
    """Everything static about one use of an op: the only parameter of its primitive.

    Attributes:
        op: the op.
        options: its static arguments.
        implementation: what the caller asked for, or None for the fastest.
        names: the operands that are present, in the primitive's order.
        mapped: for each enclosing `vmap`, outermost first, the operands that it maps. An operand
            leads with one axis for each `vmap` that maps it, and a result with one for every
            `vmap`.
    """

    op: Op
    options: Any
    implementation: str | None
    names: tuple[str, ...]
    mapped: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(
        cls, op: Op, options: Hashable, implementation: str | None, operands: Mapping[str, T | None]
    ) -> tuple["Call", list[T]]:
        """An unmapped call, and its operands that are not None, in the signature's order."""
        signature = op.signature(options)
        order = list(signature.operands)
        present = {name: operand for name, operand in operands.items() if operand is not None}
        names = tuple(sorted(present, key=lambda name: (order.index(signature.entry(name)), name)))
        return cls(op, options, implementation, names), [present[name] for name in names]

    def __repr__(self) -> str:
        return f"{self.options}({', '.join(self.names)}){''.join(f' vmap{m}' for m in self.mapped)}"

    @property
    def signature(self) -> Signature:
        return self.op.signature(self.options)

    @property
    def weight_positions(self) -> list[int]:
        """The positions of the operands that all rows share, such as a weight or a norm's scale."""
        return [at for at, name in enumerate(self.names) if self.signature.of(name)[0] != "..."]

    @property
    def linear_operand(self) -> str | None:
        """The operand that `op.transpose` replaces, if the op has one."""
        return (self.op.linear_operand or self.names[0]) if self.op.transpose else None

    def named(self, values: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.names, values, strict=True))

    def labels(self, operands: Sequence[ArrayType]) -> tuple[list[Labels], list[Labels]]:
        """A label for each axis of each operand and of each result; None where the size is 1."""
        signature, first = self.signature, self.names[0]

        def vmap_labels(name: str) -> list[str]:
            return [f"{_VMAP}{depth}" for depth, names in enumerate(self.mapped) if name in names]

        row_rank = operands[0].ndim - len(vmap_labels(first)) - len(signature.of(first)) + 1
        rows = [f"{_ROW}{axis}" for axis in range(row_rank)]

        def with_row_axes(labels: list[str]) -> list[str]:
            return rows + labels[1:] if labels[0] == "..." else labels

        of_operands: list[Labels] = []
        for name, operand in self.named(operands).items():
            labels = vmap_labels(name) + with_row_axes(signature.of(name))
            sized = zip(labels, operand.shape, strict=True)
            of_operands.append(tuple(None if size == 1 else label for label, size in sized))

        known = {label for labels in of_operands for label in labels}
        vmaps = [f"{_VMAP}{depth}" for depth in range(len(self.mapped))]
        of_results: list[Labels] = [
            tuple(
                label if label in known else None for label in vmaps + with_row_axes(text.split())
            )
            for text in signature.results
        ]
        return of_operands, of_results

    def vmapped(self, function: Callable[..., Any], *operand_dicts: Operands) -> Any:
        """`function(*operand_dicts)`, written for one unmapped call, under this call's `vmap`s."""
        for names in reversed(self.mapped):
            axes = [{name: 0 if name in names else None for name in d} for d in operand_dicts]
            function = jax.vmap(function, in_axes=tuple(axes))
        return function(*operand_dicts)

    def xla(self, *operands: jax.Array) -> Results:
        return self.vmapped(lambda named: self.op.xla(self.options, **named), self.named(operands))

    @property
    def maps_a_weight(self) -> bool:
        return any(self.names[at] in names for at in self.weight_positions for names in self.mapped)

    def vmaps_as_rows(self, operands: Sequence[jax.Array]) -> Operands:
        """The operands of an unmapped call with the same results, unless this `maps_a_weight`."""
        named, signature = self.named(operands), self.signature
        by_row = [name for name in self.names if signature.of(name)[0] == "..."]
        for name in by_row:
            unmapped = [depth for depth, names in enumerate(self.mapped) if name not in names]
            named[name] = jax.lax.expand_dims(named[name], unmapped)
        # A call takes its rows from the first operand, so that one may not broadcast.
        first, depth = self.names[0], len(self.mapped)
        sizes = jnp.broadcast_shapes(*(named[name].shape[:depth] for name in by_row))
        named[first] = jnp.broadcast_to(named[first], sizes + named[first].shape[depth:])
        return named

    def kernel(
        self, kernel: Kernel, config: Hashable, interpret: bool = False
    ) -> Callable[..., Results]:
        """This call as a function of its operands, computed by one configuration of `kernel`."""
        launch = functools.partial(kernel.run, config=config, interpret=interpret)
        return functools.partial(self._launch, kernel, launch)

    def why_unsupported(
        self, kernel: Kernel, device: jax.Device | None, types: Sequence[ArrayType]
    ) -> str | None:
        args, kwargs = self._launch_arguments(kernel, types)
        return kernel.why_unsupported(device, *args, **kwargs)

    def candidates(
        self, kernel: Kernel, device: jax.Device | None, types: Sequence[ArrayType]
    ) -> Sequence[Hashable]:
        args, kwargs = self._launch_arguments(kernel, types)
        return kernel.candidates(device, *args, **kwargs)

    def _launch(self, kernel: Kernel, launch: Callable[..., Any], *operands: jax.Array) -> Results:
        """Mapped rows become more rows of one launch; mapped weights take a launch each."""
        if not self.maps_a_weight:
            return kernel.adapt(launch, self.options, **self.vmaps_as_rows(operands))

        inner, named = replace(self, mapped=self.mapped[1:]), self.named(operands)
        return jax.lax.map(
            lambda slices: inner._launch(kernel, launch, *(named | slices).values()),
            {name: named[name] for name in self.mapped[0]},
        )

    def _launch_arguments(self, kernel: Kernel, types: Sequence[ArrayType]) -> Any:
        """The `(args, kwargs)` that `kernel` would be launched with, as shapes and dtypes."""

        def describe(value: object) -> object:
            return shape_of(value) if isinstance(value, jax.Array) else value

        def stop(*args: object, **kwargs: object) -> None:
            raise _Launched(jax.tree.map(describe, (args, kwargs)))

        try:
            jax.eval_shape(functools.partial(self._launch, kernel, stop), *map(shape_of, types))
        except _Launched as launched:
            return launched.args[0]
        raise AssertionError(f"the adapter of {self.op.name} launched nothing")


class _Launched(Exception):
    """Stops the trace of an adapter at its launch, since only the launch's arguments are wanted."""


def is_row(label: str | None) -> bool:
    """Whether `Call.labels` gave this label to an axis of independent rows, or to a mapped one."""
    return label is not None and label.startswith((_ROW, _VMAP))


def is_own_row(label: str | None) -> bool:
    """Like `is_row`, but false for a mapped axis."""
    return label is not None and label.startswith(_ROW)


def shape_of(value: ArrayType) -> jax.ShapeDtypeStruct:
    """The shape and dtype of `value`, without its sharding."""
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def describe_types(names: Sequence[str], types: Sequence[ArrayType]) -> str:
    """Such as `x: float32[8,128], where: bool[1,128]`."""
    return ", ".join(
        f"{name}: {value.dtype.name}[{','.join(map(str, value.shape))}]"
        for name, value in zip(names, types, strict=True)
    )
