"""Fits a custom tool's Lark grammar to the string argument as which the model writes that tool's input.

The whole grammar becomes one terminal. As rules it could not be enforced inside a string: llguidance's lexer never
backtracks, so after a backslash it cannot tell which of two terminals an escape belongs to. A rule that starts or ends
with itself becomes a repetition, and any other recursion is unrolled `MAX_NESTING` times.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from baton.protocol.grammars import GrammarError
from baton.router.text.json_strings import escaped_pattern, literal_pattern
from baton.router.text.lark import Lark

MAX_NESTING = 24

_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_EXPONENT = "[eE][+-]?[0-9]+"
_FLOAT = f"[0-9]+{_EXPONENT}|(?:{_DECIMAL})(?:{_EXPONENT})?"
COMMON_TERMINALS = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}
"""What `%import common` offers."""

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_TOKEN = re.compile(
    rf"""(?P<space>[ \t\r]+|(?:\#|//)[^\n]*|->[ \t]*[a-z_][\w-]*|\.-?\d+(?=[ \t]*:))
    |(?P<range>(?P<low>{_STRING})[ \t]*\.\.[ \t]*(?P<high>{_STRING}))
    |(?P<string>(?P<quoted>{_STRING})(?P<any_case>i\b)?)
    |(?P<regex>/(?P<body>(?:\\.|[^/\\])++)/(?P<flags>[imsux]*))
    |(?P<imports>%import[ \t]+common[ \t]*(?:\.(?P<one>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|\((?P<many>[\w, \t]+)\)))
    |(?P<repeat>~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{{[\d, \t]+\}})
    |(?P<name>[A-Za-z_](?:\w|-(?!>))*)
    |(?P<mark>[\n:|()\[\]+*?!]|%ignore)""",
    re.VERBOSE | re.ASCII,
)
"""Aliases and priorities only shape Lark's parse tree, so they count as space."""
_VERBOSE_FILLER = re.compile(r"(\\.|\[(?:\\.|[^\]\\])*+]?)|\s+|#.*")


class _Token(NamedTuple):
    kind: str
    text: str
    """For a terminal, its regular expression."""


def _tokens(definition: str) -> Iterator[_Token]:
    """Reads the grammar. Strings, ranges and imported terminals all become regular expressions."""
    position = 0
    while position < len(definition):
        if not (found := _TOKEN.match(definition, position)):
            line, rest = definition.count("\n", 0, position) + 1, definition[position : position + 30].splitlines()[0]
            raise GrammarError(f"line {line} of its grammar has {rest!r}, which a tool's grammar cannot use")
        position = found.end()
        match found.lastgroup:
            case "range":
                low, high = (literal_pattern(_unquoted(found[end])) for end in ("low", "high"))
                yield _Token("terminal", f"[{low}-{high}]")
            case "string":
                flags = "i" if found["any_case"] else ""
                yield _Token("terminal", f"(?{flags}:{literal_pattern(_unquoted(found['quoted']))})")
            case "regex":
                body = _VERBOSE_FILLER.sub(r"\1", found["body"]) if "x" in found["flags"] else found["body"]
                yield _Token("terminal", f"(?{found['flags'].replace('x', '')}:{body})")
            case "imports":
                for name in re.findall(r"\w+", found["one"] or found["many"]):
                    if name not in COMMON_TERMINALS:
                        raise GrammarError(f"its grammar imports common.{name[:100]}, which does not exist")
                    yield from (_Token("name", found["alias"] or name), _Token("mark", ":"))
                    yield _Token("terminal", f"(?:{COMMON_TERMINALS[name]})")
                    if found["many"]:
                        yield _Token("mark", "\n")
            case "repeat" | "name" | "mark" as kind:
                yield _Token(kind, found[0])


def _unquoted(string: str) -> str:
    as_json = re.sub(r"\\.", lambda found: {r"\x": r"\u00", r"\'": "'"}.get(found[0], found[0]), string)
    try:
        return str(json.loads(as_json, strict=False)).encode().decode()  # encoding refuses half of a surrogate pair
    except ValueError:
        raise GrammarError(f"the string {string[:100]} in its grammar has an unknown escape") from None


_Body = list[_Token]
_OPEN, _CLOSE, _OR, _STAR, _NEWLINE = (_Token("mark", mark) for mark in "()|*\n")


def _definitions(definition: str) -> tuple[dict[str, _Body], list[_Body]]:
    """Returns the body of each rule and terminal by its name, and what `%ignore` lists."""
    lines: list[_Body] = [[]]
    for token in _tokens(definition):
        if token == _NEWLINE:
            lines.append([])
        elif lines[-1] or token.text not in ("?", "!"):  # before a name, these only shape Lark's parse tree
            lines[-1].append(token)
    bodies: dict[str, _Body] = {}
    ignored: list[_Body] = []
    body: _Body | None = None
    for line in filter(None, lines):
        match line:
            case [("name", name), ("mark", ":"), *body]:
                if bodies.setdefault(name, body) is not body:
                    raise GrammarError(f"its grammar defines {name[:100]} twice")
            case [("mark", "%ignore"), *body]:
                ignored.append(body)
            case [("mark", "|"), *_] if body is not None:
                body += line
            case _:
                raise GrammarError(f"its grammar has a line that starts with {line[0].text[:100]!r} and is no rule")
    return bodies, ignored


def _alternatives(body: _Body) -> list[_Body]:
    alternatives: list[_Body] = [[]]
    depth = 0
    for token in body:
        if token == _OR and not depth:
            alternatives.append([])
            continue
        if token.kind == "mark":
            depth += (token.text in "([") - (token.text in ")]")
        alternatives[-1].append(token)
    return alternatives


def _either(alternatives: list[_Body]) -> _Body:
    return [_OPEN, *[token for each in alternatives for token in (_OR, *each)][1:], _CLOSE]


def _repeated(alternatives: list[_Body]) -> _Body:
    return [*_either(alternatives), _STAR] if alternatives else []


def _with_repetition(name: str, body: _Body) -> _Body:
    """Rewrites `a: a x | y a | z` as `a: y* z x*`, so that the length of a list has no limit."""
    itself = _Token("name", name)
    before, middle, after = [], [], []
    for each in _alternatives(body):
        if len(each) > 1 and each[0] == itself and each[1].kind != "repeat" and each[1].text not in "+*?":
            after.append(each[1:])
        elif len(each) > 1 and each[-1] == itself:
            before.append(each[:-1])
        else:
            middle.append(each)
    if not middle:
        return body
    return [*_repeated(before), *_either(middle), *_repeated(after)]


class _Unrolling:
    """Adds a terminal to `lark` for each rule at each level of nesting."""

    def __init__(self, lark: Lark, definition: str, in_json_string: bool) -> None:
        self._lark = lark
        self._in_json_string = in_json_string
        bodies, self._ignored = _definitions(definition)
        self._bodies = {name: _with_repetition(name, body) for name, body in bodies.items()}
        self._order: dict[str, int] = {}
        """When the walk of each rule was finished. A reference to a rule that is not earlier here is recursive."""
        self._terminals: dict[tuple[str, int], str] = {}
        self._patterns: dict[str, str] = {}
        self._nothing = lark.regex(r"[^\s\S]")
        self._skipped = ""
        self._sort([token.text for body in self._ignored for token in body if token.kind == "name"] + ["start"])

    def _sort(self, names: list[str]) -> None:
        pending, seen = [(name, False) for name in reversed(names)], set()
        while pending:
            name, is_finished = pending.pop()
            if is_finished:
                self._order[name] = len(self._order)
            elif name not in self._bodies:
                raise GrammarError(f"its grammar does not define {name[:100]}")
            elif name not in seen:
                seen.add(name)
                pending += [(name, True), *((each.text, False) for each in self._bodies[name] if each.kind == "name")]

    def start(self) -> str:
        """Returns the expression for the whole text."""
        terminals = [name for name in self._order if _is_terminal(name)]
        rules = [name for name in self._order if not _is_terminal(name)]
        self._define(terminals, 0)
        if self._ignored:
            self._skipped = self._lark.terminal(self._expression("IGNORED", _either(self._ignored), 0) + "*")
        top = MAX_NESTING if any(map(self._is_recursive, rules)) else 0
        for level in range(top + 1):
            self._define(rules, level)
        return f"{self._terminals['start', top]} {self._skipped}"

    def _is_recursive(self, name: str) -> bool:
        return any(each.kind == "name" and self._order[each.text] >= self._order[name] for each in self._bodies[name])

    def _define(self, names: list[str], level: int) -> None:
        for name in names:
            self._terminals[name, level] = self._lark.terminal(self._expression(name, self._bodies[name], level))

    def _expression(self, name: str, body: _Body, level: int) -> str:
        pieces = []
        for kind, text in body:
            if kind == "name" and not _is_terminal(text):
                if _is_terminal(name):
                    raise GrammarError(f"in its grammar, the terminal {name[:100]} uses the rule {text[:100]}")
                is_recursive = self._order[text] >= self._order[name]
                pieces.append(self._terminals.get((text, level - is_recursive), self._nothing))
            elif kind in ("name", "terminal"):
                terminal = self._pattern(text) if kind == "terminal" else self._terminals.get((text, 0))
                if terminal is None:
                    raise GrammarError(f"in its grammar, the terminal {text[:100]} is recursive")
                pieces.append(terminal if _is_terminal(name) else f"({self._skipped} {terminal})")
            else:
                pieces.append(text)
        return " ".join(pieces)

    def _pattern(self, pattern: str) -> str:
        if pattern not in self._patterns:
            self._patterns[pattern] = self._lark.regex(escaped_pattern(pattern) if self._in_json_string else pattern)
        return self._patterns[pattern]


def _is_terminal(name: str) -> bool:
    return name.isupper()


def as_terminals(lark: Lark, definition: str, in_json_string: bool) -> str:
    """Returns an expression of terminals for the grammar's texts, as they are or as JSON writes them in a string."""
    return _Unrolling(lark, definition, in_json_string).start()
