"""The connection to a SQLite file that may be deleted, or whose disk may fill up, while it is in use."""

import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from baton.metadata import disk
from baton.runtime.startup import StartupError

log = logging.getLogger(__name__)

T = TypeVar("T")

BUSY_SECONDS = 3.0
RESERVE_BYTES = 8 << 20
"""The size of a file that holds space for the store, and that is deleted when the disk is full."""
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


class SqliteFile:
    """A connection that reopens its file if that is deleted or replaced. Only one thread may use it at a time.

    `make_folder` is called whenever the file is opened. A `listed` store gets an index by owner.
    """

    def __init__(self, path: Path, listed: bool, make_folder: Callable[[], object]) -> None:
        self._path = path
        self._listed = listed
        self._make_folder = make_folder
        self._reserve = path.with_name(f"{path.name}-reserve")
        self._db: sqlite3.Connection | None = None
        self._opened_inodes: tuple[int, ...] | None = None
        try:
            self.even_if_full(self._open)
        except (OSError, sqlite3.Error) as error:
            if not self.lacks_room(error):
                raise StartupError(f"cannot open the store {path} ({error}); use another --store, or none") from None
            log.warning("cannot open the store %s (%s); serving all that needs no store until it has room", path, error)

    @property
    def db(self) -> sqlite3.Connection:
        assert self._db
        return self._db

    def _inodes(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            return tuple(Path(f"{self._path}{suffix}").stat().st_ino for suffix in ("", "-wal"))
        return None

    def _is_in_place(self) -> bool:
        return self._opened_inodes is not None and self._opened_inodes == self._inodes()

    def _open(self) -> None:
        was_open = self._opened_inodes is not None
        self.close()
        self._make_folder()
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))  # it holds users' conversations
            if was_open:  # these belong to the deleted file, which other routers may still have open
                for suffix in ("-wal", "-shm"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        self._db = db = sqlite3.connect(self._path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) > _TABLES_VERSION:
            raise StartupError(
                f"{self._path} is in format {version}, from a newer Baton; upgrade, or use another --store"
            )
        self._use_wal()
        db.executescript("PRAGMA foreign_keys = ON; PRAGMA fullfsync = ON;" + ("" if version else _TABLES))
        if self._listed:
            db.execute("CREATE INDEX IF NOT EXISTS by_owner ON records (owner, id)")
        db.execute("SELECT 1 FROM records LIMIT 1").fetchall()  # the first read makes the write-ahead log
        self._opened_inodes = self._inodes()

    def _use_wal(self) -> None:
        """Turns on the write-ahead log. It retries, as SQLite never waits for this lock and routers start together."""
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                self.db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if time.monotonic() > deadline or self.lacks_room(error):
                    raise
                time.sleep(0.01)

    def transact(self, work: Callable[[], T], writes: bool, is_durable: bool) -> T:
        """Runs `work` in a transaction. A durable one survives a power cut, and so do all before it."""
        if not self._is_in_place():
            if self._opened_inodes:
                log.warning("the store %s was deleted or replaced; opening it anew", self._path)
            self._open()
        self.db.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
        with self.db:
            self.db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            result = work()
        if writes and not self._is_in_place():
            raise sqlite3.OperationalError("its file was deleted")
        return result

    def free_bytes(self) -> int:
        """Returns the free space on the disk plus that in the file's unused pages."""
        unused = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        return shutil.disk_usage(self._path).free + int(self.db.execute(unused).fetchone()[0])

    def lacks_room(self, error: Exception) -> bool:
        """Whether the error means a full disk, which SQLite reports differently for each of its files."""
        kind = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if kind in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
            with suppress(OSError):
                return shutil.disk_usage(self._path.parent).free < RESERVE_BYTES
        return kind == sqlite3.SQLITE_FULL or disk.is_full(error)

    def keep_reserve(self) -> None:
        """Sets space aside before anything is stored, since even opening the file and deleting from it take some."""
        if self._reserve.exists():
            return
        try:
            self._reserve.write_bytes(os.urandom(min(RESERVE_BYTES, shutil.disk_usage(self._path).total // 16)))
        except OSError:
            self._reserve.unlink(missing_ok=True)
            raise

    def even_if_full(self, work: Callable[[], T]) -> T:
        """Runs `work`. If the disk has no room for it, this gives up the reserve and tries again."""
        try:
            return work()
        except (OSError, sqlite3.Error) as error:
            if not self.lacks_room(error):
                raise
        self._reserve.unlink(missing_ok=True)
        if self._opened_inodes:
            with suppress(sqlite3.Error):  # overwriting a deleted record would take as much room as the record
                self.db.executescript("PRAGMA secure_delete = FAST; PRAGMA wal_checkpoint(TRUNCATE)")
        return work()

    def close(self) -> None:
        if self._db:
            self._db.close()
        self._db = self._opened_inodes = None
