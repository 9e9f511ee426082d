"""What differs between workers: what to admit, how to batch, and what follows a step."""

from typing import Protocol

from baton.engine.core.scheduler import Chunk, Scheduler
from baton.engine.core.sequence import Sequence
from baton.protocol.messages import Accepted, Busy, Decode, Failed, Prefill, Ticket
from baton.protocol.workers import RoleName

MOST_OFFERS = 8
"""The most room that a worker reports. It bounds the offers that one change of mind can waste."""


class Host(Protocol):
    """What a role needs of its worker, which may be real or on virtual time."""

    scheduler: Scheduler

    def now(self) -> float: ...

    def issue_ticket(self, sequence: Sequence) -> Ticket:
        """For whatever a reserved sequence lacks."""

    def prefill_for(self, sequence: Sequence, offer: Prefill) -> Accepted | Failed:
        """Computes what is not cached and one more token, and sends the KV to the ticket's holder."""


class Role(Protocol):
    @property
    def name(self) -> RoleName: ...

    @property
    def borrows_cores(self) -> bool:
        """Whether the other workers on its host should leave it some of their time while it has work."""

    def room(self) -> int:
        """How many more jobs are worth offering."""

    def admit(self, sequence: Sequence, offer: Decode | Prefill) -> Accepted | Busy | Failed:
        """Answers at once. An accepted sequence is in the scheduler."""

    def prefill_tokens(self) -> int:
        """How many prompt tokens the next step may compute."""

    def stepped(self, chunks: list[Chunk], seconds: float) -> float:
        """Follows every step. Gives the seconds for which the next can wait, if a neighbour has use for the cores."""
