"""Reading a chain of decoders, and applying to the vocabulary all that can be applied ahead."""

import dataclasses
import math
import re
from collections.abc import Callable

from jaxops.text.load.spec import Spec
from jaxops.text.regex import syntax
from jaxops.text.regex.tree import as_literal
from jaxops.text.stages.decoders.edits import (
    ONLY,
    POSITIONS,
    AddSpace,
    Edit,
    Replace,
    Rule,
    Strip,
    growth,
)
from jaxops.text.stages.pre_tokenizers.metaspace import prepend_scheme

MAX_CHARACTERS = 1 << 24  # In all the decoded tokens together, for one `Position`.
_MAX_STRIP = 16
# Limits on the edits that are left for decoding, each of which is a pass over the text.
_MAX_EDITS = 32
_MAX_EDIT_BYTES = 32
_MAX_GROWTH = 16

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2}|\+[0-9A-Fa-f])>")
_TEXT_START = re.compile(r"\\A|\(\?<!(?:\\n|\n)\)\^")

# The replacements of WordPiece's `cleanup`, in order. `tokenizers` applies them to each token.
_CLEANUP = {f" {text}": text for text in (".", "?", "!", ",")}
_CLEANUP |= {" ' ": "'", " n't": "n't", " 'm": "'m", " do not": " don't"}
_CLEANUP |= {f" {text}": text for text in ("'s", "'ve", "'re")}


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """What each token has become, at some positions."""

    texts: list[str]
    # By index, the tokens that `ByteFallback` made bytes. Their `texts` no longer count.
    fallback_bytes: dict[int, int] = dataclasses.field(default_factory=dict)

    def edited(self, edit: Edit) -> "Variant":
        if not isinstance(edit, Replace):
            return Variant(list(map(edit.apply, self.texts)), self.fallback_bytes)
        old, new = edit
        if old not in "".join(self.texts):
            return self
        if len(new) > len(old):  # Check the result's size before it is built.
            total = sum(len(text) + text.count(old) * (len(new) - len(old)) for text in self.texts)
            if total > MAX_CHARACTERS:
                raise ValueError(
                    f"makes {total} characters of the tokens; the limit is {MAX_CHARACTERS}"
                )
        return Variant([text.replace(old, new) for text in self.texts], self.fallback_bytes)

    def with_fallback_bytes(self) -> "Variant":
        matches = enumerate(map(_BYTE_TOKEN.fullmatch, self.texts))
        return Variant(self.texts, {index: int(match[1], 16) for index, match in matches if match})


@dataclasses.dataclass(frozen=True)
class Plan:
    """The effect of the decoders so far: each token's text, and what is left for decoding."""

    variants: tuple[Variant, ...]  # For each of `POSITIONS`. Equal ones are usually shared.
    byte_level: bool = False  # The texts are spelled in the byte alphabet.
    byte_fallback: bool = False  # `<0x41>` is a byte, and a run of them becomes one token.
    fused: bool = False  # The tokens have been joined, so later decoders see one text.
    run_rules: tuple[Rule, ...] = ()  # For the tokens that runs of bytes become.
    text_edits: tuple[Replace | Strip, ...] = ()  # For the joined text.
    by_character: bool = False  # See `DecoderTables`.
    keep_first: tuple[int, ...] = ()  # By index, the tokens for `DecoderTables.keeps_first`.

    def then(self, *rules: Rule) -> "Plan":
        """The plan after one more decoder, which is made of these rules."""
        if self.fused:
            edits = [rule.edit for rule in rules if rule.holds_at(ONLY)]
            added = tuple(edit for edit in edits if not isinstance(edit, AddSpace))
            return dataclasses.replace(self, text_edits=self.text_edits + added)._checked()
        variants = self.variants
        run_rules = self.run_rules + rules if self.byte_fallback else ()
        plan = dataclasses.replace(self, run_rules=run_rules)._checked()
        for rule in rules:
            holds = [rule.holds_at(position) for position in POSITIONS]
            chosen = {variant for variant, held in zip(variants, holds, strict=True) if held}
            edited = {variant: variant.edited(rule.edit) for variant in chosen}
            variants = tuple(
                edited[variant] if held else variant
                for variant, held in zip(variants, holds, strict=True)
            )
        return dataclasses.replace(plan, variants=variants)

    @property
    def only_strips(self) -> bool:
        """Whether the joined text just has its ends stripped, which works on invalid bytes too."""
        match self.text_edits:
            case (Strip(content),):
                return not (self.byte_level and content == "\ufffd")
        return False

    def _checked(self) -> "Plan":
        if self.byte_level and self.text_edits and not self.only_strips:
            raise ValueError("is not supported after ByteLevel")
        edits = [*(rule.edit for rule in self.run_rules), *self.text_edits]
        where = "after ByteFallback or Fuse"
        if len(edits) > _MAX_EDITS:
            raise ValueError(f"makes {len(edits)} edits {where}; the limit is {_MAX_EDITS}")
        sizes = (len(field.encode()) for edit in edits for field in edit if isinstance(field, str))
        if (size := max(sizes, default=0)) > _MAX_EDIT_BYTES:
            raise ValueError(
                f"has a string of {size} bytes; the limit {where} is {_MAX_EDIT_BYTES}"
            )
        if (total := math.prod(map(growth, edits))) > _MAX_GROWTH:
            raise ValueError(f"can grow text {total} times; the limit {where} is {_MAX_GROWTH}")
        return self

    def check_not_joined(self) -> None:
        if self.fused or self.byte_fallback:
            raise ValueError("is not supported after ByteFallback, ByteLevel or Fuse")


def load_plan(components: list[Spec] | None, tokens: list[str]) -> Plan:
    """The effect of a chain of decoders. With None, tokens are joined by spaces."""
    plan = Plan((Variant(tokens),) * len(POSITIONS))
    if components is None:
        return plan.then(Rule(AddSpace(None), first=False))
    for component in components:
        plan = component.load(LOADERS, plan)
    return plan


def _replace(old: str, new: str) -> Replace:
    if not old:
        raise ValueError("replacing the empty string is not supported")
    return Replace(old, new)


def load_word_piece(spec: Spec, plan: Plan) -> Plan:
    cleanup = _CLEANUP if spec.get("cleanup", bool, True) else {}
    return plan.then(
        Rule(AddSpace(spec.get("prefix", str, "##")), first=False),
        *(Rule(Replace(old, new)) for old, new in cleanup.items()),
    )


def load_bpe(spec: Spec, plan: Plan) -> Plan:
    suffix = spec.get("suffix", str, "</w>")
    return plan.then(Rule(_replace(suffix, ""), last=True), Rule(Replace(suffix, " "), last=False))


def load_metaspace(spec: Spec, plan: Plan) -> Plan:
    replacement = spec.character("replacement")
    if prepend_scheme(spec) == "never":
        return plan.then(Rule(Replace(replacement, " ")))
    return plan.then(
        Rule(Replace(replacement, ""), first=True), Rule(Replace(replacement, " "), first=False)
    )


def load_replace(spec: Spec, plan: Plan) -> Plan:
    pattern, content = spec["pattern"], spec.get("content", str)
    if pattern["String"].value is not None:
        return plan.then(Rule(_replace(pattern.get("String", str), content)))
    expression = pattern.get("Regex", str)
    anchor = _TEXT_START.match(expression)
    with pattern.blamed():
        text = as_literal(syntax.parse(expression[anchor.end() if anchor else 0 :]))
    if text is not None and not anchor:
        return plan.then(Rule(_replace(text, content)))
    if text is None or len(text) != 1 or content:
        pattern.refuse("a decoder's Regex must be plain text, or remove one leading character")
    return plan.then(Rule(Strip(text, 1, 0)))


def load_strip(spec: Spec, plan: Plan) -> Plan:
    counts = spec.count("start", _MAX_STRIP), spec.count("stop", _MAX_STRIP)
    return plan.then(Rule(Strip(spec.character("content"), *counts)))


def load_byte_level(spec: Spec, plan: Plan) -> Plan:
    plan.check_not_joined()
    return dataclasses.replace(plan, byte_level=True, fused=True)


def load_byte_fallback(spec: Spec, plan: Plan) -> Plan:
    plan.check_not_joined()
    marked = {variant: variant.with_fallback_bytes() for variant in set(plan.variants)}
    variants = tuple(marked[variant] for variant in plan.variants)
    return dataclasses.replace(plan, variants=variants, byte_fallback=True)


def load_fuse(spec: Spec, plan: Plan) -> Plan:
    return dataclasses.replace(plan, fused=True)


LOADERS: dict[str, Callable[[Spec, Plan], Plan]] = {
    "BPEDecoder": load_bpe,
    "ByteFallback": load_byte_fallback,
    "ByteLevel": load_byte_level,
    "Fuse": load_fuse,
    "Metaspace": load_metaspace,
    "Replace": load_replace,
    "Strip": load_strip,
    "WordPiece": load_word_piece,
}
