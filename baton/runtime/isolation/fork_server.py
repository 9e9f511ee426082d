"""The process that forks sandboxes, and what a sandbox runs. `sandbox.py` starts it.

It has only one thread, so that forking it is safe.
"""

import gc
import os
import pkgutil
import resource
import selectors
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import msgspec

_MOST_DESCRIPTORS = 8
_WEIGH_SECONDS = 0.2
_RESIDENT, _DATA = 1, 5
"""Columns of /proc/PID/statm."""
_STACK_BYTES = 16 << 20
"""It is fixed, so that a grammar which a router could compile is not nested too deeply for a worker."""


def main(control: socket.socket, factory: str, bytes_each: int, bytes_in_all: int) -> None:
    try:
        target = pkgutil.resolve_name(factory)(sys.stdin.buffer.read())
    except msgspec.DecodeError:  # the parent ended before it had sent the setup
        return
    gc.freeze()  # or each sandbox's first collection would copy the pages that it shares
    selector, pids = selectors.DefaultSelector(), dict[int, int]()  # by leash
    selector.register(control, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select(_WEIGH_SECONDS if len(pids) > 1 else None):
            if key.fd in pids:  # a leash has been closed
                selector.unregister(key.fd)
                os.close(key.fd)
                os.kill(pids[key.fd], signal.SIGKILL)
                os.waitpid(pids.pop(key.fd), 0)
                continue
            if not (descriptors := socket.recv_fds(control, 1, _MOST_DESCRIPTORS)[1]):  # the parent has ended
                return
            leash, *channels = descriptors
            with suppress(OSError):  # at the system's limit of processes, the parent sees its channels close
                if not (pid := os.fork()):
                    _be_sandbox(target, channels, [control.fileno(), leash, *pids], bytes_each)
                pids[leash] = pid
                selector.register(leash, selectors.EVENT_READ)
            for descriptor in channels if leash in pids else descriptors:
                os.close(descriptor)
        _kill_largest_beyond(bytes_in_all, list(pids.values()))


def _kill_largest_beyond(most_bytes: int, pids: list[int]) -> None:
    with suppress(OSError):
        shared = _memory_of("self", _RESIDENT)
        sizes = {pid: max(0, _memory_of(pid, _RESIDENT) - shared) for pid in pids}
        if sum(sizes.values()) > most_bytes:
            os.kill(max(sizes, key=sizes.__getitem__), signal.SIGKILL)


def _memory_of(pid: int | str, column: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[column]) * resource.getpagesize()


def _be_sandbox(target: object, channels: list[int], others: list[int], memory_bytes: int) -> NoReturn:
    try:
        for descriptor in others:
            os.close(descriptor)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash is its request's news, not the log's
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (_memory_of("self", _DATA) + memory_bytes,) * 2)
            Path("/proc/self/oom_score_adj").write_text("1000")
        threading.stack_size(_STACK_BYTES)
        connections: list[Connection] = [Connection(channel) for channel in channels]
        connections[0].send_bytes(msgspec.msgpack.encode((None, None)))
        for connection in connections:
            threading.Thread(target=_answer_calls, args=[target, connection]).start()
        threading.Event().wait()
    finally:
        os._exit(1)


def _answer_calls(target: object, connection: Connection) -> NoReturn:
    try:
        while True:
            method, arguments = msgspec.msgpack.decode(connection.recv_bytes())
            try:
                reply = msgspec.msgpack.encode((None, getattr(target, method)(*arguments)))
            except MemoryError:
                raise
            except Exception as error:
                reply = msgspec.msgpack.encode((str(error)[:500].encode(errors="replace").decode(), None))
            connection.send_bytes(reply)
    finally:
        os._exit(1)


if __name__ == "__main__":
    try:
        main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    except Exception:
        traceback.print_exc()
    os.killpg(os.getpid(), signal.SIGKILL)  # no sandbox outlives it
