"""Compiling and running a chat template, and tracing which message each part of its text is for.

The template sees what it would see in `transformers`: the same Jinja options, tags and functions.
"""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.runtime import Context

from jaxops.text.host.chat import limits
from jaxops.text.host.chat.messages import (
    ASSISTANT_ROLES,
    Message,
    Rendering,
    Span,
    TemplateFailure,
)

_MAX_SOURCE = 1 << 20  # Characters. The longest templates in use have about 30,000.
_TRACER = "message tracer"  # A variable that no template can name.


class Template:
    """A compiled chat template."""

    def __init__(self, source: str) -> None:
        if len(source) > _MAX_SOURCE:
            raise TemplateFailure(
                f"it has {len(source):,} characters; the limit is {_MAX_SOURCE:,}"
            )
        self.source, environment = source, _environment()
        try:
            with limits.limited(None, 0):
                tree = environment.parse(source)
                self.names = {node.name for node in tree.find_all(nodes.Name)}
                _add_tracing(tree)
                self._compiled = environment.from_tree(tree)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateFailure(f"line {error.lineno}: {error.message}") from None
        except (
            RecursionError,
            SyntaxError,
            MemoryError,
            ValueError,
        ) as error:  # Python's compiler.
            raise TemplateFailure(f"Python cannot compile it ({error})") from None

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> Rendering:
        tracer, pieces = _Tracer(messages), []
        variables = {**variables, "messages": messages}
        try:
            with limits.limited(variables, len(messages)) as budget:
                for piece in self._compiled.generate({**variables, _TRACER: tracer}):
                    pieces.append(piece)
                    tracer.wrote(len(piece))
                    if tracer.position > budget.largest:
                        budget.charge(tracer.position)
        except jinja2.TemplateError as error:
            raise TemplateFailure(str(error)) from None
        except Exception as error:  # A template can cause any error that a Python expression can.
            raise TemplateFailure(f"{type(error).__name__}: {error}") from None
        return Rendering("".join(pieces), tracer.spans, tracer.rebuilt)


compile_template = functools.lru_cache(maxsize=16)(Template)


class _Tracer:
    """Follows the template's loops, and gives what it writes to the innermost current message."""

    def __init__(self, messages: list[Message]) -> None:
        self.spans: list[list[Span]] = [[] for _ in messages]
        self.rebuilt: list[list[Span]] = []
        self.position = 0
        self._items: list[object] = []  # The current item of each loop that is running.
        self._current: list[Span] | None = None
        # By `id`, each message and its spans. Holding the message keeps its `id` from being reused.
        self._known = {id(pair[0]): pair for pair in zip(messages, self.spans, strict=True)}
        for message in messages:  # Gemma 4 takes a tool's results inside the assistant's message.
            if isinstance(results := message.get("tool_responses"), list):
                self._known |= {id(each): (each, []) for each in results if isinstance(each, dict)}

    def notify(self, event: str, value: object) -> None:
        if event == "enter":
            self._items.append(None)
        elif event == "leave":
            self._items.pop()
        elif event == "item":
            self._items[-1] = value
        elif id(value) in self._known and isinstance(self._items[-1], int):
            self._items[-1] = value  # As in `for i in range(n)`, then `set message = messages[i]`.
        self._current = None
        for item in reversed(self._items):
            if known := self._known.get(id(item)):
                self._current = known[1]
                return
        if event == "item" and isinstance(value, dict) and value.get("role") in ASSISTANT_ROLES:
            self._current = []
            self._known[id(value)] = value, self._current
            self.rebuilt.append(self._current)

    def wrote(self, length: int) -> None:
        start, spans = self.position, self._current
        self.position += length
        if spans is not None and length:
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            spans.append((start, self.position))


@jinja2.pass_context
def _notify(context: Context, value: object, event: str) -> None:
    context[_TRACER].notify(event, value)


def _add_tracing(node: nodes.Node, in_loop: bool = False) -> None:
    """Make each loop tell the tracer when it begins, moves to another item, and ends."""

    def notify(event: str, name: str | None = None) -> nodes.Stmt:
        value = nodes.Const(None) if name is None else nodes.Name(name, "load")
        return nodes.ExprStmt(nodes.Filter(value, "notify", [nodes.Const(event)], [], None, None))

    in_loop = isinstance(node, nodes.For) or (in_loop and isinstance(node, nodes.If))
    for child in node.iter_child_nodes():
        _add_tracing(child, in_loop)
    for field in ("body", "else_"):
        statements: list[nodes.Node] = []
        for each in getattr(node, field, ()):
            if isinstance(each, nodes.For):
                statements += notify("enter"), each, notify("leave")
                continue
            statements.append(each)
            if in_loop and isinstance(each, nodes.Assign) and isinstance(each.target, nodes.Name):
                statements.append(notify("assign", each.target.name))
        if statements:
            setattr(node, field, statements)
    if isinstance(node, nodes.For):
        node.body.insert(0, notify("item", getattr(node.target, "name", None)))


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks what `transformers` should mask. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own `tojson` escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _strftime_now(format: str) -> str:
    return datetime.datetime.now().strftime(format[:1024])


@functools.cache
def _environment() -> limits.LimitedEnvironment:
    environment = limits.LimitedEnvironment(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[jinja2.ext.loopcontrols, _GenerationTag],
    )
    environment.filters["notify"] = _notify
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    return environment
