"""A pattern is refused, or it matches what Oniguruma or tiktoken matches."""

import contextlib
import random

import hypothesis
import hypothesis.strategies as st
import pytest
import tiktoken
from tokenizers import Regex

from jaxops.text.regex import compiler, syntax
from jaxops.text.regex.tree import can_be_empty
from tests.fuzz.harness import capped, examples, fuzz, result_or_none
from tests.fuzz.test_tokenizer_files import unless_it_fails
from tests.text.test_regex import check, matches

pytestmark = pytest.mark.one_jax

LETTERS = [*"aabbsSftkK1 \n\r-]{},^&é\u017f\u212aßﬆ中²_", "\U0001f600"]
_rng = random.Random(0)
STRINGS = ["".join(_rng.choices(_rng.sample(LETTERS, 4), k=_rng.randint(1, 6))) for _ in range(120)]

ESCAPES = r"\s \S \d \h \H \p{Han} \w \W \p{L} \P{Lu} \p{^N} "
ESCAPES += r"\n \e \x73 \x{e9} \x{d800} \u0061 \- \] \\ \é \ "
CHARACTERS = [*"aabbsftkS1 \n-]{},&é中.", *ESCAPES.split(" ")[:-2], "\\ "]
COUNTS = "? * + {2} {1} {0} {1,2} {2,2} {,2} {2,} {0,1} {1,1} {2,1} {,}".split()  # noqa: SIM905
PUNCTUATION = [*"()[]{}|?*+\\^$-,.&: #", "(?i)", "(?:", "[^", "[:", "\\z", "{1,", "{ 1}", "9999"]
PUNCTUATION += ["&&", "(?<=", "(?!"]
ANCHORS = ["$", "^", r"\z", r"\A", r"\b", r"\B"]


def expression(rng, depth=2):
    options = range(rng.choice([1, 1, 2, 3]))
    return "|".join("".join(term(rng, depth) for _ in range(rng.randint(1, 3))) for _ in options)


def brackets(rng, depth=2):
    def item():
        if depth and rng.random() < 0.15:
            return brackets(rng, depth - 1)
        return rng.choice([*CHARACTERS, "a-f", "r-t", "-", "^"])

    operands = (
        "".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2]))
    )
    return f"[{rng.choice(['', '', '^'])}{'&&'.join(operands)}]"


def term(rng, depth):
    kind = rng.random()
    if kind < 0.2 and depth:
        opening = rng.choice(["", "?:", "?:", "?i:", "?=", "?!", "?>"])
        atom = f"({opening}{expression(rng, depth - 1)})"
    elif kind < 0.4:
        atom = brackets(rng)
    elif kind < 0.46:
        atom = rng.choice(ANCHORS)
    elif kind < 0.52:
        options = rng.choices([*CHARACTERS, brackets(rng), *ANCHORS], k=rng.choice([1, 1, 2]))
        atom = f"(?{rng.choice(['!', '=', '<!', '<='])}{'|'.join(options)})"
    else:
        atom = rng.choice(CHARACTERS)
    return atom if rng.random() < 0.65 else atom + rng.choice(COUNTS) + rng.choice(["", "", *"?+"])


def some_pattern(rng):
    pattern = rng.choice(["", "", "", "(?i)"]) + expression(rng, rng.randint(0, 2))
    for _ in range(rng.choice([0, 0, 1, 2])):
        at = rng.randint(0, len(pattern))
        pattern = pattern[:at] + rng.choice([*PUNCTUATION, ""]) + pattern[at + rng.randrange(2) :]
    return pattern


def compiled(pattern, **dialect):
    return result_or_none(lambda: compiler.compile_expression(syntax.parse(pattern, **dialect)))


def check_with_oniguruma(pattern):
    if (automata := compiled(pattern)) and unless_it_fails(Regex, pattern):
        check(pattern, automata, STRINGS)
    return automata


def test_patterns_in_the_oniguruma_dialect():
    fuzz(lambda rng: check_with_oniguruma(some_pattern(rng)), 250)


def test_patterns_in_the_tiktoken_dialect():
    # Every piece that a pattern can find is one token, so the tokens show the matches.
    pieces = {s[a:b].encode() for s in STRINGS for b in range(len(s) + 1) for a in range(b)}
    ranks = {piece: rank for rank, piece in enumerate(sorted(pieces))}

    def case(rng):
        pattern, reference = some_pattern(rng), None
        automata = compiled(pattern, tiktoken=True)
        if automata and not can_be_empty(syntax.parse(pattern, tiktoken=True)):
            with contextlib.suppress(ValueError):
                reference = tiktoken.Encoding(
                    "", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
                )
        for string in STRINGS if reference else ():
            found = [ranks[string[a:b].encode()] for a, b in matches(automata, string)]
            assert found == unless_it_fails(reference.encode_ordinary, string), (
                f"{pattern!r} on {string!r}"
            )
        return automata

    fuzz(case, 300)


@examples(100)
@hypothesis.given(
    st.lists(st.sampled_from(PUNCTUATION + CHARACTERS) | st.characters(codec="utf-8"))
)
def test_any_text_as_a_pattern(parts):
    with capped():
        check_with_oniguruma("".join(parts))


MANY_CLASSES = "|".join(map(chr, range(0x100, 0x170)))


@pytest.mark.parametrize(
    "pattern",
    [
        "[ab]{7}a|" + MANY_CLASSES + "|" + "(?:" * 30 + "c" + "(?!d)" * 600 + ")+" * 30,
        "[ab]{7}a|" + MANY_CLASSES + "|c{250}d{250}e{250}",
        "[" + r"\p{L}" * 800 + "]",
        r"\P{L}" * 250,
        "[ab]{11}a|" + MANY_CLASSES + "|c{1,1024}d{1,1024}e{1,1024}",
    ],
    ids=["nested loops", "many states", "one large class", "many large classes", "large counts"],
)
def test_costly_patterns(pattern):
    with capped():
        check_with_oniguruma(pattern)
