"""A router's session with one worker: the jobs and tasks that it has sent there, and the worker's prefix cache."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from baton.protocol.channel import SocketGuard
from baton.protocol.jobs import Job, Token
from baton.protocol.messages import (
    Abort,
    Backlog,
    Cancel,
    Event,
    Failed,
    PauseAck,
    PromptLogprobs,
    Report,
    RunningQuery,
    RunningReply,
    Task,
    TextAssetsReply,
    ToRouter,
    UsageReport,
)
from baton.protocol.model_spec import ModelSpec
from baton.protocol.stats import RequestStats, Timeline, TimelineQuery
from baton.protocol.worker_client import WorkerClient
from baton.protocol.workers import TextAssets, WorkerInfo
from baton.router.cluster.placement import blocks_wanted

SILENCE_SECONDS = 4.0
"""A worker that sends nothing for this long is lost.

ZeroMQ's pings find a frozen process sooner. This timeout finds a live process whose event loop has hung.
"""
QUIET_SECONDS = 1.0
"""A worker that has missed its heartbeats for this long gets no new jobs, since its host may be gone."""
ANSWER_SECONDS = 10.0
"""An offer with no answer after this long has failed. That happens if the worker could not decode the message."""
CUT_OFF_SECONDS = 15.0
"""How long two workers are not paired after a KV transfer between them has failed."""
CLOCK_SAMPLES = 120


@dataclass
class _Offer:
    """What an offer will add to the worker's load, which the worker's reports do not include until it answers."""

    tokens: int
    blocks: int
    age: float = 0.0


class JobOwner(Protocol):
    """Receives the events of one job or media task."""

    def on_event(self, worker: "WorkerHandle", event: Event) -> None: ...

    def on_lost(self, worker: "WorkerHandle") -> None: ...


class WorkerHandle(WorkerClient):
    def __init__(
        self,
        info: WorkerInfo,
        guard: SocketGuard,
        reported: Callable[["WorkerHandle"], None],
        got_text: Callable[["WorkerHandle", TextAssets], None],
        lost: Callable[["WorkerHandle"], None],
        relayed: Callable[[Abort | UsageReport], None],
        running: Callable[[TimelineQuery], list[Timeline]],
    ) -> None:
        super().__init__(info, guard, "router")
        self.cached: set[int] = set()
        """The short hashes of the blocks in the worker's prefix cache."""
        self.offloaded: set[int] = set()
        """The short hashes of the blocks that it keeps in host memory."""
        self.clock_offset: float | None = None
        """The worker's monotonic clock minus this router's, from the recent heartbeat with the least delay."""
        self._reported = reported
        self._got_text = got_text
        self._lost = lost
        self._relayed = relayed
        self._running = running
        self._sent_spec = self._acked_pause = self._sent_backlog = 0
        self._silence = 0.0
        self._owners: dict[str, JobOwner] = {}
        self._unanswered: dict[str, _Offer] = {}
        self._cut_off: dict[str, float] = {}
        self._watchers: dict[str, Callable[[RequestStats | None], None]] = {}
        self._offsets: deque[float] = deque(maxlen=CLOCK_SAMPLES)

    @property
    def state(self) -> str:
        return "connecting" if not self.connected else "flipping" if self.load.next_role else self.load.state

    @property
    def takes_jobs(self) -> bool:
        return self.state == "ready" and self._silence < QUIET_SECONDS

    @property
    def is_leaving(self) -> bool:
        """Whether this router has acknowledged the worker's pause, so that its weights may go at any moment."""
        return 0 < self.status.pausing <= self._acked_pause

    @property
    def has_weights(self) -> bool:
        return not (self.is_leaving or self.status.released)

    @property
    def is_in_use(self) -> bool:
        return bool(self._owners)

    def send_spec(self, spec: ModelSpec) -> None:
        if self.info.kind == "model" and spec.number > self._sent_spec:
            self._sent_spec = spec.number
            self.send(spec)

    def ack_pause(self) -> None:
        """Acknowledges the worker's pause: this router has no more jobs that need its current weights."""
        self._acked_pause = self.status.pausing
        self.send(PauseAck(self._acked_pause))

    @property
    def free_blocks(self) -> int:
        promised = sum(offer.blocks for offer in self._unanswered.values())
        return self.load.kv_blocks_total - self.load.kv_blocks_held - promised

    @property
    def room(self) -> int:
        return self.load.room - len(self._unanswered)

    @property
    def num_jobs(self) -> int:
        """It leaves out the jobs of batches, which yield to any other."""
        return self.load.running + self.load.waiting - self.load.batch_jobs + len(self._unanswered)

    @property
    def queued_tokens(self) -> int:
        return self.load.queued_tokens + sum(offer.tokens for offer in self._unanswered.values())

    def reaches(self, worker_id: str) -> bool:
        return worker_id not in self._cut_off

    def failed_to_reach(self, worker_id: str) -> None:
        """Records a failed KV transfer from this worker to another, so that the pair is not tried for a while."""
        self._cut_off[worker_id] = time.monotonic() + CUT_OFF_SECONDS

    def expect(self, job: Job, owner: JobOwner, tokens_to_compute: int) -> None:
        """Routes a job's events to `owner`, and counts the job as load until the worker has answered its offer."""
        self._owners[job.id] = owner
        self._unanswered[job.id] = _Offer(tokens_to_compute, blocks_wanted(job.num_tokens, self))

    def assign(self, task: Task, owner: JobOwner) -> None:
        self._owners[task.id], self._unanswered[task.id] = owner, _Offer(0, 0)
        self.send(task)

    def forget(self, job_id: str) -> None:
        self._owners.pop(job_id, None)
        self._unanswered.pop(job_id, None)

    def cancel(self, job_id: str) -> None:
        if job_id in self._owners:
            self.forget(job_id)
            self.send(Cancel(job_id))

    def watch(self, job_id: str, ended: Callable[[RequestStats | None], None]) -> None:
        """Calls `ended` with an accepted job's statistics when it ends, or with None if the worker is lost first."""
        self._watchers[job_id] = ended

    def tell_backlog(self, jobs: int) -> None:
        if jobs != self._sent_backlog:
            self._sent_backlog = jobs
            self.send(Backlog(jobs))

    def on_message(self, message: ToRouter) -> None:
        self._silence = 0.0
        if isinstance(message, Abort | UsageReport):
            self._relayed(message)
        elif isinstance(message, RunningQuery):
            self.send(RunningReply(message.number, self._running(message.query)))
        elif isinstance(message, TextAssetsReply):
            self._got_text(self, message.assets)
        else:
            super().on_message(message)

    def on_report(self, report: Report) -> None:
        super().on_report(report)
        if report.clock is not None:
            self._offsets.append(report.clock - time.monotonic())
            self.clock_offset = max(self._offsets)
        self.cached.difference_update(report.evicted)
        self.cached.update(report.cached)
        self.offloaded.difference_update(report.dropped)
        self.offloaded.update(report.offloaded)
        for event in report.events:
            if owner := self._owners.get(event.job_id):
                if not isinstance(event, Token | PromptLogprobs):
                    self._unanswered.pop(event.job_id, None)
                owner.on_event(self, event)
        for stats in report.request_stats:
            if ended := self._watchers.pop(stats.job_id, None):
                ended(stats)
        self._reported(self)

    def on_progress(self) -> None:
        self._silence = 0.0
        for offer in self._unanswered.values():
            offer.age = 0.0

    def tick(self, seconds: float) -> None:
        """Advances the timeouts. They count ticks, so that a pause of the router is not blamed on the worker."""
        self._silence += seconds
        self._cut_off = {worker_id: end for worker_id, end in self._cut_off.items() if end > time.monotonic()}
        for job_id, offer in list(self._unanswered.items()):
            offer.age += seconds
            if offer.age > ANSWER_SECONDS and job_id in self._owners:
                self._owners[job_id].on_event(self, Failed(job_id, "it did not answer the offer"))
        if self._silence > SILENCE_SECONDS or (self.state == "draining" and not (self._owners or self._watchers)):
            self.close()

    def close(self) -> None:
        self._lost(self)  # first, because the callback reads the state that the worker was in
        super().close()
        while self._watchers:
            self._watchers.popitem()[1](None)
        owners, self._owners = self._owners, {}
        for owner in owners.values():
            owner.on_lost(self)
