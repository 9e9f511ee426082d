"""What differs between workers: what to admit, how to batch, and what follows a step."""

from typing import Protocol

from engine.scheduler import Chunk
from engine.sequence import Sequence
from protocol.messages import Accepted, Busy, Decode, Failed, Prefill
from protocol.workers import RoleName

MOST_OFFERS = 8
"""The most room that a worker reports. It bounds the offers that one change of mind can waste."""


class Role(Protocol):
    @property
    def name(self) -> RoleName: ...

    def room(self) -> int:
        """How many more jobs are worth offering."""

    def admit(self, sequence: Sequence, offer: Decode | Prefill) -> Accepted | Busy | Failed:
        """Answers at once. An accepted sequence is in the scheduler."""

    def prefill_tokens(self) -> int:
        """How many prompt tokens the next step may compute."""

    def stepped(self, chunks: list[Chunk], seconds: float) -> None:
        """Follows every step."""
