"""A router's right to write one durable job in the store.

A lease runs out unless it is renewed, and then another router claims the job. Each claim has a higher fencing number,
and the store refuses writes under an earlier one, so two routers never both write a job.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import NamedTuple, TypeVar

from baton.router.store.interface import FIRST_FENCE, Record, Store, StoreDown

T = TypeVar("T")

LEASE_SECONDS = 6.0
RENEW_SECONDS = 1.0
"""The time between two renewals, between two searches for expired leases, and between two tries of a write."""


class LeaseLost(Exception):
    """The job has been cancelled or deleted, or another router has taken it over."""


class Lease:
    def __init__(self, store: Store, job_id: str, fence: int, num_entries: int) -> None:
        self.store = store
        self.job_id = job_id
        self._fence = fence
        self._entry_numbers = count(num_entries)

    @classmethod
    async def create(
        cls, store: Store, record: Record, work: bytes, first_entry: bytes, lifetime: float | None = None
    ) -> "Lease":
        """Stores a new job. `work` is all that another router needs to take it over."""
        await store.put(record, work, first_entry, LEASE_SECONDS, lifetime=lifetime)
        return cls(store, record.id, FIRST_FENCE, num_entries=1)

    async def renew(self) -> None:
        await _until_written(lambda: self.store.renew(self.job_id, self._fence, LEASE_SECONDS))

    async def append(self, entry: bytes, result: bytes | None = None) -> None:
        """Adds an entry to the job's log, and renews the lease. A `result` replaces the record and ends the job."""
        await _until_written(self._next_write(entry, result))

    async def try_append(self, entry: bytes, result: bytes | None = None) -> bool:
        """Appends, but does not wait for a store that is down. Returns False if the lease is lost."""
        return await self._next_write(entry, result)()

    def _next_write(self, entry: bytes, result: bytes | None) -> Callable[[], Awaitable[bool]]:
        """The entry's number is taken once, so that repeating a write whose reply was lost does no harm."""
        number = next(self._entry_numbers)
        return lambda: self.store.append(self.job_id, self._fence, number, entry, LEASE_SECONDS, result)

    async def release(self) -> None:
        """Ends the lease now, so that another router need not wait for it to run out."""
        with suppress(StoreDown):
            await self.store.renew(self.job_id, self._fence, 0)


async def until_stored(operation: Callable[[], Awaitable[T]]) -> T:
    """Repeats an operation for as long as the store is down."""
    while True:
        try:
            return await operation()
        except StoreDown:
            await asyncio.sleep(RENEW_SECONDS)


async def _until_written(write: Callable[[], Awaitable[bool]]) -> None:
    if not await until_stored(write):
        raise LeaseLost


class ClaimedJob(NamedTuple):
    """An unfinished job as the store has it, with a new lease on it."""

    lease: Lease
    record: Record
    work: bytes
    entries: list[bytes]


async def claim(store: Store, job_id: str | None = None) -> ClaimedJob | None:
    """Takes this unfinished job from whichever router has it. Without an id, it takes any whose lease has run out."""
    if claimed := await store.claim(job_id, LEASE_SECONDS):
        records, log = await store.chain(claimed.id, 1), await store.log(claimed.id, 0)
        if records and log:
            lease = Lease(store, claimed.id, claimed.fence, len(log.entries))
            return ClaimedJob(lease, records[0], claimed.work, log.entries)
    return None
