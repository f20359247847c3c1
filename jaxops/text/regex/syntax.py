"""Parsing the regular expressions that tokenizers use into a tree. Other syntax is refused."""

import dataclasses
import functools
import itertools
import operator
import re
from typing import NoReturn

from jaxops.text import unicode
from jaxops.text.regex.tree import (
    ANY,
    TEXT_END,
    TEXT_START,
    Characters,
    Choice,
    Concat,
    Lookahead,
    Lookbehind,
    Node,
    Repeat,
    has_no_choice,
)
from jaxops.text.tables.character_table import CODE_POINTS

MAX_PATTERN = 4096
MAX_DEPTH = 32
MAX_REPEAT = 1024

_NOT_NEWLINE = ~Characters.of("\n")
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "a": "\a", "e": "\x1b"}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_EXTRA_CASES = {"s": "\u017f", "k": "\u212a"}  # The only non-ASCII letters that fold to ASCII.
# Oniguruma folds single characters, such as ß, ﬁ and İ, to these pairs.
_LIGATURES = {
    "ss",
    "st",
    "ff",
    "fi",
    "fl",
    "a\u02be",
    "h\u0331",
    "i\u0307",
    "j\u030c",
    "t\u0308",
    "w\u030a",
    "y\u030a",
    "\u02bcn",
}
_ASCII = Characters.between(0, 127)
_HEX_DIGITS = Characters.of("0123456789abcdefABCDEF")
# A final newline starts no line.
_LINE_START = Choice(
    (TEXT_START, Concat((Lookbehind(Characters.of("\n")), Lookahead(ANY, positive=True))))
)


@functools.cache
def _named(name: str) -> Characters:
    return Characters(tuple(unicode.edges(name)))


def literal(text: str) -> Node:
    """The expression that matches just `text`."""
    _check_length(text)
    return Concat(tuple(map(Characters.of, text)))


def parse(pattern: str, *, tiktoken: bool = False) -> Node:
    """Parse as Oniguruma does for `tokenizers`, or as `tiktoken` does.

    They differ in what `\\w` holds, and in these:

    - `^` and `$` are the ends of a line in Oniguruma, and of the text in tiktoken.
    - Ignoring case, Oniguruma folds a bracketed class as a whole, and tiktoken each part of it.
    - `{m,n}+` is a repeated repetition in Oniguruma, and possessive in tiktoken.
    - `{,}` is plain text in Oniguruma, and `*` in tiktoken.
    """
    _check_length(pattern)
    return _Parser(pattern, tiktoken).whole()


def parse_constraint(
    pattern: str, *, ascii_classes: bool = False, max_length: int = MAX_PATTERN
) -> Node:
    """Parse a pattern for generated text. tiktoken's dialect is the nearer to Python's.

    Args:
        ascii_classes: limit `\\d` and `\\w` to ASCII, as JSON Schema does.
    """
    _check_length(pattern, max_length)
    return _Parser(pattern, True, ascii_classes, is_constraint=True).whole()


def _check_length(pattern: str, limit: int = MAX_PATTERN) -> None:
    if len(pattern) > limit:
        raise ValueError(f"the pattern has {len(pattern)} characters; the limit is {limit}")


@dataclasses.dataclass
class _Parser:
    """A recursive-descent parser, with a method for each level of the grammar."""

    pattern: str
    tiktoken: bool
    ascii_classes: bool = False
    is_constraint: bool = False
    position: int = 0
    # The previous letter, if Oniguruma would case-fold it together with the next. See `_LIGATURES`.
    last_letter: str = ""

    @property
    def braces(self) -> str:
        """The regex for a count such as `{2,5}`. Other braces are plain characters."""
        return (r"\{(?!\})" if self.tiktoken else r"\{(?!,?\})") + r"(\d*)(,?)(\d*)\}"

    def refuse(self, construct: str) -> NoReturn:
        near = self.pattern[max(self.position - 12, 0) : self.position + 4]
        where = f"character {self.position}, near {near!r}"
        raise ValueError(f"{construct} is not supported ({where})")

    def peek(self, expression: str) -> re.Match[str] | None:
        return re.compile(expression, re.DOTALL | re.ASCII).match(self.pattern, self.position)

    def accept(self, expression: str) -> re.Match[str] | None:
        if match := self.peek(expression):
            self.position = match.end()
        return match

    def whole(self) -> Node:
        node = self.choice(ignore_case=bool(self.accept(r"\(\?i\)")), depth=0)
        if self.position < len(self.pattern):
            self.refuse("a closing parenthesis with no opening one")
        return node

    def choice(self, ignore_case: bool, depth: int) -> Node:
        if depth > MAX_DEPTH:
            self.refuse(f"nesting more than {MAX_DEPTH} groups")
        options = [self.concat(ignore_case, depth)]
        while self.accept(r"\|"):
            self.last_letter = ""
            options.append(self.concat(ignore_case, depth))
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def concat(self, ignore_case: bool, depth: int) -> Node:
        parts = []
        while not self.peek(r"[|)]|\Z"):
            parts.append(self.quantified(self.atom(ignore_case, depth)))
        return parts[0] if len(parts) == 1 else Concat(tuple(parts))

    def quantified(self, node: Node) -> Node:
        min_count: int
        max_count: int | None
        if symbol := self.accept(r"[*+?]"):
            min_count, max_count = _QUANTIFIERS[symbol[0]]
        elif braces := self.accept(self.braces):
            min_count = int(braces[1] or 0)
            max_count = int(braces[3]) if braces[3] else None if braces[2] else min_count
            if not min_count <= (min_count if max_count is None else max_count) <= MAX_REPEAT:
                self.refuse(f"a count that is out of order or above {MAX_REPEAT}")
            if not self.tiktoken and (more := self.accept(r"\+" if braces[2] else r"[+?]")):
                return Repeat(Repeat(node, min_count, max_count), *_QUANTIFIERS[more[0]])
        else:
            return node
        if (min_count, max_count) != (1, 1):
            self.last_letter = ""
        if not self.accept(r"\+"):
            return Repeat(node, min_count, max_count, lazy=bool(self.accept(r"\?")))
        if not isinstance(node, Characters):
            self.refuse("a possessive quantifier on a group")
        # A possessive repeat never backtracks: it stops at its maximum or before a mismatch.
        exhausted = Concat((Repeat(node, min_count, max_count), Lookahead(node, positive=False)))
        if max_count is None:
            return exhausted
        return Choice((Repeat(node, max_count, max_count), exhausted))

    def atom(self, ignore_case: bool, depth: int) -> Node:
        before, self.last_letter = self.last_letter, ""
        if self.accept(r"\("):
            self.last_letter = before if self.peek(r"\?:") else ""
            return self.group(ignore_case, depth + 1)
        if self.accept(r"\["):
            return self.brackets(ignore_case, depth, is_nested=False)
        if self.accept(r"\."):
            return _NOT_NEWLINE
        if anchor := self.accept(r"[$^]|\\[AzbB]" + r"|\\Z" * self.is_constraint):
            return self.anchor(anchor[0][-1])
        if self.peek(rf"[*+?]|{self.braces}"):
            self.refuse("a quantifier with nothing to repeat")
        if named := self.named_class(in_brackets=False):
            # Oniguruma does not fold a named class outside brackets.
            return self.case_folded(named, ignore_case and self.tiktoken)
        character = self.span(in_brackets=False)
        if ignore_case and not self.tiktoken:
            self.last_letter = chr(character.edges[0]).lower()
            if before + self.last_letter in _LIGATURES:
                self.refuse("ignoring case in letters that a ligature folds to")
        return self.case_folded(character, ignore_case)

    def anchor(self, symbol: str) -> Node:
        if symbol in "bB":
            if self.tiktoken and self.peek(r"\{"):
                self.refuse("a named kind of word boundary")
            word = _named("word" if self.tiktoken else r"\w")
            after_word = Lookbehind(word)
            not_after_word = Lookahead(after_word, positive=False)
            return Choice(
                (
                    Concat((after_word, Lookahead(word, positive=symbol == "B"))),
                    Concat((not_after_word, Lookahead(word, positive=symbol == "b"))),
                )
            )
        if symbol in "^$" and not self.tiktoken:
            return _LINE_START if symbol == "^" else Lookahead(_NOT_NEWLINE, positive=False)
        return TEXT_START if symbol in "^A" else TEXT_END

    def group(self, ignore_case: bool, depth: int) -> Node:
        kind = match[1] if (match := self.accept(r"\?(:|i:|>|<?[!=])")) else ""
        if self.is_constraint and not kind and self.accept(r"\?P?<\w+>"):
            kind = ":"
        if not kind and self.peek(r"\?"):
            self.refuse("a named or flag group")
        node = self.choice(ignore_case or kind == "i:", depth)
        if not self.accept(r"\)"):
            self.refuse("an unclosed group")
        if kind != ":" or isinstance(node, Choice):
            self.last_letter = ""
        if kind == ">" and not has_no_choice(node):
            self.refuse("an atomic group with alternatives or a range of counts")
        if not kind.endswith(("!", "=")):
            return node
        return Lookahead(self.behind(node) if kind[0] == "<" else node, positive=kind[-1] == "=")

    def behind(self, node: Node) -> Node:
        """What matches the empty string just after a match of `node`."""
        match node:
            case Characters():
                return Lookbehind(node)
            case Choice(options):
                return Choice(tuple(map(self.behind, options)))
            case Lookahead():
                return node
            case Concat(parts) if all(isinstance(each, Lookahead | Lookbehind) for each in parts):
                return node
        self.refuse("a lookbehind of more than one character")

    def brackets(self, ignore_case: bool, depth: int, is_nested: bool) -> Characters:
        """A class, after its `[`: the intersection of operands that `&&` separates."""
        if depth > MAX_DEPTH:
            self.refuse(f"nesting more than {MAX_DEPTH} classes and groups")
        start, negated = self.position, self.accept(r"\^")
        operands = [self.operand(ignore_case, depth)]
        while self.accept("&&"):
            if self.is_constraint:  # Python would take it as characters.
                self.refuse("&& inside a class")
            if self.peek(r"[\]&-]"):
                self.refuse("an intersection with nothing, or with a bare & or -")
            operands.append(self.operand(ignore_case, depth))
        self.accept(r"\]")
        characters = functools.reduce(operator.and_, operands)
        if not self.tiktoken and not is_nested:
            source = self.pattern[start : self.position]
            if r"\H" in source and ("[" in source or "&&" in source):
                self.refuse(r"\H in a nested or intersected class")  # Oniguruma negates it wrongly.
            characters = self.case_folded(characters, ignore_case)
        return ~characters if negated else characters

    def operand(self, ignore_case: bool, depth: int) -> Characters:
        """The union of the items of a class, up to `&&` or `]`. A leading `]` is a character."""
        if self.peek("&&"):
            self.refuse("an intersection with nothing")
        items: list[Characters] = []
        while not (items and self.peek(r"\]|&&")):
            if self.is_constraint and self.peek(r"\["):  # Python would take it as a character.
                self.refuse("a [ inside a class, unless it is escaped,")
            if self.peek(r"\[:"):
                self.refuse("a POSIX class")
            if self.tiktoken and self.peek(r"\]-(?!\])"):
                self.refuse("a range that starts at a bare ]")
            if self.tiktoken and self.peek("--|~~"):
                self.refuse("a difference of classes")
            if self.accept(r"\["):
                items.append(self.brackets(ignore_case, depth + 1, is_nested=True))
                if self.peek(r"-(?!\])"):
                    self.refuse("a range that starts at a class")
            else:
                item = self.named_class(in_brackets=True) or self.span(in_brackets=True)
                items.append(self.case_folded(item, ignore_case and self.tiktoken))
        return Characters.union(items)

    def named_class(self, in_brackets: bool) -> Characters | None:
        if match := self.accept(r"\\([hH])"):
            return _HEX_DIGITS if match[1] == "h" else ~_HEX_DIGITS
        if match := self.accept(r"\\([sdwSDW])"):
            name, negated = "\\" + match[1].lower(), match[1].isupper()
            if name == r"\w" and (self.tiktoken or in_brackets):
                name = "word" if self.tiktoken else r"[\w]"
        elif match := self.accept(r"\\([pP])\{(\^?)([^}]*)\}"):
            name, negated = rf"\p{{{match[3]}}}", (match[1] == "P") != bool(match[2])
        else:
            return None
        if not unicode.has_class(name):
            self.refuse(f"the class {name if name.isprintable() else ascii(name):.60}")
        is_ascii = self.ascii_classes and name in (r"\d", "word")
        characters = _named(name) & _ASCII if is_ascii else _named(name)
        return ~characters if negated else characters

    def span(self, in_brackets: bool) -> Characters:
        """One character or, inside brackets, a range of them."""
        first = last = self.character()
        if in_brackets and self.accept(r"-(?!\])"):
            if self.peek(r"\[|&&"):
                self.refuse("a range that ends at a class or an intersection")
            last = self.character()
        if not first <= last < CODE_POINTS:
            self.refuse("a range that is out of order or past Unicode")
        return Characters.between(first, last)

    def character(self) -> int:
        # To Oniguruma \x80 and above are bytes, not characters.
        if self.is_constraint and (code := self.accept(r"\\(?:x([\da-fA-F]{2})|U([\da-fA-F]{8}))")):
            return int(code[1] or code[2], 16)
        if code := self.accept(r"\\(?:x\{([\da-fA-F]{1,6})\}|x([0-7][\da-fA-F])|u([\da-fA-F]{4}))"):
            return int(code[1] or code[2] or code[3], 16)
        if control := self.accept(r"\\([tnvfrae])"):
            return ord(_CONTROLS[control[1]])
        if escape := self.peek(r"\\[A-Za-z\d<>]" if self.tiktoken else r"\\[A-Za-z\d]"):
            self.refuse(f"the escape {escape[0]}")
        if plain := self.accept(r"\\(.)|([^\\])"):
            return ord(plain[1] or plain[2])
        self.refuse("ending inside a class or an escape")

    def case_folded(self, characters: Characters, ignore_case: bool) -> Characters:
        if not ignore_case:
            return characters
        cased = characters & _named("cased")
        # tiktoken never folds to several characters, so a set with every case stays as it is.
        if not cased.edges or (self.tiktoken and cased == _named("cased")):
            return characters
        if cased != cased & _ASCII:
            self.refuse("ignoring the case of letters beyond ASCII")
        points = itertools.chain.from_iterable(itertools.starmap(range, cased.ranges()))
        lower = "".join(map(chr, points)).lower()
        others = lower + lower.upper() + "".join(_EXTRA_CASES.get(c, "") for c in lower)
        return Characters.union([characters, Characters.of(others)])
