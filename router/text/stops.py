"""Finds stop strings and stop patterns (`stop_regex`) in streamed text.

Matching runs on the event loop, so the cost of a token is bounded, however long the answer is.
"""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import regex

from baton.router.errors import ApiError
from baton.runtime.isolation.tenants import TENANT
from baton.runtime.isolation.time_budget import TimeBudget

FREE_SECONDS = 25e-6
"""The time that each stop pattern may take on each token, without being charged to its tenant."""
SAVED_SECONDS = 1e-3
"""The most unused free time that a choice can save up for later tokens."""
PATTERN_SECONDS = 0.05
"""Beyond their free time, all of a tenant's patterns together may take this long in one burst."""
PATTERN_SHARE = 0.05
"""The share of the router's time at which a tenant's budget for such bursts is refilled."""
MAX_MATCH_CHARACTERS = 1 << 16
"""The limit on text that a pattern may still match, which is held back and searched again for each token."""
_LOOK_BEHIND = 256
_LOOKS_AHEAD = regex.compile(r"\\[bBZ]|\$|\(\?!")
_tenant_budgets: defaultdict[str, TimeBudget] = defaultdict(lambda: TimeBudget(PATTERN_SECONDS, PATTERN_SHARE))

_StopMatch = tuple[int, int, str]
"""A match's end, its start, and the stop that matched. The end is first, so that the earliest end sorts first."""


class _StopStrings:
    """Matches stop strings in amortized constant time for each character."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._first_characters = {stop[0] for stop in stops}
        self._partial_length = 0
        """The length of the longest suffix of the text that is a prefix of a stop string."""

    def search(self, text: str, num_new: int) -> tuple[list[_StopMatch], int]:
        """Returns the first matches to end in the last `num_new` characters, and where the held-back text starts."""
        stops = self._stops
        start = len(text) - num_new - self._partial_length
        if not self._partial_length and self._first_characters.isdisjoint(text[start:]):
            return [], len(text)
        for end in range(len(text) - num_new + 1, len(text) + 1):
            if text.endswith(stops, start, end):
                return [(end, end - len(stop), stop) for stop in stops if text.endswith(stop, start, end)], start
        while start < len(text) and not (text[start] in self._first_characters and self._begins_a_stop(text[start:])):
            start += 1  # it never moves back, so each character is ruled out only once
        self._partial_length = len(text) - start
        return [], start

    def reset(self) -> None:
        self._partial_length = 0

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class _StopPatterns:
    """Matches stop patterns within a time budget, since a client's pattern can be arbitrarily slow."""

    def __init__(self, patterns: Sequence["regex.Pattern[str]"]) -> None:
        self._patterns = patterns
        self._tenant_budget = _tenant_budgets[TENANT.get()]
        self._saved = SAVED_SECONDS
        self._sent = ""

    def search(self, text: str, ended: bool) -> tuple[list[_StopMatch], int]:
        """Returns each pattern's first complete match, and where the held-back text starts."""
        began = time.thread_time()
        found: list[_StopMatch] = []
        held_from = len(text)
        whole = self._sent + text
        free = self._saved + FREE_SECONDS * len(self._patterns)
        limit = free + self._tenant_budget.seconds
        used = 0.0
        for pattern in self._patterns:
            try:
                timeout = max(limit - used, SAVED_SECONDS)
                # The search keeps the GIL. If it let go, it would then wait for whichever thread had taken it.
                match = pattern.search(whole, len(self._sent), partial=True, concurrent=False, timeout=timeout)
                used = time.thread_time() - began
            except TimeoutError:
                used = float("inf")
            if used > limit:
                self._tenant_budget.spend(used)
                raise ApiError(400, "stop_regex takes too long to match; simplify it.", param="stop_regex")
            if match:
                start, end = (position - len(self._sent) for position in match.span())
                held_from = min(held_from, start)
                needs_more_text = end == len(text) and not ended and _LOOKS_AHEAD.search(pattern.pattern)
                if not (match.partial or needs_more_text):
                    found.append((end, start, pattern.pattern))
        self._saved = min(SAVED_SECONDS, max(0.0, free - used))
        if used > free:
            self._tenant_budget.spend(used - free)
        if not found and len(text) - held_from > MAX_MATCH_CHARACTERS:
            message = f"stop_regex has been matching for {MAX_MATCH_CHARACTERS:,} characters; make it end sooner."
            raise ApiError(400, message, param="stop_regex")
        return found, held_from

    def sent(self, text: str) -> None:
        """Keeps the end of the text that was sent to the client, for patterns that look behind."""
        self._sent = (self._sent + text)[-_LOOK_BEHIND:]


class StopMatcher:
    """Finds the first stop in one choice's text, and holds text back for as long as it could be the start of one."""

    def __init__(
        self, strings: Sequence[str], patterns: Sequence["regex.Pattern[str]"] = (), keep: bool = False
    ) -> None:
        """With `keep`, the text of the stop itself is sent to the client too."""
        self._strings = _StopStrings(strings) if strings else None
        self._patterns = _StopPatterns(patterns) if patterns else None
        self._keep = keep
        self._held = ""
        self.matched: str | None = None

    def feed(self, new: str, ended: bool = False) -> str:
        """Takes more text, and returns what can be sent now. Once `matched` is set, nothing more may be fed."""
        if not self._strings and not self._patterns:
            return new
        text = self._held + new
        found, cut = self._strings.search(text, len(new)) if self._strings else ([], len(text))
        if self._patterns:
            matches, held_from = self._patterns.search(text, ended)
            found = found + matches
            cut = min(cut, held_from)
            self._patterns.sent(text[:cut])
        if found:  # the stop that ends first wins, however the text was cut into pieces
            end, start, self.matched = min(found)
            self._held = ""
            return text[: end if self._keep else start]
        self._held = text[cut:]
        return text[:cut]

    def end(self) -> str:
        """Ends a run of text, and returns what was held back of it, up to any stop that its end completes."""
        if not self._held:
            return ""
        text = self.feed("", ended=True) + self._held
        self._held = ""
        if self._strings:
            self._strings.reset()
        return text


def partial_start(text: str, marker: str) -> int:
    """Returns the start of the longest suffix of `text` that is a proper prefix of `marker`, or the text's length."""
    start = max(0, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)
