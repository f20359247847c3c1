import random

import pytest
from tokenizers import Regex, normalizers, pre_tokenizers

from jaxops.text.regex import compiler, syntax
from scripts.compare_tokenizers import random_strings
from tests.text import patterns

EXTRA = ["{", "]", "sA", "\u017fa", "1234567", "12345", "\u2019S", "中A", "1\u212a"]


def compiled(pattern):
    return compiler.compile_expression(syntax.parse(pattern))


def reports(automata, string):
    """The report for each character, from running both automata in plain Python loops."""
    symbols = [
        2 * int(automata.classes[ord(c)]) + (i == len(string) - 1) for i, c in enumerate(string)
    ]
    state, actions = 0, []
    for symbol in reversed(symbols):
        actions.append(automata.actions[state, symbol])
        state = automata.backward[state, symbol]
    state, found = 0, []
    for action in reversed(actions):
        found.append(automata.reports[state, action])
        state = automata.forward[state, action]
    return found


def matches(automata, string):
    """The spans of the matches that are not empty."""
    spans = []
    for index, report in enumerate(reports(automata, string)):
        if report in (compiler.BEGINS, compiler.CONTINUES):
            spans.append((index if report == compiler.BEGINS else spans.pop()[0], index + 1))
    return spans


def replaced(automata, string):
    """`string` with each match, empty or not, replaced by a "#"."""
    written = {compiler.BEGINS: "#", compiler.CONTINUES: ""}
    return "".join(
        "#" * bool(report & compiler.EMPTY_BEFORE)
        + written.get(report, character)
        + "#" * bool(report & compiler.EMPTY_AFTER)
        for character, report in zip(string, reports(automata, string), strict=True)
    )


def check(pattern, automata, strings):
    reference = normalizers.Replace(Regex(pattern), "#")
    split = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    has_empty_matches = automata.reports.max() >= compiler.EMPTY_BEFORE
    for string in strings:
        expected = [span for _, span in split.pre_tokenize_str(string)]
        assert matches(automata, string) == expected, (pattern, string)
        if has_empty_matches:
            assert replaced(automata, string) == reference.normalize_str(string), (pattern, string)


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
        patterns.BLOOM,
        patterns.KIMI,
        patterns.DIGITS_TO_A_BOUNDARY,
        patterns.LEADING_DIGITS,
        patterns.BETWEEN_DIGITS,
        r"(?:\r?\n)+(?!\r?\n)|\h{2}|\H\B",
        r"(?<!\n)^|(?<=\s|^)\p{Lu}|(?<![a-z])\d",
        r"^ +|\b\w|\s*$",
        r"(?i:\u2019s|中a|[\d\s]k|\p{Lu}\S|[^\p{Han}a-c])",
        r"[a-z&&[^aeiou]&&[^x]]+|[^[^\d][1]]|(?>\d{2})a",
    ],
)
def test_finds_what_the_reference_finds(pattern):
    check(pattern, compiled(pattern), random_strings(600, extra=EXTRA))


@pytest.mark.parametrize("pattern", [r"\d{1,1024}", r"\d{1024}", r"\d{1,510}(?=(?>\d{3})*\z)"])
def test_large_counts(pattern):
    check(pattern, compiled(pattern), ["a" + "7" * count for count in (5, 1023, 1024, 1025, 2500)])


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [(patterns.LLAMA3, (14, 23)), (patterns.O200K, (35, 36))],
    ids=["Llama 3", "o200k"],
)
def test_the_automata_of_common_patterns_stay_small(pattern, sizes):
    """An accelerator's work is proportional to the number of states."""
    automata = compiled(pattern)
    assert (len(automata.backward), len(automata.forward)) == sizes


def test_random_expressions_find_what_the_reference_finds():
    rng = random.Random(0)

    def expression(depth):
        return "|".join(
            "".join(term(depth) for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3))
        )

    def term(depth):
        if depth and rng.random() < 0.1:
            return rng.choice(["$", "^", r"\A", r"\b", r"\B", "(?<=a)", "(?<![bc])"])
        if depth and rng.random() < 0.1:
            return f"(?{rng.choice('!=')}{expression(depth - 1)})"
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
        except ValueError:  # It repeats something empty, or is too large.
            continue
        check(pattern, automata, strings)
        checked += 1


def test_a_leading_bracket_starts_no_range_in_tiktoken():
    with pytest.raises(ValueError, match="range that starts at a bare"):
        syntax.parse("[]-{]", tiktoken=True)


def test_a_pattern_may_have_as_many_instructions_as_the_limit():
    pattern = "(?:" + "|".join("a" * 817) + "){10}" + "b" * 10  # Each operator counts as one too.
    assert matches(compiled(pattern), "b" + "a" * 10 + "b" * 10) == [(1, 21)]
    with pytest.raises(ValueError, match="more than 8192 instructions"):
        compiled(pattern + "b")


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("(?<=ab)c", "lookbehind of more than one"),
        ("(?>a+)", "atomic"),
        ("(?<name>a)", "named"),
        (r"\Ga", r"escape \\G"),
        (r"(a)\1", r"escape \\1"),
        (r"\xe9", r"escape \\x"),
        (r"\p{Klingon}", "Klingon"),
        ("[[:alpha:]]", "POSIX"),
        (r"[^[^a]&&[^\H]]", "H in a nested"),
        ("[a&&]", "intersection with nothing"),
        ("[[a]-z]", "range that starts at a class"),
        ("[" * 99 + "a" + "]" * 99, "nesting"),
        ("(?i:\u02bcn)", "ligature"),
        ("(?i:é)", "beyond ASCII"),
        ("(?i:ss)", "ligature"),
        (r"(?i)\x73t", "ligature"),
        ("(?i)f{1}(?:l)", "ligature"),
        ("(?:ab)++", "possessive"),
        ("b(?:a?)+", "empty string"),
        ("+a", "nothing to repeat"),
        ("(a", "unclosed group"),
        ("a)", "closing parenthesis"),
        ("[a", "ending inside"),
        ("[b-a]", "out of order"),
        ("a{1025}", "above 1024"),
        ("(" * 99 + "a" + ")" * 99, "nesting"),
        ("a" * 5000, "limit is 4096"),
        ("((a{200}){200}){200}", "8192 instructions"),
        ("[ab]{20}a", "4096 automaton states"),
        ("|".join(f"(?<={c})a" for c in "abcdefghijklmnop"), "16 kinds of character"),
        ("|".join(map(chr, range(0x100, 0x180))), "120 character classes"),
    ],
    ids=lambda value: value[:16],
)
def test_refuses_unsupported_syntax_and_patterns_past_the_limits(pattern, reason):
    with pytest.raises(ValueError, match=reason):
        compiled(pattern)
