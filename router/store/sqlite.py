"""A store in one SQLite file, which the routers of one machine share."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from baton.router.store.interface import FIRST_FENCE, Claim, Log, Record, StoreDown, id_range
from baton.router.store.quota import GRACE, Quota, StoreFull, limit_on_disk, no_room
from baton.router.store.sqlite_file import BUSY_SECONDS, SqliteFile
from baton.router.store.sqlite_usage import recounted, usage
from baton.runtime.startup import StartupError

T = TypeVar("T")

TransactionKind = Literal["read", "write", "commit", "delete"]
"""A `commit` is a write that a client is told of, so it must survive a power cut. So must a `delete`."""


class SqliteStore:
    """The default `Store`. It runs every transaction on one thread of its own."""

    def __init__(self, file: SqliteFile, lifetime: float, quota: Quota, require_shared: Callable[[], None]) -> None:
        """`require_shared` raises if other routers of the cluster do not share this file."""
        self._file = file
        self.lifetime = lifetime
        self._quota = quota
        self._require_shared = require_shared
        self._thread = ThreadPoolExecutor(1, "store")

    @property
    def _db(self) -> sqlite3.Connection:
        return self._file.db

    async def _run(self, work: Callable[[float], T], kind: TransactionKind = "write", adds: bool = False) -> T:
        """Calls `work` with the current time, in a transaction. If it `adds` a record, a full disk is `StoreFull`."""
        queued_at = time.monotonic()

        def transact() -> T:
            return self._file.transact(lambda: work(time.time()), kind != "read", kind in ("commit", "delete"))

        def run() -> T:
            if time.monotonic() - queued_at > BUSY_SECONDS:
                # Otherwise each request in the queue would wait out the whole timeout again.
                raise sqlite3.OperationalError("database is locked")
            return self._file.even_if_full(transact) if kind in ("read", "delete") else transact()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, run)
        except (sqlite3.Error, OSError, StartupError) as error:
            if adds and self._file.lacks_room(error):
                raise no_room() from None
            if isinstance(error, sqlite3.Error):
                raise StoreDown(error) from None
            # The error's whole text would tell a client where the file is.
            raise StoreDown(getattr(error, "strerror", "its file cannot be opened")) from None

    def _refusal(self, owner: str, grace: float = 1) -> StoreFull | None:
        total, tenant_bytes = usage(self._db, owner)
        limit = self._quota.limit(limit_on_disk(total, self._file.free_bytes()))
        return self._quota.refusal(grace * limit, total, tenant_bytes)

    async def check(self, owner: str) -> None:
        def find_refusal(_now: float) -> StoreFull | None:
            self._file.keep_reserve()
            return self._refusal(owner)

        self._require_shared()
        if refusal := await self._run(find_refusal, adds=True):
            raise refusal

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
        def insert(now: float) -> None:
            if self._db.execute("SELECT 1 FROM records WHERE id = ?", (record.id,)).fetchone():
                return
            self._file.keep_reserve()
            if refusal := self._refusal(record.owner, grace):
                raise refusal
            lease_end, expiry = None if work is None else now + lease, now + (lifetime or self.lifetime)
            row = record.id, record.owner, record.previous, expiry, FIRST_FENCE, lease_end, record.data
            self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            if work is not None:
                self._db.execute("INSERT INTO work VALUES (?, ?)", (record.id, work))
                self._db.execute("INSERT INTO log VALUES (?, 0, ?)", (record.id, entry))

        self._require_shared()
        await self._run(insert, "commit", adds=True)

    async def chain(self, id_: str, limit: int) -> list[Record]:
        def walk(now: float) -> list[Record]:
            records: list[Record] = []
            query = "SELECT id, owner, previous, data FROM records WHERE id = ? AND expires > ?"
            next_id = id_
            while len(records) < limit and (row := self._db.execute(query, (next_id, now)).fetchone()):
                records.append(Record(*row))
                next_id = records[-1].previous
            return records

        records = await self._run(walk, "read")
        if not records or (len(records) < limit and records[-1].previous):
            self._require_shared()  # another router may have what is missing
        return records

    async def owned(
        self, owner: str, after: str | None, limit: int, descending: bool, prefix: str = ""
    ) -> list[Record]:
        query = f"""SELECT id, owner, previous, data FROM records WHERE owner = ? AND id > ? AND id < ? AND expires > ?
            ORDER BY id {"DESC" if descending else "ASC"} LIMIT ?"""
        self._require_shared()
        bounds = id_range(prefix, after, descending)
        rows = await self._run(lambda now: self._db.execute(query, (owner, *bounds, now, limit)).fetchall(), "read")
        return [Record(*row) for row in rows]

    async def edit(
        self, id_: str, added: Sequence[bytes] = (), erased: Sequence[int] = (), data: bytes | None = None
    ) -> bool:
        def change(now: float) -> bool:
            db = self._db
            if not (row := db.execute("SELECT owner FROM records WHERE id = ? AND expires > ?", (id_, now)).fetchone()):
                return False
            if added and (refusal := self._refusal(row[0])):
                raise refusal
            with recounted(db, id_, row[0]):
                numbered = enumerate(added, self._log_length(id_))
                db.executemany("INSERT INTO log VALUES (?, ?, ?)", [(id_, *each) for each in numbered])
                db.executemany("UPDATE log SET entry = x'' WHERE id = ? AND number = ?", [(id_, n) for n in erased])
                update = "UPDATE records SET expires = ?, data = coalesce(?, data) WHERE id = ?"
                db.execute(update, (now + self.lifetime, data, id_))
            return True

        return await self._run(change, "commit" if added else "delete", adds=bool(added))

    async def delete(self, id_: str) -> None:
        await self._run(lambda _now: self._db.execute("DELETE FROM records WHERE id = ?", (id_,)).rowcount, "delete")

    async def expire_within(self, id_: str, seconds: float) -> None:
        update = "UPDATE records SET expires = min(expires, ?) WHERE id = ?"
        await self._run(lambda now: self._db.execute(update, (now + seconds, id_)).rowcount, "delete")

    async def claim(self, id_: str | None, lease: float) -> Claim | None:
        def find(now: float) -> tuple[str, int] | None:
            condition, value = ("lease <= ?", now) if id_ is None else ("lease IS NOT NULL AND id = ?", id_)
            # The unary + keeps SQLite from choosing the index on `expires`, which nearly every record would match.
            query = f"SELECT id, fence + 1 FROM records WHERE {condition} AND +expires > ? LIMIT 1"
            found: tuple[str, int] | None = self._db.execute(query, (value, now)).fetchone()
            return found

        def take(now: float) -> Claim | None:
            if not (found := find(now)):
                return None
            self._db.execute("UPDATE records SET fence = ?, lease = ? WHERE id = ?", (found[1], now + lease, found[0]))
            return Claim(*found, self._db.execute("SELECT work FROM work WHERE id = ?", found[:1]).fetchone()[0])

        # Routers poll this, so the write lock is taken only if a read has found something to claim.
        return await self._run(take) if await self._run(find, "read") else None

    def _renew(self, id_: str, fence: int, lease: float, now: float) -> bool:
        update = "UPDATE records SET lease = ? WHERE id = ? AND fence = ? AND lease IS NOT NULL AND expires > ?"
        return bool(self._db.execute(update, (now + lease, id_, fence, now)).rowcount)

    async def renew(self, id_: str, fence: int, lease: float) -> bool:
        return await self._run(lambda now: self._renew(id_, fence, lease, now))

    async def append(self, id_: str, fence: int, number: int, entry: bytes, lease: float, data: bytes | None) -> bool:
        def write(now: float) -> bool | StoreFull:
            if not self._renew(id_, fence, lease, now):
                return False
            self._db.execute("INSERT OR IGNORE INTO log VALUES (?, ?, ?)", (id_, number, entry))
            if data is None:
                (owner,) = self._db.execute("SELECT owner FROM records WHERE id = ?", (id_,)).fetchone()
                return self._refusal(owner, GRACE) or True
            self._db.execute("UPDATE records SET lease = NULL, data = ? WHERE id = ?", (data, id_))
            self._db.execute("DELETE FROM work WHERE id = ?", (id_,))
            return True

        # The refusal is raised outside the transaction, so that the entry is not rolled back.
        outcome = await self._run(write, "write" if data is None else "commit")
        if isinstance(outcome, StoreFull):
            raise outcome
        return outcome

    def _log_length(self, id_: str) -> int:
        return int(self._db.execute("SELECT coalesce(max(number) + 1, 0) FROM log WHERE id = ?", (id_,)).fetchone()[0])

    async def log(self, id_: str, start: int) -> Log | None:
        def read(now: float) -> Log | None:
            state = self._db.execute("SELECT lease FROM records WHERE id = ? AND expires > ?", (id_, now)).fetchone()
            first = start if start >= 0 else self._log_length(id_) + start
            rows = self._db.execute("SELECT entry FROM log WHERE id = ? AND number >= ? ORDER BY number", (id_, first))
            return Log([entry for (entry,) in rows], state[0] is not None) if state else None

        return await self._run(read, "read")

    async def purge(self) -> None:
        delete_batch = "DELETE FROM records WHERE id IN (SELECT id FROM records WHERE expires <= ? LIMIT 200)"
        while await self._run(lambda now: self._db.execute(delete_batch, (now,)).rowcount, "delete"):
            pass  # each transaction deletes only a few records, so that requests are not held up

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._file.close)
        self._thread.shutdown()
