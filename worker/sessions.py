"""The routers that are connected to a worker, and what it has to tell them."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from engine.sequence import Sequence
from protocol.channel import Listener
from protocol.messages import Event, Hello, Report, ToRouter, ToWorker
from protocol.workers import Load

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25


@dataclass(eq=False)
class Session:
    """One router's connection."""

    peer: bytes
    jobs: dict[str, Sequence] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    last_load: Load | None = None


class Sessions:
    def __init__(
        self,
        worker_id: str,
        host: str,
        handle: Callable[[Session, ToWorker], None],
        ended: Callable[[Session], None],
        load: Callable[[], Load],
    ) -> None:
        self._worker_id = worker_id
        self._handle = handle
        self._ended = ended
        self._load = load
        self._sessions: dict[bytes, Session] = {}
        self._flush_pending = False
        self._listener: Listener[ToWorker, ToRouter] = Listener(host, ToWorker, self._receive)
        self.address = self._listener.address

    def _receive(self, peer: bytes, message: ToWorker, _payload: memoryview) -> None:
        if session := self._sessions.get(peer):
            self._handle(session, message)
        elif isinstance(message, Hello) and message.worker_id == self._worker_id:
            self._sessions[peer] = Session(peer)
        self.flush_soon()

    def send(self, session: Session, message: ToRouter) -> None:
        if session.peer in self._sessions and not self._listener.send(session.peer, message):
            del self._sessions[session.peer]
            if session.jobs:
                log.warning("a router is gone; dropping its %d jobs", len(session.jobs))
            self._ended(session)

    def flush_soon(self) -> None:
        """Report once the current turn of the loop is over, so that a step makes one message per router."""
        if not self._flush_pending:
            self._flush_pending = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self, to_all: bool = False) -> None:
        self._flush_pending = False
        load = self._load()
        gist = structs.replace(load, totals=None)  # totals change with every token; they can wait for a heartbeat
        for session in list(self._sessions.values()):
            if to_all or session.events or session.last_load != gist:
                events, session.events, session.last_load = session.events, [], gist
                self.send(session, Report(load, events))

    async def beat(self) -> None:
        """A heartbeat that cannot be sent is also how a worker learns that a quiet router is gone."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._flush(to_all=True)

    def close(self) -> None:
        self._listener.close()
