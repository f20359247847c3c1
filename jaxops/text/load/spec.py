"""Reading a tokenizer's JSON, with errors that give the path of the field at fault."""

import contextlib
import dataclasses
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from jaxops.text.load.reading import Json, one_line

T = TypeVar("T")

_MAX_LISTED = 1024  # Members of a `Sequence` at any depth, nulls and other sequences included.
_REQUIRED: Any = object()
_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


class SpecError(ValueError):
    """A field that is malformed or not supported."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """A JSON value, and the path to it, such as `normalizer.normalizers[1].pattern`."""

    value: Json
    path: str = ""

    def refuse(self, reason: str) -> NoReturn:
        """Raise a `SpecError` that names this field."""
        raise SpecError(one_line(f"{self.path or 'the top level'}: {reason}"))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn any `ValueError` raised in this block into a `SpecError` that names this field."""
        try:
            yield
        except SpecError:
            raise
        except ValueError as error:
            self.refuse(str(error))

    def expect(self, kind: type[T]) -> T:
        """The value, which must be of this kind."""
        if type(self.value) is not kind and (kind, type(self.value)) != (float, int):
            found = "nothing" if self.value is None else reprlib.repr(self.value)
            self.refuse(f"expected {_KINDS[kind]}, found {found}")
        return self.value

    def __getitem__(self, key: str) -> "Spec":
        return Spec(self.expect(dict).get(key), f"{self.path}.{key}" if self.path else key)

    def __iter__(self) -> Iterator["Spec"]:
        return (Spec(item, f"{self.path}[{i}]") for i, item in enumerate(self.expect(list)))

    def get(self, key: str, kind: type[T], default: Json = _REQUIRED) -> T:
        """A field of this kind, or `default` where it is absent or null."""
        field = self[key]
        return default if field.value is None and default is not _REQUIRED else field.expect(kind)

    def count(self, key: str, limit: int, default: int = _REQUIRED) -> int:
        """A field that is an integer from 0 to `limit`."""
        number = self.get(key, int, default)
        if not 0 <= number <= limit:
            self[key].refuse(f"expected an integer from 0 to {limit}, found {number}")
        return number

    def character(self, key: str) -> str:
        """A field that is one character."""
        text = self.get(key, str)
        if len(text) != 1:
            self[key].refuse(f"expected one character, found {reprlib.repr(text)}")
        return text

    def choice(self, key: str, options: Mapping[str, T], default: str = _REQUIRED) -> T:
        """`options[name]`, for a field whose value is that name."""
        name = self.get(key, str, default)
        if name not in options:
            supported = ", ".join(sorted(options))
            self[key].refuse(f"{reprlib.repr(name)} is not supported; jaxops has {supported}")
        return options[name]

    def components(self, members: str, limit: int = 32) -> list["Spec"]:
        """This component as a flat list: a `Sequence` gives its `members`, and null gives none."""
        pending, flat, listed = [self], [], 0
        while pending:
            spec = pending.pop()
            if spec.value is not None and spec["type"].value == "Sequence":
                listed += len(spec[members].expect(list))
                if listed > _MAX_LISTED:
                    self.refuse(f"has over {_MAX_LISTED} components; the limit is {limit}")
                pending.extend(reversed(list(spec[members])))
            elif spec.value is not None:
                flat.append(spec)
        if len(flat) > limit:
            self.refuse(f"has {len(flat)} components; the limit is {limit}")
        return flat

    def load(self, loaders: Mapping[str, Callable[..., T]], *context: object) -> T:
        """Call the loader for this component's `type`."""
        with self.blamed():
            return self.choice("type", loaders)(self, *context)
