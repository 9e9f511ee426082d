"""Starts `baton` commands as real processes, forked from one that has already imported torch."""

import multiprocessing
import os
import re
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["tests.support.preloaded"])

WAIT_SECONDS = 300 if "CHECK_GPU" in os.environ else 60  # a worker on a GPU may have to compile its kernels


def wait_for(condition, what, seconds=WAIT_SECONDS):
    """Returns the condition's first true value. A long wait polls less often, so that it leaves the CPU to others."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"gave up waiting for {what}"
        time.sleep(min(max(0.01, waited / 10), 0.1))
    return value


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def as_flags(options):
    flags = []
    for name, value in options.items():
        if value is not None:
            flags += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
    return flags


def _run(arguments, log, hooks):
    from baton.cli.main import main

    for hook in hooks:
        hook()
    with Path(log).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["baton", *arguments]
    main()


class Process:
    """`hooks` are called in the new process, ahead of the command."""

    def __init__(self, arguments, log, hooks=()):
        self.id = None  # a worker's, once it is known
        self._log = log
        log.touch()
        self._process = forks.Process(target=_run, args=(arguments, log, hooks), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @property
    def log(self):
        return self._log.read_text()

    @property
    def alive(self):
        return self._process.is_alive()

    def wait_for_log(self, pattern):
        def found():
            alive, log = self.alive, self.log
            match = re.search(pattern, log)
            assert match or alive, log
            return match

        return wait_for(found, f"{pattern!r} in a log")

    def signal(self, number):
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self):
        """Waits for the process to end, and returns its exit status."""
        self._process.join(60)
        assert not self.alive, f"process {self.pid} did not end:\n{self.log}"
        return self._process.exitcode

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()
