"""Tokenizing batches of conversations. One that the chat template rejects is a bad record."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Sequence

import jax
import numpy as np

from jaxops import text
from jaxops.batching import Ragged
from jaxops.corpus.inputs import Batch, bad_record_error, skipped_entry
from jaxops.corpus.writer import Tokens
from jaxops.text.host.chat import ConversationError, chat_rows, render_chat
from jaxops.text.load.reading import one_line

# How many more are tried after a rejection that stops the run, to see whether it is a stray.
_NEIGHBOURS = 20


@dataclasses.dataclass(frozen=True)
class ChatOptions:
    """Arguments of `tokenize_files`."""

    chat_template: str | None
    split_special_tokens: bool
    skip_bad: bool

    def template_hash(self, tokenizer: text.Tokenizer) -> str:
        """A SHA-256 of all that decides the text. Raises if there is no usable template."""
        with contextlib.suppress(ConversationError):
            probe = [{"role": "user", "content": "Hello"}]
            render_chat(tokenizer, [probe], chat_template=self.chat_template)
        own = tokenizer.chat_template
        named = {"default": own} if isinstance(own, str) else dict(own or {})
        if self.chat_template is not None:
            named = {"default": named.get(self.chat_template, self.chat_template)}
        described = json.dumps([named, dict(tokenizer.named_tokens)], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    def tokenize(self, tokenizer: text.Tokenizer, batch: Batch, device: jax.Device) -> Tokens:
        """The tokens of the batch's conversations. Those rejected are added to `batch.skipped`."""
        tokens, rejected = self.try_each(tokenizer, batch.documents, device)
        if rejected and not self.skip_bad:
            first = min(rejected)
            source, number, _ = batch.places[first]
            later = range(first + 1, min(first + 1 + _NEIGHBOURS, len(batch.texts)))
            are_good = (index not in rejected for index in later)
            raise bad_record_error(source, number, rejected[first], first, are_good)
        for index in sorted(rejected, reverse=True):  # So that the list stays in the files' order.
            source, number, position = batch.places[index]
            batch.skipped.insert(position, skipped_entry(source, number, rejected[index]))
        return tokens

    def try_each(
        self, tokenizer: text.Tokenizer, documents: Sequence[bytes], device: jax.Device
    ) -> tuple[Tokens, dict[int, str]]:
        """The tokens of the accepted conversations, and the reason for each other, by index.

        A call fails at one rejection and its work is lost. So the next call takes only those
        before it, and calls grow again from there, which keeps the lost work linear.
        """
        records = list(map(json.loads, documents))
        pending, count = list(range(len(records))), len(records)
        rejected: dict[int, str] = {}
        values, masks, lengths = [np.zeros(0, np.int32)], [np.zeros(0, bool)], [np.zeros(1, int)]
        while pending:
            try:
                ids, mask = chat_rows(
                    tokenizer,
                    [records[index][0] for index in pending[:count]],
                    tools=[records[index][1] for index in pending[:count]],
                    chat_template=self.chat_template,
                    split_special_tokens=self.split_special_tokens,
                    device=device,
                )
            except ConversationError as error:
                rejected[pending.pop(error.index)] = one_line(error.reason).rstrip(".")
                count = max(error.index, 1)
                if not self.skip_bad:
                    last = min(rejected) + _NEIGHBOURS
                    pending = [index for index in pending if index <= last]
            else:
                values.append(ids.values)
                masks.append(mask.values)
                lengths.append(ids.lengths)
                pending, count = pending[count:], 2 * count
        rows = Ragged(np.concatenate(values), np.concatenate(lengths).cumsum())
        return Tokens(rows, np.concatenate(masks)), rejected
