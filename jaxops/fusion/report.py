"""What a rewrite leaves behind for `explain`. It holds no arrays, so it keeps none alive."""

import collections
import functools
import itertools
import math
import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxops import _jax_compat
from jaxops.fusion.graph.constants import uniform
from jaxops.fusion.graph.dataflow import Graph, Node, Value
from jaxops.fusion.graph.views import MOVES
from jaxops.fusion.notes import Fusion, NearMiss, Note
from jaxops.fusion.search import Match


class Box(NamedTuple):
    """A node. `sources` and `group` are indices into its picture."""

    name: str
    aval: Any
    sources: tuple[int, ...] = ()
    group: int | None = None
    near_miss: str | None = None


class Picture(NamedTuple):
    """One graph: the function itself if it has no `title`, or else a body within it."""

    title: str
    boxes: list[Box]
    groups: list[str]


class _Syntax(NamedTuple):
    start: str
    end: str
    open_frame: str
    close_frame: str
    box: str
    missed_box: str
    edge: str
    line_break: str


_LANGUAGES = {
    "graphviz": _Syntax(
        start="digraph fused {\n  node [shape=box]",
        end="}\n",
        open_frame='subgraph cluster_{id} {{ label="{label}"',
        close_frame="}",
        box='{id} [label="{label}"]',
        missed_box='{id} [label="{label}", color=red, style=dashed]',
        edge="{source} -> {id}",
        line_break="\\n",
    ),
    "mermaid": _Syntax(
        start="flowchart TD\n  classDef missed stroke:red,stroke-dasharray:4",
        end="",
        open_frame='subgraph {id} ["{label}"]',
        close_frame="end",
        box='{id}["{label}"]',
        missed_box='{id}["{label}"]:::missed',
        edge="{source} --> {id}",
        line_break="<br>",
    ),
}


def draw(pictures: Sequence[Picture], language: str) -> str:
    if language not in _LANGUAGES:
        raise ValueError(
            f"draw: `language` is {language!r}, but must be one of {tuple(_LANGUAGES)}."
        )
    syntax, lines = _LANGUAGES[language], []
    for index, picture in enumerate(pictures):
        body = list(_lines(picture, f"g{index}", syntax))
        lines += _framed(body, f"g{index}", picture.title, syntax) if picture.title else body
    return "\n".join([syntax.start, *(f"  {line}" for line in lines), syntax.end])


def _lines(picture: Picture, prefix: str, syntax: _Syntax) -> Iterator[str]:
    by_group = collections.defaultdict(list)
    for index, box in enumerate(picture.boxes):
        label = [box.name, *([] if box.aval is None else [box.aval.str_short()])]
        if box.near_miss:
            label.append(f"near miss: {box.near_miss}")
        text = syntax.line_break.join(line.replace('"', "'") for line in label)
        template = syntax.missed_box if box.near_miss else syntax.box
        by_group[box.group].append(template.format(id=f"{prefix}n{index}", label=text))
    yield from by_group.pop(None, [])
    for group, boxes in by_group.items():
        assert group is not None
        yield from _framed(boxes, f"{prefix}group{group}", picture.groups[group], syntax)
    for index, box in enumerate(picture.boxes):
        for source in box.sources:
            yield syntax.edge.format(source=f"{prefix}n{source}", id=f"{prefix}n{index}")


def _framed(lines: Sequence[str], name: str, label: str, syntax: _Syntax) -> list[str]:
    opening = syntax.open_frame.format(id=name, label=label)
    return [opening, *(f"  {line}" for line in lines), syntax.close_frame]


_OURS = (_jax_compat.jax_folder(), os.path.dirname(os.path.dirname(__file__)) + os.sep)


class Miss(NamedTuple):
    pattern: str
    anchor: Node
    reason: str


@dataclass(eq=False)
class Report:
    """The near misses of a fused function, and a picture of each graph in it."""

    _misses: list[tuple[str, Any, str]] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)

    def add(
        self, title: str, graph: Graph, matches: Sequence[Match], misses: Sequence[Miss]
    ) -> dict[Match, Note]:
        """Record a graph, and return the note for each of its groups."""
        self._misses += [(miss.pattern, miss.anchor.traceback, miss.reason) for miss in misses]
        self.pictures.append(_picture(title, graph, matches, misses))
        notes, counted = {}, set[Node]()  # A norm that feeds three matmuls is saved once.
        for match in matches:
            gone = [] if match.replacement is None else set(match.nodes[:-1]) - counted
            counted.update(gone)
            fusion = Fusion(
                match.op,
                match.parts,
                _bytes([node.output for node in gone if node.name not in MOVES]),
                functools.partial(source_line, match.anchor.traceback),
                None if match.replacement else _shapes(match),
            )
            notes[match] = Note(f"fused_{match.op}", fusion)
        return notes

    def near_misses(self) -> list[NearMiss]:
        return [NearMiss(op, source_line(where), reason) for op, where, reason in self._misses]

    @staticmethod
    def draw(reports: Sequence["Report"], language: str) -> str:
        return draw([each for report in reports for each in report.pictures], language)


def source_line(traceback: Any) -> str:
    """The innermost line of the user's own code; or, of a model that is installed, of that."""
    libraries = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "stdlib"))
    lines = (f"{file}:{line}" for file, line in _jax_compat.source_lines(traceback))
    # Beyond the innermost frame of `fuse` is the code that called the model.
    inside = itertools.takewhile(lambda line: os.path.dirname(__file__) not in line, lines)
    candidates = [line for line in inside if not line.startswith(_OURS)]
    own = [line for line in candidates if not line.startswith(libraries)]
    return next(iter(own + candidates), "unknown")


def _bytes(values: Sequence[Value]) -> int:
    return sum(math.prod(value.shape) * value.dtype.itemsize for value in values)


def _shapes(match: Match) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in match.operands.items()}


def _picture(title: str, graph: Graph, matches: Sequence[Match], misses: Sequence[Miss]) -> Picture:
    """Constants and moves are left out, or they would be most of it."""
    group_of = {node: index for index, match in enumerate(matches) for node in match.nodes}
    missed = {miss.anchor: miss.pattern for miss in misses}
    boxes = [Box(f"input {index}", value.aval) for index, value in enumerate(graph.inputs)]
    box_of = {value: index for index, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        sources = tuple(dict.fromkeys(box_of[each] for each in node.inputs if each in box_of))
        if node.name in MOVES:
            box_of.update(zip(node.outputs, sources, strict=False))
        elif sources or not node.outputs or uniform(node.output) is None:
            box_of.update(dict.fromkeys(node.outputs, len(boxes)))
            aval = node.output.aval if len(node.outputs) == 1 else None
            name = node.name.removeprefix("jax.").lstrip("_")
            boxes.append(Box(name, aval, sources, group_of.get(node), missed.get(node)))
    for index, value in enumerate(graph.results):
        sources = (box_of[value],) if value in box_of else ()
        boxes.append(Box(f"result {index}", value.aval, sources))
    return Picture(title, boxes, [match.op for match in matches])
