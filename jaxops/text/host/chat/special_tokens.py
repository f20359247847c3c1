"""Telling the template's special tokens from those that a message only spells.

The conversation is rendered a second time, *disguised*: in its messages, each character that could
begin a special token is replaced by a stand-in. A special token is the template's exactly if the
disguised text still spells it. The ordinary text is tokenized whole, and the stretches in which
another special token was found are tokenized again as plain text.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxops.text.host.chat.messages import ConversationError, TemplateFailure
from jaxops.text.host.chat.rendering import Chat
from jaxops.text.host.chunks import HostFields, Tokenized
from jaxops.text.stages.pipeline import Pipeline
from jaxops.text.stages.pre_tokenizers.metaspace import Metaspace

# Stand-ins are rare Chinese characters: they have no case, and `repr` and `tojson` keep them.
_FIRST_STAND_IN = 0x20000

# `(pipeline, texts, split_special_tokens)` to their tokens, with offsets.
TokenizeTexts = Callable[[Pipeline, list[str], bool], Tokenized]


class SpecialTokens:
    """A tokenizer's special tokens, given as their text by id."""

    def __init__(self, texts: Mapping[int, str]) -> None:
        self.texts = texts
        self.spellings = tuple(texts.values())
        self.initials = sorted({text[0] for text in self.spellings})

    @functools.cached_property
    def _beginnings(self) -> re.Pattern[str]:
        """Matches the first character of a token, or of the part of one that ends a string."""
        parts = {text[:size] for text in self.spellings for size in range(1, len(text))}
        whole, partial = ("|".join(map(re.escape, each)) for each in (self.spellings, parts))
        initial = "".join(map(re.escape, self.initials))
        return re.compile(rf"(?=[{initial}])(?={whole}|(?:{partial or '(?!)'})\s*\Z).", re.DOTALL)

    def disguise(self, chat: Chat, text: str) -> str:
        """The chat's `text`, with stand-ins where a message could have begun a special token."""
        unused = (chr(code) for code in itertools.count(_FIRST_STAND_IN) if chr(code) not in text)
        stand_ins = dict(zip(self.initials, unused, strict=False))

        def hide_all(string: str) -> str:
            return functools.reduce(lambda s, pair: s.replace(*pair), stand_ins.items(), string)

        def hide_tokens(string: str) -> str:
            return self._beginnings.sub(lambda match: stand_ins[match[0]], string)

        # Hiding every "<" also stops a token that the template joins from parts. But it changes
        # the text of a template that looks for a tag such as "</think>" in a message.
        for hide in (hide_all, hide_tokens):
            with contextlib.suppress(TemplateFailure, ValueError):
                hidden = chat.with_strings(hide)
                restored = disguised = text if hidden == chat else hidden.render().text
                for initial, stand_in in stand_ins.items():
                    restored = restored.replace(stand_in, initial)
                if restored == text:
                    return disguised
        raise ValueError("a message spells a special token, which the template treats specially")

    def positions(self, tokens: HostFields) -> list[int]:
        return [at for at, token in enumerate(tokens["ids"].tolist()) if token in self.texts]

    def spelled(self, tokens: HostFields, text: str) -> tuple[list[int], list[int]]:
        """The positions in `tokens` of the special tokens that `text` spells, and of the others."""
        found: tuple[list[int], list[int]] = [], []
        for at in self.positions(tokens):
            span = text[tokens["start"][at] : tokens["end"][at]]
            found[self.texts[tokens["ids"][at]] not in span].append(at)
        return found


def tokenize_rendered(
    pipeline: Pipeline,
    special: SpecialTokens,
    texts: Sequence[str],
    disguised: Sequence[str],
    tokenize: TokenizeTexts,
) -> list[HostFields]:
    """The tokens of each text, in which only the template's special tokens are control tokens.

    Texts past the end of `disguised` are trusted, and keep all of their special tokens.
    """
    rows = _rows(tokenize(pipeline, list(texts), False))
    stretches = [
        _Stretch(row, *bounds)
        for row, text in enumerate(disguised)
        for bounds in _stretches_to_redo(rows[row], special, text)
    ]
    redone: dict[_Stretch, HostFields] = {}
    for begins_text in (True, False):
        if group := [each for each in stretches if (each.start == 0) == begins_text]:
            stages = pipeline if begins_text else _inside_text(pipeline)
            strings = [texts[each.row][each.start : each.stop] for each in group]
            redone |= zip(group, _rows(tokenize(stages, strings, True)), strict=True)
    for row, group_of_row in itertools.groupby(stretches, lambda each: each.row):
        parts, done = [], 0
        for stretch in group_of_row:
            tokens = redone[stretch]
            tokens |= {edge: tokens[edge] + stretch.start for edge in ("start", "end")}
            for at in special.spelled(tokens, texts[row])[0]:  # Unigram has them among its pieces.
                token = special.texts[tokens["ids"][at]]
                reason = f"a message spells {token!r}, which this tokenizer cannot keep as text"
                raise ConversationError(row, reason)
            parts += [_sliced(rows[row], done, stretch.first_token), tokens]
            done = stretch.stop_token
        parts.append(_sliced(rows[row], done, None))
        rows[row] = _joined(parts)
    return rows


@dataclasses.dataclass(frozen=True)
class _Stretch:
    """What lies between two of the template's special tokens, in tokens and in characters."""

    row: int
    first_token: int
    stop_token: int
    start: int
    stop: int


def _stretches_to_redo(
    tokens: HostFields, special: SpecialTokens, disguised: str
) -> list[tuple[int, int, int, int]]:
    own, others = special.spelled(tokens, disguised)
    bounds = [-1, *own, len(tokens["ids"])]
    stretches = []
    for index in np.unique(np.searchsorted(own, others)).tolist():
        before, after = bounds[index], bounds[index + 1]
        start = int(tokens["end"][before]) if before >= 0 else 0
        stop = int(tokens["start"][after]) if index < len(own) else len(disguised)
        stretches.append((before + 1, after, start, stop))
    return stretches


def _inside_text(pipeline: Pipeline) -> Pipeline:
    """The pipeline for a stretch that does not begin its text, and so gets no leading space."""
    stages = [
        dataclasses.replace(stage, prepend="never")
        if isinstance(stage, Metaspace) and stage.prepend == "first"
        else stage
        for stage in pipeline.pre_tokenizers
    ]
    return dataclasses.replace(pipeline, pre_tokenizers=tuple(stages))


def _rows(tokenized: Tokenized) -> list[HostFields]:
    runs = list(zip(tokenized.starts.tolist(), tokenized.lengths.tolist(), strict=True))
    return [
        _sliced(part, start, start + length)
        for part, inside in tokenized.by_part(np.arange(len(runs)))
        for start, length in runs[inside]
    ]


def _sliced(tokens: HostFields, start: int, stop: int | None) -> HostFields:
    return {name: field[start:stop] for name, field in tokens.items()}


def _joined(parts: list[HostFields]) -> HostFields:
    """The tokens of `parts` in order, with their words numbered again."""
    word_count = 0
    for part in parts:
        if len(part["word"]):
            part["word"] = part["word"] - part["word"][0] + word_count
            word_count = int(part["word"][-1]) + 1
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
