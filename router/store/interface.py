"""What a store offers. It knows nothing of what is in the bytes.

A record that is still being worked on also has a lease and a fencing number. Whoever claims it
gets the next number, and from then on the store refuses writes under any earlier one.
"""

from typing import NamedTuple, Protocol

from baton.router.errors import ApiError

FIRST_FENCE = 1


class StoreDown(ApiError):
    def __init__(self, cause: object) -> None:
        message = f"The response store is not available ({str(cause)[:200]}); try again, or send store: false."
        super().__init__(503, message, code="store_unavailable")


class Record(NamedTuple):
    id: str
    owner: str
    previous: str
    """The id of the record before it in a chain, or nothing."""
    data: bytes


class Claim(NamedTuple):
    id: str
    fence: int
    work: bytes


class Log(NamedTuple):
    entries: list[bytes]
    is_open: bool


class Store(Protocol):
    """Every method raises `StoreDown` if it cannot be done. An expired record is as one that never was."""

    async def check(self, owner: str) -> None:
        """Raises `StoreFull`, as `put` does, if the store or this owner's share of it is full."""

    async def put(self, record: Record, work: bytes | None = None, entry: bytes = b"", lease: float = 0) -> None:
        """With `work`, the caller holds `FIRST_FENCE`, and `entry` begins the record's log."""

    async def chain(self, id_: str, most: int) -> list[Record]:
        """The record and those before it, newest first, up to the first that is missing."""

    async def owned(self, owner: str, after: str | None, most: int, descending: bool) -> list[Record]:
        """In order of id. Only a store that is opened as `listed` can say."""

    async def delete(self, id_: str) -> None: ...

    async def claim(self, id_: str | None, lease: float) -> Claim | None:
        """Takes this unfinished record from whoever has it; with None, any whose lease has run out."""

    async def renew(self, id_: str, fence: int, lease: float) -> bool:
        """False if the record has been claimed since, finished or deleted."""

    async def append(self, id_: str, fence: int, number: int, entry: bytes, lease: float, data: bytes | None) -> bool:
        """Renews, and writes that entry of the log. `data` finishes the record. A repeated call does no harm.

        If the record is unfinished and has outgrown the store, this raises `StoreFull` after writing the entry.
        There is always room to finish it.
        """

    async def log(self, id_: str, start: int) -> Log | None: ...

    async def purge(self) -> None:
        """Frees the room of expired records."""

    async def close(self) -> None: ...
