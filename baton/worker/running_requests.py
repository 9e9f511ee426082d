"""Lists the requests that are running on all routers. Routers do not know each other, so a worker asks for them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from baton.protocol.messages import RunningQuery, RunningReply
from baton.protocol.stats import Timeline, TimelineQuery
from baton.worker.sessions import Session, Sessions

WAIT_SECONDS = 1.0
"""The requests of a router that has not replied by then are left out."""


@dataclass
class _Poll:
    query: TimelineQuery
    done: Callable[[list[Timeline]], None]
    num_awaited: int
    found: list[Timeline] = field(default_factory=list)


class RunningRequests:
    def __init__(self) -> None:
        self._polls: dict[int, _Poll] = {}
        self._numbers = count()

    def find(self, sessions: Sessions, query: TimelineQuery, done: Callable[[list[Timeline]], None]) -> None:
        """Calls `done` with the matching timelines once every router has replied."""
        number = next(self._numbers)
        self._polls[number] = _Poll(query, done, sessions.send_to_routers(RunningQuery(number, query)))
        asyncio.get_running_loop().call_later(WAIT_SECONDS, self._finish, number)

    def on_reply(self, _session: Session, reply: RunningReply) -> None:
        if poll := self._polls.get(reply.number):
            poll.found += reply.timelines
            poll.num_awaited -= 1
            if not poll.num_awaited:
                self._finish(reply.number)

    def _finish(self, number: int) -> None:
        if poll := self._polls.pop(number, None):
            poll.done(poll.query.among(poll.found))
