"""A streaming converter from arguments that resemble JSON, such as `(a='b', c=[True])` or `{a:1}`, to real JSON."""

import regex

from baton.router.text.arguments.schema_grammar import BARE_KEY
from baton.router.text.arguments.syntax import dump, inside_string
from baton.router.text.reader import Emit, Parsing, Reader

_BRACKETS = {"{": "{}", "[": "[]", "(": "[]"}
_VALUE_ENDS = (",", ")", "]", "}")
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_ESCAPE = regex.compile(r"""\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|['"\\bfnrt])""")
_LONG_ESCAPE = regex.compile(r"\\U(000[1-9a-fA-F][0-9a-fA-F]{4}|0010[0-9a-fA-F]{4})")
_BEFORE_NEXT_ARGUMENT = rf"""(?=\s*(?:,\s*(?:{BARE_KEY}|"[^"]*")\s*=|,?\s*\)\s*[,\]]))"""
"""Some templates do not escape the quotes in an argument, so only what follows one shows that it is the last."""


class LiteralReader:
    """Reads the arguments of one call.

    `assignment` stands between an argument's name and its value. A string is written as in Python, or with no escapes
    between two of `raw_quote`.
    """

    def __init__(self, reader: Reader, emit: Emit, assignment: str, raw_quote: str = "") -> None:
        self._reader = reader
        self._emit = emit
        self._assignment = assignment
        self._raw_quote = raw_quote
        self._quote = "|".join(map(regex.escape, filter(None, [raw_quote, '"', "'"])))
        self._closings = ["}"]
        """JSON's closing bracket for each container that is open."""

    def read(self) -> Parsing[bool]:
        """Parses from the opening bracket, and returns False if the text ends or breaks off before the closing one."""
        reader, emit, closings = self._reader, self._emit, self._closings
        reader.cut(1)
        emit("{")
        separator = ""
        while closings:
            yield from reader.spaces()
            if not reader.text:
                return False
            if reader.text.startswith(_VALUE_ENDS):
                if reader.cut(1) != ",":
                    emit(closings.pop())
                    separator = ", "
                continue
            emit(separator)
            if closings[-1] == "}" and not (yield from self._key()):
                return False
            yield from reader.spaces()
            if brackets := _BRACKETS.get(reader.text[:1]):
                reader.cut(1)
                emit(brackets[0])
                closings.append(brackets[1])
            elif not (yield from self._scalar()):
                return False
            separator = "" if brackets else ", "
        return True

    def _key(self) -> Parsing[bool]:
        reader = self._reader
        assignment = self._assignment if len(self._closings) == 1 else ":"
        if quote := (yield from reader.match(self._quote)):
            yield from self._string(quote[0], regex.escape(quote[0]))
        else:
            pieces: list[str] = []
            yield from reader.until([assignment, *_VALUE_ENDS], pieces.append)
            self._emit(dump("".join(pieces)))
        yield from reader.spaces()
        if found := (yield from reader.literal(assignment)):
            self._emit(": ")
        return found

    def _scalar(self) -> Parsing[bool]:
        reader = self._reader
        if quote := (yield from reader.match(self._quote)):
            is_loose = self._assignment == "=" and len(self._closings) == 1
            closing = regex.escape(quote[0]) + (_BEFORE_NEXT_ARGUMENT if is_loose else "")
            return (yield from self._string(quote[0], closing))
        pieces: list[str] = []
        found = yield from reader.until(_VALUE_ENDS, pieces.append)
        text = "".join(pieces)
        self._emit(text if not found or _NUMBER.fullmatch(text) else _CONSTANTS.get(text) or dump(text))
        return found

    def _string(self, quote: str, closing: str) -> Parsing[bool]:
        reader, emit_text = self._reader, inside_string(self._emit)
        self._emit('"')
        while True:
            found = yield from reader.until([quote] if quote == self._raw_quote else [quote, "\\"], emit_text)
            emit_text((yield from reader.spaces()))
            if not found:
                return False
            if escape := (yield from reader.match(_ESCAPE)):
                self._emit("'" if escape[0] == r"\'" else escape[0].replace(r"\x", r"\u00"))
            elif escape := (yield from reader.match(_LONG_ESCAPE)):
                emit_text(chr(int(escape[1], 16)))
            elif (yield from reader.match(closing)):
                self._emit('"')
                return True
            else:
                emit_text(reader.cut(1))
