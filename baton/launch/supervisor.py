"""Starts child processes, restarts those that die or hang, and ends them all."""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from baton.runtime import lifeline
from baton.runtime.shutdown import Shutdown, while_running
from baton.runtime.startup import StartupError

log = logging.getLogger(__name__)

GRACE_SECONDS = 3.0
"""Beyond the time that a child is given to drain."""
STEADY_SECONDS = 30.0
"""A child that lasted this long is restarted at once. Otherwise the wait doubles, up to this."""
SILENT_SECONDS = 30
"""A child that has said "alive" and then stays silent this long is frozen or stalled."""


@dataclass(frozen=True, eq=False)
class Child:
    name: str
    arguments: list[str]
    variables: dict[str, str]
    listener: socket.socket | None = None
    on_ready: Callable[[str | None], object] = lambda _text: None
    """Hears what each of its processes says on becoming ready, and None when one has ended."""


class Supervisor:
    def __init__(self, children: list[Child], ready: Callable[[], object] = lambda: None) -> None:
        """`ready` is called once every child has said so. Until then, any child's death is fatal."""
        self._children = children
        self._ready = ready
        self._unready = set(children)
        self._processes: dict[Child, asyncio.subprocess.Process] = {}
        self._silence: dict[Child, int] = {}
        self._stopping = False

    async def run(self, shutdown: Shutdown) -> None:
        keepers = [asyncio.create_task(self._keep(child)) for child in self._children]
        try:
            await while_running(shutdown.wait(), self._watch(), *map(asyncio.shield, keepers))
        finally:
            await self._stop(shutdown)
            for task in keepers:
                task.cancel()
            await asyncio.gather(*keepers, return_exceptions=True)

    async def _keep(self, child: Child) -> None:
        delay = 0.0
        while not self._stopping:
            started = time.monotonic()
            ending = await self._run_once(child)
            if self._stopping:
                return
            if self._unready:
                raise StartupError(ending)
            if time.monotonic() - started > STEADY_SECONDS:
                delay = 0.0
            log.warning("%s; starting it again%s", ending, f" in {delay:g} s" if delay else "")
            await asyncio.sleep(delay)
            delay = min(STEADY_SECONDS, max(0.5, 2 * delay))

    async def _run_once(self, child: Child) -> str:
        """Returns how the process ended."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = self._processes[child] = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "baton", *child.arguments),  # -P: never import from the user's folder
                env=os.environ | child.variables | {lifeline.VARIABLE: str(theirs.fileno())},
                pass_fds=[each.fileno() for each in (theirs, child.listener) if each],
                stdin=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops the children in order
            )
        reader, writer = await asyncio.open_connection(sock=ours)
        error = None
        with closing(writer):
            async for line in reader:
                kind, _, text = line.decode().rstrip("\n").partition(" ")
                error = text if kind == "error" else error
                self._heard(child, kind, text)
            self._silence.pop(child, None)
            child.on_ready(None)
            status = await process.wait()
        if status == -signal.SIGKILL and self._unready:
            return f"the {child.name} was killed, perhaps for lack of memory; run fewer workers or a smaller model"
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return error or f"the {child.name} (pid {process.pid}) {how}"

    def _heard(self, child: Child, kind: str, text: str) -> None:
        if kind == "alive":
            self._silence[child] = 0
        elif kind == "ready":
            child.on_ready(text)
            if self._unready == {child}:
                self._ready()
            self._unready.discard(child)

    async def _watch(self) -> None:
        """Counts its own turns, not the clock, so that a laptop's sleep ends nobody."""
        while True:
            await asyncio.sleep(1)
            for child in self._silence:
                self._silence[child] += 1
                if self._silence[child] == SILENT_SECONDS:
                    log.error("the %s has been frozen or stalled for %d s; ending it", child.name, SILENT_SECONDS)
                    with suppress(ProcessLookupError):
                        self._processes[child].kill()

    async def _stop(self, shutdown: Shutdown) -> None:
        self._stopping = True
        for child in self._children:
            if child.listener:
                child.listener.close()
        number, seconds = shutdown.signal or signal.SIGTERM, shutdown.seconds + GRACE_SECONDS
        await asyncio.gather(*(_end(process, number, seconds) for process in self._processes.values()))


async def _end(process: asyncio.subprocess.Process, number: int, seconds: float) -> None:
    with suppress(ProcessLookupError):
        process.send_signal(number)
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), seconds)
        process.kill()
    await process.wait()
