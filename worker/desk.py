"""Answers what routers and planners ask a worker, apart from jobs."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from engine.scheduler import Scheduler
from protocol.messages import Abort, Ask, Check, Flip, FlushCache, RecentCacheEvents, RecentSteps, Reply
from protocol.records import Search
from protocol.startup import StartupError
from protocol.workers import WorkerState
from worker.flipping import Roles
from worker.journal import Journal
from worker.sessions import Sessions
from worker.upkeep import Upkeep


class Host(Protocol):
    scheduler: Scheduler
    sessions: Sessions
    upkeep: Upkeep | None

    @property
    def state(self) -> WorkerState: ...


class Desk:
    def __init__(self, host: Host, journal: Journal, roles: Roles) -> None:
        self._host = host
        self._journal = journal
        self._roles = roles
        self._checks: set[asyncio.Task[None]] = set()

    def answer(self, ask: Ask, send: Callable[[Reply], None]) -> None:
        host, number = self._host, ask.number

        def done(refusal: str | None = None) -> None:
            host.sessions.flush()  # whoever hears the reply already knows what has changed
            send(Reply(number, refusal=refusal))

        async def check(upkeep: Upkeep, question: Check) -> None:
            try:
                send(Reply(number, checked=await upkeep.check(question.source, question.is_adapter)))
            except StartupError as error:
                done(str(error))

        match ask.question:
            case Search() as search:
                send(Reply(number, timelines=search.among(self._journal.timelines)))
            case RecentSteps(limit):
                send(Reply(number, steps=list(self._journal.steps)[-limit:]))
            case RecentCacheEvents(limit):
                send(Reply(number, cache_events=list(host.sessions.cache_events)[-limit:]))
            case Flip() if host.state != "ready":
                done(f"it is {host.state}")
            case Flip(role, seconds):
                self._roles.flip(role, seconds, done)
            case FlushCache():
                host.scheduler.pool.forget()
                done()
            case Abort() as abort:
                host.sessions.pass_on(abort)
                done()
            case Check() as question if host.upkeep:
                self._checks.add(task := asyncio.create_task(check(host.upkeep, question)))
                task.add_done_callback(self._checks.discard)
