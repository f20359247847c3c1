"""The normalizers on Python strings, which added tokens need when a tokenizer loads.

Loading must not start JAX's back end, so this reads each stage's NumPy tables a character at a
time. It is far too slow for anything but a list of tokens.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from jaxops.text import unicode
from jaxops.text.core.rewrite import KEEP, MAX_REPLACEMENT, SIZE_BITS
from jaxops.text.core.stream import Stage
from jaxops.text.core.struct import Array
from jaxops.text.regex import compiler
from jaxops.text.regex.pattern import AnyOf, Automaton, Pattern, Regex
from jaxops.text.stages.normalizers import precompiled
from jaxops.text.stages.normalizers.bert import AccentStripping
from jaxops.text.stages.normalizers.character_map import CharacterMap
from jaxops.text.stages.normalizers.insert import Insert
from jaxops.text.stages.normalizers.precompiled import Graphemes, Precompiled
from jaxops.text.stages.normalizers.prepend import Prepend
from jaxops.text.stages.normalizers.replace import Replace
from jaxops.text.stages.normalizers.strip import Strip
from jaxops.text.stages.normalizers.unicode_forms import ComposedForm, Reorder
from jaxops.text.tables.trie import NO_VALUE

_GROWTH = 16  # How many times longer a string may get,
_SHORT = 64  # where one of fewer characters counts as having this many.


def normalize_string(stages: tuple[Stage, ...], text: str) -> str:
    limit = _GROWTH * max(len(text), _SHORT)
    for stage in stages:
        if len(text := _apply(stage, text)) > limit:
            raise ValueError(f"normalizing makes them more than {_GROWTH} times as long")
    return text


def _written(pool: Array, edit: int) -> bytes:
    start = int(edit) >> SIZE_BITS
    return pool[start : start + (int(edit) & MAX_REPLACEMENT)].tobytes()


def _edited(pool: Array, edit: int, character: str) -> str:
    return character if edit == KEEP else _written(pool, edit).decode()


@functools.singledispatch
def _apply(stage: object, text: str) -> str:
    raise ValueError(f"a normalized token is not supported with {type(stage).__name__}")


@_apply.register
def _map_characters(stage: CharacterMap, text: str) -> str:
    edits = stage.edits.of_string(text)
    if stage.swaps is not None:
        text = text.encode().translate(stage.swaps.tobytes()).decode()
    return "".join(map(functools.partial(_edited, stage.pool), edits, text))


@_apply.register
def _strip_accents(stage: AccentStripping, text: str) -> str:
    return normalize_string(stage.steps, text)


@_apply.register
def _reorder(stage: Reorder, text: str) -> str:
    classes = stage.classes.of_string(text)
    starters = itertools.accumulate(own == 0 for own in classes)
    return "".join(each[-1] for each in sorted(zip(starters, classes, itertools.count(), text)))


_compositions = functools.cache(unicode.compositions)


@_apply.register
def _compose(stage: ComposedForm, text: str) -> str:
    text = normalize_string((stage.decompose, stage.reorder), text)
    composed: list[str] = []
    starter, blocking_class = None, -1  # The class is -1 right after the starter.
    for character, own_class in zip(text, stage.reorder.classes.of_string(text), strict=True):
        if (
            starter is not None
            and blocking_class < own_class
            and (joined := _compositions().get(composed[starter] + character))
        ):
            composed[starter] = joined
            continue
        starter, blocking_class = (starter, own_class) if own_class else (len(composed), -1)
        composed.append(character)
    return "".join(composed)


@_apply.register
def _prepend(stage: Prepend, text: str) -> str:
    data = text.encode()
    if not data or stage.edits[data[0]] == KEEP:
        return text
    return (_written(stage.pool, int(stage.edits[data[0]])) + data[1:]).decode()


@_apply.register
def _strip(stage: Strip, text: str) -> str:
    spaces = "".join(itertools.compress(text, stage.whitespace.of_string(text)))
    return text.lstrip(spaces * stage.left).rstrip(spaces * stage.right)


@_apply.register
def _replace(stage: Replace, text: str) -> str:
    new = _written(stage.pool, stage.edit).decode()
    return "".join(
        character if report == compiler.OUTSIDE else new if report == compiler.BEGINS else ""
        for character, report in zip(text, _reports(stage.pattern, text), strict=True)
    )


@_apply.register
def _insert(stage: Insert, text: str) -> str:
    new, parts = _written(stage.pool, int(stage.edits[0])).decode(), []
    for character, report in zip(text, _reports(stage.pattern.regex, text), strict=True):
        parts.append(new if report & (compiler.EMPTY_BEFORE | compiler.BEGINS) else "")
        parts.append("" if report & (compiler.BEGINS | compiler.CONTINUES) else character)
        parts.append(new if report & compiler.EMPTY_AFTER else "")
    return "".join(parts)


def _reports(pattern: Pattern, text: str) -> list[int]:
    """For each character, whether it begins a match, continues one, or is outside any."""
    if isinstance(pattern, AnyOf):
        return [compiler.BEGINS if m else compiler.OUTSIDE for m in pattern.members.of_string(text)]
    assert isinstance(pattern, Regex)
    classes = pattern.classes.of_string(text)
    backwards = [2 * own + (index == 0) for index, own in enumerate(reversed(classes))]
    return _run(pattern.forward, _run(pattern.backward, backwards)[::-1])


def _run(automaton: Automaton, symbols: list[int]) -> list[int]:
    state, outputs = 0, []
    for symbol in symbols:
        outputs.append(int(automaton.outputs[state + symbol]))
        state = int(automaton.transitions[state + symbol])
    return outputs


@_apply.register
def _map_clusters(stage: Precompiled, text: str) -> str:
    def replaced(cluster: str) -> str:
        data = cluster.encode()
        is_whole = len(cluster) > 1 and len(data) <= precompiled._MAX_CLUSTER_BYTES
        if is_whole and (edit := stage.clusters.longest_match_numpy(data)) != NO_VALUE:
            return _written(stage.pool, edit).decode()
        edits = stage.characters.of_string(cluster)
        return "".join(map(functools.partial(_edited, stage.pool), edits, cluster))

    return "".join(map(replaced, _clusters(stage.graphemes, text)))


def _clusters(graphemes: Graphemes, text: str) -> Iterator[str]:
    """The extended grapheme clusters, by the rules that `Graphemes` applies."""
    kinds = np.array(graphemes.kinds.of_string(text), np.int64)
    classes, roles = (kinds & 15).tolist(), (kinds >> 4).tolist()
    start = 0
    in_emoji = after_joiner = in_conjunct = linked = False
    for at, (own, role) in enumerate(zip(classes, roles, strict=True)):
        if at and not (
            graphemes.joins[classes[at - 1] << 4 | own]
            or (own == precompiled._PICTOGRAPH and after_joiner)
            or (role == precompiled._CONSONANT and linked)
        ):
            yield text[start:at]
            start = at
        after_joiner = in_emoji and own == precompiled._ZWJ
        in_emoji = own == precompiled._PICTOGRAPH or (in_emoji and own == precompiled._EXTEND)
        if role < precompiled._CONJUNCT_EXTEND:
            in_conjunct, linked = role == precompiled._CONSONANT, False
        linked |= in_conjunct and role == precompiled._LINKER
    yield text[start:]
