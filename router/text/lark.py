"""A builder of grammars for structured output, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from baton.protocol.grammars import GrammarError

BOUNDED_SPACE = r" |\n[ \t]{0,24}"
"""The white space allowed inside JSON. With no bound, a model can write white space until it runs out of tokens."""
MAX_GRAMMAR_BYTES = 8 << 20
MAX_SCHEMA_WORK = 300_000
"""The most keywords and values that may be visited for one grammar. References can make that more than a schema has."""
_ANY = "/(?s:.*)/"


class Lark:
    """Collects the rules of one grammar. Each method but `grammar` returns an expression to use in further rules."""

    def __init__(self, special_tokens: dict[str, int], gbnf_to_lark: Callable[[str], str]) -> None:
        """`special_tokens` has their ids: a grammar can name a special token only by id, and no pattern matches one."""
        self._special = special_tokens
        self.gbnf_to_lark = gbnf_to_lark
        self._lines: list[str] = []
        self._size = self._work = 0
        self._included: list[dict[str, Any]] = []

    def _add(self, line: str) -> None:
        """Adds a line within the size limit, which matters because some formats repeat a schema for each parameter."""
        self._size += len(line)
        if self._size > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"its grammar would be over {MAX_GRAMMAR_BYTES >> 20} MiB")
        self._lines.append(line)

    def charge(self, work: int) -> None:
        self._work += work
        if self._work > MAX_SCHEMA_WORK:
            raise GrammarError(f"its references and unions expand to over {MAX_SCHEMA_WORK:,} keywords and values")

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._add(f"{name}{options}: {body}")
        return name

    def declare(self) -> str:
        """Returns the name of a rule that `define` gives its body later, so that rules can be recursive."""
        self._add("")
        return f"rule_{len(self._lines) - 1}"

    def define(self, name: str, body: str) -> None:
        self._add(f"{name}: {body}")

    def terminal(self, body: str) -> str:
        name = f"TERMINAL_{len(self._lines)}"
        self._add(f"{name}: {body}")
        return name

    def either(self, *options: str) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        """Matches exactly this text, with each special token in it as that token."""
        tokens = sorted((token for token in self._special if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(
            f"<[{self._special[piece]}]>" if piece in tokens else quoted(piece) for piece in pieces if piece
        )

    def without(self, *markers: str) -> str:
        """Matches any text in which none of the markers is spelled out."""
        excluded = "".join(f" & ~({_ANY} {quoted(marker)} {_ANY})" for marker in markers)
        return self.terminal(_ANY + excluded)

    def through(self, marker: str, *others: str) -> str:
        """Matches any text up to and including `marker`, with none of the `others` in it."""
        if (written := self.literal(marker)) != quoted(marker):
            return self.ending(self.without(marker, *others), marker)
        return self.rule(f"{self.without(*others)} {written}", "[lazy]")

    def ending(self, text: str, marker: str) -> str:
        """Matches `text`, an expression of terminals, and then `marker`.

        The lexer is greedy, so the marker belongs to the text's lexeme up to its first special token.
        """
        plain = min((marker.find(token) for token in self._special if token in marker), default=len(marker))
        lexeme = self.terminal(f"({text}) {quoted(marker[:plain])}" if plain else text)
        return f"{lexeme} {self.literal(marker[plain:])}"

    def regex(self, pattern: str) -> str:
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
            raise GrammarError("the pattern ends in half an escape")
        return self.terminal(f"/{regex_to_lark(pattern)}/")

    def json(self, schema: Any, space: str = BOUNDED_SPACE, lenient: bool = False) -> str:
        options = {"whitespace_pattern": space, "lenient": lenient, "coerce_one_of": lenient}
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self.rule("%json " + json.dumps(schema | {"x-guidance": options}))

    def include(self, lark: str) -> str:
        """Embeds a client's Lark grammar, in a namespace of its own."""
        name = f"included_{len(self._included)}"
        self._included.append({"name": name, "lark_grammar": lark})
        return f"@{name}"

    def grammar(self, start: str) -> str:
        """Returns the finished grammar, with `start` as its start rule, in llguidance's JSON form."""
        own = "\n".join([f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"name": "answer", "lark_grammar": own}, *self._included]})


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
