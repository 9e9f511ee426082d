"""A registry in a local folder, for one machine. Each worker has a file there, which it keeps locked.

The kernel drops a lock when its process ends, however it ends, so there is no lease to wait out. While the folder's
disk is full, workers keep their files in a fallback folder in memory.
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
    """The `Registry` of a cluster that has no etcd."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._specs = folder / "orders"  # the model specs; state directories already have this name
        name = sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
        self._fallback = disk.MEMORY / f"baton-{os.getuid()}-{name}"
        self._codec = EntryCodec()

    def _make_folder(self, folder: Path) -> None:
        """Makes the folder. If someone has deleted the state directory, that is made again with private permissions."""
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)

    def _has_fallback(self) -> bool:
        """Whether the fallback folder exists and is ours. Any user could make it, and register workers in it."""
        with suppress(OSError):
            status = self._fallback.lstat()
            return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
        return False

    async def keep_listed(self, worker: WorkerInfo) -> NoReturn:
        problem = None
        while True:
            try:
                await self._register(worker)
            except OSError as error:
                if not (disk.is_full(error) or isinstance(error, FileNotFoundError)):
                    raise
                if error.strerror != problem:
                    problem = error.strerror
                    log.warning("cannot list this worker in %s (%s); trying again", self._folder, problem)
                await asyncio.sleep(1)

    async def _register(self, worker: WorkerInfo) -> None:
        try:
            self._make_folder(self._folder)
            await _register_in(self._folder, worker)
        except OSError as error:
            if disk.is_full(error):
                with suppress(OSError):
                    self._fallback.mkdir(mode=0o700)
            if not (disk.is_full(error) and self._has_fallback()):
                raise
            try:
                await _register_in(self._fallback, worker)
            finally:
                with suppress(OSError):  # other workers may still be in it
                    self._fallback.rmdir()

    async def meet_routers(
        self, own: Callable[[], StorageLocations], on_others: Callable[[list[StorageLocations]], None]
    ) -> NoReturn:
        """Waits forever, since all routers that use this registry have the same state directory."""
        await asyncio.Future()
        raise AssertionError("the wait never ends")

    async def watch(
        self, on_workers: Callable[[list[WorkerInfo]], None], on_specs: SpecsCallback | None = None
    ) -> NoReturn:
        while True:
            if on_specs:
                on_specs([spec for path in _entries_in(self._specs) if (spec := self._read_spec(path))])
            paths = _entries_in(self._folder) + (_entries_in(self._fallback) if self._has_fallback() else [])
            on_workers([worker for path in paths if (worker := self._read_worker(path))])
            await asyncio.sleep(POLL_SECONDS)

    async def propose(self, spec: ModelSpec) -> ModelSpec:
        path = self._specs / f"{spec_key(spec.model)}.json"

        def write() -> ModelSpec:
            self._make_folder(self._specs)
            with path.with_suffix(".lock").open("wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if (stored := self._read_spec(path)) and stored.number >= spec.number:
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

    def _read_spec(self, path: Path) -> ModelSpec | None:
        with suppress(OSError):
            return self._codec.decode_spec(path.name, path.read_bytes())
        return None

    def _read_worker(self, path: Path) -> WorkerInfo | None:
        """Returns the worker if it still holds its file's lock. A dead worker's file is deleted."""
        with suppress(OSError), path.open("rb") as file:
            worker = self._codec.decode(path.name, file.read())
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


async def _register_in(folder: Path, worker: WorkerInfo) -> None:
    """Writes the worker's file and holds its lock. It returns only if someone deletes the file."""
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
