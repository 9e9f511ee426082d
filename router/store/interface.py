"""The interface of a store for responses and video jobs. A store treats their contents as opaque bytes.

An unfinished record also has a lease, a fencing token, a description of its work, and a log of its progress. A router
that claims the record gets the next fencing token, and from then on the store refuses writes under any earlier one.
"""

from typing import NamedTuple, Protocol

from baton.router.errors import ApiError

FIRST_FENCE = 1
"""The fencing token of the router that created an unfinished record."""


class StoreDown(ApiError):
    """The store cannot be reached or used. The client gets a 503."""

    def __init__(self, cause: object) -> None:
        message = f"The response store is not available ({str(cause)[:200]}); try again, or send store: false."
        super().__init__(503, message, code="store_unavailable")


class Record(NamedTuple):
    """A stored response or video job. `owner` is the tenant that it belongs to."""

    id: str
    owner: str
    previous: str
    """The id of the previous record in a chain of responses, or empty for the first."""
    data: bytes


class Claim(NamedTuple):
    """An unfinished record that a router has taken over, with its new fencing token and the work to resume."""

    id: str
    fence: int
    work: bytes


class Log(NamedTuple):
    """Entries of a record's log. `is_open` says that the record is unfinished, so more may follow."""

    entries: list[bytes]
    is_open: bool


class Store(Protocol):
    """Every method raises `StoreDown` if the store fails. An expired record behaves as if it had never existed.

    A `lease` is always in seconds from now.
    """

    async def check(self, owner: str) -> None:
        """Raises `StoreFull`, as `put` does, if the store or this owner's share of it is full."""

    async def put(self, record: Record, work: bytes | None = None, entry: bytes = b"", lease: float = 0) -> None:
        """Adds a record.

        With `work`, the record is unfinished: the caller holds its lease under `FIRST_FENCE`, and `entry` is the first
        entry of its log.
        """

    async def chain(self, id_: str, limit: int) -> list[Record]:
        """Returns up to `limit` records of the chain that ends in this one, newest first, until one is missing."""

    async def owned(self, owner: str, after: str | None, limit: int, descending: bool) -> list[Record]:
        """Returns a page of an owner's records in order of id. Only a store opened as `listed` supports this."""

    async def delete(self, id_: str) -> None: ...

    async def claim(self, id_: str | None, lease: float) -> Claim | None:
        """Takes over this unfinished record from whoever holds it, or with None, any whose lease has expired."""

    async def renew(self, id_: str, fence: int, lease: float) -> bool:
        """Extends the lease. Returns False if the record has since been claimed, finished or deleted."""

    async def append(self, id_: str, fence: int, number: int, entry: bytes, lease: float, data: bytes | None) -> bool:
        """Extends the lease as `renew` does, and writes the log entry of this number. It is idempotent.

        With `data`, this also finishes the record, for which there is always room. Without, it raises `StoreFull` after
        writing the entry if the record has outgrown the store.
        """

    async def log(self, id_: str, start: int) -> Log | None:
        """Returns the record's log from entry number `start` on, or None if there is no such record."""

    async def purge(self) -> None:
        """Frees the space of expired records."""

    async def close(self) -> None: ...
