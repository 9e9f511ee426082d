"""Restores a state directory that is kept as text."""

import base64
import sqlite3
from contextlib import closing
from pathlib import Path


def restore_state(frozen, state_dir, checkpoints=""):
    for source in filter(Path.is_file, frozen.rglob("*")):
        target = state_dir / source.relative_to(frozen)
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".sql":
            with closing(sqlite3.connect(target.with_suffix(""))) as db, db:
                db.executescript(source.read_text())
                db.execute("UPDATE records SET lease = 0 WHERE lease IS NOT NULL")  # expired, whatever the clock says
        elif source.suffix == ".base64":
            target.with_suffix("").write_bytes(base64.b64decode(source.read_text()))
        else:
            target.write_text(source.read_text().replace("/checkpoints", str(checkpoints)))
