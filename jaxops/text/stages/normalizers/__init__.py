"""Normalizers change the text before it is split."""

from collections.abc import Callable

from jaxops.text.core.stream import Stage
from jaxops.text.load.spec import Spec
from jaxops.text.stages.normalizers import (
    bert,
    character_map,
    insert,
    precompiled,
    prepend,
    strip,
    unicode_forms,
)

LOADERS: dict[str, Callable[[Spec], tuple[Stage, ...]]] = {
    "BertNormalizer": bert.load,
    "Lowercase": character_map.load_lowercase,
    "NFC": unicode_forms.load,
    "NFD": unicode_forms.load,
    "NFKC": unicode_forms.load,
    "NFKD": unicode_forms.load,
    "Nmt": character_map.load_nmt,
    "Precompiled": precompiled.load,
    "Prepend": prepend.load,
    "Replace": insert.load_replace,
    "Strip": strip.load,
    "StripAccents": character_map.load_strip_accents,
}
