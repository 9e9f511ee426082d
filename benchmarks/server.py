"""Runs `baton serve` for the length of a benchmark."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Server(NamedTuple):
    url: str
    pid: int
    seconds_to_ready: float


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
                yield Server(match[1], process.pid, time.perf_counter() - start)
            finally:
                process.terminate()
                process.communicate()
