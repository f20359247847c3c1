"""Telling the template's special tokens from those that a message only spells.

The conversation is rendered a second time, *disguised*: in its messages, each character that could
begin a special token is replaced by a stand-in. A special token is the template's exactly if the
disguised text still spells it. The ordinary text is tokenized whole, and the stretches in which
another special token was found are tokenized again as plain text.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxops.text.host.chat.messages import ConversationError
from jaxops.text.host.chat.rendering import Chat
from jaxops.text.host.collector import HostFields, Tokenized
from jaxops.text.stages.models.sentencepiece import SentencePiece
from jaxops.text.stages.pipeline import Pipeline
from jaxops.text.stages.pre_tokenizers.metaspace import Metaspace

# Stand-ins are rare Chinese characters: they have no case, and `repr` and `tojson` keep them.
_FIRST_STAND_IN = 0x20000
_BARS = "|\uff5c"  # Some templates put "<" and ">" around a tool's key, which could be "|im_end|".
_WORD = re.compile(r"[\w\s]")
_TAG = re.compile(r"""<[^<>\s'"]+>|\[/?[A-Z_]+\]""")

# `(pipeline, texts, split_special_tokens)` to their tokens, with offsets.
TokenizeTexts = Callable[[Pipeline, list[str], bool], Tokenized]


class SpecialTokens:
    """A tokenizer's special tokens, given as their text by id."""

    def __init__(self, texts: Mapping[int, str]) -> None:
        self.texts = texts
        self.spellings = tuple(texts.values())
        self._listing = "\n".join(self.spellings)
        # Hiding every "<" also stops a token that the template joins from parts. A letter cannot be
        # hidden everywhere, since roles and keys have letters.
        self._words = [text for text in self.spellings if _WORD.match(text)]
        self._marks = {text[0] for text in set(self.spellings) - set(self._words)}
        self._marks |= {bar for bar in _BARS if f"<{bar}" in self._listing}

    def disguise(self, chat: Chat, text: str) -> str:
        """The chat's `text`, with stand-ins where a message could have begun a special token."""
        unused = (chr(code) for code in itertools.count(_FIRST_STAND_IN) if chr(code) not in text)
        initials = self._marks | {word[0] for word in self._words}
        stand_ins = dict(zip(sorted(initials), unused, strict=False))
        hidden_marks = [(mark, stand_ins[mark]) for mark in self._marks]
        hidden_words = [(word, stand_ins[word[0]] + word[1:]) for word in self._words]

        def hide(string: str) -> str:
            # The template may look for a tag of its own, such as "</think>", in a message.
            tags = _tags_in(chat.template.source).intersection(_TAG.findall(string))
            kept = [(_replaced(tag, hidden_marks), tag) for tag in tags if tag not in self._listing]
            return _replaced(string, [*hidden_marks, *kept, *hidden_words])

        hidden = chat.with_strings(hide)
        if hidden == chat:
            return text
        disguised = hidden.render().text
        if _replaced(disguised, [(new, old) for old, new in stand_ins.items()]) == text:
            return disguised
        # The template acts on what was hidden. That is harmless if it only escapes or drops it.
        token = re.compile("|".join(map(re.escape, sorted(self.spellings, key=len, reverse=True))))
        for found, own in itertools.zip_longest(token.findall(text), token.findall(disguised)):
            if found != own:
                raise ValueError(
                    "a message spells a special token, and the template changes such text, so "
                    f"{found or own!r} cannot be told from the template's own. If you trust the "
                    "messages, pass split_special_tokens=False."
                )
        return text

    def positions(self, tokens: HostFields) -> list[int]:
        return [at for at, token in enumerate(tokens["ids"].tolist()) if token in self.texts]

    def spelled(self, tokens: HostFields, text: str) -> tuple[list[int], list[int]]:
        """The positions in `tokens` of the special tokens that `text` spells, and of the others."""
        found: tuple[list[int], list[int]] = [], []
        for at in self.positions(tokens):
            span = text[tokens["start"][at] : tokens["end"][at]]
            found[self.texts[tokens["ids"][at]] not in span].append(at)
        return found


@functools.lru_cache(maxsize=16)
def _tags_in(template: str) -> frozenset[str]:
    return frozenset(_TAG.findall(template))


def _replaced(text: str, replacements: list[tuple[str, str]]) -> str:
    for old, new in replacements:
        text = text.replace(old, new)
    return text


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
    model = pipeline.model
    if isinstance(model, SentencePiece) and model.normalizer.dummy == "first":
        normalizer = dataclasses.replace(model.normalizer, dummy="none")
        model = dataclasses.replace(model, normalizer=normalizer)
    return dataclasses.replace(pipeline, pre_tokenizers=tuple(stages), model=model)


def _rows(tokenized: Tokenized) -> list[HostFields]:
    runs = zip(tokenized.starts.tolist(), tokenized.lengths.tolist(), strict=True)
    return [_sliced(tokenized.fields, start, start + length) for start, length in runs]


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
