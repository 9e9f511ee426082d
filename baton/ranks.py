"""Starts the follower processes of a tensor-parallel worker, and connects all its ranks.

Ranks live and die together. A follower exits when its lifeline to the leader is cut, and the leader
exits when a follower's is. To the cluster, that is a worker that was killed.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

import torch
from torch import distributed

from baton import lifeline
from engine import team
from engine.copier import Copier
from engine.engine import Engine
from engine.holder import ModelHolder
from engine.team import CopyBlocks, Group, Order, Team
from kv_transfer.groups import host_store, new_group

VARIABLE = "BATON_RANK"
"""A follower's rank, and the descriptor of its pipe."""
_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 3.0
_NO_DEADLINE = 7 * 86400.0
"""A rank that hangs is for `--stall-timeout` to find."""


class Ranks:
    def __init__(self) -> None:
        self.rank, descriptor = map(int, os.environ.get(VARIABLE, "0 0").split())
        self._pipes: list[team.Pipe] = []
        self._ending = False
        if self.rank:
            self._pipes.append(Connection(descriptor))
            for number in (signal.SIGINT, signal.SIGTERM):  # a leader that drains still needs its followers
                signal.signal(number, signal.SIG_IGN)

    def _start(self, rank: int, arguments: list[str], variables: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        near, far = Pipe()
        own = {VARIABLE: f"{rank} {far.fileno()}", lifeline.VARIABLE: str(theirs.fileno())}
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "baton", *arguments],
            env=os.environ | variables | own,
            pass_fds=[theirs.fileno(), far.fileno()],
            stdin=subprocess.DEVNULL,
        )
        theirs.close()
        far.close()
        self._pipes.append(near)
        threading.Thread(target=self._watch, args=[rank, process, ours], name=f"rank {rank}", daemon=True).start()

    def _watch(self, rank: int, process: subprocess.Popen[bytes], line: socket.socket) -> None:
        errors = [text.removeprefix("error ").strip() for text in line.makefile() if text.startswith("error ")]
        status = process.wait()
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        if not self._ending:
            lifeline.report(errors[-1] if errors else f"rank {rank} (pid {process.pid}) {how}, so its worker ends")
            os._exit(1)

    def connect(self, size: int, device: torch.device, arguments: list[str], variables: dict[str, str]) -> Team:
        """The leader first starts its followers, with these arguments and variables."""
        if size == 1:
            return Team()
        for rank in range(1, 1 if self.rank else size):
            self._start(rank, arguments, variables)
        store, port = (None, 0) if self.rank else host_store(_LOOPBACK, _NO_DEADLINE)
        port = Team(self.rank, size, self._pipes).share(port, int)[0]
        store = store or distributed.TCPStore(_LOOPBACK, port)
        groups = [
            Group(new_group(distributed.PrefixStore(use, store), self.rank, size, device, _LOOPBACK, _NO_DEADLINE))
            for use in ("steps", "copies")
        ]
        for group in groups:  # NCCL connects for each kind of call on its first use, which must not be during a request
            probe = torch.zeros(1 << 22, device=device)
            group.broadcast(probe)
            group.gather(probe)
        return Team(self.rank, size, self._pipes, steps=groups[0], copies=groups[1])

    @contextmanager
    def together(self) -> Iterator[None]:
        """A broken pipe or collective is how a rank may first hear of another's death. The lifeline tells it better."""
        try:
            yield
        except (EOFError, OSError, RuntimeError):
            if self._pipes:
                time.sleep(_GRACE_SECONDS)
            raise
        finally:
            self._ending = True


def follow(ranks: Team, engine: Engine) -> NoReturn:
    """A follower's whole life."""
    holder, copier = engine.holder, engine.cache
    assert isinstance(holder, ModelHolder) and isinstance(copier, Copier)
    while True:
        (order,) = ranks.hear(Order)
        if isinstance(order, CopyBlocks):
            copier.follow(order)
        else:
            holder.follow(order)
