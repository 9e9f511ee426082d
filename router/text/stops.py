"""Finds stop strings and stop patterns in text that arrives in pieces.

It runs on the event loop, so a token's cost has a bound, however long the answer is.
"""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import regex

from baton.router.errors import ApiError
from baton.runtime.isolation.tenants import TENANT
from baton.runtime.isolation.time_budget import TimeBudget

FREE_SECONDS, SAVED_SECONDS = 25e-6, 1e-3
"""What each pattern may take on each token, and how much of that a choice can save up."""
PATTERN_SECONDS, PATTERN_SHARE = 0.05, 0.05
"""Beyond that, all of a tenant's patterns may take this long at once, within this share of the router's time."""
MAX_MATCH_CHARACTERS = 1 << 16
"""Text that a pattern may still match is held back, and searched again for each token."""
_LOOK_BEHIND = 256
_LOOKS_AHEAD = regex.compile(r"\\[bBZ]|\$|\(\?!")
_allowances: defaultdict[str, TimeBudget] = defaultdict(lambda: TimeBudget(PATTERN_SECONDS, PATTERN_SHARE))

_Found = tuple[int, int, str]
"""Where a stop ends, where it starts, and which it is."""


class _Strings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._first_letters = {stop[0] for stop in stops}
        self._open = 0
        """The length of the longest end of the text that a stop begins with."""

    def search(self, text: str, num_new: int) -> tuple[list[_Found], int]:
        """The stops that end first in the last `num_new` characters, and from where on the text must be held."""
        start, stops = len(text) - num_new - self._open, self._stops
        if not self._open and self._first_letters.isdisjoint(text[start:]):
            return [], len(text)
        for end in range(len(text) - num_new + 1, len(text) + 1):
            if text.endswith(stops, start, end):
                return [(end, end - len(stop), stop) for stop in stops if text.endswith(stop, start, end)], start
        while start < len(text) and not (text[start] in self._first_letters and self._begins_a_stop(text[start:])):
            start += 1  # never back, so each character is given up once
        self._open = len(text) - start
        return [], start

    def _begins_a_stop(self, text: str) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)


class _Patterns:
    def __init__(self, patterns: Sequence["regex.Pattern[str]"]) -> None:
        self._patterns = patterns
        self._allowance = _allowances[TENANT.get()]
        self._saved = SAVED_SECONDS
        self._sent = ""

    def search(self, text: str, ended: bool) -> tuple[list[_Found], int]:
        found, held_from, whole, began = [], len(text), self._sent + text, time.thread_time()
        own = self._saved + FREE_SECONDS * len(self._patterns)
        most, used = own + self._allowance.seconds, 0.0
        for pattern in self._patterns:
            try:  # if it let go of the GIL, each search would wait for whichever thread took it
                timeout = max(most - used, SAVED_SECONDS)
                match = pattern.search(whole, len(self._sent), partial=True, concurrent=False, timeout=timeout)
                used = time.thread_time() - began
            except TimeoutError:
                used = float("inf")
            if used > most:
                self._allowance.spend(used)
                raise ApiError(400, "stop_regex takes too long to match; simplify it.", param="stop_regex")
            if match:
                start, end = (place - len(self._sent) for place in match.span())
                held_from = min(held_from, start)
                is_unsure = end == len(text) and not ended and _LOOKS_AHEAD.search(pattern.pattern)
                found += [] if match.partial or is_unsure else [(end, start, pattern.pattern)]
        self._saved = min(SAVED_SECONDS, max(0.0, own - used))
        if used > own:
            self._allowance.spend(used - own)
        if not found and len(text) - held_from > MAX_MATCH_CHARACTERS:
            message = f"stop_regex has been matching for {MAX_MATCH_CHARACTERS:,} characters; make it end sooner."
            raise ApiError(400, message, param="stop_regex")
        return found, held_from

    def sent(self, text: str) -> None:
        self._sent = (self._sent + text)[-_LOOK_BEHIND:]


class StopMatcher:
    """Holds text back for as long as it could be the start of a stop."""

    def __init__(
        self, strings: Sequence[str], patterns: Sequence["regex.Pattern[str]"] = (), keep: bool = False
    ) -> None:
        """With `keep`, the stop itself is sent too."""
        self._strings = _Strings(strings) if strings else None
        self._patterns = _Patterns(patterns) if patterns else None
        self._keep = keep
        self._held = ""
        self.matched: str | None = None

    def feed(self, new: str, ended: bool = False) -> str:
        """The text that can be sent now. Once `matched` is set, nothing more may be fed."""
        if not self._strings and not self._patterns:
            return new
        text = self._held + new
        found, cut = self._strings.search(text, len(new)) if self._strings else ([], len(text))
        if self._patterns:
            matches, held_from = self._patterns.search(text, ended)
            found, cut = found + matches, min(cut, held_from)
            self._patterns.sent(text[:cut])
        if found:  # the stop that ends first wins, however the text was cut into pieces
            end, start, self.matched = min(found)
            self._held = ""
            return text[: end if self._keep else start]
        self._held = text[cut:]
        return text[:cut]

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
