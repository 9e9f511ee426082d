"""A registry in a local folder: a file for each worker, which the worker keeps locked.

The system drops a lock when its process ends, however it ends, so there is no lease to wait out.
"""

import asyncio
import fcntl
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from protocol.workers import WorkerInfo

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class DirectoryRegistry:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unreadable: set[Path] = set()

    @asynccontextmanager
    async def registered(self, worker: WorkerInfo) -> AsyncIterator[None]:
        path = self._folder / f"{worker.id}.json"
        draft = path.with_suffix(".draft")
        with draft.open("wb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(msgspec.json.encode(worker))
            draft.rename(path)
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    async def watch(self) -> AsyncIterator[list[WorkerInfo]]:
        known = None
        while True:
            workers = [worker for path in sorted(self._folder.glob("*.json")) if (worker := self._read(path))]
            if workers != known:
                yield (known := workers)
            await asyncio.sleep(POLL_SECONDS)

    def _read(self, path: Path) -> WorkerInfo | None:
        try:
            with path.open("rb") as file:
                worker = msgspec.json.decode(file.read(), type=WorkerInfo)
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return worker
            path.unlink()
        except FileNotFoundError:
            pass
        except (OSError, msgspec.DecodeError) as error:
            if path not in self._unreadable:
                self._unreadable.add(path)
                log.warning("ignoring %s in the registry: %s", path, error)
        return None
