"""Typed messages over ZeroMQ, on an asyncio loop.

A message is one MessagePack frame, which a frame of raw bytes may follow. Sending never blocks.
A `Connection` never reconnects, so between its start and its end no message is lost or repeated.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from protocol.startup import StartupError

log = logging.getLogger(__name__)

In = TypeVar("In")
Out = TypeVar("Out")

PING_MS = 500
SILENCE_MS = 3000
"""ZeroMQ's own threads ping each other, so only a frozen or cut-off process stays silent this long."""
MAX_FRAME_BYTES = 256 << 20
_READS_PER_TURN = 64
_encode = msgspec.msgpack.Encoder().encode


class _Socket:
    """A socket that hands each message to a callback."""

    def __init__(self, raw: zmq.Socket[bytes], deliver: Callable[[list[zmq.Frame]], None]) -> None:
        self.raw = raw
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(raw.FD, self._read)
        self._loop.call_soon(self._read)

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            if not self._readable():
                return
            try:
                self._deliver(self.raw.recv_multipart(copy=False))
            except Exception:
                log.exception("a message could not be handled")
        self._loop.call_soon(self._read)

    def _readable(self) -> bool:
        return not self.raw.closed and bool(int(self.raw.get(zmq.EVENTS)) & zmq.POLLIN)

    def send(self, frames: list[Any]) -> bool:
        if self.raw.closed:
            return False
        try:
            self.raw.send_multipart(frames, zmq.DONTWAIT, copy=False)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        finally:
            # The descriptor signals only changes, and sending can swallow that signal.
            if self._readable():
                self._loop.call_soon(self._read)
        return True

    def close(self) -> None:
        if not self.raw.closed:
            self._loop.remove_reader(self.raw.FD)
            self.raw.close(linger=0)


def _open(kind: int) -> zmq.Socket[bytes]:
    raw: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    raw.set(zmq.SNDHWM, 0)
    raw.set(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
    raw.set(zmq.HEARTBEAT_IVL, PING_MS)
    raw.set(zmq.HEARTBEAT_TIMEOUT, SILENCE_MS)
    return raw


def _decode(decoder: msgspec.msgpack.Decoder[In], frames: list[zmq.Frame]) -> In | None:
    try:
        return decoder.decode(frames[0].buffer)
    except msgspec.DecodeError as error:
        log.warning("dropped a malformed message: %s", error)
        return None


class Listener(Generic[In, Out]):
    """Takes connections on a free port. A peer is the id of one connection."""

    def __init__(self, host: str, accepts: Any, deliver: Callable[[bytes, In, memoryview], None]) -> None:
        self._decoder: msgspec.msgpack.Decoder[In] = msgspec.msgpack.Decoder(accepts)
        self._deliver = deliver
        raw = _open(zmq.ROUTER)
        raw.set(zmq.ROUTER_MANDATORY, 1)
        try:
            raw.bind(f"tcp://{host}:*")
        except zmq.ZMQError as error:
            raw.close()
            raise StartupError(f"cannot listen on {host} ({error.strerror}); give an address of this machine") from None
        self.address = raw.get_string(zmq.LAST_ENDPOINT)
        self._socket = _Socket(raw, self._receive)

    def _receive(self, frames: list[zmq.Frame]) -> None:
        if (message := _decode(self._decoder, frames[1:])) is not None:
            self._deliver(frames[0].bytes, message, frames[2].buffer if len(frames) > 2 else memoryview(b""))

    def send(self, peer: bytes, message: Out) -> bool:
        """False if the peer is gone."""
        return self._socket.send([peer, _encode(message)])

    def close(self) -> None:
        self._socket.close()


class Connection(Generic[In, Out]):
    """One connection to a `Listener`. `lost` is called once if it ends other than by `close`."""

    def __init__(self, address: str, accepts: Any, deliver: Callable[[In], None], lost: Callable[[], None]) -> None:
        self._decoder: msgspec.msgpack.Decoder[In] = msgspec.msgpack.Decoder(accepts)
        self._deliver = deliver
        self._lost = lost
        raw = _open(zmq.DEALER)
        raw.set(zmq.RECONNECT_IVL, -1)
        raw.set(zmq.CONNECT_TIMEOUT, SILENCE_MS)
        raw.set(zmq.HANDSHAKE_IVL, SILENCE_MS)
        self._monitor = _Socket(raw.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED), self._end)
        self._socket = _Socket(raw, self._receive)
        try:
            raw.connect(address)
        except zmq.ZMQError:
            asyncio.get_running_loop().call_soon(self._end)

    def _receive(self, frames: list[zmq.Frame]) -> None:
        if (message := _decode(self._decoder, frames)) is not None:
            self._deliver(message)

    def _end(self, _event: object = None) -> None:
        if not self._socket.raw.closed:
            self.close()
            self._lost()

    def send(self, message: Out, payload: memoryview | None = None) -> None:
        """The payload is not copied, and must not change afterwards."""
        self._socket.send([_encode(message)] if payload is None else [_encode(message), payload])

    def close(self) -> None:
        if not self._socket.raw.closed:
            self._socket.raw.disable_monitor()
        self._monitor.close()
        self._socket.close()
