"""The planner's sessions with one model's workers. It needs no router, and hears what a router would."""

import asyncio
import os
import socket
import time

from baton.planner.demand import PoolMember
from baton.protocol.channel import Connection, SocketGuard
from baton.protocol.messages import Flip, Hello, Report, RpcReply, RpcRequest, ToRouter, ToWorker
from baton.protocol.workers import ROLES, Load, RoleName, WorkerInfo

STALE_SECONDS = 4.0
FLIP_SECONDS = 20.0


class _Session:
    def __init__(self, info: WorkerInfo, guard: SocketGuard) -> None:
        self.info = info
        self.load: Load | None = None
        self.heard_at = time.monotonic()
        self.is_open, self.is_leaving = True, False
        self._asked = 0
        self._reply: asyncio.Future[str | None] | None = None
        self._connection: Connection[ToRouter, ToWorker] = Connection(
            info.address, guard, ToRouter, self._receive, self.close
        )
        self._connection.send(Hello(info.id, f"planner at {socket.gethostname()}:{os.getpid()}", kind="planner"))

    def _receive(self, message: ToRouter) -> None:
        if isinstance(message, Report):
            self.load, self.heard_at = message.load, time.monotonic()
            if message.load.state == "draining" and not message.load.next_role:
                self.is_leaving = True
                self.close()  # it exits only once everybody has hung up
        elif isinstance(message, RpcReply) and message.number == self._asked:
            self._answer(message.refusal)

    def _answer(self, refusal: str | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_result(refusal)

    async def flip(self, role: RoleName) -> str | None:
        self._reply = asyncio.get_running_loop().create_future()
        self._asked += 1
        self._connection.send(RpcRequest(self._asked, Flip(role, FLIP_SECONDS)))
        try:
            return await asyncio.wait_for(self._reply, FLIP_SECONDS + STALE_SECONDS)
        except TimeoutError:
            return "it did not answer"

    def close(self) -> None:
        self.is_open = False
        self._connection.close()
        self._answer("it has left")


class WorkerWatch:
    def __init__(self, guard: SocketGuard, model: str | None) -> None:
        self.model = model
        self.models: set[str] = set()
        """All that are listed."""
        self._guard = guard
        self._listed: dict[str, WorkerInfo] = {}
        self._sessions: dict[str, _Session] = {}

    def listed(self, workers: list[WorkerInfo]) -> None:
        workers = [info for info in workers if info.role in ROLES]
        self.models = {info.model for info in workers}
        if self.model is None and len(self.models) == 1:
            (self.model,) = self.models
        self._listed = {info.id: info for info in workers if info.model == self.model}
        for worker_id in self._listed.keys() - self._sessions.keys():
            self._sessions[worker_id] = _Session(self._listed[worker_id], self._guard)

    @property
    def is_paused(self) -> bool:
        return any(session.is_open and session.load and session.load.is_paused for session in self._sessions.values())

    def members(self) -> list[PoolMember]:
        """As for a router, a session outlives its worker's entry. Those that have failed are opened again."""
        members = []
        for worker_id, session in list(self._sessions.items()):
            is_fresh = session.is_open and time.monotonic() - session.heard_at < STALE_SECONDS
            if not is_fresh:
                session.close()
                if worker_id not in self._listed:
                    del self._sessions[worker_id]
                    continue
                if session.is_leaving:
                    continue
                self._sessions[worker_id] = _Session(session.info, self._guard)
            pool = ROLES[session.info.role == "decode"]
            members.append(PoolMember(worker_id, pool, session.load if is_fresh else None))
        return members

    async def flip(self, worker_id: str, role: RoleName) -> str | None:
        """None, or why it has not happened."""
        return await self._sessions[worker_id].flip(role)

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()
