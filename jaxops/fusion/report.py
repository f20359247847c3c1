"""What a rewrite records for `explain`, and its drawing as Graphviz or Mermaid text.

A report lives as long as the jit cache does, so it holds no arrays.
"""

import collections
import functools
import itertools
import math
import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax

from jaxops import _checks, _jax_compat
from jaxops.fusion.graph.constants import constant_scalar
from jaxops.fusion.graph.dataflow import Aval, Graph, Node, Traceback, Value
from jaxops.fusion.graph.views import SHAPE_OPS
from jaxops.fusion.notes import FusedGroup, NearMiss, Note
from jaxops.fusion.search import Match, Miss

_FUSION_FOLDER = os.path.dirname(__file__)
_INTERNAL_FOLDERS = (_jax_compat.jax_folder(), os.path.dirname(_FUSION_FOLDER) + os.sep)


@dataclass(eq=False)
class Report:
    """The near misses of a fused function, and a picture of each graph in it."""

    _misses: list[tuple[str, Traceback, str]] = field(default_factory=list)
    pictures: list["Picture"] = field(default_factory=list)

    def add(
        self, title: str, graph: Graph, matches: Sequence[Match], misses: Sequence[Miss]
    ) -> dict[Match, Note]:
        """Record the search of one graph, and return a note for each match."""
        self._misses += [(miss.pattern, miss.anchor.traceback, miss.reason) for miss in misses]
        self.pictures.append(_picture(title, graph, matches, misses))
        notes, counted = {}, set[Node]()  # A norm that feeds three matmuls is counted once.
        for match in matches:
            replaced = match.nodes if match.replacement else ()
            removed = {node for node in replaced if node.output not in match.results} - counted
            counted.update(removed)
            group = FusedGroup(
                match.op,
                match.parts,
                sum(_byte_size(node.output) for node in removed if node.name not in SHAPE_OPS),
                functools.partial(_source_line, match.anchor.traceback),
                None if match.replacement else _operand_types(match),
            )
            notes[match] = Note(f"fused_{match.op}", group)
        return notes

    def near_misses(self) -> list[NearMiss]:
        return [NearMiss(name, _source_line(where), why) for name, where, why in self._misses]


def _source_line(traceback: Traceback) -> str:
    """The innermost `file:line` in the user's code or, failing that, in an installed library."""
    libraries = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "stdlib"))
    lines = (f"{file}:{line}" for file, line in _jax_compat.source_lines(traceback))
    # The frames outside `fuse` belong to the model's caller, not to the model.
    inside_fuse = itertools.takewhile(lambda line: _FUSION_FOLDER not in line, lines)
    model_lines = [line for line in inside_fuse if not line.startswith(_INTERNAL_FOLDERS)]
    user_lines = [line for line in model_lines if not line.startswith(libraries)]
    return next(iter(user_lines + model_lines), "unknown")


def _byte_size(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _operand_types(match: Match) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in match.operands.items()}


# Drawing


class Box(NamedTuple):
    """A node. `sources` are indices into its picture's `boxes`, and `group` into its `groups`."""

    name: str
    aval: Aval
    sources: tuple[int, ...] = ()
    group: int | None = None
    near_miss: str | None = None


class Picture(NamedTuple):
    """One graph. `title` is empty for the function itself, and names a nested body, like "scan"."""

    title: str
    boxes: list[Box]
    groups: list[str]


def _picture(title: str, graph: Graph, matches: Sequence[Match], misses: Sequence[Miss]) -> Picture:
    """Constants and shape ops are left out, since they would be most of the boxes."""
    group_of = {node: index for index, match in enumerate(matches) for node in match.nodes}
    missed = {miss.anchor: miss.pattern for miss in misses}
    boxes = [Box(f"input {index}", value.aval) for index, value in enumerate(graph.inputs)]
    box_of = {value: index for index, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        sources = tuple(dict.fromkeys(box_of[each] for each in node.inputs if each in box_of))
        if node.name in SHAPE_OPS:
            box_of.update(zip(node.outputs, sources, strict=False))
        elif sources or not node.outputs or constant_scalar(node.output) is None:
            box_of.update(dict.fromkeys(node.outputs, len(boxes)))
            aval = node.output.aval if len(node.outputs) == 1 else None
            name = node.name.removeprefix("jax.").lstrip("_")
            boxes.append(Box(name, aval, sources, group_of.get(node), missed.get(node)))
    for index, value in enumerate(graph.results):
        sources = (box_of[value],) if value in box_of else ()
        boxes.append(Box(f"result {index}", value.aval, sources))
    return Picture(title, boxes, [match.op for match in matches])


class _Syntax(NamedTuple):
    start: str
    end: str
    open_frame: str
    close_frame: str
    box: str
    missed_box: str
    edge: str
    line_break: str


Language = Literal["graphviz", "mermaid"]
_SYNTAXES: dict[Language, _Syntax] = {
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


def draw_reports(reports: Sequence[Report], language: Language) -> str:
    syntax, lines = _SYNTAXES[_checks.choice("draw", "language", language, _SYNTAXES)], []
    for index, picture in enumerate(each for report in reports for each in report.pictures):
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
