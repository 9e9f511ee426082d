"""The work that arrives, from the differences between workers' counters, and what it is about to become."""

from collections import deque
from math import sqrt
from typing import NamedTuple

from baton.protocol.workers import Load, RoleName, Totals

MOST_GROWTH = 4.0


class PoolMember(NamedTuple):
    """A worker of the model that is not leaving."""

    id: str
    pool: RoleName
    load: Load | None
    """None if its figures are missing or stale."""

    @property
    def role(self) -> RoleName:
        return (self.load and (self.load.next_role or self.load.role)) or self.pool


class Demand(NamedTuple):
    """For each second, in the whole cluster."""

    jobs: float
    prompt_seconds: float
    """So this is how many workers the prompts would keep busy all the time."""
    local_seconds: float
    """The part of it that decode workers do themselves."""
    tokens: float


class _Sample(NamedTuple):
    end: float
    seconds: float
    arrivals: float
    work: Demand


class DemandHistory:
    def __init__(self, window: float, lead: float) -> None:
        self.backlog = 0
        self._window = window
        self._lead = lead
        self._samples: deque[_Sample] = deque()
        self._counters: dict[str, Totals] = {}
        self._last: float | None = None

    def observe(self, now: float, members: list[PoolMember]) -> None:
        jobs = prompt_seconds = local_seconds = tokens = 0.0
        counters = {member.id: member.load.totals for member in members if member.load and member.load.totals}
        for member in members:
            if (before := self._counters.get(member.id)) and (after := counters.get(member.id)):
                prompt_seconds += (reading := after.prompt_seconds - before.prompt_seconds)
                tokens += after.tokens_generated - before.tokens_generated
                if member.role == "decode":
                    jobs += after.jobs - before.jobs
                    local_seconds += reading
        backlog = max((member.load.backlog for member in members if member.load), default=0)
        if self._last is not None and now > self._last:
            work = Demand(jobs, prompt_seconds, local_seconds, tokens)
            self._samples.append(_Sample(now, now - self._last, jobs + backlog - self.backlog, work))
        self._counters, self._last, self.backlog = counters, now, backlog
        while self._samples and self._samples[0].end <= now - 3 * self._window:
            self._samples.popleft()

    def forget(self) -> None:
        """A gap in the figures must not read as a lull."""
        self._counters, self._last = {}, None

    def forecast(self, now: float) -> tuple[Demand, float] | None:
        """The recent demand as it may be when a new worker is ready, and by what factor that is more.

        None until enough has been seen.
        """
        recent = [sample for sample in self._samples if sample.end > now - self._window]
        if (seconds := sum(sample.seconds for sample in recent)) < self._window / 4:
            return None
        done = Demand(*(sum(column) / seconds for column in zip(*(sample.work for sample in recent), strict=True)))
        rate = _rate(recent)
        if len(earlier := [sample for sample in self._samples if sample.end <= now - self._window]) >= len(recent):
            slope = (rate - _rate(earlier)) / ((seconds + sum(sample.seconds for sample in earlier)) / 2)
            rate += max(0.0, slope) * (seconds / 2 + self._lead)
        latest = [sample for sample in recent if sample.end > now - self._window / 4] or recent
        chance = 2 * sqrt(max(0.0, _rate(latest)) / sum(sample.seconds for sample in latest))
        rate = max(rate, _rate(latest) - chance) + self.backlog / self._window
        # Workers count only what they took, so what waits at the routers is in the factor.
        growth = min(MOST_GROWTH, max(1.0, rate / max(done.jobs, 1 / seconds)))
        return Demand(*(growth * figure for figure in done)), growth


def _rate(samples: list[_Sample]) -> float:
    return sum(sample.arrivals for sample in samples) / sum(sample.seconds for sample in samples)
