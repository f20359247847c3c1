"""Jinja's sandbox, with limits on time and memory. A chat template is code from a stranger.

The sandbox keeps a template from Python's internals, but not from looping or from building huge
strings. Here each operation that can build a value first charges a `Budget` for the most that it
could build, and each loop iteration and call checks the clock.
"""

import contextlib
import contextvars
import functools
import re
import time
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5.0  # Of processor time, for one rendering. Real templates take milliseconds.
_SECONDS_PER_MESSAGE = 0.02  # On top. Some templates compare every message with all the others.
MAX_CHARACTERS = 1 << 22  # In one value, plus `_GROWTH` times the size of the template's input.
_GROWTH = 32
_MAX_VALUES = 32  # All values together may be as large as this many of the largest.
_MAX_INTEGER_BITS = 1 << 14

# Filters and methods whose result can be as large as the product of their operands.
_MULTIPLYING = {
    *("batch", "center", "expandtabs", "indent", "join", "ljust", "replace", "rjust", "round"),
    *("slice", "sum", "tojson", "translate", "urlize", "zfill"),
}
# Those that build little, but whose time can be the product of two strings' lengths.
_SEARCHING = {"lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip", "trim"}
# Filters that build nothing. Templates call them on the whole conversation for every message.
_READING = {"count", "d", "default", "first", "last", "length"}
_JINJAS_KEYWORDS = "_block_vars", "_loop_vars"  # It adds them to calls, and takes them off again.
_FORMAT_FIELD = re.compile(r"%(?:\([^%]*\))?([-+#*.\d ]*)|\{[^{}:]*:?([^{}]*\{?)")


class LimitError(jinja2.TemplateError):
    """The template ran too long or built too much."""


class Budget:
    """What one rendering may still spend."""

    def __init__(self, inputs: object, message_count: int) -> None:
        self.largest = MAX_CHARACTERS + _GROWTH * size_of(inputs, limit=1 << 40)
        self.left = _MAX_VALUES * self.largest
        self.seconds = MAX_SECONDS + _SECONDS_PER_MESSAGE * message_count
        self.deadline = time.thread_time() + self.seconds
        self.work = 0  # Since the clock was read, which is slow.
        self._list_sizes: dict[int, tuple[list[Any], int]] = {}

    def charge(self, size: int, shared: int = 0) -> None:
        """Charge for a value of `size`, of which `shared` is held by reference and not copied."""
        self.work += 256 + size - shared
        if self.work > 1 << 14:
            self.work = 0
            if time.thread_time() > self.deadline:
                raise LimitError(f"it was stopped after {self.seconds:.3g} seconds")
        self.left -= size - shared
        if size > self.largest or self.left < 0:
            raise LimitError(f"it was stopped for building over {self.largest:,} characters")

    def add_lists(self, left: list[Any], right: list[Any]) -> list[Any]:
        """Templates build a list an item at a time, so its size is kept and not measured again."""
        known = self._list_sizes.pop(id(left), None)
        size = (known[1] if known else size_of(left, self.largest)) + size_of(right, self.largest)
        self.charge(size, shared=size - len(left) - len(right))
        joined = left + right
        self._list_sizes[id(joined)] = joined, size  # Holding the list keeps its `id` its own.
        return joined


_budget: contextvars.ContextVar[Budget] = contextvars.ContextVar("budget")


@contextlib.contextmanager
def limited(inputs: object, message_count: int) -> Iterator[Budget]:
    """Templates are compiled and rendered only inside this."""
    token = _budget.set(Budget(inputs, message_count))
    try:
        yield _budget.get()
    finally:
        _budget.reset(token)


def size_of(value: object, limit: int) -> int:
    """About the length of `value` as indented text. Counting stops once it passes `limit`."""
    if isinstance(value, str):
        return len(value)
    size, depth, level = 0, 0, [value]
    while level:
        depth, members = depth + 1, []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, int):
                size += item.bit_length() // 3
            elif isinstance(item, Mapping | Sequence | KeysView | ValuesView | ItemsView):
                inside = [*item, *item.values()] if isinstance(item, Mapping) else [*item]
                size += 8 * depth * len(inside)
                members += inside
            if size > limit:
                return size
        level = members
    return size


class _OpaqueNamespace(Namespace):
    """The one value that can grow after it was measured. So its text does not show its contents."""

    def __repr__(self) -> str:
        return "<Namespace>"


def _charge_call(name: str, subject: object, arguments: Sequence[object]) -> None:
    """Charge for the filter, method or operator called `name`."""
    budget = _budget.get()
    size = size_of(subject, budget.largest)
    sizes = [size_of(each, budget.largest) for each in arguments]
    if name in ("format", "format_map", "%") and isinstance(subject, str):
        size += _formatted_size(subject, sum(sizes))
    elif name in _SEARCHING:
        size *= max([1, *sizes])
    elif name in _MULTIPLYING or name == "*":
        numbers = [abs(each) for each in arguments if isinstance(each, int)]
        if name == "replace" and len(arguments) >= 2 and isinstance(subject, str):
            size += subject.count(str(arguments[0])) * max(sizes)
        else:
            size = (size + 1) * max([1, *sizes, *numbers])
    budget.charge(size + sum(sizes))


def _formatted_size(format_string: str, argument_size: int) -> int:
    """The most that the fields of a `%` or `str.format` string can write."""
    size = 0
    for field in _FORMAT_FIELD.finditer(format_string):
        options = field[1] or field[2] or ""
        if options.endswith("{") or (field[1] and "*" in options):
            raise LimitError("a format's width must be a number, not another argument")
        size += 32 + argument_size + sum(map(int, re.findall(r"\d{1,18}", options)))
    return size


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Some filters take Jinja's context first.

    @functools.wraps(function)
    def metered(*arguments: Any, **keywords: Any) -> Any:
        subject, *others = map(_listed, arguments[first:])
        named = sorted(keywords, key=lambda key: key != "old")  # In the order of `replace`.
        _charge_call(name, subject, [*others, *map(keywords.get, named)])
        return _checked(function(*arguments[:first], subject, *others, **keywords))

    return metered


def _checked(result: Any) -> Any:
    """A call's result can be larger than its operands show, as `list` of a string is."""
    if isinstance(result, int):
        _check_bits(result.bit_length())
    elif isinstance(result, list):
        _budget.get().charge(8 * len(result))
    return result


def _check_bits(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise LimitError(f"it was stopped for a number of over {_MAX_INTEGER_BITS} bits")


def _listed(value: Any) -> Any:
    """A generator, such as `map` gives, as a list that can be measured."""
    return _checked(list(value)) if isinstance(value, Iterator) else value


@jinja2.pass_context  # So that Jinja does not call it while compiling.
def _charge_value(context: Context, value: Any) -> Any:
    budget = _budget.get()
    budget.charge(size_of(value, budget.largest))
    return value


@jinja2.pass_context
def _charge_slice(context: Context, value: Any) -> Any:
    _budget.get().charge(len(value))
    return value


class _AddCharges(NodeTransformer):
    """Charges for what a template's own syntax builds or writes, and for each loop iteration."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_charged(each) for each in node.nodes]
        elif isinstance(node, nodes.For) and node.test is None:
            node.body.insert(0, nodes.ExprStmt(_charged(nodes.Const(""))))
        elif isinstance(node, nodes.For) and node.test is not None:
            node.test = _charged(node.test)
        elif (
            isinstance(node, nodes.List | nodes.Dict | nodes.Tuple)
            and getattr(node, "ctx", "load") == "load"
        ):
            return _charged(node)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _charged(node, "charge_slice")
        return node


def _charged(value: nodes.Node, name: str = "charge") -> nodes.Expr:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    """It has no loader, so `include`, `import` and `extends` reach no file."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"], self.filters["wordwrap"]  # One call can take hours.
        self.globals["namespace"] = _OpaqueNamespace
        for name, function in {**self.filters, **filters}.items():
            self.filters[name] = function if name in _READING else _metered_filter(name, function)
        self.filters |= {"charge": _charge_value, "charge_slice": _charge_slice}

    def from_tree(self, tree: nodes.Template) -> jinja2.Template:
        _AddCharges().visit(tree).set_environment(self).set_lineno(1)
        return self.from_string(tree)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Bytes lead to codecs, and some of those take quadratic time.
        return attr not in ("encode", "to_bytes") and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # The sandbox wraps `str.format`. The methods of other values only look things up.
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        subject = subject if isinstance(subject, str) else None
        if subject is not None:
            arguments = tuple(map(_listed, arguments))
        given = [value for key, value in keywords.items() if key not in _JINJAS_KEYWORDS]
        _charge_call(getattr(function, "__name__", ""), subject, [*arguments, *given])
        return _checked(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int | float) and isinstance(right, int | float):
            if isinstance(left, int) and isinstance(right, int) and operator in ("*", "**"):
                bits = left.bit_length()
                _check_bits(bits * right if operator == "**" else bits + right.bit_length())
        elif operator == "+" and isinstance(left, list) and isinstance(right, list):
            return _budget.get().add_lists(left, right)
        elif isinstance(left, int):
            _charge_call(operator, right, [left])
        else:
            _charge_call(operator, left, [right])
        return super().call_binop(context, operator, left, right)
