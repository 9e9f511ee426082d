"""Accounts for all of a request's time.

The router always knows which phase a request is in, so its phases leave no gap. Workers measure their part more
exactly, but they report it only when a job ends, and never if they die. A timeline has the workers' spans wherever
there are any, and the router's phases everywhere else.
"""

from collections.abc import Iterable
from itertools import pairwise
from operator import attrgetter

from msgspec import structs

from baton.protocol.stats import Span

MAX_PHASES = 64
MESSAGE_SECONDS = 0.005
"""A shorter gap between two spans is a message on its way, and is added to the first of them."""
ON_WORKERS = ("prefill", "transfer", "decode")
"""The phases that workers measure."""


class Phases:
    """One request's consecutive phases, as its router sees them. Times are in seconds from the request's arrival."""

    def __init__(self) -> None:
        self.current = Span("prepare", 0.0, 0.0)
        self._earlier: list[Span] = []
        """Only their starts count, since each lasts until the next begins."""

    def enter(self, name: str, now: float, worker: str | None = None, cause: str | None = None) -> None:
        if (name, worker) == (self.current.name, self.current.worker):
            return
        self._earlier.append(self.current)
        self.current = Span(name, now, now, worker, cause)
        if len(self._earlier) > MAX_PHASES:
            shortest = min(self._until(now)[1:-1], key=lambda span: span.end - span.start)
            self._earlier.remove(structs.replace(shortest, end=shortest.start))

    def rename(self, name: str) -> None:
        """Changes what the current phase is called, from its start."""
        self.current = structs.replace(self.current, name=name)

    def _until(self, end: float) -> list[Span]:
        marks = [*self._earlier, self.current, Span("", end, end)]
        return [structs.replace(mark, end=following.start) for mark, following in pairwise(marks)]

    def spans(self, measured: Iterable[Span], end: float) -> list[Span]:
        """Returns spans that cover the time from 0 to `end`, sorted by their start. `measured` are the workers'."""
        phases = _clipped(self._until(end), 0.0, end)
        known = _clipped([*(phase for phase in phases if phase.name not in ON_WORKERS), *measured], 0.0, end)
        spans, last = [phases[0]], 0  # `last` is the index of the span that ends last
        for span in [*sorted(known[1:], key=attrgetter("start")), Span("", end, end)]:
            for piece in _clipped(phases, spans[last].end, span.start) if span.start > spans[last].end else ():
                is_same = (piece.name, piece.worker) == (spans[last].name, spans[last].worker)
                if is_same or piece.end - piece.start < MESSAGE_SECONDS:
                    spans[last] = structs.replace(spans[last], end=piece.end)
                else:
                    spans.append(piece)
                    last = len(spans) - 1
            spans.append(span)
            if span.end > spans[last].end:
                last = len(spans) - 1
        return spans[:-1]


def _clipped(spans: Iterable[Span], start: float, end: float) -> list[Span]:
    """Returns the parts of the spans that lie between the two times."""
    return [
        structs.replace(span, start=max(span.start, start), end=min(max(span.start, span.end), end))
        for span in spans
        if span.start <= end and span.end >= start
    ]
