"""A router's session with one worker."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from protocol.channel import Connection
from protocol.jobs import Token
from protocol.messages import (
    Cancel,
    Decode,
    Event,
    FetchTextAssets,
    Hello,
    Prefill,
    Report,
    ToRouter,
    ToWorker,
)
from protocol.workers import Load, TextAssets, WorkerInfo

GREETING_SECONDS = 5.0


class JobOwner(Protocol):
    def on_event(self, link: "Link", event: Event) -> None: ...

    def on_lost(self, link: "Link") -> None: ...


class Link:
    def __init__(
        self,
        info: WorkerInfo,
        reported: Callable[["Link"], None],
        got_text: Callable[["Link", TextAssets], None],
        lost: Callable[["Link"], None],
    ) -> None:
        self.info = info
        self.load = Load()
        self.ready = False
        self._reported = reported
        self._got_text = got_text
        self._lost = lost
        self._owners: dict[str, JobOwner] = {}
        self._unanswered: set[str] = set()
        self._connection: Connection[ToRouter, ToWorker] = Connection(info.address, ToRouter, self._receive, self.close)
        self._connection.send(Hello(info.id))
        self._deadline = asyncio.get_running_loop().call_later(GREETING_SECONDS, self.close)

    @property
    def room(self) -> int:
        return self.load.room - len(self._unanswered)

    @property
    def num_jobs(self) -> int:
        return self.load.running + self.load.waiting + len(self._unanswered)

    def expect(self, job_id: str, owner: JobOwner) -> None:
        """Counts a job against this worker's room, from now until the worker has answered its offer."""
        self._owners[job_id] = owner
        self._unanswered.add(job_id)

    def offer(self, message: Decode | Prefill) -> None:
        self._connection.send(message)

    def forget(self, job_id: str) -> None:
        self._owners.pop(job_id, None)
        self._unanswered.discard(job_id)

    def cancel(self, job_id: str) -> None:
        if job_id in self._owners:
            self.forget(job_id)
            self._connection.send(Cancel(job_id))

    def fetch_text(self) -> None:
        self._connection.send(FetchTextAssets())

    def _receive(self, message: ToRouter) -> None:
        if not isinstance(message, Report):
            self._got_text(self, message.assets)
            return
        self._deadline.cancel()
        self.load, self.ready = message.load, True
        for event in message.events:
            if owner := self._owners.get(event.job_id):
                if not isinstance(event, Token):
                    self._unanswered.discard(event.job_id)
                owner.on_event(self, event)
        self._reported(self)

    def close(self) -> None:
        self._deadline.cancel()
        self._connection.close()
        self.ready = False
        owners, self._owners = self._owners, {}
        for owner in owners.values():
            owner.on_lost(self)
        self._lost(self)
