"""Counts the work in a worker's steps, and fits a model of what it costs. Real and virtual workers both use it."""

from baton.engine.core.scheduler import STEP_OVERHEAD_ROWS, Chunk
from baton.protocol.workers import StepCost, Totals
from baton.worker.time_per_token import TimePerToken

MIN_TIMED_TOKENS = 16
"""A step of fewer tokens is mostly overhead, and says little about the time that one more token takes."""
_DECAY = 0.998
_PRIOR_VARIANCE = 0.25
"""While the batch size varies by less than this, the slope is mostly taken from `STEP_OVERHEAD_ROWS`."""


class StepMeter:
    """Measures the time for each prefill token, and the time of a decode step as a function of its batch size."""

    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        self.compute_time = TimePerToken()
        # These are the decayed sums of a least-squares fit, where x is the batch size and y the step's seconds.
        self._weight = self._sum_x = self._sum_xx = self._sum_y = self._sum_xy = 0.0

    def record_step(self, chunks: list[Chunk], seconds: float) -> tuple[int, int]:
        """Records a step. Returns how many of its chunks are decodes, and how many tokens the others prefill."""
        totals = self.totals
        num_decodes = num_rows = prefill_tokens = batch_tokens = 0
        for sequence, start, end, _, draft, _, _ in chunks:
            num_rows += end - start + len(draft)
            prompt_length = len(sequence.job.prompt)
            if start < prompt_length:
                totals.prompt_tokens_computed += min(end, prompt_length) - start
            if start < prompt_length or end - start > 1:
                prefill_tokens += end - start
                if sequence.job.is_batch:
                    batch_tokens += end - start
            else:
                num_decodes += 1
        totals.steps += 1
        totals.busy_seconds += seconds
        if num_rows >= MIN_TIMED_TOKENS:
            self.compute_time.observe(num_rows, seconds)
        if not prefill_tokens:
            self._observe_decode_step(num_decodes, seconds)
            return num_decodes, 0
        if num_decodes and (cost := self.step_cost):
            seconds = max(0.0, seconds - cost.fixed - num_decodes * cost.per_stream)
        totals.prompt_seconds += seconds
        totals.batch_prompt_seconds += seconds * batch_tokens / prefill_tokens
        return num_decodes, prefill_tokens

    def _observe_decode_step(self, batch_size: int, seconds: float) -> None:
        self._weight = _DECAY * self._weight + 1
        self._sum_x = _DECAY * self._sum_x + batch_size
        self._sum_xx = _DECAY * self._sum_xx + batch_size * batch_size
        self._sum_y = _DECAY * self._sum_y + seconds
        self._sum_xy = _DECAY * self._sum_xy + batch_size * seconds

    @property
    def step_cost(self) -> StepCost | None:
        """The straight line that best fits the recent decode-only steps, or None before the first of them."""
        if not self._sum_y:
            return None
        batch_size, seconds = self._sum_x / self._weight, self._sum_y / self._weight
        variance = self._sum_xx / self._weight - batch_size * batch_size
        covariance = self._sum_xy / self._weight - batch_size * seconds
        slope = (covariance + _PRIOR_VARIANCE * seconds / (batch_size + STEP_OVERHEAD_ROWS)) / (
            variance + _PRIOR_VARIANCE
        )
        slope = min(max(slope, 0.0), seconds / batch_size)
        return StepCost(seconds - slope * batch_size, slope)
