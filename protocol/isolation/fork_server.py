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
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import msgspec

_MOST_DESCRIPTORS = 8
_STACK_BYTES = 16 << 20
"""It is fixed, so that a grammar which a router could compile is not nested too deeply for a worker."""


def main(control: socket.socket, factory: str, memory_bytes: int) -> None:
    try:
        target = pkgutil.resolve_name(factory)(sys.stdin.buffer.read())
    except msgspec.DecodeError:  # the parent ended before it had sent the setup
        return
    gc.freeze()  # or each sandbox's first collection would copy the pages that it shares
    selector = selectors.DefaultSelector()
    selector.register(control, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is not control:  # a leash has been closed
                selector.unregister(key.fd)
                os.close(key.fd)
                os.kill(key.data, signal.SIGKILL)
                os.waitpid(key.data, 0)
            elif descriptors := socket.recv_fds(control, 1, _MOST_DESCRIPTORS)[1]:
                leash, *channels = descriptors
                if not (pid := os.fork()):
                    for descriptor in (leash, *selector.get_map()):
                        os.close(descriptor if isinstance(descriptor, int) else descriptor.fileno())
                    _be_sandbox(target, channels, memory_bytes)
                selector.register(leash, selectors.EVENT_READ, pid)
                for channel in channels:
                    os.close(channel)
            else:  # the parent has ended
                os.killpg(0, signal.SIGKILL)


def _be_sandbox(target: object, channels: list[int], memory_bytes: int) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash is its request's news, not the log's
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError, ValueError):
            inherited = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_DATA, (inherited + memory_bytes,) * 2)
            Path("/proc/self/oom_score_adj").write_text("1000")
        threading.stack_size(_STACK_BYTES)
        connections = list(map(Connection, channels))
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
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
