"""Measures the cluster's load from the changes in the workers' counters, and forecasts it."""

from collections import deque
from math import sqrt
from operator import sub
from typing import NamedTuple

from baton.protocol.workers import Load, RoleName, Totals

MAX_GROWTH = 4.0


class PoolMember(NamedTuple):
    """One of the model's workers, unless it is draining in order to exit."""

    id: str
    pool: RoleName
    load: Load | None
    """The worker's latest report, or None if that is missing or stale."""

    @property
    def role(self) -> RoleName:
        return (self.load and (self.load.next_role or self.load.role)) or self.pool

    @property
    def is_pooling(self) -> bool:
        return bool(self.load and self.load.is_pooling)


class Demand(NamedTuple):
    """The work that arrives in the whole cluster, per second."""

    jobs: float
    prompt_seconds: float
    """Seconds of prefill per second, which is the number of workers that prefill would keep fully busy."""
    local_seconds: float
    """The part of `prompt_seconds` that decode workers prefill locally."""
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
                done = Demand(*map(sub, _interactive_work(after), _interactive_work(before)))
                prompt_seconds += round(done.prompt_seconds, 9)  # A batch alone must leave exactly none.
                tokens += done.tokens
                if member.role == "decode" or member.is_pooling:
                    jobs += done.jobs
                    local_seconds += round(done.prompt_seconds, 9)
        backlog = max((member.load.backlog for member in members if member.load), default=0)
        if self._last is not None and now > self._last:
            work = Demand(jobs, prompt_seconds, local_seconds, tokens)
            self._samples.append(_Sample(now, now - self._last, jobs + backlog - self.backlog, work))
        self._counters, self._last, self.backlog = counters, now, backlog
        while self._samples and self._samples[0].end <= now - 3 * self._window:
            self._samples.popleft()

    def forget(self) -> None:
        """Drops the last counters, so that a gap in the reports is not taken for a time of low load."""
        self._counters, self._last = {}, None

    def forecast(self, now: float) -> tuple[Demand, float] | None:
        """Returns the demand expected by the time a new worker is ready, and its ratio to the recent demand.

        Returns None until a quarter of a window has been observed.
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
        noise = 2 * sqrt(max(0.0, _rate(latest)) / sum(sample.seconds for sample in latest))
        rate = max(rate, _rate(latest) - noise) + self.backlog / self._window
        # Workers count only the jobs that they accepted, so the factor also covers those that wait at the routers.
        growth = min(MAX_GROWTH, max(1.0, rate / max(done.jobs, 1 / seconds)))
        return Demand(*(growth * figure for figure in done)), growth


def _interactive_work(totals: Totals) -> Demand:
    """Batches take only what is left over, so they are no reason to grow a pool or to keep it large."""
    seconds = totals.prompt_seconds - totals.batch_prompt_seconds
    return Demand(totals.jobs - totals.batch_jobs, seconds, 0, totals.tokens_generated - totals.batch_tokens_generated)


def _rate(samples: list[_Sample]) -> float:
    return sum(sample.arrivals for sample in samples) / sum(sample.seconds for sample in samples)
