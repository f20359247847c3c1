"""Mistral's `tekken.json`: ranks as in tiktoken, whose ids come after those of control tokens."""

import base64
import binascii
import reprlib

from jaxops.text.load import ranks
from jaxops.text.load.config import Config
from jaxops.text.load.formats import JsonObject
from jaxops.text.load.spec import Spec
from jaxops.text.load.templates import Ends, has_settings, template, with_config
from jaxops.text.stages.models.vocab import MAX_ID
from jaxops.text.tables import byte_alphabet

_MAX_CONTROL_TOKENS = 1 << 16
_ROLES = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>"}

# Files up to version 7 need not list their control tokens, which are then these.
_EARLY_VERSIONS = "v1", "v2", "v3", "v7"
_EARLY_TOKENS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""


def is_tekken(fields: JsonObject) -> bool:
    return "model" not in fields and "config" in fields and "vocab" in fields


def from_tekken(spec: Spec, config: Config) -> JsonObject:
    control = _control_tokens(spec)
    vocab = dict(control)
    size, entries = spec["config"].count("default_vocab_size", MAX_ID), spec["vocab"].expect(list)
    if not 256 <= (count := size - len(control)) <= len(entries):
        spec["config"]["default_vocab_size"].refuse(
            f"leaves {count} ids for ordinary tokens; expected 256 to the {len(entries)} listed"
        )
    for rank, entry in enumerate(entries[:count]):
        if (token := _token(entry, rank)) is None:
            reason = f"expected the rank {rank} and its token_bytes, found {reprlib.repr(entry)}"
        elif vocab.setdefault(token, len(control) + rank) != len(control) + rank:
            reason = f"{reprlib.repr(token)} already has the id {vocab[token]}"
        else:
            continue
        Spec(entry, f"vocab[{rank}]").refuse(reason)

    fields = ranks.as_tokenizer_json(vocab, spec["config"].get("pattern", str))
    fields["model"]["control"] = list(control)
    if not has_settings(config):
        return fields | {"post_processor": template(control.get("<s>"), None)}
    # In a model's folder, chat templates spell the control tokens, so they are found in text.
    return fields | with_config(config, vocab, _ROLES, Ends(bos=True, eos=False), control)


def _token(entry: object, rank: int) -> str | None:
    """The entry's token in the byte alphabet, or None if it is not one for `rank`."""
    match entry:
        case {"rank": int(listed), "token_bytes": str(encoded)} if listed == rank:
            try:
                token = base64.b64decode(encoded, validate=True)
            except (binascii.Error, ValueError):
                return None
            if rank >= 256 or token == bytes([rank]):
                return byte_alphabet.from_bytes(token)
    return None


def _control_tokens(spec: Spec) -> dict[str, int]:
    """Each control token's id. Those that the file reserves but does not name are numbered."""
    listed = spec["special_tokens"]
    if listed.value is None and spec["config"].get("version", str) in _EARLY_VERSIONS:
        names = _EARLY_TOKENS.split()
    else:
        names = []
        for rank, entry in enumerate(listed):
            if entry.get("rank", int) != rank:
                entry["rank"].refuse(f"expected {rank}, since tokens are listed in order")
            names.append(entry.get("token_str", str))
    count = spec["config"].count("default_num_special_tokens", _MAX_CONTROL_TOKENS)
    if len(names) > count:
        listed.refuse(f"has {len(names)} tokens, but default_num_special_tokens is {count}")
    names += [f"<SPECIAL_{rank}>" for rank in range(len(names), count)]
    ids = {name: rank for rank, name in enumerate(names)}
    if repeated := [name for rank, name in enumerate(names) if ids[name] != rank]:
        listed.refuse(f"has {reprlib.repr(repeated[0])} twice")
    return ids
