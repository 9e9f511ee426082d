"""Starts the follower processes of a tensor-parallel worker, and connects all its ranks.

Ranks live and die together. A follower exits when its lifeline to the leader is cut, and the leader
exits when a follower's is. To the cluster, that is a worker that was killed.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

import torch
from torch import distributed

from baton.engine.distributed.tp_group import Collectives, ControlPipes, RankCommand, TPGroup
from baton.engine.engine import Engine
from baton.engine.kv_cache.staging import KVStaging
from baton.kv_transfer.groups import host_store, new_group
from baton.runtime import lifeline
from baton.runtime.exiting import exiting_at_once

VARIABLE = "BATON_RANK"
"""A follower's rank, and the descriptors of its pipe for orders, its pipe for copies, and the shared file."""
_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 3.0
_NO_DEADLINE = 7 * 86400.0
"""A rank that hangs is for `--stall-timeout` to find."""


class RankProcesses:
    def __init__(self) -> None:
        self.rank, *descriptors = map(int, os.environ.get(VARIABLE, "0").split())
        self._orders: list[Connection] = []
        self._copies: list[Connection] = []
        self._shared_file = -1
        self._ending = False
        if self.rank:
            control, copies, self._shared_file = descriptors
            self._orders, self._copies = [Connection(control)], [Connection(copies)]
            for number in (signal.SIGINT, signal.SIGTERM):  # a leader that drains still needs its followers
                signal.signal(number, signal.SIG_IGN)

    def _start(self, rank: int, arguments: list[str], variables: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        (control, their_orders), (copies, their_copies) = Pipe(), Pipe()
        descriptors = [their_orders.fileno(), their_copies.fileno(), self._shared_file]
        own = {VARIABLE: " ".join(map(str, [rank, *descriptors])), lifeline.VARIABLE: str(theirs.fileno())}
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "baton", *arguments],
            env=os.environ | variables | own,
            pass_fds=[theirs.fileno(), *descriptors],
            stdin=subprocess.DEVNULL,
        )
        for end in (theirs, their_orders, their_copies):
            end.close()
        self._orders.append(control)
        self._copies.append(copies)
        threading.Thread(target=self._watch, args=[rank, process, ours], name=f"rank {rank}", daemon=True).start()

    def _watch(self, rank: int, process: subprocess.Popen[bytes], line: socket.socket) -> None:
        errors = [text.removeprefix("error ").strip() for text in line.makefile() if text.startswith("error ")]
        status = process.wait()
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        if not self._ending:
            lifeline.report(errors[-1] if errors else f"rank {rank} (pid {process.pid}) {how}, so its worker ends")
            os._exit(1)

    def connect(self, size: int, device: torch.device, arguments: list[str], variables: dict[str, str]) -> TPGroup:
        """The leader first starts its followers, with these arguments and variables."""
        if size == 1:
            return TPGroup()
        if not self.rank:
            self._shared_file = _file_in_memory()
            for rank in range(1, size):
                self._start(rank, arguments, variables)
        control, copies = ControlPipes(tuple(self._orders)), ControlPipes(tuple(self._copies))
        store, port = (None, 0) if self.rank else host_store(_LOOPBACK, _NO_DEADLINE)
        port = TPGroup(self.rank, size, control).share(port, int)[0]
        store = store or distributed.TCPStore(_LOOPBACK, port)
        steps = Collectives(new_group(store, self.rank, size, device, _LOOPBACK, _NO_DEADLINE))
        probe = torch.zeros(1 << 22, device=device)
        steps.broadcast(probe)  # NCCL connects for each kind of call on its first use, which must not be in a request
        steps.gather(probe)
        return TPGroup(self.rank, size, control, steps, copies, self._shared_file)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A broken pipe or collective is how a rank may first hear of another's death. The lifeline tells it better."""
        try:
            yield
        except (EOFError, OSError, RuntimeError):
            if self._orders:
                time.sleep(_GRACE_SECONDS)
            raise
        finally:
            self._ending = True


def _file_in_memory() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("baton-kv")
    with tempfile.TemporaryFile() as file:  # macOS
        return os.dup(file.fileno())


def follow(ranks: RankProcesses, tp_group: TPGroup, engine: Engine) -> NoReturn:
    """A follower's whole life."""
    executor, copier = engine.executor, engine.cache
    assert executor and isinstance(copier, KVStaging)

    def copy() -> None:
        with exiting_at_once(), ranks.together():
            copier.follow()

    threading.Thread(target=copy, name="copy", daemon=True).start()
    while True:
        (order,) = tp_group.control.recv(RankCommand)
        executor.follow(order)
