"""Plot the tokenizers' speeds from the JSON that `python -m benchmarks --json` wrote.

python -m benchmarks.plot results.json docs/tokenizer-speed.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

_OURS, _OTHERS = "#d9480f", ("#adb5bd", "#868e96", "#1c7ed6", "#7048e8", "#0ca678")


def draw(rows: list[dict[str, Any]]) -> Figure:
    """A panel for each tokenizer, and in it a group of bars for each whole text."""
    rows = [row for row in rows if row["size"] == "whole"]
    names = list(dict.fromkeys(row["tokenizer"] for row in rows))
    peers = dict.fromkeys(row["library"] for row in rows if row["library"] != "jaxops")
    colours = {"jaxops": _OURS} | dict(zip(peers, _OTHERS, strict=False))
    columns = [column for column in rows[0] if column.endswith(" MB/s")]
    lines, across = -(-len(names) // 2), min(len(names), 2)
    figure = Figure((5.5 * across, 3.2 * lines), layout="constrained", facecolor="white")
    panels = figure.subplots(lines, across, squeeze=False).ravel()
    for panel, name in zip(panels, names, strict=False):
        own = sorted((row for row in rows if row["tokenizer"] == name), key=_order)
        for index, row in enumerate(own):
            at = np.arange(len(columns)) + 0.85 * (index + 0.5 - len(own) / 2) / len(own)
            speeds, library = [row[column] for column in columns], row["library"]
            bars = panel.bar(at, speeds, 0.8 / len(own), color=colours[library], label=library)
            panel.bar_label(bars, fmt="%.0f", fontsize=7)
        panel.set_xticks(range(len(columns)), [each.removesuffix(" MB/s") for each in columns])
        panel.set_title(name, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_ylabel("MB/s")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(colours), frameon=False)
    return figure


def _order(row: dict[str, Any]) -> tuple[bool, float]:
    return row["library"] != "jaxops", -row["mean MB/s"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxops"}):
        figure = draw(json.loads(args.results.read_text())["tokenizer"])
        figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
