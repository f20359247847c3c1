"""A JSON Schema as a regex, every match of which satisfies it.

`outlines_core` writes the regex. It ignores keywords that it does not know, cuts recursion off,
does not escape names or patterns for JSON, and grows exponentially with nesting. So it gets one
checked object or array at a time, with a placeholder for each literal, pattern, range and child.
"""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any, NoReturn
from urllib.parse import unquote

from jaxops.text.generation import numbers
from jaxops.text.regex import syntax
from jaxops.text.regex.tree import (
    TEXT_END,
    TEXT_START,
    Characters,
    Choice,
    Concat,
    Lookahead,
    Node,
    Repeat,
    with_characters_replaced,
)

_MAX_SCHEMAS, _MAX_DEPTH, _MAX_PROPERTIES = 2000, 24, 100
_MAX_REGEX = 200_000  # Characters, in all. They take some seconds to parse.
_OPEN_DEPTH = 2  # How deeply a value nests that the schema leaves open.
_FIRST_PLACEHOLDER = 0x100000  # A plane of private characters.

_ANNOTATIONS = {
    *("$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated"),
    *("description", "discriminator", "examples", "readOnly", "title", "writeOnly"),
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_KEYWORDS = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "boolean": (),
    "null": (),
}
_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST, _OCTET = r"([a-z\d]+(-[a-z\d]+)*\.)+[a-z]{2,}", r"(25[0-5]|(2[0-4]|1\d|[1-9]?)\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": rf"https?://{_HOST}(/[\w./?=&+~-]*)?",
    "uuid": r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}",
}
_NEEDS_NO_ESCAPE = ~Characters.union([Characters.between(0, 0x1F), Characters.of('"\\')])


def expression_for(schema: object) -> Node:
    """Raises `ValueError` for a schema that is malformed, recursive or not supported."""
    try:
        from outlines_core.json_schema import build_regex_from_schema  # type: ignore[import-untyped]
    except ImportError as error:
        fix = "pip install 'jaxops[json-schema]'"
        raise ImportError(f"constrain needs the json-schema extra: {fix}") from error
    simplifier = _Simplifier(schema, build_regex_from_schema)
    return simplifier.expression(simplifier.simplify(schema, "#", ()))


class _Simplifier:
    def __init__(self, root: object, regex_for: Callable[[str], str]) -> None:
        self._root, self._regex_for = root, regex_for
        self._count = self._regex_length = 0
        self._expressions: list[Node] = []

    def expression(self, simplified: dict[str, Any]) -> Node:
        def fill(characters: Characters) -> Node:
            index = characters.edges[0] - _FIRST_PLACEHOLDER
            return self._expressions[index] if index >= 0 else characters

        regex = self._regex_for(json.dumps(simplified))
        regex = re.sub(f'"([{chr(_FIRST_PLACEHOLDER)}-\U0010ffff])"', r"\1", regex)
        self._regex_length += len(regex)
        if self._regex_length > _MAX_REGEX:
            _refuse("#", "has too many optional properties")
        node = syntax.parse_constraint(regex, max_length=_MAX_REGEX)
        return with_characters_replaced(node, fill)

    def simplify(
        self, schema: Any, path: str, parents: tuple[object, ...], tags: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """A schema with no object or array in it, other than as a placeholder.

        Args:
            path: where `schema` is, for errors.
            tags: the discriminators of the enclosing `oneOf`s, which an object then has to have.
        """
        self._count += 1
        if any(schema is each for each in parents):
            _refuse(path, "is recursive, and no regex matches such a schema")
        if self._count > _MAX_SCHEMAS or len(parents) > _MAX_DEPTH:
            _refuse(path, f"is past the limit of {_MAX_SCHEMAS} schemas, nested {_MAX_DEPTH} deep")
        if schema is True:
            return self._open_value
        if not isinstance(schema, dict):
            _refuse(path, f"is {schema!r:.40}, but must be an object or true")
        at = _Place(self, schema, path, (*parents, schema), tags)
        keywords = {name for name in schema if name not in _ANNOTATIONS and name[:2] != "x-"}

        if alone := next(
            (name for name in ("$ref", "allOf", "anyOf", "oneOf") if name in schema), None
        ):
            at.allow_only(keywords, alone)
            return self._combination(at, alone)
        if "const" in schema or "enum" in schema:
            at.allow_only(keywords, "const" if "const" in schema else "enum", "type")
            values = [schema["const"]] if "const" in schema else at.get("enum", list)
            types = at.types() if "type" in schema else list(_KEYWORDS)
            kept = (value for value in values if not _types_of(value).isdisjoint(types))
            return {"const": self._placeholder(Choice(tuple(map(_literal, kept))))}
        at.allow_only(keywords, "type", *(name for each in _KEYWORDS.values() for name in each))
        if not keywords:
            return self._open_value
        options = [self._of_type(at, each) for each in at.types()]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _combination(self, at: "_Place", keyword: str) -> dict[str, Any]:
        if keyword == "$ref":
            return self.simplify(self._target(at), at.get("$ref", str), at.parents, at.tags)
        tags = at.tags
        if keyword == "oneOf" and "discriminator" in at.schema:
            tags += (str(at.get("discriminator", dict).get("propertyName")),)
        options = at.children(keyword, tags)
        if not options or (keyword == "allOf" and len(options) > 1):
            _refuse(
                at.path, f"has an `{keyword}` of {len(options)} schemas, which is not supported"
            )
        if keyword == "oneOf" and len(options) > 1 and "discriminator" not in at.schema:
            _refuse(at.path, "has a `oneOf` with no `discriminator`; if it may, use `anyOf`")
        return {"anyOf": options}

    def _target(self, at: "_Place") -> object:
        reference, target = at.get("$ref", str), self._root
        if reference != "#" and not reference.startswith("#/"):
            _refuse(at.path, f"refers to {reference!r:.80}; only '#/...' is supported")
        for name in unquote(reference).split("/")[1:]:
            children: Any = target
            if isinstance(target, list):
                children = {str(index): each for index, each in enumerate(target)}
            name = name.replace("~1", "/").replace("~0", "~")
            if not isinstance(children, dict) or name not in children:
                _refuse(at.path, f"refers to {reference!r:.80}, which is not in the schema")
            target = children[name]
        return target

    def _of_type(self, at: "_Place", name: str) -> dict[str, Any]:
        present = [each for each in _KEYWORDS[name] if each in at.schema]
        if name in ("object", "array"):
            return self._sealed(self._object(at) if name == "object" else self._array(at))
        if not present:
            return {"type": name}
        if name != "string":
            return {"const": self._placeholder(_number(at, name))}
        if present[-1] not in ("pattern", "format"):
            return {"type": name, **at.counts("minLength", "maxLength")}
        if len(present) > 1:
            _refuse(at.path, f"has both `{present[0]}` and `{present[-1]}`, which is not supported")
        return {"const": self._placeholder(_string(at))}

    def _object(self, at: "_Place") -> dict[str, Any]:
        properties, required = at.get("properties", dict, {}), at.get("required", list, [])
        required = [*required, *at.tags]
        if len(properties) > _MAX_PROPERTIES:
            _refuse(at.path, f"has more than {_MAX_PROPERTIES} properties, which is the limit")
        for name in required:
            if not isinstance(name, str) or name not in properties:
                _refuse(at.path, f"requires {name!r:.40}, which is not among its `properties`")
        if "properties" not in at.schema and at.schema.get("additionalProperties") is not False:
            return {"type": "object", "additionalProperties": at.child("additionalProperties")}
        names = {name: self._placeholder(_literal(name)) for name in properties}
        members = [
            (
                names[name],
                self._sealed(self.simplify(each, f"{at.path}/properties/{name}", at.parents)),
            )
            for name, each in properties.items()
        ]
        if required:
            return _record(members, [names[name] for name in required])
        # An option for each property that may come first. They end alike, so they share states.
        options = [_record(members[at:], [name]) for at, (name, _) in enumerate(members)]
        return {"anyOf": [_record([], []), *options]}

    def _array(self, at: "_Place") -> dict[str, Any]:
        counts = at.counts("minItems", "maxItems")
        if "prefixItems" not in at.schema:
            return {"type": "array", "items": at.child("items"), **counts}
        items = at.children("prefixItems")
        if not counts.get("minItems", 0) <= len(items) <= counts.get("maxItems", len(items)):
            _refuse(at.path, "has more or fewer `prefixItems` than items, which is not supported")
        return {"type": "array", "prefixItems": items}

    @functools.cached_property
    def _open_value(self) -> dict[str, Any]:
        scalars = [{"type": name} for name in ("string", "number", "boolean", "null")]
        value = self._sealed({"anyOf": scalars})
        for _ in range(_OPEN_DEPTH):
            array, members = {"type": "array", "items": value}, {"additionalProperties": value}
            value = self._sealed({"anyOf": [*scalars, array, {"type": "object", **members}]})
        return value

    def _sealed(self, simplified: dict[str, Any]) -> dict[str, Any]:
        """As one placeholder, whose copies in a regex can then share their states."""
        return {"const": self._placeholder(self.expression(simplified))}

    def _placeholder(self, expression: Node) -> str:
        """A string that stands, together with its quotes, for `expression`."""
        self._expressions.append(expression)
        return chr(_FIRST_PLACEHOLDER + len(self._expressions) - 1)


@dataclasses.dataclass(frozen=True)
class _Place:
    """One schema within the whole, and checked access to its keywords."""

    simplifier: _Simplifier
    schema: dict[str, Any]
    path: str
    parents: tuple[object, ...]
    tags: tuple[str, ...]

    def get(self, keyword: str, kind: type, default: object = None) -> Any:
        value = self.schema.get(keyword, default)
        if type(value) is not kind:
            name = _TYPE_NAMES.get(kind, "integer")
            _refuse(self.path, f"has `{keyword}` {value!r:.40}, which is not of type {name}")
        return value

    def allow_only(self, keywords: set[str], *allowed: str) -> None:
        if others := keywords.difference(allowed):
            beside = f" beside `{allowed[0]}`" if allowed[0] != "type" else ""
            _refuse(self.path, f"has `{min(others)}`{beside}, which is not supported")

    def types(self) -> list[str]:
        """With no `type`, those that its keywords are about."""
        implied = [
            name for name, own in _KEYWORDS.items() if not self.schema.keys().isdisjoint(own)
        ]
        given = self.schema.get("type", [name for name in implied if name != "integer"])
        names = given if isinstance(given, list) else [given]
        if not names or not all(isinstance(each, str) and each in _KEYWORDS for each in names):
            _refuse(self.path, f"has the `type` {given!r:.40}, which is not one of JSON's")
        return names

    def counts(self, least: str, most: str) -> dict[str, int]:
        counts = {name: self.get(name, int) for name in (least, most) if name in self.schema}
        if (
            not 0
            <= counts.get(least, 0)
            <= counts.get(most, syntax.MAX_REPEAT)
            <= syntax.MAX_REPEAT
        ):
            _refuse(self.path, f"must have 0 <= `{least}` <= `{most}` <= {syntax.MAX_REPEAT}")
        return counts

    def child(self, keyword: str) -> dict[str, Any]:
        schema = self.schema.get(keyword, True)
        return self.simplifier.simplify(schema, f"{self.path}/{keyword}", self.parents)

    def children(self, keyword: str, tags: tuple[str, ...] = ()) -> list[dict[str, Any]]:
        return [
            self.simplifier.simplify(each, f"{self.path}/{keyword}/{index}", self.parents, tags)
            for index, each in enumerate(self.get(keyword, list))
        ]


def _record(members: list[tuple[str, dict[str, Any]]], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": dict(members), "required": required}


def _refuse(path: str, problem: str) -> NoReturn:
    raise ValueError(f"{path:.200} {problem}")


def _types_of(value: object) -> set[str]:
    if type(value) in _TYPE_NAMES:
        return {_TYPE_NAMES[type(value)]}
    return {"number", "integer"} if value % 1 == 0 else {"number"}  # type: ignore[operator]


def _literal(value: object) -> Node:
    return syntax.literal(json.dumps(value, ensure_ascii=False, allow_nan=False))


def _string(at: _Place) -> Node:
    """A quoted match of the whole `pattern` or `format`, in characters that need no escape."""
    if "format" in at.schema and at.get("format", str) not in _FORMATS:
        known = ", ".join(_FORMATS)
        _refuse(at.path, f"has the `format` {at.schema['format']!r:.40}; these are known: {known}")
    pattern = _FORMATS[at.schema["format"]] if "format" in at.schema else at.get("pattern", str)
    try:
        node = syntax.parse_constraint(pattern, ascii_classes=True)
    except ValueError as error:
        _refuse(at.path, f"has a `pattern` in which {error}")
    node = _unanchored(_unanchored(node, TEXT_START, 0), TEXT_END, -1)
    content = with_characters_replaced(node, lambda each: each & _NEEDS_NO_ESCAPE)
    return Concat((Characters.of('"'), content, Characters.of('"')))


def _unanchored(node: Node, anchor: Lookahead, end: int) -> Node:
    """Without `anchor` wherever it comes first (`end` is 0) or last (-1)."""
    match node:
        case Concat(parts) if parts:
            edited = list(parts)
            edited[end] = _unanchored(parts[end], anchor, end)
            return Concat(tuple(edited))
        case Choice(options):
            return Choice(tuple(_unanchored(each, anchor, end) for each in options))
        case Repeat(part, max_count=1):
            return dataclasses.replace(node, part=_unanchored(part, anchor, end))
    return Concat(()) if node == anchor else node


def _number(at: _Place, name: str) -> Node:
    lows, highs = [], []
    for keyword in filter(at.schema.__contains__, _BOUNDS):
        bound, is_exclusive = at.schema[keyword], keyword.startswith("exclusive")
        if type(bound) not in (int, float) or not abs(bound) < 1e30:
            _refuse(at.path, f"has `{keyword}` {bound!r:.40}, which is not a number below 1e30")
        if name == "number" and (bound % 1 or (is_exclusive and abs(bound) > 1e8)):
            _refuse(at.path, f"has `{keyword}` {bound}; a number takes only small, whole bounds")
        if keyword.lower().endswith("minimum"):
            lows.append(math.floor(bound) + 1 if is_exclusive else math.ceil(bound))
        else:
            highs.append(math.ceil(bound) - 1 if is_exclusive else math.floor(bound))
    low, high = max(lows, default=None), min(highs, default=None)
    options = [numbers.in_range(low, high, fractions=name == "number")]
    if name == "number":  # An exclusive bound also leaves the fractions up to the next integer.
        least = max(at.schema.get(each, -math.inf) for each in _BOUNDS[::2])
        most = min(at.schema.get(each, math.inf) for each in _BOUNDS[1::2])
        starts = {
            at.schema.get("exclusiveMinimum", math.nan),
            at.schema.get("exclusiveMaximum", math.nan) - 1,
        }
        options += (numbers.between(int(n)) for n in sorted(starts) if least <= n <= most - 1)
    if not any(options):
        _refuse(at.path, f"has no {name} within its bounds")
    return syntax.parse_constraint("|".join(filter(None, options)))
