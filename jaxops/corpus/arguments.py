"""Checking the arguments of `tokenize_files`, and warning of those that look like mistakes."""

import codecs
import io
import os
import typing
import warnings
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

import jax

from jaxops import _checks, text
from jaxops.corpus.formats import Format, RecordReader, Unit
from jaxops.corpus.inputs import Input
from jaxops.corpus.messages import printable
from jaxops.corpus.storage import part_counts
from jaxops.text.template import leading_ids

_LARGEST_DOCUMENT_BYTES = 128_000_000  # What fits the tokenizer's largest chunk after normalizing.


class Default(str):
    """A default that can be told from the same value given by the caller."""


def _message(name: str, value: object, rule: str, fix: str = "") -> str:
    return _checks.message("tokenize_files", name, f"is {value!r}", rule, fix)


def check_files(files: Iterable[str | os.PathLike[str]]) -> list[str | os.PathLike[str]]:
    if isinstance(files, str | bytes | os.PathLike | Set) or not isinstance(files, Iterable):
        raise TypeError(_message("files", files, "be a list of paths, in order"))
    if not (listed := list(files)):
        raise ValueError(_message("files", listed, "not be empty", "Did a pattern match nothing?"))
    return listed


def check_reader(
    format: object,
    field: str,
    unit: Unit,
    max_document_bytes: int,
    encoding: str | None,
    quoting: bool,
    chat: bool = False,
) -> RecordReader:
    if format is not None:
        _checks.choice("tokenize_files", "format", format, typing.get_args(Format))
    _checks.choice("tokenize_files", "unit", unit, typing.get_args(Unit))
    if not isinstance(field, str):
        raise TypeError(_message("field", field, "be the name of a field or column"))
    name, most = "max_document_bytes", _LARGEST_DOCUMENT_BYTES
    limit = _checks.integer("tokenize_files", name, max_document_bytes, least=1, most=most)
    quoting = _checks.flag("tokenize_files", "quoting", quoting)
    if chat := _checks.flag("tokenize_files", "chat", chat):
        field = "messages" if isinstance(field, Default) else field
    return RecordReader(str(field), unit, limit, _check_encoding(encoding), quoting, chat)


def check_chat_template(chat: bool, chat_template: object) -> None:
    if chat_template is not None and not chat:
        rule = "be None without `chat`"
        raise ValueError(_checks.message("tokenize_files", "chat_template", "is given", rule))


def _check_encoding(encoding: str | None) -> str | None:
    """Python's own name for it, so that another spelling resumes the same run; None for UTF-8."""
    if encoding is None:
        return None
    rule = "name a text encoding, such as 'cp1252' or 'shift_jis'"
    if not isinstance(encoding, str):
        raise TypeError(_message("encoding", encoding, rule))
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # Refuses codecs such as "zip" too.
        name = codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise ValueError(_message("encoding", encoding, rule)) from None
    return None if name in ("utf-8", "utf-8-sig") else name


def check_shard(shard: object, folder: Path) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(_message("shard", shard, "be a pair (index, count)"))
    index = _checks.integer("tokenize_files", "shard[0]", shard[0], least=0)
    count = _checks.integer("tokenize_files", "shard[1]", shard[1], least=1)
    if index >= count:
        raise ValueError(_message("shard", shard, f"have an index from 0 to {count - 1}"))
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but the shards need a folder")
    for other in part_counts(folder) - {count}:
        raise ValueError(
            f"{folder} holds a run in {other} part(s), but this one has {count}. Use the same "
            "--shard I/N as before, or another folder."
        )
    return index, count


def separator_id(tokenizer: text.Tokenizer, separator: str | None) -> int | None:
    if separator is None:
        if tokenizer.eos_id is None:
            raise ValueError(
                "the tokenizer has no end token. Name the token that ends a document with "
                "--separator, such as '[SEP]', or pass --separator '' for none."
            )
        return tokenizer.eos_id
    return token_id(tokenizer, "separator", separator)


def token_id(tokenizer: text.Tokenizer, name: str, token: str | None) -> int | None:
    if not isinstance(token, str | None):
        raise TypeError(_message(name, token, "be a token's text"))
    if token and tokenizer.token_to_id(token) is None:
        raise ValueError(_message(name, token, "be in the tokenizer's vocabulary"))
    return tokenizer.token_to_id(token) if token else None


def _warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=5)  # From the caller of `tokenize_files`.


def warn_of_missing_begin(tokenizer: text.Tokenizer) -> None:
    if ids := leading_ids(tokenizer):
        token = tokenizer.id_to_token(ids[0])
        _warn(
            f"this tokenizer begins every text with {token!r}, but these documents will not. Pass "
            f"--begin {token!r} to add it, or --begin '' if that is what you want."
        )


def warn_of_mostly_skipped(skipped: int, documents: int) -> None:
    if skipped > max(1, documents):
        _warn(f"{skipped:,} of {skipped + documents:,} records were skipped in all.")


def warn_of_unused_field(field: str, inputs: list[Input]) -> None:
    formats = {each.format for each in inputs if each.format}
    if formats == {"text"} and not isinstance(field, Default):
        _warn(
            f"--field {field!r} has no effect, because every input is read as plain text. Pass "
            "--format if they are tables or JSON."
        )


def choose_devices(devices: Sequence[jax.Device] | None) -> list[jax.Device]:
    if devices is None:
        local = jax.local_devices()
        return local[:1] if local[0].platform == "cpu" else local  # One CPU device has every core.
    chosen = list(devices) if isinstance(devices, Sequence) else []
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(_message("devices", devices, "be a list from jax.local_devices()"))
    return chosen
