"""A store in one file, which the routers of one machine share."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from protocol.startup import StartupError
from router.store.interface import FIRST_FENCE, Claim, Log, Record, StoreDown

T = TypeVar("T")

BUSY_SECONDS = 3.0
_TABLES_VERSION = 1
_TABLES = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS records (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, previous TEXT NOT NULL, expires REAL NOT NULL,
        fence INTEGER NOT NULL, lease REAL, data BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS by_expiry ON records (expires);
    CREATE INDEX IF NOT EXISTS by_lease ON records (lease) WHERE lease IS NOT NULL;
    CREATE TABLE IF NOT EXISTS work (id TEXT PRIMARY KEY REFERENCES records ON DELETE CASCADE, work BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS log (
        id TEXT REFERENCES records ON DELETE CASCADE, number INTEGER, entry BLOB NOT NULL, PRIMARY KEY (id, number)
    );
    PRAGMA user_version = {_TABLES_VERSION};
    COMMIT;
"""


class SqliteStore:
    def __init__(self, path: Path, lifetime: float, listed: bool = False) -> None:
        self._lifetime = lifetime
        self._thread = ThreadPoolExecutor(1, "store")
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # it holds users' conversations
            self._db = db = sqlite3.connect(path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > _TABLES_VERSION:
                raise StartupError(
                    f"{path} is in format {version}, from a newer Baton; upgrade, or use another --store"
                )
            self._use_wal()
            db.executescript("PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;" + _TABLES)
            if listed:
                db.execute("CREATE INDEX IF NOT EXISTS by_owner ON records (owner, id)")
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot open the store {path} ({error}); use another --store, or none") from None

    def _use_wal(self) -> None:
        """SQLite does not wait for the lock that this needs, and routers start at the same moment."""
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    async def _run(self, work: Callable[[float], T], writes: bool = True) -> T:
        """Runs `work` in a transaction, and tells it the time."""
        asked = time.monotonic()

        def transact() -> T:
            if time.monotonic() - asked > BUSY_SECONDS:  # or each request in the queue would wait out the lock anew
                raise sqlite3.OperationalError("database is locked")
            with self._db:
                self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(time.time())

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transact)
        except sqlite3.Error as error:
            raise StoreDown(error) from None

    async def check(self) -> None:
        await self._run(lambda _now: None)

    async def put(self, record: Record, work: bytes | None = None, entry: bytes = b"", lease: float = 0) -> None:
        def insert(now: float) -> None:
            own = now + self._lifetime, FIRST_FENCE, None if work is None else now + lease
            self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", (*record[:3], *own, record.data))
            if work is not None:
                self._db.execute("INSERT INTO work VALUES (?, ?)", (record.id, work))
                self._db.execute("INSERT INTO log VALUES (?, 0, ?)", (record.id, entry))

        await self._run(insert)

    async def chain(self, id_: str, most: int) -> list[Record]:
        def walk(now: float) -> list[Record]:
            records: list[Record] = []
            query, wanted = "SELECT id, owner, previous, data FROM records WHERE id = ? AND expires > ?", id_
            while len(records) < most and (row := self._db.execute(query, (wanted, now)).fetchone()):
                records.append(Record(*row))
                wanted = records[-1].previous
            return records

        return await self._run(walk, writes=False)

    async def owned(self, owner: str, after: str | None, most: int, descending: bool) -> list[Record]:
        test, order = ("id < ?", "DESC") if descending else ("id > ?", "ASC")
        query = f"""SELECT id, owner, previous, data FROM records
            WHERE owner = ? AND {test} AND expires > ? ORDER BY id {order} LIMIT ?"""
        start = after or ("~" if descending else "")
        rows = await self._run(lambda now: self._db.execute(query, (owner, start, now, most)).fetchall(), writes=False)
        return [Record(*row) for row in rows]

    async def delete(self, id_: str) -> None:
        await self._run(lambda _now: self._db.execute("DELETE FROM records WHERE id = ?", (id_,)).rowcount)

    async def claim(self, id_: str | None, lease: float) -> Claim | None:
        def find(now: float) -> tuple[str, int] | None:
            test, value = ("lease <= ?", now) if id_ is None else ("lease IS NOT NULL AND id = ?", id_)
            query = f"SELECT id, fence + 1 FROM records WHERE {test} AND +expires > ? LIMIT 1"
            found: tuple[str, int] | None = self._db.execute(query, (value, now)).fetchone()
            return found

        def take(now: float) -> Claim | None:
            if not (found := find(now)):
                return None
            self._db.execute("UPDATE records SET fence = ?, lease = ? WHERE id = ?", (found[1], now + lease, found[0]))
            return Claim(*found, self._db.execute("SELECT work FROM work WHERE id = ?", found[:1]).fetchone()[0])

        return await self._run(take) if await self._run(find, writes=False) else None

    def _renew(self, id_: str, fence: int, lease: float, now: float) -> bool:
        update = "UPDATE records SET lease = ? WHERE id = ? AND fence = ? AND lease IS NOT NULL AND expires > ?"
        return bool(self._db.execute(update, (now + lease, id_, fence, now)).rowcount)

    async def renew(self, id_: str, fence: int, lease: float) -> bool:
        return await self._run(lambda now: self._renew(id_, fence, lease, now))

    async def append(self, id_: str, fence: int, number: int, entry: bytes, lease: float, data: bytes | None) -> bool:
        def write(now: float) -> bool:
            if not self._renew(id_, fence, lease, now):
                return False
            self._db.execute("INSERT OR IGNORE INTO log VALUES (?, ?, ?)", (id_, number, entry))
            if data is not None:
                self._db.execute("UPDATE records SET lease = NULL, data = ? WHERE id = ?", (data, id_))
                self._db.execute("DELETE FROM work WHERE id = ?", (id_,))
            return True

        return await self._run(write)

    async def log(self, id_: str, start: int) -> Log | None:
        def read(now: float) -> Log | None:
            state = self._db.execute("SELECT lease FROM records WHERE id = ? AND expires > ?", (id_, now)).fetchone()
            rows = self._db.execute("SELECT entry FROM log WHERE id = ? AND number >= ? ORDER BY number", (id_, start))
            return Log([entry for (entry,) in rows], state[0] is not None) if state else None

        return await self._run(read, writes=False)

    async def purge(self) -> None:
        some = "DELETE FROM records WHERE id IN (SELECT id FROM records WHERE expires <= ? LIMIT 200)"
        while await self._run(lambda now: self._db.execute(some, (now,)).rowcount):
            pass  # a few at a time, so that requests get their turns

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._db.close)
        self._thread.shutdown()
