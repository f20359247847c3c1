"""Which tokens are added to a model's vocabulary, with which ids and flags.

First come those of the `tokenizer.json`, as `tokenizers` reads them. Then come those that only the
files beside it list, as `transformers` adds them, and last those of `Tokenizer.with_tokens`.
"""

import dataclasses
from collections.abc import Collection, Container, Iterable, Mapping

from jaxops.text.load.config import ROLES, Config, content
from jaxops.text.load.formats import class_tokens
from jaxops.text.load.spec import Spec
from jaxops.text.stages.added_tokens import AddedToken
from jaxops.text.stages.models.vocab import MAX_ID, Model, check_sizes

FLAGS = "lstrip", "rstrip", "single_word", "normalized", "special"
NO_ID = -1  # Of a token that is yet to be added.


def read_added_tokens(
    spec: Spec, model: Model, config: Config, renumber: bool, extra: Iterable[AddedToken]
) -> list[AddedToken]:
    """All the added tokens. If the siblings or `extra` change any, `config.corrections` says so.

    Args:
        renumber: give the tokens of `spec` the ids that `tokenizers` assigns, not the listed ones.
    """
    described = _read_described(spec["added_tokens"], model, renumber)
    has_class = spec["tokenizer_class"].value is not None
    is_bare = has_class and spec["model"]["type"].value != "SentencePiece"
    listed = _listed(config)
    with_flags = {} if config.is_legacy else {token.content: token for token, _ in listed}
    # A bare vocabulary's converter gave its special tokens the usual flags, which files override.
    overridden = with_flags.keys() | config.replaced_tokens(class_tokens(spec, config))
    usual = {text: described[text] for text in described if text not in overridden}
    added = _Adder(model, usual.copy() if is_bare else described.copy())
    _add_listed(added, listed, config, keep_ids=not (renumber or is_bare))
    _add_special(added, config, usual if is_bare else {})
    for token in extra:
        added.add(token, Spec(None, "with_tokens"))
    check_sizes(Spec(None, "the added tokens"), added.tokens)

    # The fingerprint of the files alone stands for these tokens.
    if is_bare:
        described |= {text: token for text, token in with_flags.items() if text}
    if not _match_alike(described, added.tokens, spec["normalizer"].value is not None):
        config.corrections["added_tokens"] = sorted(map(dataclasses.astuple, added.tokens.values()))
    return list(added.tokens.values())


def _read_token(entry: Spec, token_id: int, special: bool = False) -> AddedToken:
    """From a string or from an object with flags. With `special`, it is special in any case."""
    flags = entry if isinstance(entry.value, dict) else Spec({})
    special = flags.get("special", bool, False) or special
    return AddedToken(
        content(entry),
        token_id,
        normalized=flags.get("normalized", bool, not special),
        special=special,
        **{name: flags.get(name, bool, False) for name in ("lstrip", "rstrip", "single_word")},
    )


def _read_described(spec: Spec, model: Model, renumber: bool) -> dict[str, AddedToken]:
    entries = [] if spec.value is None else list(spec)
    check_sizes(spec, [entry.get("content", str) for entry in entries])
    # No two tokens may share an id, either as they are listed or after renumbering.
    by_final_id = dict(zip(model.vocab.values(), model.vocab, strict=True))
    by_listed_id = dict(by_final_id)
    added: dict[str, AddedToken] = {}
    next_id = model.size
    for entry in entries:
        text, token_id = entry.get("content", str), entry.count("id", MAX_ID)
        if not text:
            continue
        _reserve_id(by_listed_id, token_id, text, entry)
        earlier = added.get(text)
        if renumber:
            token_id = earlier.id if earlier else model.vocab.get(text, next_id)
            next_id += token_id == next_id
        _reserve_id(by_final_id, token_id, text, entry)
        token = _read_token(entry, token_id)
        added[text] = dataclasses.replace(token, special=True) if _is_special(earlier) else token
    return added


def _is_special(token: AddedToken | None) -> bool:
    return token is not None and token.special


def _reserve_id(owners: dict[int, str], token_id: int, text: str, entry: Spec) -> None:
    if owners.setdefault(token_id, text) != text:
        entry["id"].refuse(f"duplicate id {token_id}, of both {owners[token_id]!r} and {text!r}")


class _Adder:
    """Adds tokens as `tokenizers` does: a known one keeps its id, and a new one gets the next."""

    def __init__(self, model: Model, tokens: dict[str, AddedToken]) -> None:
        self.vocab, self.tokens = model.vocab, tokens
        self.added_ids = {token.id for token in tokens.values()}
        self.model_ids = set(model.vocab.values())
        self.next_id = max(model.size, max(self.added_ids, default=-1) + 1)

    def has(self, text: str) -> bool:
        return text in self.tokens or text in self.vocab

    def add(self, token: AddedToken, field: Spec, new_id: int | None = None) -> int:
        """Add `token`, or replace its flags, and return its id. A special token stays special."""
        earlier = self.tokens.get(token.content)
        token_id = earlier.id if earlier else self.vocab.get(token.content, new_id)
        if token_id is None:
            while self.next_id in self.model_ids:  # A vocabulary with gaps has ids past its size.
                self.next_id += 1
            token_id = self.next_id
        if token_id > MAX_ID:
            field.refuse(f"{token.content!r} would get the id {token_id}; the limit is {MAX_ID}")
        special = token.special or _is_special(earlier)
        self.tokens[token.content] = dataclasses.replace(token, id=token_id, special=special)
        self.added_ids.add(token_id)
        self.next_id = max(self.next_id, token_id + 1)
        return token_id


def _listed(config: Config) -> list[tuple[AddedToken, Spec]]:
    """The tokens that a sibling lists with their ids, in order of id, and the field of each."""
    found = []
    if config.is_legacy:
        listed = config.legacy_file("added_tokens.json")
        special = {*map(config.token, ROLES), *map(content, config.extra_tokens(False))}
        for text in listed.value:
            token = _read_token(Spec(text), listed.count(text, MAX_ID), text in special)
            found.append((token, listed[text]))
    else:
        listed = config.spec["added_tokens_decoder"]
        for key in listed.expect(dict):
            if not (key.isascii() and key.isdigit() and len(key) < 10):
                listed.refuse(f"expected ids as keys, found {key!r}")
            listed[key].expect(dict)
            found.append((_read_token(listed[key], int(key)), listed[key]))
    return sorted(found, key=lambda pair: pair[0].id)


def _add_listed(
    added: _Adder, listed: list[tuple[AddedToken, Spec]], config: Config, keep_ids: bool
) -> None:
    """With `keep_ids`, as for rank files, a new token gets its listed id even after a gap."""
    moved, described_ids = [], set(added.added_ids)
    for token, field in listed:
        # `added_tokens.json` has no flags, and yields to what the main file says of a token or id.
        yields = config.is_legacy and (token.content in added.tokens or token.id in described_ids)
        if yields or not token.content:
            continue
        is_kept = keep_ids and token.id not in added.added_ids
        if (token_id := added.add(token, field, token.id if is_kept else None)) != token.id:
            moved.append(f"{field.path} lists {token.content!r:.80} as {token.id}, not {token_id}")
    if moved:
        others = f", and {len(moved) - 1} more differ" if len(moved) > 1 else ""
        config.warnings.append(
            f"{moved[0]}{others}. As in transformers, a known token keeps its id and a new one "
            "gets the next. Check that the files belong together."
        )


def _add_special(added: _Adder, config: Config, with_usual_flags: Container[str]) -> None:
    """Add the named tokens, then the others. The last mention of a new one gives its flags."""
    settled = set(added.tokens)
    for key, field in (*config.named.items(), *(("", each) for each in config.extra_tokens())):
        if not (text := content(field)):
            continue
        is_new = not added.has(text)
        if text not in settled or (text in with_usual_flags and isinstance(field.value, dict)):
            token = _read_token(field, NO_ID, special=True)
        elif key:
            token = added.tokens[text]
        else:
            continue
        token_id = added.add(dataclasses.replace(token, special=True), field)
        if is_new and key in config.overrides:
            config.warnings.append(
                f"{key}={text!r} is not in the vocabulary, so it is added with the id {token_id}. "
                "The model's embeddings must have a row for it."
            )


def _match_alike(
    first: Mapping[str, AddedToken], second: Mapping[str, AddedToken], has_normalizer: bool
) -> bool:
    """Whether two sets of added tokens give the same ids for every text."""
    if first == second:
        return True
    if has_normalizer or first.keys() != second.keys():
        return False
    # With no normalizer, `normalized` only says which of two tokens that overlap is found first.
    return not _can_overlap(first) and all(
        dataclasses.replace(token, normalized=second[text].normalized) == second[text]
        for text, token in first.items()
    )


def _can_overlap(texts: Collection[str]) -> bool:
    """False if no text can begin inside another. It may be true when none can."""
    if not {text[0] for text in texts}.isdisjoint("".join(text[1:] for text in texts)):
        return True
    ordered = sorted(texts)
    return any(map(str.startswith, ordered[1:], ordered))
