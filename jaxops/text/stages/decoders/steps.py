"""Each decoder, as a change to the plan."""

import dataclasses

from jaxops.text.load.spec import Spec
from jaxops.text.stages.decoders.plan import Plan, Strip, replace_all
from jaxops.text.stages.pre_tokenizers.metaspace import prepend_scheme

_MAX_STRIP = 16

# WordPiece's clean-up, in order. It too sees one token at a time.
_CLEANUP = {f" {text}": text for text in (".", "?", "!", ",")}
_CLEANUP |= {" ' ": "'", " n't": "n't", " 'm": "'m", " do not": " don't"}
_CLEANUP |= {f" {text}": text for text in ("'s", "'ve", "'re")}


def spaced(plan: Plan, prefix: str | None = None) -> Plan:
    """A space before each token but the first, or else its `prefix` removed."""

    def change(texts: list[str], first: bool) -> list[str]:
        if first:
            return texts
        if prefix is None:
            return [" " + text for text in texts]
        return [text[len(prefix) :] if text.startswith(prefix) else " " + text for text in texts]

    return plan.map(change, when=lambda place: place.first)


def word_piece(spec: Spec, plan: Plan) -> Plan:
    plan = spaced(plan, spec.get("prefix", str, "##"))
    if spec.get("cleanup", bool, True):
        for old, new in _CLEANUP.items():
            plan = _replaced(plan, old, new)
    return plan


def bpe(spec: Spec, plan: Plan) -> Plan:
    suffix = spec.get("suffix", str, "</w>")
    return plan.map(
        lambda texts, last: replace_all(texts, suffix, "" if last else " "),
        when=lambda place: place.last,
    )


def metaspace(spec: Spec, plan: Plan) -> Plan:
    replacement, prepends = spec.character("replacement"), prepend_scheme(spec) != "never"
    return plan.map(
        lambda texts, drop: replace_all(texts, replacement, "" if drop else " "),
        when=lambda place: place.first and prepends,
    )


def replace(spec: Spec, plan: Plan) -> Plan:
    if spec["pattern"]["String"].value is None:
        spec["pattern"].refuse("a decoder can replace a String, but a Regex is not supported")
    return _replaced(plan, spec["pattern"].get("String", str), spec.get("content", str))


def _replaced(plan: Plan, old: str, new: str) -> Plan:
    return plan.map(lambda texts, _: replace_all(texts, old, new))


def strip(spec: Spec, plan: Plan) -> Plan:
    counts = spec.count("start", _MAX_STRIP), spec.count("stop", _MAX_STRIP)
    rule = Strip(spec.character("content"), *counts)
    if plan.fused and plan.strip is None and rule.content != "\ufffd":
        return dataclasses.replace(plan, strip=rule)
    return plan.map(lambda texts, _: list(map(rule.apply, texts)))


def byte_level(spec: Spec, plan: Plan) -> Plan:
    return dataclasses.replace(_unchanged(plan), byte_level=True, fused=True)


def byte_fallback(spec: Spec, plan: Plan) -> Plan:
    return dataclasses.replace(_unchanged(plan), byte_fallback=True)


def _unchanged(plan: Plan) -> Plan:
    """`plan`, if its tokens still stand alone."""
    return plan.map(lambda texts, _: texts)


def fuse(spec: Spec, plan: Plan) -> Plan:
    return dataclasses.replace(plan, fused=True)
