"""The routers that are connected to a worker, and what it has to tell them."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from msgspec import structs

from baton.engine.core.block_pool import BlockPool
from baton.engine.core.sequence import Sequence
from baton.protocol.channel import Endpoint, Listener, SocketGuard
from baton.protocol.hashing import short_hash
from baton.protocol.messages import Abort, Event, Hello, PeerKind, Report, ToRouter, ToWorker
from baton.protocol.model_spec import ModelStatus
from baton.protocol.stats import CacheEvent, RequestStats
from baton.protocol.workers import PROTOCOL_VERSION, Load

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25
KEPT_CACHE_EVENTS = 1000
MAX_MESSAGE_BYTES = 16 << 20
"""Room for a job of three million tokens."""


@dataclass(eq=False)
class Session:
    """One router's connection."""

    peer: bytes
    kind: PeerKind
    jobs: dict[str, Sequence] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    request_stats: list[RequestStats] = field(default_factory=list)
    last_load: Load | None = None
    backlog: int = 0
    cleared: int = 0
    last_status: ModelStatus | None = None


class Sessions:
    def __init__(
        self,
        worker_id: str,
        endpoint: Endpoint,
        guard: SocketGuard,
        pool: BlockPool,
        handle: Callable[[Session, ToWorker], None],
        ended: Callable[[Session], None],
        load: Callable[[], Load],
        status: Callable[[], ModelStatus | None],
        limit: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._worker_id: str | None = worker_id
        self._guard = guard
        self._pool = pool
        self._cache_changes: dict[bytes, bool] = {}
        pool.on_cache_change = self._cache_changes.__setitem__
        self.cache_events: deque[CacheEvent] = deque(maxlen=KEPT_CACHE_EVENTS)
        self._event_numbers = count()
        self._handle = handle
        self._ended = ended
        self._load = load
        self.status = status
        self._sessions: dict[bytes, Session] = {}
        self._flush_pending = False
        self._listener: Listener[ToWorker, ToRouter] = Listener(endpoint, guard, ToWorker, limit, self._receive)
        self.address = self._listener.address

    def _receive(self, peer: bytes, message: ToWorker, _payload: memoryview) -> None:
        if session := self._sessions.get(peer):
            self._handle(session, message)
        elif not isinstance(message, Hello):
            self._guard.reject("unauthenticated", "a message came outside any session")
        elif message.protocol != PROTOCOL_VERSION:
            peer_name = f"router {message.router[:100]}"
            self._guard.reject("incompatible", f"{peer_name} speaks protocol version {message.protocol}")
        elif message.worker_id == self._worker_id:
            session = self._sessions[peer] = Session(peer, message.kind, last_status=self.status())
            cached = list(map(short_hash, self._pool.cached_hashes))
            self.send(session, Report(self._load(), cached=cached, clock=time.monotonic(), status=session.last_status))
        self.flush_soon()

    def __len__(self) -> int:
        return len(self._sessions)

    @property
    def disconnects(self) -> int:
        return self._listener.disconnects

    @property
    def backlog(self) -> int:
        return sum(session.backlog for session in self._sessions.values())

    def have_cleared(self, number: int) -> bool:
        return all(session.cleared >= number for session in self._sessions.values() if session.kind == "router")

    def pass_on(self, abort: Abort) -> None:
        for session in [session for session in self._sessions.values() if session.kind == "router"]:
            self.send(session, abort)

    def refuse_newcomers(self) -> None:
        self._worker_id = None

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
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self, to_all: bool = False) -> None:
        self._flush_pending = False
        load = self._load()
        # These change with every step, and can wait for a heartbeat.
        gist = structs.replace(
            load, totals=None, compute_seconds=None, transfer_seconds=None, step_cost=None, backlog=0
        )
        cached = [short_hash(block_hash) for block_hash, there in self._cache_changes.items() if there]
        evicted = [short_hash(block_hash) for block_hash, there in self._cache_changes.items() if not there]
        self._cache_changes.clear()
        for is_stored, hashes in ((False, evicted), (True, cached)):
            if hashes:
                self.cache_events.append(CacheEvent(next(self._event_numbers), is_stored, hashes))
        clock, status = time.monotonic() if to_all else None, self.status()
        for session in list(self._sessions.values()):
            news = None if status is session.last_status else status
            if (
                to_all
                or cached
                or evicted
                or news
                or session.events
                or session.request_stats
                or session.last_load != gist
            ):
                report = Report(load, session.events, cached, evicted, session.request_stats, clock, news)
                session.events, session.request_stats, session.last_load, session.last_status = [], [], gist, status
                self.send(session, report)

    async def beat(self) -> None:
        """A heartbeat that cannot be sent is also how a worker learns that a quiet router is gone."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self.flush(to_all=True)

    def close(self) -> None:
        self._listener.close()
