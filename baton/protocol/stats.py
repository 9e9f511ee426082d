"""What is remembered of requests and steps, for whoever asks why something was slow. None of it holds a user's text."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from heapq import heapify, heappush, heappushpop, nlargest
from itertools import chain, count
from operator import attrgetter

from msgspec import Struct

RECENT, SLOWEST = 1000, 200
SLOW_SECONDS = 86400.0
"""For how long a slow request may be kept."""


class RequestStats(Struct, omit_defaults=True, gc=False):
    """One job's time on one worker, by that worker's steady clock. What never happened is 0."""

    job_id: str
    accepted: float
    ended: float = 0.0
    first_scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    first_sent: float = 0.0
    arrived: float = 0.0
    kv_bytes: int = 0
    first_step: int = 0
    last_step: int = 0
    blocks: int = 0
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0


class Span(Struct, frozen=True, gc=False):
    """In seconds from the request's arrival."""

    name: str
    start: float
    end: float
    worker: str | None = None


class Timeline(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    """Callers choose the other two ids, so only this one is unique."""
    request_id: str
    response_id: str
    model: str
    key: str
    status: int
    arrival: float
    """Unix time."""
    seconds: float
    first_token: float | None = None
    longest_gap: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    block_size: int = 0
    spans: tuple[Span, ...] = ()
    work: RequestStats | None = None
    """All its stints as one, in seconds from the arrival."""

    @property
    def longest_wait(self) -> float:
        """What makes a request slow. A long answer does not."""
        return max(self.seconds if self.first_token is None else self.first_token, self.longest_gap)


class StepRecord(Struct, frozen=True, array_like=True, gc=False):
    number: int
    ended: float
    """By the worker's steady clock."""
    seconds: float
    streams: int
    prompts: int
    prompt_tokens: int
    draft_tokens: int
    running: int
    waiting: int
    blocks_held: int


class CacheEvent(Struct, frozen=True, array_like=True):
    number: int
    is_stored: bool
    hashes: list[int]


class TimelineBuffer:
    """The latest, and the slowest of those before them."""

    def __init__(self) -> None:
        self._recent: deque[Timeline] = deque()
        self._slow: list[tuple[float, int, Timeline]] = []
        self._numbers = count()

    def add(self, timeline: Timeline) -> None:
        self._recent.append(timeline)
        if len(self._recent) <= RECENT:
            return
        old, number = self._recent.popleft(), next(self._numbers)
        if number % SLOWEST == 0:
            self._slow = [entry for entry in self._slow if entry[2].arrival > time.time() - SLOW_SECONDS]
            heapify(self._slow)
        (heappush if len(self._slow) < SLOWEST else heappushpop)(self._slow, (old.longest_wait, number, old))

    def __iter__(self) -> Iterator[Timeline]:
        return chain(self._recent, (entry[2] for entry in self._slow))


class TimelineQuery(Struct, frozen=True, tag=True):
    """Which timelines are wanted."""

    limit: int
    request_id: str | None = None
    slowest: bool = False

    def among(self, timelines: Iterable[Timeline]) -> list[Timeline]:
        """The latest first, or the slowest."""
        wanted = self.request_id
        found = {each.id: each for each in timelines if wanted in (None, each.request_id, each.response_id)}
        return nlargest(self.limit, found.values(), key=attrgetter("longest_wait" if self.slowest else "arrival"))
