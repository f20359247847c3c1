"""Dataflow graphs as Graphviz or Mermaid text."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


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
