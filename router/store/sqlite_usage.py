"""Counts the bytes that each owner has in a SQLite store.

Triggers in the file keep the count, so it stays right whichever process writes to the file.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from baton.router.store.quota import ENTRY_OVERHEAD, OPEN_LOG_COPIES, RECORD_OVERHEAD


def _size(record: str) -> str:
    return f"""({RECORD_OVERHEAD} + length({record}.data)
        + (SELECT coalesce(sum(length(work)), 0) FROM work WHERE id = {record}.id)
        + (CASE WHEN {record}.lease IS NULL THEN 1 ELSE {OPEN_LOG_COPIES} END)
        * (SELECT coalesce(sum({ENTRY_OVERHEAD} + length(entry)), 0) FROM log WHERE id = {record}.id))"""


def _charge(row: str, size: str) -> str:
    return f"UPDATE usage SET bytes = bytes + {size} WHERE owner = (SELECT owner FROM records WHERE id = {row}.id);"


# A deleted record's whole size is subtracted before the deletion, because its work and its log are deleted after it,
# when their owner can no longer be looked up.
_TRIGGERS = {
    "record_added AFTER INSERT ON records": "INSERT OR IGNORE INTO usage VALUES (new.owner, 0);"
    + _charge("new", _size("new")),
    "record_changed AFTER UPDATE OF data ON records": _charge("new", f"{_size('new')} - {_size('old')}"),
    "record_deleted BEFORE DELETE ON records": _charge("old", f"-{_size('old')}"),
    "work_added AFTER INSERT ON work": _charge("new", "length(new.work)"),
    "work_deleted AFTER DELETE ON work": _charge("old", "-length(old.work)"),
    "entry_added AFTER INSERT ON log": _charge("new", f"{OPEN_LOG_COPIES} * ({ENTRY_OVERHEAD} + length(new.entry))"),
}


def usage(db: sqlite3.Connection, owner: str) -> tuple[int, int]:
    """Returns the bytes of all owners and of this one. The first call on a file writes, to set up the counting."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'usage'").fetchone():
        db.execute("CREATE TABLE usage (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL)")
        db.execute(f"INSERT INTO usage SELECT owner, sum({_size('records')}) FROM records GROUP BY owner")
        for head, body in _TRIGGERS.items():
            db.execute(f"CREATE TRIGGER {head} BEGIN {body} END")
    total, owner_bytes = db.execute("SELECT total(bytes), total(bytes * (owner = ?)) FROM usage", (owner,)).fetchone()
    return int(total), int(owner_bytes)


@contextmanager
def recounted(db: sqlite3.Connection, id_: str, owner: str) -> Iterator[None]:
    """Charges the owner for changes to a finished record's log. The triggers know only logs that are unfinished."""
    size = f"(SELECT {_size('records')} FROM records WHERE id = ?)"
    others = usage(db, owner)[1] - db.execute(f"SELECT {size}", (id_,)).fetchone()[0]
    yield
    db.execute(f"UPDATE usage SET bytes = ? + {size} WHERE owner = ?", (others, id_, owner))
