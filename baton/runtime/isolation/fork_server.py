"""The main loops of the fork server and of the sandboxes that it forks. `sandbox.py` is the parent's side.

The fork server has only one thread, so that forking it is safe. The parent holds one end of a socket, the lifeline, for
each sandbox, and the fork server kills the sandbox when that end is closed.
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

_MAX_DESCRIPTORS = 8
_MEMORY_CHECK_SECONDS = 0.2
_RESIDENT, _DATA = 1, 5
"""The columns of /proc/PID/statm that hold the resident size and the data size."""
_STACK_BYTES = 16 << 20
"""The stack size is fixed, so that a grammar which a router could compile is not nested too deeply for a worker."""


def main(control: socket.socket, factory: str, max_bytes_each: int, max_bytes_total: int) -> None:
    try:
        target = pkgutil.resolve_name(factory)(sys.stdin.buffer.read())
    except msgspec.DecodeError:  # the parent ended before it had sent the setup
        return
    gc.freeze()  # otherwise each sandbox's first garbage collection would copy the pages that it shares
    selector = selectors.DefaultSelector()
    pids: dict[int, int] = {}  # each sandbox's process id, by the descriptor of its lifeline
    selector.register(control, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select(_MEMORY_CHECK_SECONDS if len(pids) > 1 else None):
            if key.fd in pids:  # a lifeline has been closed
                selector.unregister(key.fd)
                os.close(key.fd)
                os.kill(pids[key.fd], signal.SIGKILL)
                os.waitpid(pids.pop(key.fd), 0)
                continue
            descriptors = socket.recv_fds(control, 1, _MAX_DESCRIPTORS)[1]
            if not descriptors:  # the parent has ended
                return
            lifeline, *channels = descriptors
            with suppress(OSError):  # at the system's limit of processes, the parent sees its channels close
                pid = os.fork()
                if pid == 0:
                    _run_sandbox(target, channels, [control.fileno(), lifeline, *pids], max_bytes_each)
                pids[lifeline] = pid
                selector.register(lifeline, selectors.EVENT_READ)
            for descriptor in channels if lifeline in pids else descriptors:
                os.close(descriptor)
        _kill_largest_beyond(max_bytes_total, list(pids.values()))


def _kill_largest_beyond(max_bytes: int, pids: list[int]) -> None:
    with suppress(OSError):
        shared = _memory_of("self", _RESIDENT)
        sizes = {pid: max(0, _memory_of(pid, _RESIDENT) - shared) for pid in pids}
        if sum(sizes.values()) > max_bytes:
            os.kill(max(sizes, key=sizes.__getitem__), signal.SIGKILL)


def _memory_of(pid: int | str, column: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[column]) * resource.getpagesize()


def _run_sandbox(target: object, channels: list[int], inherited: list[int], memory_bytes: int) -> NoReturn:
    try:
        for descriptor in inherited:
            os.close(descriptor)
        # A crash is reported to the request that caused it, and must not fill the log.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (_memory_of("self", _DATA) + memory_bytes,) * 2)
            Path("/proc/self/oom_score_adj").write_text("1000")
        threading.stack_size(_STACK_BYTES)
        connections: list[Connection] = [Connection(channel) for channel in channels]
        connections[0].send_bytes(msgspec.msgpack.encode((None, None)))  # this tells the parent that it is ready
        for connection in connections:
            threading.Thread(target=_serve_calls, args=[target, connection]).start()
        threading.Event().wait()
    finally:
        os._exit(1)


def _serve_calls(target: object, connection: Connection) -> NoReturn:
    """Calls the target's methods as the parent asks. Each reply is a pair of an error message and a result."""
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
    os.killpg(os.getpid(), signal.SIGKILL)  # no sandbox may outlive the fork server
