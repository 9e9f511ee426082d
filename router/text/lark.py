"""Builds a grammar in llguidance's dialect of Lark. Each method returns an expression to use in others."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from baton.protocol.grammars import GrammarError

BOUNDED_SPACE = r" |\n[ \t]{0,24}"
"""Between the parts of JSON. With no bound, a model can write white space until it runs out of tokens."""
MAX_GRAMMAR_BYTES = 8 << 20
_ANY = "/(?s:.*)/"


class Lark:
    def __init__(self, special_tokens: dict[str, int], gbnf_to_lark: Callable[[str], str]) -> None:
        """A grammar can name a special token only by its id, and no pattern matches one."""
        self._special = special_tokens
        self.gbnf_to_lark = gbnf_to_lark
        self._lines: list[str] = []
        self._size = 0
        self._others: list[dict[str, Any]] = []

    def _add(self, line: str) -> None:
        """Some formats repeat a tool's schema for each of its parameters."""
        self._size += len(line)
        if self._size > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"its grammar would be over {MAX_GRAMMAR_BYTES >> 20} MiB")
        self._lines.append(line)

    def rule(self, body: str, options: str = "") -> str:
        self._add(f"{(name := f'rule_{len(self._lines)}')}{options}: {body}")
        return name

    def terminal(self, body: str) -> str:
        self._add(f"{(name := f'TERMINAL_{len(self._lines)}')}: {body}")
        return name

    def either(self, *options: str) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        tokens = sorted((token for token in self._special if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(
            f"<[{self._special[piece]}]>" if piece in tokens else quoted(piece) for piece in pieces if piece
        )

    def without(self, *markers: str) -> str:
        """Any text in which none of the markers is spelled out."""
        excluded = "".join(f" & ~({_ANY} {quoted(marker)} {_ANY})" for marker in markers)
        return self.terminal(_ANY + excluded)

    def through(self, marker: str, *others: str) -> str:
        """Any text up to and including the marker, with none of the others in it."""
        if (written := self.literal(marker)) != quoted(marker):
            return f"{self.without(marker, *others)} {written}"
        return self.rule(f"{self.without(*others)} {written}", "[lazy]")

    def regex(self, pattern: str) -> str:
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
            raise GrammarError("the pattern ends in half an escape")
        return self.terminal(f"/{regex_to_lark(pattern)}/")

    def json(self, schema: Any, space: str = BOUNDED_SPACE, lenient: bool = False) -> str:
        options = {"whitespace_pattern": space, "lenient": lenient, "coerce_one_of": lenient}
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self.rule("%json " + json.dumps(schema | {"x-guidance": options}))

    def include(self, lark: str) -> str:
        """Someone else's grammar, whose names stay its own."""
        self._others.append({"name": (name := f"included_{len(self._others)}"), "lark_grammar": lark})
        return f"@{name}"

    def grammar(self, start: str) -> str:
        own = "\n".join([f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"name": "answer", "lark_grammar": own}, *self._others]})


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
