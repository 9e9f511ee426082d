"""Finds stop strings and stop patterns in text that arrives in pieces."""

from collections.abc import Sequence

import regex

from router.errors import ApiError

PATTERN_SECONDS = 0.05
"""For one pattern on one token. Patterns run on the event loop, and some take exponential time."""
_LOOK_BEHIND = 256
_LOOKS_AHEAD = regex.compile(r"\\[bBZ]|\$|\(\?!")


class Stops:
    """Holds text back for as long as it could be the start of a stop."""

    def __init__(
        self, strings: Sequence[str], patterns: Sequence["regex.Pattern[str]"] = (), keep: bool = False
    ) -> None:
        """With `keep`, the stop itself is sent too."""
        self._strings = strings
        self._patterns = patterns
        self._keep = keep
        self._sent = self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, ended: bool = False) -> str:
        """The text that can be sent now. Once `matched` is set, nothing more may be fed."""
        if not self._strings and not self._patterns:
            return text
        text = self._held + text
        # The stop that ends first wins, however the text was cut into pieces.
        found = [(start + len(stop), start, stop) for stop in self._strings if (start := text.find(stop)) >= 0]
        starts = [partial_start(text, stop) for stop in self._strings]
        for pattern in self._patterns:
            if match := self._search(pattern, text):
                start, end = (place - len(self._sent) for place in match.span())
                starts.append(start)
                is_unsure = end == len(text) and not ended and _LOOKS_AHEAD.search(pattern.pattern)
                found += [] if match.partial or is_unsure else [(end, start, pattern.pattern)]
        if found:
            end, start, self.matched = min(found)
            self._held = ""
            return text[: end if self._keep else start]
        cut = min(starts, default=len(text))
        self._held = text[cut:]
        if self._patterns:
            self._sent = (self._sent + text[:cut])[-_LOOK_BEHIND:]
        return text[:cut]

    def _search(self, pattern: "regex.Pattern[str]", text: str) -> "regex.Match[str] | None":
        try:
            return pattern.search(self._sent + text, len(self._sent), partial=True, timeout=PATTERN_SECONDS)
        except TimeoutError:
            raise ApiError(400, "stop_regex takes too long to match; simplify it.", param="stop_regex") from None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def partial_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that `marker` begins with starts."""
    start = max(0, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)
