"""Write down the public API: docs/api.md to read, and tests/released/api.json to keep.

python -m scripts.public_api
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_type_hints

import jax

from jaxops import batching, cli, corpus
from jaxops.explain import Explanation, Group
from jaxops.fusion.notes import NearMiss

ROOT = Path(__file__).parents[1]
REFERENCE, RECORD = ROOT / "docs" / "api.md", ROOT / "tests" / "released" / "api.json"

MODULES = {
    "jaxops": "[Ops](ops.md), [Attention](attention.md), [Loss](loss.md) and [Fusion](fusion.md)",
    "jaxops.text": (
        "[Tokenizing](text.md), [Chat](chat.md), [Generation](generation.md) and "
        "[Supported tokenizers](tokenizers.md)"
    ),
    "jaxops.batching": "[Batching](batching.md)",
    "jaxops.corpus": "[Corpus](corpus.md)",
    "jaxops.devices": "[Devices](devices.md)",
    "jaxops.flax": "[Attention](attention.md#flax)",
}
# The library makes these. Their fields are public, and their constructors are not.
_RESULTS = {
    "ChatEncoding",
    "Constraint",
    "DeviceInfo",
    "Explanation",
    "MemoryStats",
    "Stats",
    "StopStrings",
    "Summary",
    "Tokenizer",
    "Verification",
}
# So are the fields of these, which are recorded by the call that gives them.
_UNNAMED = {
    "jaxops.explain()": Explanation,
    "jaxops.explain().groups[]": Group,
    "jaxops.explain().near_misses[]": NearMiss,
    "jaxops.batching.DynamicBatcher.stats()": get_type_hints(batching.DynamicBatcher.stats)[
        "return"
    ],
    "jaxops.corpus.Corpus.verify()": get_type_hints(corpus.Corpus.verify)["return"],
    "jaxops.corpus.tokenize_files()": get_type_hints(corpus.tokenize_files)["return"],
}


def exports(module: str) -> dict[str, Any]:
    imported = importlib.import_module(module)
    return {name: getattr(imported, name) for name in imported.__all__}


class _Shown(str):
    """A default whose own `repr` would hold an address."""

    __repr__ = str.__str__


def signature(function: Any) -> inspect.Signature:
    """With no annotations, no `self` and no private parameters."""
    kept = []
    for each in inspect.signature(function).parameters.values():
        if each.name != "self" and not each.name.startswith("_"):
            default = _Shown("...") if type(each.default) is object else each.default
            if getattr(jax.nn, name := getattr(default, "__name__", ""), each) is default:
                default = _Shown(f"jax.nn.{name}")
            kept.append(each.replace(annotation=each.empty, default=default))
    return inspect.Signature(kept)


def members(cls: type) -> dict[str, Any]:
    """Its fields and documented attributes, which map to None, and its properties and methods."""
    names = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    _, _, documented = (inspect.getdoc(cls) or "").partition("Attributes:\n")
    attributes = re.findall(r"^    (\w+): ", documented.split("\n\n")[0], re.MULTILINE)
    found = dict.fromkeys([*names, *getattr(cls, "_fields", ())])
    found |= dict.fromkeys(name for name in attributes if name not in vars(cls))
    own = {name: each for name, each in vars(cls).items() if name not in found}
    return {
        name: each for name, each in (found | own).items() if not name.startswith(("_", "tree_"))
    }


def commands() -> dict[str, argparse.ArgumentParser]:
    parsers = {name: argparse.ArgumentParser(f"jaxops {name}") for name in cli.COMMANDS}
    for name, parser in parsers.items():
        cli.COMMANDS[name].add_arguments(parser)
    return parsers


def record() -> dict[str, Any]:
    """Each name with its parameters as they are written, or None; each flag with its meaning."""

    def parameters(function: Any) -> list[str]:
        return [f"{each.kind.name} {each}" for each in signature(function).parameters.values()]

    found: dict[str, Any] = {}
    classes = dict(_UNNAMED)
    for module in MODULES:
        for name, value in exports(module).items():
            found[f"{module}.{name}"] = None if name in _RESULTS else parameters(value)
            classes |= {f"{module}.{name}": value} if inspect.isclass(value) else {}
    for name, cls in classes.items():
        for member, each in members(cls).items():
            found[f"{name}.{member}"] = parameters(each) if inspect.isfunction(each) else None
    for parser in commands().values():
        for action in parser._actions[1:]:
            for flag in action.option_strings or [action.dest]:
                found[f"{parser.prog} {flag}"] = {
                    "nargs": action.nargs,
                    "default": repr(action.default),
                    "required": action.required,
                    "choices": action.choices and list(action.choices),
                }
    return found


def _call(name: str, function: Any) -> str:
    text = name + str(signature(function))
    return textwrap.fill(text, 100, subsequent_indent="    ", break_long_words=False)


def _prose(value: Any) -> str:
    """A docstring as Markdown, less its examples: sections become lists."""
    paragraphs = []
    for paragraph in (inspect.getdoc(value) or "").split("\n\n"):
        heading, _, items = paragraph.partition("\n")
        if heading in ("Args:", "Attributes:", "Raises:"):
            items = re.sub(r"\n +", " ", textwrap.dedent(items))
            items = re.sub(r"^([^:\n]+): ", r"- `\1`: ", items, flags=re.MULTILINE)
            paragraphs.append(items if heading == "Args:" else f"{heading}\n\n{items}")
        elif not heading.startswith(">>>"):
            paragraphs.append(re.sub(r"\n +", " ", paragraph))
    return "\n\n".join(paragraphs)


def _entries(module: str) -> Iterator[str]:
    yield f"## {module}\n\nSee {MODULES[module]}."
    for name, value in exports(module).items():
        yield f"### {name}"
        if name not in _RESULTS:
            yield f"```text\n{_call(name, value)}\n```"
        yield _prose(value)
        listed = members(value).items() if inspect.isclass(value) else ()
        lines = []
        for member, each in listed:
            if each is not None:
                call = member + (str(signature(each)) if inspect.isfunction(each) else "")
                summary = (inspect.getdoc(each) or "").split("\n\n")[0].replace("\n", " ")
                lines.append(f"- `.{call}`: {summary}".removesuffix(": "))
        if lines:
            yield "Methods and properties:\n\n" + "\n".join(lines)


def reference() -> str:
    blocks = [
        "# API reference",
        "These names are public, and later releases keep them working. All else may change.\n"
        "`python -m scripts.public_api` writes this page from the docstrings.",
        *(block for module in MODULES for block in _entries(module)),
        "## Commands\n\nEach takes `--help`, and also runs as `python -m jaxops`.",
        "\n".join(f"- `jaxops {name}`: {each.SUMMARY}" for name, each in cli.COMMANDS.items()),
    ]
    return "\n\n".join(blocks) + "\n"


def main() -> None:
    REFERENCE.write_text(reference(), "utf-8")
    # An entry only ever grows, so that writing again cannot hide a break from the tests.
    kept, current = json.loads(RECORD.read_text()) if RECORD.exists() else {}, record()
    for name, entry in current.items():
        if name not in kept or not breaks(kept[name], entry):
            kept[name] = entry
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(kept.items()))
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def breaks(old: Any, new: Any) -> bool:
    """Whether a use of the entry `old` might fail, or mean something else, with `new`."""
    if old is None or type(old) is not type(new):
        return old is not None
    if isinstance(old, dict):
        keeps_choices = new["choices"] is None or {*(old["choices"] or [None])} <= {*new["choices"]}
        return not keeps_choices or old | {"choices": None} != new | {"choices": None}
    by_position = [each for each in old if not each.startswith(("KEYWORD_ONLY", "VAR_KEYWORD"))]
    now_needed = [each for each in new if each not in old and not re.search(r"[=*]", each)]
    return new[: len(by_position)] != by_position or not {*old} <= {*new} or bool(now_needed)


if __name__ == "__main__":
    main()
