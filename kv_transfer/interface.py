"""What a transport moves, and what it must offer."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from protocol.jobs import Token


class Segment(Struct, frozen=True):
    """Describes a payload: every layer of some neighbouring blocks of one job."""

    secret: bytes
    first_block: int
    num_blocks: int
    token: Token | None = None
    """Only on a job's last segment: the token that follows this KV."""


Outcome = Callable[[str | None], None]
"""Called once for each segment: with None if the receiver took it, or with why it did not."""

Sink = Callable[[Segment, memoryview], str | None]
"""Takes a segment, or says why not. The payload is valid only during the call."""


class Transport(Protocol):
    """Delivers segments to one address in the order they were sent."""

    address: str

    def send(self, address: str, segment: Segment, payload: memoryview, outcome: Outcome) -> None:
        """Returns at once, before `outcome` is called. The payload must not change afterwards."""

    def close(self) -> None: ...
