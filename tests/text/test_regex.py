import random

import pytest
from tokenizers import Regex, pre_tokenizers

from jaxops.text.regex import compiler, syntax
from scripts.compare_tokenizers import random_strings
from tests.text import patterns


def compiled(pattern):
    return compiler.compile_expression(syntax.parse(pattern))


def matches(automata, string):
    """The spans of the matches, from running both automata in plain Python loops."""
    symbols = [
        2 * int(automata.classes[ord(c)]) + (i == len(string) - 1) for i, c in enumerate(string)
    ]
    state, actions = 0, []
    for symbol in reversed(symbols):
        actions.append(automata.actions[state, symbol])
        state = automata.backward[state, symbol]
    state, spans = 0, []
    for index, action in enumerate(reversed(actions)):
        report, state = automata.reports[state, action], automata.forward[state, action]
        if report != compiler.OUTSIDE:
            spans.append((index if report == compiler.BEGINS else spans.pop()[0], index + 1))
    return spans


def check(pattern, automata, strings):
    reference = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    for string in strings:
        expected = [span for _, span in reference.pre_tokenize_str(string)]
        assert matches(automata, string) == expected, (pattern, string)


@pytest.mark.parametrize(
    "pattern",
    [
        patterns.GPT2,
        patterns.QWEN,
        r"[一-龥぀-ゟ゠-ヿ]+|[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+",
        r"\w+|[\w]|\d\D|\W\S",
        r"(?i)k|[r-t]\x41",
        r"(?i)s|t|f+l|[s]s|(s)t",
        r"\u00e9|\x{1F469}",
        r"\p{Han}+|\P{L}\p{^N}|[^\P{Lu}]",
        r"[]a-]+|\s$|.\z|a{,2}b|{",
    ],
)
def test_finds_what_the_reference_finds(pattern):
    check(pattern, compiled(pattern), random_strings(600, extra=["{", "]", "sA", "\u017fa"]))


def test_random_expressions_find_what_the_reference_finds():
    rng = random.Random(0)

    def expression(depth):
        return "|".join(
            "".join(term(depth) for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3))
        )

    def term(depth):
        if depth and rng.random() < 0.1:
            return rng.choice(["(?!a)", "(?=[bc])", "$"])
        counts = ["", "", "", "?", "*", "+", "??", "*?", "+?"]
        counts += ["{2}", "{1,2}", "{1,2}?", "{2,}", "{1,2}+"]
        if depth and rng.random() < 0.3:
            return f"(?:{expression(depth - 1)}){rng.choice(counts)}"
        return rng.choice(["a", "b", "[ab]", "[^a]", "."]) + rng.choice([*counts, "?+", "*+", "++"])

    strings = ["".join(rng.choices("aabbc\n", k=rng.randint(1, 10))) for _ in range(60)]
    checked = 0
    while checked < 150:
        pattern = expression(1)
        try:
            automata = compiled(pattern)
        except ValueError:  # It can match nothing, or is too large.
            continue
        check(pattern, automata, strings)
        checked += 1


def test_a_pattern_may_have_as_many_instructions_as_the_limit():
    assert matches(compiled("|".join("a" * 1023)), "ba") == [(1, 2)]  # And one for the choice.
    with pytest.raises(ValueError, match="more than 1024 instructions"):
        compiled("|".join("a" * 1024))


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("(?<=a)b", "lookbehind"),
        ("(?>a+)", "atomic"),
        ("a(?!bc)", "lookahead of more than one"),
        ("^a", r"anchor \^"),
        (r"\ba", r"escape \\b"),
        (r"(a)\1", r"escape \\1"),
        (r"\xe9", r"escape \\x"),
        (r"\p{Klingon}", "Klingon"),
        ("[[:alpha:]]", "POSIX"),
        ("[a&&b]", "intersected"),
        ("(?i:é)", "beyond ASCII"),
        ("(?i:ss)", "ligature"),
        (r"(?i)\x73t", "ligature"),
        ("(?i)f{1}(?:l)", "ligature"),
        ("(?:ab)++", "possessive"),
        ("a*", "empty string"),
        ("b(?:a?)+", "empty string"),
        ("+a", "nothing to repeat"),
        ("(a", "unclosed group"),
        ("a)", "closing parenthesis"),
        ("[a", "ending inside"),
        ("[b-a]", "out of order"),
        ("a{999}", "above 256"),
        ("(" * 99 + "a" + ")" * 99, "nesting"),
        ("a" * 5000, "limit is 4096"),
        ("((a{200}){200}){200}", "1024 instructions"),
        ("[ab]{20}a", "256 automaton states"),
        ("|".join(map(chr, range(0x100, 0x180))), "120 character classes"),
    ],
    ids=lambda value: value[:16],
)
def test_refuses_unsupported_syntax_and_patterns_past_the_limits(pattern, reason):
    with pytest.raises(ValueError, match=reason):
        compiled(pattern)
