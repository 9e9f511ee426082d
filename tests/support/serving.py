"""`baton serve`, started as a user starts it."""

import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.support.processes import wait_for

BATON = Path(sys.executable).with_name("baton")


@contextmanager
def serving(folder, model, *flags, baton=BATON, env=None):
    """Runs `baton serve` until the block ends. `baton=None` runs `python -m baton`, which needs no install."""
    log = folder / "serve.log"
    with log.open("w") as file:
        command = [
            *([baton] if baton else [sys.executable, "-m", "baton"]),
            "serve",
            *filter(None, [model]),
            "--port",
            "0",
            "--state-dir",
            folder / "state",
            *flags,
        ]
        process = subprocess.Popen(command, stdout=file, stderr=file, cwd=folder, env=env, start_new_session=True)
    try:

        def banner():
            assert process.poll() is None, log.read_text()
            return re.search(r"ready at (\S+).*Ctrl-C", log.read_text(), re.DOTALL)

        yield SimpleNamespace(process=process, url=wait_for(banner, "the banner", 180)[1], log=log)
    finally:
        with suppress(psutil.NoSuchProcess):
            if process.poll() is None:
                for each in (supervisor := psutil.Process(process.pid), *supervisor.children()):
                    each.kill()
        process.wait()
        print(log.read_text())
