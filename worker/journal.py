"""What a worker remembers for those who ask: each job's times, its recent steps, and requests' timelines."""

import time
from collections import deque

from engine.pipeline import Step
from engine.scheduler import Scheduler
from engine.sequence import Sequence
from protocol.records import StepRecord, Stint, Timelines
from worker.meter import Meter

KEPT_STEPS = 1000


class Journal:
    def __init__(self, scheduler: Scheduler, meter: Meter) -> None:
        self.stints: dict[Sequence, Stint] = {}
        self.steps: deque[StepRecord] = deque(maxlen=KEPT_STEPS)
        self.timelines = Timelines()
        """Routers do not know each other, so they leave these here for one another."""
        self._scheduler = scheduler
        self._meter = meter

    def accepted(self, sequence: Sequence) -> None:
        self.stints[sequence] = Stint(sequence.job.id, time.monotonic())
        self._meter.totals.jobs += not (sequence.job.recovered or sequence.job.generated)
        self._meter.totals.prompt_tokens_cached += min(sequence.num_computed, len(sequence.job.prompt))

    def stepped(self, step: Step) -> None:
        """Before the step is committed."""
        scheduler, now = self._scheduler, time.monotonic()
        streams, read = self._meter.stepped(step.chunks, step.seconds)
        number, drafted = self._meter.totals.steps, 0
        for sequence, _, _, samples, draft, _ in step.chunks:
            drafted += len(draft)
            if stint := self.stints.get(sequence):
                if not stint.first_step:
                    stint.first_step, stint.first_scheduled = number, max(stint.accepted, now - step.seconds)
                if samples:
                    stint.first_token, stint.last_token = stint.first_token or now, now
                stint.last_step = number
        waiting = len(scheduler) - len(scheduler.running)
        figures = streams, len(step.chunks) - streams, read, drafted, len(scheduler.running), waiting
        self.steps.append(StepRecord(number, now, step.seconds, *figures, scheduler.pool.num_held))

    def sent(self, sequence: Sequence, size: int) -> None:
        stint = self.stints[sequence]
        stint.first_sent = stint.first_sent or time.monotonic()
        stint.kv_bytes += size

    def arrived(self, sequence: Sequence) -> None:
        self.stints[sequence].arrived = time.monotonic()

    def ended(self, sequence: Sequence) -> Stint:
        stint = self.stints.pop(sequence)
        stint.ended, stint.blocks = time.monotonic(), len(sequence.blocks)
        stint.draft_tokens, stint.draft_tokens_accepted = sequence.draft_tokens, sequence.draft_tokens_accepted
        return stint
