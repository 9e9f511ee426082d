"""Runs `baton serve` for the length of a benchmark."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from baton.benchmarks.load.client import Client
from baton.benchmarks.load.driver import Driver
from baton.benchmarks.settings import LoadSettings
from baton.protocol.settings import Targets


class Server(NamedTuple):
    """A running `baton serve`. `state` is its state directory."""

    url: str
    pid: int
    seconds_to_ready: float
    state: Path


@contextmanager
def baton_serve(model: str, *flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as state:
        command = [sys.executable, "-m", "baton", "serve", model, "--port", "0", "--state-dir", state, *flags]
        start = time.perf_counter()
        with subprocess.Popen([*command, "--log-level", "warning"], stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                match = next(filter(None, (re.search(r"ready at (\S+)", line) for line in process.stdout)), None)
                if match is None:
                    raise SystemExit("baton serve did not start")
                yield Server(match[1], process.pid, time.perf_counter() - start, Path(state))
            finally:
                process.terminate()
                process.communicate()


def driver_for(url: str, model: str, background_streams: int = 0) -> Driver:
    """Returns a driver that loads the server as `baton bench --top-k 40` does."""
    return Driver(
        Client(url, LoadSettings(top_k=40), model, chats=False), Targets(), background_streams=background_streams
    )


def family_of(pid: int) -> list[psutil.Process]:
    """Returns a process and all its descendants."""
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def resident_bytes(pid: int) -> int:
    return sum(process.memory_info().rss for process in family_of(pid))
