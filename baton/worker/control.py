"""Answers what routers and planners ask a worker, apart from jobs."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from baton.engine.core.scheduler import Scheduler
from baton.protocol.messages import (
    Abort,
    CheckWeights,
    Flip,
    FlushCache,
    RecentCacheEvents,
    RecentSteps,
    RpcReply,
    RpcRequest,
)
from baton.protocol.stats import TimelineQuery
from baton.protocol.workers import WorkerState
from baton.runtime.startup import StartupError
from baton.worker.reconciler import ModelReconciler
from baton.worker.role_switch import RoleSwitch
from baton.worker.sessions import Sessions
from baton.worker.stats import WorkerStats


class Host(Protocol):
    scheduler: Scheduler
    sessions: Sessions
    reconciler: ModelReconciler | None

    @property
    def state(self) -> WorkerState: ...


class ControlHandler:
    def __init__(self, host: Host, journal: WorkerStats, roles: RoleSwitch) -> None:
        self._host = host
        self._journal = journal
        self._roles = roles
        self._checks: set[asyncio.Task[None]] = set()

    def answer(self, ask: RpcRequest, send: Callable[[RpcReply], None]) -> None:
        host, number = self._host, ask.number

        def done(refusal: str | None = None) -> None:
            host.sessions.flush()  # whoever hears the reply already knows what has changed
            send(RpcReply(number, refusal=refusal))

        async def check(reconciler: ModelReconciler, question: CheckWeights) -> None:
            try:
                send(RpcReply(number, checked=await reconciler.check(question.source, question.is_adapter)))
            except StartupError as error:
                done(str(error))

        match ask.question:
            case TimelineQuery() as search:
                send(RpcReply(number, timelines=search.among(self._journal.timelines)))
            case RecentSteps(limit):
                send(RpcReply(number, steps=list(self._journal.steps)[-limit:]))
            case RecentCacheEvents(limit):
                send(RpcReply(number, cache_events=list(host.sessions.cache_events)[-limit:]))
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
            case CheckWeights() as question if host.reconciler:
                self._checks.add(task := asyncio.create_task(check(host.reconciler, question)))
                task.add_done_callback(self._checks.discard)
