"""The added tokens and the template that a config gives to a file that has neither."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxops.text.load.config import Config, content
from jaxops.text.load.formats import JsonObject


class Ends(NamedTuple):
    """Whether each text gets a begin token, and an end token."""

    bos: bool
    eos: bool


def has_settings(config: Config) -> bool:
    """Whether a file beside the main one, other than the model's config, is for `transformers`."""
    return bool(config.siblings.keys() - {"config.json"})


def with_config(
    config: Config,
    vocab: Mapping[str, int],
    named: Mapping[str, str],
    ends: Ends,
    special: Mapping[str, int],
) -> JsonObject:
    """The fields `added_tokens` and `post_processor`.

    `named` has the token of each role and `ends` the template, unless the config says otherwise.
    `special` has more special tokens, which need not be in `vocab`.
    """
    ids = {**vocab, **special}
    added = {token["content"]: token["id"] for token in config.added_tokens(ids, named)}
    added |= special
    around = []
    for role, by_default in zip(Ends._fields, ends, strict=True):
        token_id = None
        if config.spec.get(option := f"add_{role}_token", bool, by_default):
            token = config.token_in_use(role, named.get(role, ""))
            if (token_id := ids.get(token, _listed_id(config, token))) is None:
                config.spec[option].refuse(f"needs the {role}_token, but {token!r} is not a token")
            added[token] = token_id
        around.append(token_id)
    config.corrections["control_tokens"] = "found in text"  # Any sibling file can be the cause.
    return {
        "added_tokens": [{"content": t, "id": id_, "special": True} for t, id_ in added.items()],
        "post_processor": template(*around),
    }


def _listed_id(config: Config, token: str) -> int | None:
    """The id that `added_tokens_decoder` or `added_tokens.json` gives to a token."""
    listed, legacy = config.spec["added_tokens_decoder"], config.legacy_file("added_tokens.json")
    for key in config.spec.get("added_tokens_decoder", dict, {}):
        if content(listed[key]) == token and key.isdecimal() and len(key) < 10:
            return int(key)
    return legacy.get(token, int, None)


def template(bos_id: int | None, eos_id: int | None) -> JsonObject:
    """A post-processor that puts these around each text of a pair."""
    ids = {name: id_ for name, id_ in (("bos", bos_id), ("eos", eos_id)) if id_ is not None}

    def around(sequence: str, type_id: int) -> list[JsonObject]:
        return [
            {"SpecialToken" if name in ids else "Sequence": {"id": name, "type_id": type_id}}
            for name in ("bos", sequence, "eos")
            if name in ids or name == sequence
        ]

    return {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": around("A", 0) + around("B", 1),
        "special_tokens": {name: {"ids": [id_]} for name, id_ in ids.items()},
    }
