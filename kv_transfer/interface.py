"""What a transport moves, and what it must offer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from msgspec import Struct

from baton.protocol.jobs import Token

if TYPE_CHECKING:
    from torch import Tensor

Payload: TypeAlias = "memoryview | Tensor"
"""Bytes in the host's memory, or on the worker's device."""

Encryption = Literal["always", "between hosts", "never"]
"""When a worker that has the cluster secret wants payloads encrypted. They are if either worker of a pair does."""


class Segment(Struct, frozen=True):
    """Describes a payload: every layer of some neighbouring blocks of one job."""

    secret: bytes
    first_block: int
    num_blocks: int
    token: Token | None = None
    """Only on a job's last segment: the token that follows this KV."""


AckCallback = Callable[[str | None], None]
"""Called once for each segment: with None if the receiver took it, or with why it did not."""

SegmentHandler = Callable[[Segment, Payload, AckCallback], None]
"""Takes a segment, and reports the outcome now or later."""


class Transport(Protocol):
    """Delivers segments to one address in the order they were sent."""

    address: str

    @property
    def disconnects(self) -> int: ...

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why KV is leaving more slowly than it could, and what to do about that."""

    def on_device(self, address: str) -> bool:
        """Where the next payload for this address should be."""

    def send(self, address: str, segment: Segment, payload: Payload, outcome: AckCallback) -> None:
        """Returns at once, before `outcome` is called. The payload must not change afterwards."""

    def close(self) -> None: ...
