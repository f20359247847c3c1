"""Normalizers change the text before it is split."""

from collections.abc import Callable

from jaxops.text.core.stream import Stage
from jaxops.text.load.spec import Spec
from jaxops.text.stages.normalizers import (
    bert,
    character_map,
    forms,
    precompiled,
    prepend,
    replace,
    strip,
)

LOADERS: dict[str, Callable[[Spec], tuple[Stage, ...]]] = {
    "BertNormalizer": bert.load,
    "Lowercase": character_map.load_lowercase,
    "NFC": forms.load,
    "NFD": forms.load,
    "NFKC": forms.load,
    "NFKD": forms.load,
    "Precompiled": precompiled.load,
    "Prepend": prepend.load,
    "Replace": replace.load,
    "Strip": strip.load,
    "StripAccents": character_map.load_strip_accents,
}
