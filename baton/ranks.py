"""Starts the follower processes of a tensor-parallel worker, and connects all its ranks.

Ranks live and die together. A follower exits when its lifeline to the leader is cut, and the leader
exits when a follower's is. To the cluster, that is a worker that was killed.
"""

import logging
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
from engine.runner import ModelRunner
from engine.team import Lane, Team
from kv_transfer.groups import host_store, new_group

log = logging.getLogger(__name__)

VARIABLE = "BATON_RANK"
"""A follower's rank, and the descriptors of its two pipes."""
_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 3.0
_NO_DEADLINE = 7 * 86400.0
"""A rank that hangs is for `--stall-timeout` to find."""


class Ranks:
    def __init__(self) -> None:
        self.rank, *descriptors = map(int, os.environ.get(VARIABLE, "0").split())
        self._pipes: tuple[list[team.Pipe], ...] = ([], [])
        self._ending = False
        if self.rank:
            for pipes, descriptor in zip(self._pipes, descriptors, strict=True):
                pipes.append(Connection(descriptor))
            for number in (signal.SIGINT, signal.SIGTERM):  # a leader that drains still needs its followers
                signal.signal(number, signal.SIG_IGN)

    def _start(self, rank: int, arguments: list[str], variables: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        near, far = zip(Pipe(), Pipe(), strict=True)
        descriptors = [end.fileno() for end in far]
        own = {VARIABLE: " ".join(map(str, [rank, *descriptors])), lifeline.VARIABLE: str(theirs.fileno())}
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "baton", *arguments],
            env=os.environ | variables | own,
            pass_fds=[theirs.fileno(), *descriptors],
            stdin=subprocess.DEVNULL,
        )
        for end in (theirs, *far):
            end.close()
        for pipes, end in zip(self._pipes, near, strict=True):
            pipes.append(end)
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
        port = Team(self.rank, size, Lane(None, self._pipes[0])).share(port, int)[0]
        store = store or distributed.TCPStore(_LOOPBACK, port)
        groups = [
            new_group(distributed.PrefixStore(lane, store), self.rank, size, device, _LOOPBACK, _NO_DEADLINE)
            for lane in ("steps", "copies")
        ]
        lanes = list(map(Lane, groups, self._pipes))
        for lane in lanes:  # NCCL connects for each kind of call on its first use, which must not be during a request
            probe = torch.zeros(1 << 18, device=device)
            lane.broadcast(probe)
            lane.gather(probe)
        return Team(self.rank, size, *lanes)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A broken pipe or collective is how a rank may first hear of another's death. The lifeline tells it better."""
        try:
            yield
        except (EOFError, OSError, RuntimeError):
            if self._pipes[0]:
                time.sleep(_GRACE_SECONDS)
            raise
        finally:
            self._ending = True

    def follow(self, engine: Engine) -> NoReturn:
        runner, copier = engine.pipeline.launch, engine.cache
        assert isinstance(runner, ModelRunner) and isinstance(copier, Copier)

        def copy() -> None:
            try:
                with self.together():
                    copier.follow()
            except Exception:
                log.exception("a copy of KV failed")
                os._exit(1)

        threading.Thread(target=copy, name="copy", daemon=True).start()
        runner.follow()
