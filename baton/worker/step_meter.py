"""Measures a worker's steps: what they did, and what such work costs. Real and simulated workers share it."""

from baton.engine.core.scheduler import FREE_ROWS, Chunk
from baton.protocol.workers import StepCost, Totals
from baton.worker.time_per_token import TIMED_TOKENS, TimePerToken

_KEPT = 0.998
_PRIOR_VARIANCE = 0.25
"""While the number of streams varies by less than this, the slope is mostly taken from `FREE_ROWS`."""


class StepMeter:
    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        self.pace = TimePerToken()
        self._weight = self._streams = self._squares = self._seconds = self._products = 0.0

    def stepped(self, chunks: list[Chunk], seconds: float) -> tuple[int, int]:
        """Returns how many of the chunks are streams, and how many prompt tokens the others hold."""
        totals, streams, rows, read = self.totals, 0, 0, 0
        for sequence, start, end, _, draft, _ in chunks:
            rows += end - start + len(draft)
            if start < (prompt_length := len(sequence.job.prompt)):
                totals.prompt_tokens_computed += min(end, prompt_length) - start
            if start < prompt_length or end - start > 1:
                read += end - start
            else:
                streams += 1
        totals.steps += 1
        totals.busy_seconds += seconds
        if rows >= TIMED_TOKENS:
            self.pace.observe(rows, seconds)
        if not read:
            self._learn(streams, seconds)
        elif streams and (cost := self.step_cost):
            totals.prompt_seconds += max(0.0, seconds - cost.fixed - streams * cost.per_stream)
        else:
            totals.prompt_seconds += seconds
        return streams, read

    def _learn(self, streams: int, seconds: float) -> None:
        self._weight = _KEPT * self._weight + 1
        self._streams = _KEPT * self._streams + streams
        self._squares = _KEPT * self._squares + streams * streams
        self._seconds = _KEPT * self._seconds + seconds
        self._products = _KEPT * self._products + streams * seconds

    @property
    def step_cost(self) -> StepCost | None:
        """The straight line through the recent steps that only decoded."""
        if not self._seconds:
            return None
        streams, seconds = self._streams / self._weight, self._seconds / self._weight
        variance = self._squares / self._weight - streams * streams
        covariance = self._products / self._weight - streams * seconds
        slope = (covariance + _PRIOR_VARIANCE * seconds / (streams + FREE_ROWS)) / (variance + _PRIOR_VARIANCE)
        slope = min(max(slope, 0.0), seconds / streams)
        return StepCost(seconds - slope * streams, slope)
