"""Sandboxes: processes in which work can crash, run out of memory or be killed without harming its caller.

A fork server builds an object once, which may take seconds. Each sandbox is a fork of the fork server, and calls that
object's methods. A sandbox limits cost and is not a security boundary: it never runs a client's code.
"""

import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from baton.runtime.isolation.threads import Cancelled, is_cancelled

START_SECONDS = 120.0
SLOW_SETUP_BYTES = 1 << 20
_POLL_SECONDS = 0.05
_VARIABLES = {"TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0", "MALLOC_ARENA_MAX": "2"}


class SandboxError(Exception):
    """A call in a sandbox failed. The message is a clause about the work, such as "it takes more than 5 s"."""


class Raised(SandboxError):
    """The method raised an error with this message. The sandbox can still be used."""


class Crashed(SandboxError):
    """The sandbox's process ended during the call."""

    def __init__(self) -> None:
        super().__init__("it needs too much memory, or is nested too deeply")


class TimedOut(SandboxError):
    """The call did not return within its timeout."""


class Unavailable(Exception):
    """No sandbox could be started, which is not the work's fault."""


class Channel:
    """A connection to one thread of a sandbox. It carries one call at a time."""

    def __init__(self, end: socket.socket) -> None:
        self._connection = Connection(end.detach())

    def send(self, method: str, *arguments: object) -> None:
        try:
            self._connection.send_bytes(msgspec.msgpack.encode((method, arguments)))
        except OSError:
            raise Crashed from None

    def receive(self, seconds: float, gives_up: Callable[[], bool] = is_cancelled) -> Any:
        """Waits for the call's result, or until `gives_up` returns True.

        After any error other than `Raised`, the caller must kill the sandbox.
        """
        deadline = time.monotonic() + seconds
        try:
            while not self._connection.poll(max(0.0, min(_POLL_SECONDS, deadline - time.monotonic()))):
                if gives_up():
                    raise Cancelled
                if time.monotonic() >= deadline:
                    raise TimedOut(f"it takes more than {seconds:g} s")
            error, result = msgspec.msgpack.decode(self._connection.recv_bytes())
        except (OSError, EOFError):
            raise Crashed from None
        if error is not None:
            raise Raised(error)
        return result


class Sandbox:
    """A handle on one sandbox process.

    The fork server kills the sandbox when its lifeline socket is closed, which the kernel also does if this process
    dies.
    """

    def __init__(self, lifeline: socket.socket, channels: list[Channel]) -> None:
        self.channels = channels
        self.kill = weakref.finalize(self, lifeline.close)

    @property
    def is_killed(self) -> bool:
        return not self.kill.alive


class ForkServer:
    """Starts a fork server when it is first needed, and asks it for sandboxes."""

    def __init__(self, factory: str, setup: object, bytes_each: int, bytes_in_all: int) -> None:
        """`factory` is the `module:name` of a callable that builds the object from `setup`, encoded as MessagePack.

        A sandbox may use `bytes_each` beyond the memory that it shares with the fork server. When all sandboxes
        together use more than `bytes_in_all`, the largest is killed. Both limits hold only on Linux.
        """
        self._arguments = [factory, str(bytes_each), str(bytes_in_all)]
        self._setup = msgspec.msgpack.encode(setup)
        self._control: socket.socket | None = None
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        """Starts the fork server in the background if its setup is large, so that the first request does not wait."""

        def start() -> None:
            with self._lock, suppress(OSError):
                self._control = self._control or self._start()

        if len(self._setup) > SLOW_SETUP_BYTES:
            threading.Thread(target=start, name="fork server", daemon=True).start()

    def _start(self) -> socket.socket:
        control, theirs = socket.socketpair()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}
        variables |= _VARIABLES | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [
            sys.executable,
            "-P",
            "-m",
            "baton.runtime.isolation.fork_server",
            str(theirs.fileno()),
            *self._arguments,
        ]
        # The fork server gets a session of its own, so that Ctrl-C does not end it before the requests have drained.
        with theirs:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=variables, pass_fds=[theirs.fileno()], start_new_session=True
            )
        threading.Thread(target=process.communicate, args=[self._setup], name="fork server", daemon=True).start()
        weakref.finalize(self, control.close)
        return control

    def fork(self, num_channels: int = 1, gives_up: Callable[[], bool] = is_cancelled) -> Sandbox:
        """Blocks until a new sandbox is ready. A fork server that has died is started again."""
        for _ in range(3):
            try:
                sandbox = self._fork(num_channels)
                sandbox.channels[0].receive(START_SECONDS, gives_up)
                return sandbox
            except (OSError, SandboxError) as error:
                cause = error.strerror if isinstance(error, OSError) else "its fork server ended or hangs"
        raise Unavailable(f"no sandbox process could be started: {cause}")

    def _fork(self, num_channels: int) -> Sandbox:
        pairs = [socket.socketpair() for _ in range(1 + num_channels)]
        (lifeline, *ours), theirs = zip(*pairs, strict=True)
        sandbox = Sandbox(lifeline, list(map(Channel, ours)))
        with self._lock:
            try:
                self._control = self._control or self._start()
                socket.send_fds(self._control, [b"."], [end.fileno() for end in theirs])
            except OSError:
                self._control = None
                raise
            finally:
                for end in theirs:
                    end.close()
        return sandbox


class SandboxPool:
    """Reuses sandboxes for stateless calls, which any idle sandbox can run."""

    MAX_IDLE = 2

    def __init__(self, server: ForkServer, reused_seconds: float = 0.25) -> None:
        """A sandbox whose call took longer than `reused_seconds` is not kept, since it may hold much memory."""
        self._server = server
        self._reused_seconds = reused_seconds
        self._idle: list[Sandbox] = []

    def call(self, seconds: float, method: str, *arguments: object) -> Any:
        """Calls a method in a sandbox, with a timeout of `seconds`. It blocks, so run it with `on_tenant_thread`."""
        if is_cancelled():
            raise Cancelled
        with suppress(IndexError, Crashed):  # there may be no idle sandbox, or something may have killed it
            return self._call(self._idle.pop(), seconds, method, arguments)
        return self._call(self._server.fork(), seconds, method, arguments)

    def _call(self, sandbox: Sandbox, seconds: float, method: str, arguments: tuple[object, ...]) -> Any:
        began, is_reusable = time.monotonic(), False
        try:
            sandbox.channels[0].send(method, *arguments)
            result = sandbox.channels[0].receive(seconds)
            is_reusable = True
        except Raised:
            is_reusable = True
            raise
        finally:
            if is_reusable and time.monotonic() - began < self._reused_seconds and len(self._idle) < self.MAX_IDLE:
                self._idle.append(sandbox)
            else:
                sandbox.kill()
        return result
