"""From the contents of a `tokenizer.json` to a `Tokenizer`, by loading each of its stages."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxops.text import unicode
from jaxops.text.core.stream import Stage
from jaxops.text.load import formats
from jaxops.text.load.added import read_added_tokens
from jaxops.text.load.config import Config
from jaxops.text.load.spec import Spec
from jaxops.text.stages import models, normalizers, post_processors, pre_tokenizers
from jaxops.text.stages.added_tokens import AddedToken, AddedTokens
from jaxops.text.stages.decoders import SPECIAL, DecoderTables
from jaxops.text.stages.normalizers import bert
from jaxops.text.stages.normalizers.prepend import Prepend
from jaxops.text.stages.normalizers.strings import normalize_string
from jaxops.text.stages.pipeline import Pipeline
from jaxops.text.stages.pre_tokenizers import words
from jaxops.text.stages.pre_tokenizers.ascii_words import AsciiWords
from jaxops.text.stages.pre_tokenizers.byte_level import SpellBytes
from jaxops.text.stages.pre_tokenizers.metaspace import Metaspace
from jaxops.text.tables.byte_alphabet import ALPHABET
from jaxops.text.tokenizer import Settings, Tokenizer, Vocabulary

if TYPE_CHECKING:
    from jaxops.text.load.api import Recipe


def build_tokenizer(
    spec: Spec, config: Config, recipe: "Recipe", fingerprint: Callable[[], str], renumber: bool
) -> Tokenizer:
    """A tokenizer with NumPy tables.

    Args:
        fingerprint: called once `config.corrections` is complete.
        renumber: give added tokens the ids that `tokenizers` assigns, not the listed ones.
    """
    normalizer_specs = spec["normalizer"].components("normalizers")
    pre_tokenizer_specs = spec["pre_tokenizer"].components("pretokenizers")
    splitting = _stages(pre_tokenizer_specs, pre_tokenizers.LOADERS)
    post_processor = post_processors.load(spec["post_processor"])
    byte_level = bool(splitting) and isinstance(splitting[-1], SpellBytes)
    model = models.with_type(spec["model"]).load(models.LOADERS, byte_level)

    added = read_added_tokens(spec, model, config, renumber, recipe.extra_tokens)
    if _only_splits_chinese(normalizer_specs, pre_tokenizer_specs, added):
        normalizing = bert.load(normalizer_specs[0], space_chinese=False)
        splitting = words.load_bert(pre_tokenizer_specs[0], split_chinese=True)
    else:
        normalizing = _stages(normalizer_specs, normalizers.LOADERS)
    with spec["added_tokens"].blamed():
        raw = {token.content: token for token in added if not token.normalized}
        normalized = _by_normalized_text(added, normalizing)
        extractors = [AddedTokens.build(tokens) if tokens else None for tokens in (raw, normalized)]

    ids = model.vocab | {token.content: token.id for token in added}
    tokens: list[str | None] = [None] * (max(ids.values()) + 1)
    for token_id, text in (*model.shadowed, *zip(ids.values(), ids, strict=True)):
        tokens[token_id] = text
    for text, token in normalized.items():
        tokens[token.id] = text
    special = {token.content for token in added if token.special} | model.control

    if model.reads_bytes:
        splitting = splitting[:-1]
    inserts_text = any(isinstance(stage, Prepend | Metaspace | SpellBytes) for stage in splitting)
    needs_origins = any(isinstance(s, Metaspace) and s.prepend == "first" for s in splitting)
    can_split_early = bool(splitting) and not (normalized or needs_origins)
    pipeline = Pipeline(
        added=extractors[0],
        normalizers=normalizing,
        added_after_normalizing=extractors[1],
        pre_tokenizers=splitting,
        model=model.stage,
        spaces=_outer_spaces(tokens) if post_processor.trim_offsets else None,
        needs_origins=needs_origins,
        may_grow=bool(normalizing) or inserts_text,
        ascii_words=AsciiWords.ahead_of(normalizing, splitting[0]) if can_split_early else None,
    )
    named = config.named_tokens(special, formats.class_tokens(spec, config) or dict(model.roles))
    named_ids = {key: ids[token] for key, token in named.items()}
    bos, eos, pad = map(named_ids.get, ("bos_token", "eos_token", "pad_token"))
    settings = Settings(
        tuple(sorted(named.items())),
        config.model_max_length(),
        config.padding_side(),
        config.chat_template(),
        recipe,
        tuple(config.warnings),
    )
    added.sort(key=operator.attrgetter("id"))
    decoder = DecoderTables.build(spec["decoder"], tokens, special)
    special_ids = tuple(np.flatnonzero(decoder.kinds == SPECIAL).tolist())
    return Tokenizer(
        pipeline,
        decoder,
        post_processor,
        Vocabulary(fingerprint(), ids, tokens, tuple(added), special_ids),
        settings,
        pad_id=next(each for each in (pad, eos, 0) if each is not None),
        bos_id=bos,
        eos_id=eos,
    )


def _stages(
    components: list[Spec], loaders: Mapping[str, Callable[..., Iterable[Stage]]]
) -> tuple[Stage, ...]:
    return tuple(stage for component in components for stage in component.load(loaders))


def _only_splits_chinese(
    normalizing: list[Spec], splitting: list[Spec], added: list[AddedToken]
) -> bool:
    """Whether BERT puts spaces around Chinese characters only to split there and drop them.

    Splitting at those characters directly gives the same words without rewriting the text.
    """
    return (
        [each["type"].value for each in splitting] == ["BertPreTokenizer"]
        and len(normalizing) == 1
        and bert.handles_chinese(normalizing[0])
        and not any(token.normalized for token in added)
    )


def _by_normalized_text(
    added: list[AddedToken], stages: tuple[Stage, ...]
) -> dict[str, AddedToken]:
    """The added tokens that are matched after normalizing, by their own normalized text."""
    found: dict[str, AddedToken] = {}
    for token in filter(operator.attrgetter("normalized"), added):
        text = normalize_string(stages, token.content)
        if not text:
            raise ValueError(f"{token.content!r} normalizes to nothing")
        if found.setdefault(text, token) is not token:
            raise ValueError(
                f"{found[text].content!r} and {token.content!r} both normalize to {text!r}"
            )
    return found


def _outer_spaces(tokens: list[str | None]) -> np.ndarray:
    """`int32[ids, 3]`: each token's leading and trailing spaces, and 1 if it is all spaces."""
    spaces = "".join(unicode.characters("whitespace")) + ALPHABET[ord(" ")]
    texts = [token or "" for token in tokens]
    lengths = np.fromiter(map(len, texts), np.int32)
    leading = lengths - np.fromiter((len(text.lstrip(spaces)) for text in texts), np.int32)
    trailing = lengths - np.fromiter((len(text.rstrip(spaces)) for text in texts), np.int32)
    return np.column_stack([leading, trailing, leading == lengths]).astype(np.int32)
