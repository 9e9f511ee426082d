"""A router's session with one worker."""

import asyncio
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from msgspec import structs

from baton.protocol.channel import Connection, SocketGuard
from baton.protocol.jobs import Job, Token
from baton.protocol.messages import (
    Abort,
    Backlog,
    Cancel,
    Decode,
    EncodeLocally,
    Event,
    Failed,
    FetchTextAssets,
    Hello,
    PauseAck,
    Prefill,
    PromptLogprobs,
    Report,
    RpcCall,
    RpcReply,
    RpcRequest,
    StoreTimeline,
    Task,
    ToRouter,
    ToWorker,
)
from baton.protocol.model_spec import ModelSpec, ModelStatus
from baton.protocol.stats import RequestStats
from baton.protocol.workers import Load, TextAssets, WorkerInfo
from baton.router.cluster.placement import blocks_wanted

SILENCE_SECONDS = 4.0
"""With no report. ZeroMQ's pings find a frozen process sooner; this finds one whose event loop has hung."""
QUIET_SECONDS = 1.0
"""A worker that has missed this much of its heartbeat gets no new jobs. It may be on a host that is gone."""
ANSWER_SECONDS = 10.0
"""The backstop for an offer that a worker could not read."""
CUT_OFF_SECONDS = 15.0
CLOCK_SAMPLES = 120


@dataclass
class _Offer:
    tokens: int
    blocks: int
    age: float = 0.0


class JobOwner(Protocol):
    def on_event(self, worker: "WorkerHandle", event: Event) -> None: ...

    def on_lost(self, worker: "WorkerHandle") -> None: ...


class WorkerHandle:
    def __init__(
        self,
        info: WorkerInfo,
        guard: SocketGuard,
        reported: Callable[["WorkerHandle"], None],
        got_text: Callable[["WorkerHandle", TextAssets], None],
        lost: Callable[["WorkerHandle"], None],
        aborted: Callable[[Abort], None],
    ) -> None:
        self.info = info
        """With the role and the weights that it has now."""
        self.pool = info.role
        self.load = Load()
        self.status = ModelStatus(info.fingerprint)
        self._aborted = aborted
        self._ordered = self._cleared = 0
        self.cached: set[int] = set()
        self.connected = False
        self._reported = reported
        self._got_text = got_text
        self._lost = lost
        self._silence = 0.0
        self._owners: dict[str, JobOwner] = {}
        self._unanswered: dict[str, _Offer] = {}
        self._cut_off: dict[str, float] = {}
        self._watchers: dict[str, Callable[[RequestStats | None], None]] = {}
        self._questions: dict[int, asyncio.Future[RpcReply | None]] = {}
        self._numbers = count()
        self._offsets: deque[float] = deque(maxlen=CLOCK_SAMPLES)
        self._backlog = 0
        self.clock_offset: float | None = None
        """Its steady clock less this router's, by the recent heartbeat that took least time on its way."""
        self._connection: Connection[ToRouter, ToWorker] = Connection(
            info.address, guard, ToRouter, self._receive, self.close
        )
        self._connection.send(Hello(info.id, f"{socket.gethostname()}:{os.getpid()}"))

    @property
    def state(self) -> str:
        return "connecting" if not self.connected else "flipping" if self.load.next_role else self.load.state

    @property
    def takes_jobs(self) -> bool:
        return self.state == "ready" and self._silence < QUIET_SECONDS

    @property
    def is_leaving(self) -> bool:
        """Whether its weights may go at any moment."""
        return 0 < self.status.pausing <= self._cleared

    @property
    def has_weights(self) -> bool:
        return not (self.is_leaving or self.status.released)

    @property
    def is_in_use(self) -> bool:
        return bool(self._owners)

    def pass_on(self, spec: ModelSpec) -> None:
        if self.info.kind == "model" and spec.number > self._ordered:
            self._ordered = spec.number
            self._connection.send(spec)

    def clear(self) -> None:
        self._cleared = self.status.pausing
        self._connection.send(PauseAck(self._cleared))

    @property
    def free_blocks(self) -> int:
        promised = sum(offer.blocks for offer in self._unanswered.values())
        return self.load.kv_blocks_total - self.load.kv_blocks_held - promised

    @property
    def room(self) -> int:
        return self.load.room - len(self._unanswered)

    @property
    def num_jobs(self) -> int:
        return self.load.running + self.load.waiting + len(self._unanswered)

    @property
    def queued_tokens(self) -> int:
        return self.load.queued_tokens + sum(offer.tokens for offer in self._unanswered.values())

    def reaches(self, worker_id: str) -> bool:
        return worker_id not in self._cut_off

    def failed_to_reach(self, worker_id: str) -> None:
        """For a while, the pair is not tried again."""
        self._cut_off[worker_id] = time.monotonic() + CUT_OFF_SECONDS

    def expect(self, job: Job, owner: JobOwner, tokens_to_compute: int) -> None:
        """Counts a job against this worker, from now until the worker has answered its offer."""
        self._owners[job.id] = owner
        self._unanswered[job.id] = _Offer(tokens_to_compute, blocks_wanted(job.num_tokens, self))

    def offer(self, message: Decode | Prefill) -> None:
        self._connection.send(message)

    def assign(self, task: Task, owner: JobOwner) -> None:
        self._owners[task.id], self._unanswered[task.id] = owner, _Offer(0, 0)
        self._connection.send(task)

    def forget(self, job_id: str) -> None:
        self._owners.pop(job_id, None)
        self._unanswered.pop(job_id, None)

    def cancel(self, job_id: str) -> None:
        if job_id in self._owners:
            self.forget(job_id)
            self._connection.send(Cancel(job_id))

    def fetch_text(self) -> None:
        self._connection.send(FetchTextAssets())

    def watch(self, job_id: str, ended: Callable[[RequestStats | None], None]) -> None:
        """`ended` hears how an accepted job went, or None if the worker is lost first."""
        self._watchers[job_id] = ended

    def tell(self, message: StoreTimeline | EncodeLocally) -> None:
        self._connection.send(message)

    def tell_backlog(self, jobs: int) -> None:
        if jobs != self._backlog:
            self._backlog = jobs
            self._connection.send(Backlog(jobs))

    async def ask(self, question: RpcCall, seconds: float) -> RpcReply | None:
        """None if the worker is lost, or silent for that long."""
        number = next(self._numbers)
        reply = self._questions[number] = asyncio.Future[RpcReply | None]()
        self._connection.send(RpcRequest(number, question))
        try:
            return await asyncio.wait_for(reply, seconds)
        except TimeoutError:
            return None
        finally:
            del self._questions[number]

    def _receive(self, message: ToRouter) -> None:
        self._silence = 0.0
        if isinstance(message, Report):
            self._read(message)
        elif isinstance(message, Abort):
            self._aborted(message)
        elif not isinstance(message, RpcReply):
            self._got_text(self, message.assets)
        elif (reply := self._questions.get(message.number)) and not reply.done():
            reply.set_result(message)

    def _read(self, message: Report) -> None:
        self.load, self.connected = message.load, True
        if (role := message.load.role) and role != self.info.role:
            self.info = structs.replace(self.info, role=role)
        if status := message.status:
            self.status, self.info = status, structs.replace(self.info, fingerprint=status.fingerprint)
        if message.clock is not None:
            self._offsets.append(message.clock - time.monotonic())
            self.clock_offset = max(self._offsets)
        self.cached.difference_update(message.evicted)
        self.cached.update(message.cached)
        for event in message.events:
            if owner := self._owners.get(event.job_id):
                if not isinstance(event, Token | PromptLogprobs):
                    self._unanswered.pop(event.job_id, None)
                owner.on_event(self, event)
        for stint in message.request_stats:
            if ended := self._watchers.pop(stint.job_id, None):
                ended(stint)
        self._reported(self)

    def tick(self, seconds: float) -> None:
        """Time is counted in turns of this router's loop, so that a pause of its own is not blamed on workers."""
        self._silence += seconds
        self._cut_off = {worker_id: end for worker_id, end in self._cut_off.items() if end > time.monotonic()}
        for job_id, offer in list(self._unanswered.items()):
            offer.age += seconds
            if offer.age > ANSWER_SECONDS and job_id in self._owners:
                self._owners[job_id].on_event(self, Failed(job_id, "it did not answer the offer"))
        if self._silence > SILENCE_SECONDS or (self.state == "draining" and not (self._owners or self._watchers)):
            self.close()

    def close(self) -> None:
        self._connection.close()
        self._lost(self)
        self.connected = False
        for reply in self._questions.values():
            if not reply.done():
                reply.set_result(None)
        while self._watchers:
            self._watchers.popitem()[1](None)
        owners, self._owners = self._owners, {}
        for owner in owners.values():
            owner.on_lost(self)
