"""Starts child processes, restarts those that die, and ends them all."""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from baton import lifeline
from protocol.startup import StartupError

log = logging.getLogger(__name__)

STOP_SECONDS = 5.0
STEADY_SECONDS = 30.0
"""A child that lasted this long is restarted at once. Otherwise the wait doubles, up to this."""


@dataclass(frozen=True, eq=False)
class Child:
    name: str
    arguments: list[str]
    variables: dict[str, str]
    descriptors: tuple[int, ...] = ()


class Supervisor:
    def __init__(self, children: list[Child], told: Callable[[Child, str, str], None]) -> None:
        """`told` gets what children say over their lifelines. Until one says "ready", any death is fatal."""
        self._children = children
        self._told = told
        self._ready = False
        self._processes: dict[Child, asyncio.subprocess.Process] = {}
        self._stopping = False

    async def run(self, stop: asyncio.Event) -> None:
        keepers = [asyncio.create_task(self._keep(child)) for child in self._children]
        stopped = asyncio.create_task(stop.wait())
        try:
            done, _ = await asyncio.wait([*keepers, stopped], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            await self._stop()
            for task in (*keepers, stopped):
                task.cancel()
            await asyncio.gather(*keepers, return_exceptions=True)

    async def _keep(self, child: Child) -> None:
        delay = 0.0
        while not self._stopping:
            started = time.monotonic()
            ending = await self._run_once(child)
            if self._stopping:
                return
            if not self._ready:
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
                pass_fds=(theirs.fileno(), *child.descriptors),
                stdin=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops the children in order
            )
        reader, writer = await asyncio.open_connection(sock=ours)
        error = None
        try:
            async for line in reader:
                kind, _, text = line.decode().rstrip("\n").partition(" ")
                self._ready |= kind == "ready"
                error = text if kind == "error" else error
                self._told(child, kind, text)
            status = await process.wait()
        finally:
            writer.close()
        if status == -signal.SIGKILL and not self._ready:
            return f"the {child.name} was killed, perhaps for lack of memory; run fewer workers or a smaller model"
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return error or f"the {child.name} (pid {process.pid}) {how}"

    async def _stop(self) -> None:
        """Routers go first, so that open requests still have their workers while they finish."""
        self._stopping = True
        for command in ("router", "worker"):
            await asyncio.gather(*(_end(p) for child, p in self._processes.items() if child.arguments[0] == command))


async def _end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        process.kill()
    await process.wait()
