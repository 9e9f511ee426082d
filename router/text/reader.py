"""Lets a parser be written as if it had the whole text.

Each method is a generator that yields when it needs more, and decides nothing that more text could
change. So the result does not depend on how the text was cut into pieces. No method
leaves more than `LONGEST_MATCH` characters in `text` while it waits, so a piece costs the same however late it comes.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

from baton.router.text.stops import partial_start

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

LONGEST_MATCH = 1024
"""What a pattern has not matched within this many characters is not markup."""
_JSON_MARKS = regex.compile(r'[\\"{}]')


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.ended = False

    def cut(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def spaces(self) -> Reading[str]:
        """Afterwards there is no text only if it has ended."""
        pieces = []
        while True:
            pieces.append(self.cut(len(self.text) - len(self.text.lstrip())))
            if self.text or self.ended:
                return "".join(pieces)
            yield

    def literal(self, text: str) -> Reading[bool]:
        while len(self.text) < len(text) and text.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(text) and bool(self.cut(len(text)))

    def match(self, pattern: "regex.Pattern[str] | str") -> Reading["regex.Match[str] | None"]:
        while True:
            may_grow = not self.ended and len(self.text) < LONGEST_MATCH
            found = regex.match(pattern, self.text[:LONGEST_MATCH], partial=may_grow)
            if not (found and found.partial):
                break
            yield
        if found:
            self.cut(found.end())
        return found

    def until(self, markers: Sequence[str], emit: Emit) -> Reading[bool]:
        """Emits the text before a marker, and leaves the marker and the white space before it. False at the end."""
        space: list[str] = []
        while True:
            found = [start for marker in markers if (start := self.text.find(marker)) >= 0]
            possible = [] if self.ended else [partial_start(self.text, marker) for marker in markers]
            before = self.cut(min(found + possible, default=len(self.text)))
            if words := before.rstrip():
                emit("".join(space) + words)
                space.clear()
            space.append(before[len(words) :])
            if found or self.ended:
                self.text = "".join(space) + self.text
                return bool(found)
            yield

    def json_object(self, emit: Emit) -> Reading[bool]:
        """Emits the object that starts here. False if the text ends inside it."""
        depth, in_string, skip = 0, False, 0
        while True:
            for mark in _JSON_MARKS.finditer(self.text):
                if mark.start() < skip:
                    continue
                if mark[0] == "\\":
                    skip = mark.end() + 1
                elif mark[0] == '"':
                    in_string = not in_string
                elif not in_string:
                    depth += 1 if mark[0] == "{" else -1
                    if not depth:
                        emit(self.cut(mark.end()))
                        return True
            skip = max(0, skip - len(self.text))
            emit(self.cut(len(self.text)))
            if self.ended:
                return False
            yield
