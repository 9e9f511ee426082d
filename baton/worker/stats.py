"""What a worker remembers for those who ask: each job's times, its recent steps, and requests' timelines."""

import time
from collections import deque

from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.executor.overlap import StepResult
from baton.protocol.stats import RequestStats, StepRecord, TimelineBuffer
from baton.worker.step_meter import StepMeter

KEPT_STEPS = 1000


class WorkerStats:
    def __init__(self, scheduler: Scheduler, meter: StepMeter) -> None:
        self.request_stats: dict[Sequence, RequestStats] = {}
        self.steps: deque[StepRecord] = deque(maxlen=KEPT_STEPS)
        self.timelines = TimelineBuffer()
        """Routers do not know each other, so they leave these here for one another."""
        self._scheduler = scheduler
        self._meter = meter

    def accepted(self, sequence: Sequence) -> None:
        self.request_stats[sequence] = RequestStats(sequence.job.id, time.monotonic())
        self._meter.totals.jobs += not (sequence.job.recovered or sequence.job.generated)
        self._meter.totals.prompt_tokens_cached += min(sequence.num_computed, len(sequence.job.prompt))

    def stepped(self, step: StepResult) -> None:
        """Before the step is committed."""
        scheduler, now = self._scheduler, time.monotonic()
        streams, read = self._meter.stepped(step.chunks, step.seconds)
        number, drafted = self._meter.totals.steps, 0
        for sequence, _, _, samples, draft, _ in step.chunks:
            drafted += len(draft)
            if stint := self.request_stats.get(sequence):
                if not stint.first_step:
                    stint.first_step, stint.first_scheduled = number, max(stint.accepted, now - step.seconds)
                if samples:
                    stint.first_token, stint.last_token = stint.first_token or now, now
                stint.last_step = number
        waiting = len(scheduler) - len(scheduler.running)
        figures = streams, len(step.chunks) - streams, read, drafted, len(scheduler.running), waiting
        self.steps.append(StepRecord(number, now, step.seconds, *figures, scheduler.pool.num_held))

    def sent(self, sequence: Sequence, size: int) -> None:
        stint = self.request_stats[sequence]
        stint.first_sent = stint.first_sent or time.monotonic()
        stint.kv_bytes += size

    def arrived(self, sequence: Sequence) -> None:
        self.request_stats[sequence].arrived = time.monotonic()

    def ended(self, sequence: Sequence) -> RequestStats:
        stint = self.request_stats.pop(sequence)
        stint.ended, stint.blocks = time.monotonic(), len(sequence.blocks)
        stint.draft_tokens, stint.draft_tokens_accepted = sequence.draft_tokens, sequence.draft_tokens_accepted
        return stint
