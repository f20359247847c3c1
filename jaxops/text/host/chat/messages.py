"""Checking conversations, and copying them to the plain data that a template may see."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxops.text.load.reading import one_line

Message = dict[str, Any]
Span = tuple[int, int]  # The start and stop of a range of characters.

ASSISTANT_ROLES = "assistant", "model"

# The names under which APIs return a model's reasoning. Templates read the first two.
_REASONING = "reasoning_content", "thinking", "reasoning"
_MAX_DEPTH = 100


@dataclasses.dataclass(frozen=True)
class Rendering:
    """A conversation as text.

    Attributes:
        spans: for each message, the ranges of `text` that the template wrote while its loop was at
            that message. A loop inside a macro or a `set` block leaves none.
        rebuilt: the same for each assistant message that the template built itself, as Mistral's
            do when they merge neighbours.
    """

    text: str
    spans: list[list[Span]]
    rebuilt: list[list[Span]]

    def cut(self, length: int) -> "Rendering":
        spans, rebuilt = (
            [[(min(start, length), min(stop, length)) for start, stop in each] for each in group]
            for group in (self.spans, self.rebuilt)
        )
        return Rendering(self.text[:length], spans, rebuilt)


class ConversationError(ValueError):
    """A conversation is malformed, or the chat template rejects it.

    Attributes:
        index: its position in `conversations`.
        reason: what is wrong, with the template's own message if it gave one.
    """

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason

    def __str__(self) -> str:
        return one_line(f"conversation {self.index}: {self.reason}")


class TemplateFailure(Exception):
    """A template could not be compiled, or failed on some messages."""


def read_conversation(conversation: object) -> list[Message]:
    """A copy of the messages, as `transformers` prepares them. Raises `ValueError`."""
    copied = plain_data(conversation, "messages")
    if not isinstance(copied, list):
        raise ValueError(f"expected a list of messages, found {type(conversation).__name__}")
    if not copied:
        raise ValueError("it has no messages")
    return [_read_message(index, message) for index, message in enumerate(copied)]


def _read_message(index: int, fields: object) -> Message:
    if not isinstance(fields, dict):
        found = type(fields).__name__
        raise ValueError(f"message {index} is a {found}, not a dict with 'role' and 'content'")
    # APIs and Parquet files give None for an absent field, which a template would write as "None".
    message = {key: value for key, value in fields.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise ValueError(
            f"message {index} has no string as its 'role'; it has {list(message)!r:.200}"
        )
    if len(message) == 1:
        raise ValueError(f"message {index} has no 'content'")
    for name in _REASONING:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def plain_data(value: Any, path: str, depth: int = 0) -> Any:
    """A copy of `value` made of JSON's types. A template could call another object's methods.

    `path` names the value in the `ValueError` for one that has no such form.
    """
    if isinstance(value, str):
        try:
            return value.encode().decode()  # This also drops a subclass.
        except UnicodeEncodeError as error:
            raise ValueError(f"{path} has a lone surrogate at character {error.start}") from None
    if value is None or type(value) in (bool, int, float):
        return value
    if depth > _MAX_DEPTH:
        raise ValueError(f"{path:.80}... is nested over {_MAX_DEPTH} deep, or contains itself")
    if isinstance(value, Mapping):
        return {
            plain_data(key, path): plain_data(item, f"{path}[{key!r}]", depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain_data(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, np.ndarray | np.generic):  # pandas holds lists as arrays.
        return plain_data(value.tolist(), path, depth + 1)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain_data(dataclasses.asdict(value), path, depth + 1)
    if callable(getattr(value, "model_dump", None)):  # Pydantic, as in OpenAI's client.
        return plain_data(value.model_dump(), path, depth + 1)
    fix = " Pass its JSON schema." if callable(value) else ""
    raise ValueError(f"{path} is of type {type(value).__name__}, which JSON does not have.{fix}")


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Plain data with `function` applied to every string, keys included."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, list):
        return [map_strings(function, item) for item in value]
    if isinstance(value, dict):
        return {map_strings(function, k): map_strings(function, v) for k, v in value.items()}
    return value
