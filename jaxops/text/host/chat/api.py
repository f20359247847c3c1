"""`render_chat` and `tokenize_chat`."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops import _checks
from jaxops.batching.padding import Strategy
from jaxops.batching.ragged import Ragged
from jaxops.text.core.struct import struct
from jaxops.text.host.assembly import Sequences, assemble
from jaxops.text.host.chat import turns
from jaxops.text.host.chat.messages import ConversationError
from jaxops.text.host.chat.rendering import Chat, blame_conversation, read_chats
from jaxops.text.host.chat.special_tokens import SpecialTokens, tokenize_rendered
from jaxops.text.host.chunks import tokenize_texts
from jaxops.text.host.collector import Tokenized
from jaxops.text.host.texts import Blocks, from_list
from jaxops.text.host.tokenize import check_rows, checked_device, width_rule
from jaxops.text.layout import Layout, Padding, Side
from jaxops.text.stages.pipeline import Pipeline
from jaxops.text.tokenizer import Tokenizer, check_tokenizer
from jaxops.text.types import Encoding

Conversations = Iterable[Sequence[Mapping[str, Any]]]
Tools = Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]] | None]


@struct
class ChatEncoding(Encoding[np.ndarray, np.ndarray]):
    """The `Encoding` that `tokenize_chat` gives.

    Attributes:
        assistant_mask: bool `[rows, length]`, true on each assistant message and on the token that
            ends its turn. It is not shifted. None with `return_assistant_mask=False`.
    """

    assistant_mask: Any = None


def render_chat(
    tokenizer: Tokenizer,
    conversations: Conversations,
    *,
    add_generation_prompt: bool = False,
    continue_final_message: bool = False,
    tools: Tools | None = None,
    chat_template: str | None = None,
    **variables: Any,
) -> list[str]:
    """Each conversation as the text that the model was trained on. Needs the `chat` extra.

    To get ids, use `tokenize_chat`: in this text, a special token that a message spells can no
    longer be told from the template's.

    Args:
        tokenizer: from `load_tokenizer`.
        conversations: a list of lists of messages, such as `{"role": "user", "content": "Hi"}`.
        add_generation_prompt: end with the header of a new assistant message.
        continue_final_message: end inside the last message, for the model to go on with it.
        tools: the JSON schemas of the functions that the model may call, or a list of them, or
            None, for each conversation.
        chat_template: a Jinja template, or the name of one of the tokenizer's. By default the
            tokenizer's own.
        **variables: for the template, such as `enable_thinking=False` or `documents=`.

    Raises:
        ConversationError: a conversation is malformed, or the template rejects it.
    """
    check_tokenizer("render_chat", tokenizer)
    chats = read_chats(
        render_chat,
        tokenizer,
        conversations,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        tools=tools,
        chat_template=chat_template,
        variables=variables,
    )
    texts = []
    for index, chat in enumerate(chats):
        with blame_conversation(index):
            texts.append(chat.render().text)
    return texts


def tokenize_chat(
    tokenizer: Tokenizer,
    conversations: Conversations,
    *,
    add_generation_prompt: bool = False,
    continue_final_message: bool = False,
    tools: Tools | None = None,
    chat_template: str | None = None,
    return_assistant_mask: bool = True,
    split_special_tokens: bool = True,
    add_special_tokens: bool = False,
    padding: Strategy = "longest",
    pad_to_multiple_of: int | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    device: jax.Device | None = None,
    batch_size: int | None = None,
    padding_side: Side = "right",
    truncation_side: Side = "right",
    pad_id: int | None = None,
    return_offsets: bool = False,
    **variables: Any,
) -> ChatEncoding:
    """Tokenize conversations to padded NumPy arrays, with a mask of what the assistant wrote.

    Args:
        return_assistant_mask: find the assistant's turns, and raise if one cannot be found. A row
            without any, outside a prompt, gives a warning.
        split_special_tokens: keep a special token that a message, tool or variable spells as plain
            text. Pass False only for text that you trust.
        add_special_tokens: also add what `tokenize` adds. Chat templates write their own.

    The other arguments are those of `render_chat` and `tokenize`. Offsets are into the text that
    `render_chat` gives.
    """
    name = "tokenize_chat"
    check_tokenizer(name, tokenizer)
    pad = Padding.from_arguments(name, tokenizer, padding_side, pad_id)
    width_for = width_rule(name, padding, max_length, pad_to_multiple_of)
    layout = Layout(
        tokenizer._post_processor,
        is_pair=False,
        max_length=max_length,
        add_special_tokens=add_special_tokens,
        truncation="longest_first",
        truncation_side=truncation_side,
        is_split_into_words=False,
    )
    check_rows(name, layout, stride, batch_size)
    chats = read_chats(
        tokenize_chat,
        tokenizer,
        conversations,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        tools=tools,
        chat_template=chat_template,
        variables=variables,
    )
    fields, splits = _tokenize_chats(
        tokenizer,
        chats,
        checked_device(name, device),
        batch_size,
        find_turns=_checks.flag(name, "return_assistant_mask", return_assistant_mask),
        guard=_checks.flag(name, "split_special_tokens", split_special_tokens),
    )

    def arrange(fields: dict[str, np.ndarray], layout: Layout, pad: Padding) -> Encoding[Any, Any]:
        tokenized = Tokenized.of_rows(fields, splits)
        return assemble(
            name, [Sequences(tokenized, 0)], tokenized.valid, layout, stride, pad, width_for
        )

    in_turn = fields.pop("in_turn")
    encoding = arrange(fields if return_offsets else {"ids": fields["ids"]}, layout, pad)
    mask = None
    if return_assistant_mask:
        # The mask is cut and padded as the ids are, by standing in for them. No id is negative.
        marks = arrange({"ids": -in_turn.astype(np.int32)}, layout, Padding(pad.side, 0))
        mask = marks.ids < 0
        if not (add_generation_prompt or continue_final_message):
            _warn_of_empty_masks(mask, encoding)
    values = {field.name: getattr(encoding, field.name) for field in dataclasses.fields(encoding)}
    return ChatEncoding(**values, assistant_mask=mask)


def chat_rows(
    tokenizer: Tokenizer,
    conversations: Conversations,
    *,
    tools: Tools | None = None,
    chat_template: str | None = None,
    split_special_tokens: bool = True,
    device: jax.Device | None = None,
) -> tuple[Ragged[np.ndarray], Ragged[np.ndarray]]:
    """The unpadded ids and assistant masks of training data. This is for `corpus`.

    A conversation in which the assistant writes nothing is a `ConversationError` here.
    """
    chats = read_chats(
        tokenize_chat,
        tokenizer,
        conversations,
        add_generation_prompt=False,
        continue_final_message=False,
        tools=tools,
        chat_template=chat_template,
        variables={},
    )
    device = checked_device("tokenize_chat", device)
    fields, splits = _tokenize_chats(
        tokenizer, chats, device, None, find_turns=True, guard=split_special_tokens
    )
    counts = np.append(0, fields["in_turn"].cumsum())[splits]
    for index in np.flatnonzero(np.diff(counts) == 0)[:1].tolist():
        raise ConversationError(index, "it has no message with the role 'assistant'")
    return Ragged(fields["ids"], splits), Ragged(fields["in_turn"], splits)


def _tokenize_chats(
    tokenizer: Tokenizer,
    chats: Iterable[Chat],
    device: jax.Device,
    batch_size: int | None,
    *,
    find_turns: bool,
    guard: bool,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The tokens of all chats end to end, and `int64[chats + 1]`, where each chat begins.

    The fields are those of `Pipeline.run` with offsets, and the assistant mask as `"in_turn"`.
    """
    added = {token.id: token.content for token in tokenizer.added_tokens}
    named = {id: added.get(id) or tokenizer.id_to_token(id) for id in tokenizer.special_ids}
    special = SpecialTokens({id: token for id, token in named.items() if token})
    unmatched = [token for id, token in special.texts.items() if id not in added]
    texts, disguised, spans = [], [], []
    for index, chat in enumerate(chats):
        with blame_conversation(index):
            rendering = chat.render()
            texts.append(rendering.text)
            disguised.append(special.disguise(chat, rendering.text) if guard else rendering.text)
            found = find_turns and turns.assistant_spans(chat, rendering, disguised[-1], special)
            spans.append(found or [])
        if spelled := [token for token in unmatched if token in disguised[-1]]:
            raise ValueError(
                f"tokenize_chat: the template writes {spelled[0]!r}, a control token that this "
                "tokenizer never finds in text. Load the model's folder with its config, or use "
                f"tokenizer.with_tokens({spelled!r:.200}, special=True)."
            )

    def tokenize(pipeline: Pipeline, strings: list[str], split: bool) -> Tokenized:
        blocks: Blocks = [from_list(strings or [""])]
        return tokenize_texts(
            pipeline, blocks, device, batch_size, split_special_tokens=split, offsets=True
        )

    rows = tokenize_rendered(
        tokenizer._pipeline, special, texts, disguised if guard else [], tokenize
    )
    for tokens, text, its_spans in zip(rows, texts or [""], spans or [[]], strict=True):
        tokens["in_turn"] = turns.mask_of(tokens, its_spans, text, special)
    fields = {name: np.concatenate([tokens[name] for tokens in rows]) for name in rows[0]}
    return fields, np.cumsum([0, *(len(tokens["ids"]) for tokens in rows[: len(texts)])])


def _warn_of_empty_masks(mask: np.ndarray, encoding: Encoding[Any, Any]) -> None:
    sources = np.arange(len(mask)) if encoding.source_rows is None else encoding.source_rows
    empty = np.setdiff1d(sources, sources[mask.any(axis=1)])
    if len(empty):
        was_cut = encoding.truncated[sources == empty[0]].any()
        cause = "within max_length" if was_cut else "with the role 'assistant'"
        warnings.warn(
            f"tokenize_chat: `assistant_mask` is all false for {len(empty)} of the conversations: "
            f"number {empty[0]} has no message {cause} to learn from. For prompts, pass "
            "add_generation_prompt=True or return_assistant_mask=False.",
            stacklevel=3,
        )
