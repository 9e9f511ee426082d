"""The interface of a store for responses, conversations, files and jobs. A store treats their contents as opaque bytes.

An unfinished record also has a lease, a fencing token, a description of its work, and a log of its progress. A router
that claims the record gets the next fencing token, and from then on the store refuses writes under any earlier one.
"""

from collections.abc import Sequence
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
    """Anything that is stored. `owner` is the tenant that it belongs to."""

    id: str
    owner: str
    previous: str
    """The id of the previous record in a chain of responses, or for a part of a file, the prefix of its id."""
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


def id_range(prefix: str, after: str | None, descending: bool) -> tuple[str, str]:
    """Returns the bounds, which are not included, of the ids on a page of `Store.owned`."""
    low, high = prefix, f"{prefix}~"
    return (low, min(high, after or high)) if descending else (max(low, after or low), high)


class Store(Protocol):
    """Every method raises `StoreDown` if the store fails. An expired record behaves as if it had never existed.

    A `lease` is always in seconds from now.
    """

    lifetime: float
    """The seconds for which a record is kept by default."""

    async def check(self, owner: str) -> None:
        """Raises `StoreFull`, as `put` does, if the store or this owner's share of it is full."""

    async def put(
        self,
        record: Record,
        work: bytes | None = None,
        entry: bytes = b"",
        lease: float = 0,
        *,
        lifetime: float | None = None,
        grace: float = 1,
    ) -> None:
        """Adds a record, unless there is one with its id. It is refused if the store holds `grace` times its limit.

        With `work`, the record is unfinished: the caller holds its lease under `FIRST_FENCE`, and `entry` is the first
        entry of its log.
        """

    async def chain(self, id_: str, limit: int) -> list[Record]:
        """Returns up to `limit` records of the chain that ends in this one, newest first, until one is missing."""

    async def owned(
        self, owner: str, after: str | None, limit: int, descending: bool, prefix: str = ""
    ) -> list[Record]:
        """Returns a page of an owner's records whose ids have this prefix, in order. The store must be `listed`."""

    async def edit(
        self, id_: str, added: Sequence[bytes] = (), erased: Sequence[int] = (), data: bytes | None = None
    ) -> bool:
        """Changes a finished record at once, and starts its lifetime anew. Returns False if there is no such record.

        It adds entries to the log, empties those with the `erased` numbers, and replaces the data. Only adding needs
        room. After a lost reply, entries may be added twice.
        """

    async def delete(self, id_: str) -> None: ...

    async def expire_within(self, id_: str, seconds: float) -> None:
        """Shortens the life of a record that has no log."""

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
        """Returns the record's log from entry number `start` on, or None if there is no such record.

        A negative `start` counts from the end.
        """

    async def purge(self) -> None:
        """Frees the space of expired records."""

    async def close(self) -> None: ...


class Stores(NamedTuple):
    """A router's stores, which are in one place, and each have a limit of their own."""

    responses: Store
    """It also has the conversations."""
    videos: Store
    batches: Store
    """It also has their files."""
