"""Flips a worker between the prefill and decode roles. Its weights, KV pool and prefix cache stay."""

import asyncio
import logging
from collections.abc import Callable

from baton.protocol.workers import RoleName
from baton.worker.role import Role, RoleHost

log = logging.getLogger(__name__)

MakeRole = Callable[[RoleHost], Role]
FlipCallback = Callable[[str | None], None]
"""Called with None once the worker has the role, or with the reason why it does not."""


class RoleSwitch:
    """Holds a worker's current role, and the flip that is under way.

    A prefill worker flips at once, and finishes its prompts in small chunks. A decode worker must be empty first,
    since the large steps of prefill would stall its streams. So it reports that it is draining, and the routers
    migrate those streams.
    """

    def __init__(
        self, host: RoleHost, factories: dict[RoleName, MakeRole], initial: RoleName, wake: Callable[[], None]
    ) -> None:
        self.current = factories[initial](host)
        self.next: RoleName | None = None
        self.flips = 0
        self._host = host
        self._factories = factories
        self._wake = wake
        self._pending: tuple[FlipCallback, asyncio.TimerHandle] | None = None

    def flip(self, role: RoleName, timeout: float, done: FlipCallback) -> None:
        """Begins a flip, which is given up if it has not happened after `timeout` seconds."""
        if self.next:
            done("it is already changing its role")
        elif role == self.current.name:
            done(None)
        elif role not in self._factories:
            done("its model generates no text")
        else:
            reason = f"after {timeout:g} s it still had streams that no other worker had room for"
            self.next = role
            self._pending = done, asyncio.get_running_loop().call_later(timeout, self.end_flip, reason)
            self._wake()

    def switch_if_ready(self) -> bool:
        """Completes the pending flip if it can, and returns whether it did. The engine loop calls it between steps."""
        if self.next is None or (self.next == "prefill" and len(self._host.scheduler)):
            return False
        log.info("now a %s worker", self.next)
        self.current = self._factories[self.next](self._host)
        self.flips += 1
        self.end_flip(None)
        return True

    def end_flip(self, refusal: str | None) -> None:
        """Ends the pending flip, if there is one, and gives its caller the outcome."""
        if self._pending:
            done, deadline = self._pending
            self._pending = self.next = None
            deadline.cancel()
            done(refusal)
            self._wake()
