"""Finding the assistant's turns in a rendered conversation, for the assistant mask.

A turn is what the template wrote for an assistant's message. The model does not write its header,
which is the template's generation prompt, nor the whitespace after the token that ends it.
"""

import contextlib
import re

import numpy as np

from jaxops.text.host.chat.messages import (
    ASSISTANT_ROLES,
    Message,
    Rendering,
    Span,
    TemplateFailure,
)
from jaxops.text.host.chat.rendering import Chat
from jaxops.text.host.chat.special_tokens import SpecialTokens
from jaxops.text.host.collector import HostFields

# Headers are compared in these units, so that "<think>" and "<tool_call>" share no "<t".
_UNITS = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|[^\s<\[]+|.", re.DOTALL)
_PROBE = "Qzxj"  # A message that no template would write by itself.


def assistant_spans(
    chat: Chat, rendering: Rendering, disguised: str, special: SpecialTokens
) -> list[Span]:
    """The ranges of the text that the assistant wrote. Raises `ValueError` if one is not found.

    Args:
        disguised: the text, in which only the template's own special tokens are spelled.
    """
    roles = [message["role"] for message in chat.messages]
    for index, role in enumerate(roles):
        if role not in ASSISTANT_ROLES and role.strip().lower() in ASSISTANT_ROLES:
            raise ValueError(f"message {index} has the role {role!r}; write it as 'assistant'")
    indices = [index for index, role in enumerate(roles) if role in ASSISTANT_ROLES]
    openers = [index for index in indices if not index or roles[index - 1] not in ASSISTANT_ROLES]
    # The header can depend on who spoke before, as DeepSeek's does after a tool.
    first_after = {roles[index - 1] if index else None: index for index in reversed(openers)}
    headers = [_header(chat.messages[:index], chat) for index in first_after.values()]
    call_end = _end_of_calls(chat, indices, special.spellings)

    def with_text(turn: list[Span]) -> list[Span]:  # Other loops over the messages leave spaces.
        return [(start, stop) for start, stop in turn if not disguised[start:stop].isspace()]

    turns = [with_text(rendering.spans[index]) for index in indices]
    rebuilt = list(filter(None, map(with_text, rendering.rebuilt)))
    if not any(turns) and len(rebuilt) in (len(indices), len(openers)):
        turns = rebuilt
    spans = []
    for index, turn in zip(indices, turns, strict=False):
        turn = turn or _turn_by_prefixes(chat, index, rendering.text)
        start, stop = turn[0]
        written = rendering.text[start:stop]
        turn[0] = start + max(_header_length(header, written) for header in headers), stop
        turn[-1] = turn[-1][0], _end_of_turn(disguised, turn[-1], headers, special.spellings)
        for start, stop in turn:
            if disguised.startswith(call_end, stop) and not disguised.endswith(call_end, 0, stop):
                stop += len(call_end)
            spans.append((start, stop))
    return spans


def _header(before: list[Message], chat: Chat) -> str:
    """What the template writes between the messages `before` and the assistant's own words."""
    if not any(message["role"] == "user" for message in before):  # Many templates require one.
        before = [*before, {"role": "user", "content": "Hello"}]
    plain, prompted = (chat.render_other(before, prompt).text for prompt in (False, True))
    if prompt := prompted[_shared_length(plain, prompted) :]:
        return prompt
    # The template has no generation prompt, or writes it always.
    answered = chat.render_other([*before, {"role": "assistant", "content": _PROBE}], False)
    spans = answered.spans[-1]
    start = spans[0][0] if spans else _shared_length(plain, answered.text)
    stop = max(answered.text.find(_PROBE, start), start)
    return answered.text[start:stop].rstrip(" ")  # A space belongs to the word after it.


def _header_length(header: str, turn: str) -> int:
    """How much of the start of `turn` is `header`, even if they are indented differently."""
    unindented = turn.lstrip()
    if shared := _shared_length(header.lstrip(), unindented):
        return len(turn) - len(unindented) + shared
    return _shared_length(header, turn)


def _shared_length(first: str, second: str) -> int:
    """The length of the longest run of whole units that both texts begin with."""
    if second.startswith(first):
        return len(first)
    units = _UNITS.finditer(first)
    return next(unit.start() for unit in units if not second.startswith(unit[0], unit.start()))


def _turn_by_prefixes(chat: Chat, index: int, text: str) -> list[Span]:
    """For a template whose loop cannot be traced: what the message adds to those before it."""
    before = chat.render_other(chat.messages[:index], False).text if index else ""
    is_last = index + 1 == len(chat.messages) and not chat.add_generation_prompt
    through = text if is_last else chat.render_other(chat.messages[: index + 1], False).text
    if before == through or not through.startswith(before) or not text.startswith(through):
        raise ValueError(
            f"the assistant's message {index} cannot be found in the template's text. If you need "
            "no mask, pass return_assistant_mask=False."
        )
    return [(len(before), len(through))]


def _end_of_calls(chat: Chat, indices: list[int], special_tokens: tuple[str, ...]) -> str:
    """The token after which a model waits for its tools, or "".

    Once their results follow, Gemma 4's template writes that token as the start of those.
    """
    index = next((index for index in indices if chat.messages[index].get("tool_calls")), None)
    if index is not None:
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": chat.messages[index]["tool_calls"],
        }
        with contextlib.suppress(TemplateFailure):
            waiting = chat.render_other([*chat.messages[:index], call], False)
            for _, stop in waiting.spans[-1][-1:]:
                return max(
                    filter(waiting.text[:stop].endswith, special_tokens), key=len, default=""
                )
    return ""


def _end_of_turn(text: str, span: Span, headers: list[str], special_tokens: tuple[str, ...]) -> int:
    start, stop = span
    turn = text[start:stop].rstrip()
    if turn.endswith(special_tokens):
        return start + len(turn)
    # Some models, such as GLM, end their turn by writing the next one's header.
    following = [token for token in special_tokens if text.startswith(token, stop)]
    ends = [token for token in following if not any(token in header for header in headers)]
    return stop + max(map(len, ends), default=0)


def mask_of(tokens: HostFields, spans: list[Span], text: str, special: SpecialTokens) -> np.ndarray:
    """`bool[tokens]`: true for each token that has a character in one of `spans`."""
    inside = np.zeros(len(text) + 1, np.int32)
    for start, stop in spans:
        inside[start + 1 : stop + 1] = 1
    counts, starts, ends = inside.cumsum(), tokens["start"].copy(), tokens["end"].copy()
    for at in special.positions(tokens):
        # A special token's span also has the whitespace that it stripped from its neighbours.
        spelled = text[starts[at] : ends[at]]
        if spelled.strip():
            starts[at], ends[at] = (
                ends[at] - len(spelled.lstrip()),
                starts[at] + len(spelled.rstrip()),
            )
    return counts[ends] > counts[starts]
