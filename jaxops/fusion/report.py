"""What a rewrite leaves behind for `explain`. It holds no arrays, so it keeps none alive."""

import functools
import itertools
import math
import os
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxops import _jax_compat
from jaxops.fusion import drawing
from jaxops.fusion.constants import uniform
from jaxops.fusion.graph import Graph, Node, Value
from jaxops.fusion.match import Match
from jaxops.fusion.notes import Fusion, NearMiss, Note
from jaxops.fusion.views import MOVES

_OURS = (_jax_compat.jax_folder(), os.path.dirname(os.path.dirname(__file__)) + os.sep)


class Miss(NamedTuple):
    pattern: str
    anchor: Node
    reason: str


@dataclass(eq=False)
class Report:
    """The near misses of a fused function, and a picture of each graph in it."""

    _misses: list[tuple[str, Any, str]] = field(default_factory=list)
    pictures: list[drawing.Picture] = field(default_factory=list)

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
        return drawing.draw([each for report in reports for each in report.pictures], language)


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


def _picture(
    title: str, graph: Graph, matches: Sequence[Match], misses: Sequence[Miss]
) -> drawing.Picture:
    """Constants and moves are left out, or they would be most of it."""
    group_of = {node: index for index, match in enumerate(matches) for node in match.nodes}
    missed = {miss.anchor: miss.pattern for miss in misses}
    boxes = [drawing.Box(f"input {index}", value.aval) for index, value in enumerate(graph.inputs)]
    box_of = {value: index for index, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        sources = tuple(dict.fromkeys(box_of[each] for each in node.inputs if each in box_of))
        if node.name in MOVES:
            box_of.update(zip(node.outputs, sources, strict=False))
        elif sources or not node.outputs or uniform(node.output) is None:
            box_of.update(dict.fromkeys(node.outputs, len(boxes)))
            aval = node.output.aval if len(node.outputs) == 1 else None
            name = node.name.removeprefix("jax.").lstrip("_")
            boxes.append(drawing.Box(name, aval, sources, group_of.get(node), missed.get(node)))
    for index, value in enumerate(graph.results):
        sources = (box_of[value],) if value in box_of else ()
        boxes.append(drawing.Box(f"result {index}", value.aval, sources))
    return drawing.Picture(title, boxes, [match.op for match in matches])
