"""A registry in a local folder: a file for each worker, which the worker keeps locked.

The system drops a lock when its process ends, however it ends, so there is no lease to wait out.
While the folder's disk is full, workers keep their files in a spare folder in memory.
"""

import asyncio
import fcntl
import logging
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NoReturn

from baton.metadata import disk
from baton.metadata.registry import EntryCodec, RegistryDown, SpecsCallback, StorageLocations, spec_key
from baton.protocol.model_spec import ModelSpec
from baton.protocol.workers import WorkerInfo

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class DirectoryRegistry:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._orders = folder / "orders"
        name = sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
        self._spare = disk.MEMORY / f"baton-{os.getuid()}-{name}"
        self._entries = EntryCodec()

    def _make(self, folder: Path) -> None:
        """Someone may have deleted the state directory, which must be private again when it comes back."""
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)

    def _has_spare(self) -> bool:
        """Any user could make a folder of that name, and list workers of their own in it."""
        with suppress(OSError):
            status = self._spare.lstat()
            return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
        return False

    async def keep_listed(self, worker: WorkerInfo) -> NoReturn:
        problem = None
        while True:
            try:
                await self._list_anywhere(worker)
            except OSError as error:
                if not (disk.is_full(error) or isinstance(error, FileNotFoundError)):
                    raise
                if problem != (problem := error.strerror):
                    log.warning("cannot list this worker in %s (%s); trying again", self._folder, problem)
                await asyncio.sleep(1)

    async def _list_anywhere(self, worker: WorkerInfo) -> None:
        try:
            self._make(self._folder)
            await _list_in(self._folder, worker)
        except OSError as error:
            if disk.is_full(error):
                with suppress(OSError):
                    self._spare.mkdir(mode=0o700)
            if not (disk.is_full(error) and self._has_spare()):
                raise
            try:
                await _list_in(self._spare, worker)
            finally:
                with suppress(OSError):  # other workers may still be in it
                    self._spare.rmdir()

    async def meet_routers(
        self, own: Callable[[], StorageLocations], met: Callable[[list[StorageLocations]], None]
    ) -> NoReturn:
        """Routers that meet here have the same state directory, so there is nothing to find out."""
        await asyncio.Future()
        raise AssertionError("the wait never ends")

    async def watch(self, listed: Callable[[list[WorkerInfo]], None], ordered: SpecsCallback | None = None) -> NoReturn:
        while True:
            if ordered:
                ordered([spec for path in _entries_in(self._orders) if (spec := self._read_orders(path))])
            paths = _entries_in(self._folder) + (_entries_in(self._spare) if self._has_spare() else [])
            listed([worker for path in paths if (worker := self._read(path))])
            await asyncio.sleep(POLL_SECONDS)

    async def propose(self, spec: ModelSpec) -> ModelSpec:
        path = self._orders / f"{spec_key(spec.model)}.json"

        def write() -> ModelSpec:
            self._make(self._orders)
            with path.with_suffix(".lock").open("wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if (stored := self._read_orders(path)) and stored.number >= spec.number:
                    return stored
                with path.with_suffix(".draft").open("wb") as draft:
                    draft.write(EntryCodec.encode(spec))
                    draft.flush()
                    os.fsync(draft.fileno())
                path.with_suffix(".draft").rename(path)
                disk.sync(path)
            return spec

        try:
            return await asyncio.to_thread(write)
        except OSError as error:
            raise RegistryDown(f"cannot write {path}: {error.strerror}") from None

    def _read_orders(self, path: Path) -> ModelSpec | None:
        with suppress(OSError):
            return self._entries.decode_spec(path.name, path.read_bytes())
        return None

    def _read(self, path: Path) -> WorkerInfo | None:
        with suppress(OSError), path.open("rb") as file:
            worker = self._entries.decode(path.name, file.read())
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return worker
            if worker:
                path.unlink()
        return None


def _entries_in(folder: Path) -> list[Path]:
    with suppress(FileNotFoundError):  # the folder may be deleted while it is read
        return sorted(folder.glob("*.json"))
    return []


async def _list_in(folder: Path, worker: WorkerInfo) -> None:
    """Returns if someone removes the worker's file."""
    path = folder / f"{worker.id}.json"
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(EntryCodec.encode(worker))
            file.flush()
            draft.rename(path)
            while path.exists():
                await asyncio.sleep(1)
    finally:
        for each in (draft, path):
            each.unlink(missing_ok=True)
