"""The Ray actor that stands for one worker. It runs `baton worker` as a child, which ends whenever the actor does."""

import asyncio
import fcntl
import os
import signal
import tempfile
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import BinaryIO

import ray

from baton.engine.platform.host import usable_cpus
from baton.engine.settings import EngineSettings
from baton.launch.supervisor import Child, Supervisor
from baton.metadata.settings import MetadataSettings
from baton.protocol.workers import RoleName
from baton.runtime.flags import as_variables
from baton.runtime.process import start_logging
from baton.runtime.settings import LogSettings
from baton.runtime.shutdown import Shutdown
from baton.worker.settings import WorkerSettings


@dataclass(frozen=True)
class WorkerCommand:
    role: RoleName
    model: str
    cluster: str
    """Names the folder that this cluster's workers share on each node."""
    cpus: int
    engine: EngineSettings
    worker: WorkerSettings
    logs: LogSettings
    variables: dict[str, str]


class WorkerActor:
    def __init__(self, order: WorkerCommand) -> None:
        start_logging(order.logs, "keeper")
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it, and the worker counts its own threads
        folder = Path(tempfile.gettempdir()) / f"baton-{order.cluster}"
        folder.mkdir(mode=0o700, exist_ok=True)
        place, self._lock = _take_place(folder)
        places = max(1, len(usable_cpus()) // order.cpus)
        engine = replace(order.engine, core_share=f"{place % places + 1}/{places}")
        worker = replace(order.worker, advertise_host=ray.util.get_node_ip_address())
        variables = order.variables | as_variables(engine, worker, order.logs, MetadataSettings(str(folder)))
        self._child = Child(
            f"{order.role} worker", ["worker", order.role, order.model], variables, on_ready=self._heard
        )
        self._entry: str | None = None
        self._news = asyncio.Event()
        self._shutdown = Shutdown()
        self._running: asyncio.Task[None] | None = None

    def _heard(self, entry: str | None) -> None:
        self._entry = entry
        self._news.set()

    async def entry(self, known: str | None) -> str | None:
        """The worker's registry entry, once that is not the known one; None while there is no worker.

        The first call starts it.
        """
        if self._running is None:
            self._running = asyncio.create_task(Supervisor([self._child]).run(self._shutdown))
            self._running.add_done_callback(lambda _: self._news.set())
        while self._entry == known and not self._running.done():
            self._news.clear()
            await self._news.wait()
        if self._running.done():
            self._running.result()
        return self._entry

    async def drain(self, seconds: float) -> None:
        self._shutdown.ask(signal.SIGTERM, seconds)
        if self._running:
            await asyncio.wait([self._running])


def _take_place(folder: Path) -> tuple[int, BinaryIO]:
    """The lowest number that no other keeper on this node has, for as long as the file stays open."""
    for place in count():
        file = (folder / f"place-{place}").open("wb")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
        else:
            return place, file
    raise AssertionError("the count never ends")
