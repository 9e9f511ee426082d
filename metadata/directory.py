"""A registry in a local folder: a file for each worker, which the worker keeps locked.

The system drops a lock when its process ends, however it ends, so there is no lease to wait out.
"""

import asyncio
import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from metadata.registry import Entries, Ordered, RegistryDown, orders_key
from protocol.orders import Orders
from protocol.workers import WorkerInfo

POLL_SECONDS = 0.1


class DirectoryRegistry:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._orders = folder / "orders"
        self._entries = Entries()

    async def keep_listed(self, worker: WorkerInfo) -> NoReturn:
        path = self._folder / f"{worker.id}.json"
        draft = path.with_suffix(".draft")
        while True:
            self._folder.mkdir(parents=True, exist_ok=True)
            with draft.open("wb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(Entries.encode(worker))
                draft.rename(path)
                try:
                    while path.exists():  # someone may tidy the folder away
                        await asyncio.sleep(1)
                finally:
                    path.unlink(missing_ok=True)

    async def watch(self, listed: Callable[[list[WorkerInfo]], None], ordered: Ordered | None = None) -> NoReturn:
        while True:
            if ordered:
                ordered([orders for path in self._orders.glob("*.json") if (orders := self._read_orders(path))])
            listed([worker for path in sorted(self._folder.glob("*.json")) if (worker := self._read(path))])
            await asyncio.sleep(POLL_SECONDS)

    async def propose(self, orders: Orders) -> Orders:
        path = self._orders / f"{orders_key(orders.model)}.json"

        def write() -> Orders:
            self._orders.mkdir(parents=True, exist_ok=True)
            with path.with_suffix(".lock").open("wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if (stored := self._read_orders(path)) and stored.number >= orders.number:
                    return stored
                with path.with_suffix(".draft").open("wb", buffering=0) as draft:
                    draft.write(Entries.encode(orders))
                    os.fsync(draft.fileno())
                path.with_suffix(".draft").rename(path)
            return orders

        try:
            return await asyncio.to_thread(write)
        except OSError as error:
            raise RegistryDown(f"cannot write {path}: {error.strerror}") from None

    def _read_orders(self, path: Path) -> Orders | None:
        with suppress(OSError):
            return self._entries.decode_orders(path.name, path.read_bytes())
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
