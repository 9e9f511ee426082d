"""A text buffer that lets a streaming parser be written as if it had the whole text."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

from baton.router.text.stops import partial_start

T = TypeVar("T")
Parsing = Generator[None, None, T]
"""A parsing step: a generator that yields whenever it needs more text, and returns its result."""
Emit = Callable[[str], object]

LONGEST_MATCH = 1024
"""Text that a pattern has not matched within this many characters is not markup."""
_JSON_DELIMITERS = regex.compile(r'[\\"{}]')


class Reader:
    """Holds the text that is not yet parsed. The caller appends to `text`, and sets `ended` with the last piece.

    Each parsing step decides nothing that more text could change, so the result does not depend on how the text was cut
    into pieces. No step leaves more than `LONGEST_MATCH` characters in `text` while it waits, so a piece costs the same
    however late it comes.
    """

    def __init__(self) -> None:
        self.text = ""
        self.ended = False

    def cut(self, length: int) -> str:
        """Consumes and returns the next `length` characters."""
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def spaces(self) -> Parsing[str]:
        """Consumes and returns white space. Afterwards `text` is empty only if the input has ended."""
        pieces = []
        while True:
            pieces.append(self.cut(len(self.text) - len(self.text.lstrip())))
            if self.text or self.ended:
                return "".join(pieces)
            yield

    def literal(self, text: str) -> Parsing[bool]:
        """Consumes `text` if it comes next, and returns whether it did."""
        while len(self.text) < len(text) and text.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(text) and bool(self.cut(len(text)))

    def match(self, pattern: "regex.Pattern[str] | str") -> Parsing["regex.Match[str] | None"]:
        """Consumes a match of the pattern if one comes next, and returns it."""
        while True:
            may_grow = not self.ended and len(self.text) < LONGEST_MATCH
            found = regex.match(pattern, self.text[:LONGEST_MATCH], partial=may_grow)
            if not (found and found.partial):
                break
            yield
        if found:
            self.cut(found.end())
        return found

    def until(self, markers: Sequence[str], emit: Emit, holds_space: bool = True) -> Parsing[bool]:
        """Emits the text before the first marker, and returns False if the input ends without one.

        The marker is not consumed. With `holds_space`, neither is the white space before it.
        """
        space: list[str] = []
        while True:
            found = [start for marker in markers if (start := self.text.find(marker)) >= 0]
            possible = [] if self.ended else [partial_start(self.text, marker) for marker in markers]
            before = self.cut(min(found + possible, default=len(self.text)))
            if words := (before.rstrip() if holds_space else before):
                emit("".join(space) + words)
                space.clear()
            space.append(before[len(words) :])
            if found or self.ended:
                self.text = "".join(space) + self.text
                return bool(found)
            yield

    def json_object(self, emit: Emit) -> Parsing[bool]:
        """Emits the JSON object that starts here, and returns False if the input ends inside it."""
        depth = 0
        in_string = False
        skip = 0  # the position after the character that a backslash escapes
        while True:
            for delimiter in _JSON_DELIMITERS.finditer(self.text):
                if delimiter.start() < skip:
                    continue
                if delimiter[0] == "\\":
                    skip = delimiter.end() + 1
                elif delimiter[0] == '"':
                    in_string = not in_string
                elif not in_string:
                    depth += 1 if delimiter[0] == "{" else -1
                    if not depth:
                        emit(self.cut(delimiter.end()))
                        return True
            skip = max(0, skip - len(self.text))
            emit(self.cut(len(self.text)))
            if self.ended:
                return False
            yield
