"""Changes a worker's role. Its weights, pool and cache stay."""

import asyncio
import logging
from collections.abc import Callable

from baton.protocol.workers import RoleName
from baton.worker.role import Host, Role

log = logging.getLogger(__name__)

MakeRole = Callable[[Host], Role]
Done = Callable[[str | None], None]
"""Hears None, or why the role has not changed."""


class RoleSwitch:
    """A prefill worker turns at once, and finishes its prompts in small steps.

    A decode worker first has to be empty, since a prefill worker's steps would stall its streams. So it looks as if it
    were draining, and the routers move them.
    """

    def __init__(self, host: Host, makers: dict[RoleName, MakeRole], first: RoleName, changed: Callable[[], None]):
        self.current = makers[first](host)
        self.next: RoleName | None = None
        self.flips = 0
        self._host = host
        self._makers = makers
        self._changed = changed
        self._waiting: tuple[Done, asyncio.TimerHandle] | None = None

    def flip(self, role: RoleName, seconds: float, done: Done) -> None:
        if self.next:
            done("it is already changing its role")
        elif role == self.current.name:
            done(None)
        else:
            reason = f"after {seconds:g} s it still had streams that no other worker had room for"
            self.next, self._waiting = role, (done, asyncio.get_running_loop().call_later(seconds, self.stop, reason))
            self._changed()

    def advance(self) -> bool:
        """Turns if it can, and says whether it has."""
        if self.next is None or (self.next == "prefill" and len(self._host.scheduler)):
            return False
        log.info("now a %s worker", self.next)
        self.current = self._makers[self.next](self._host)
        self.flips += 1
        self.stop(None)
        return True

    def stop(self, refusal: str | None) -> None:
        if self._waiting:
            (done, deadline), self._waiting, self.next = self._waiting, None, None
            deadline.cancel()
            done(refusal)
            self._changed()
