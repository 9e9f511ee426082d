"""The channel between processes: typed messages over ZeroMQ.

A message is one MessagePack frame, optionally followed by a frame of raw bytes. Sending never blocks.
A `Connection` never reconnects, so between its start and its end no message is lost or repeated.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
import zmq

from baton.protocol.keys import ClusterKeys
from baton.protocol.sockets import Socket
from baton.runtime.addresses import resolve
from baton.runtime.startup import StartupError

log = logging.getLogger(__name__)

In = TypeVar("In")
Out = TypeVar("Out")

PING_MS = 500
SILENCE_MS = 3000
"""ZeroMQ's own threads ping each other, so only a frozen or cut-off process stays silent this long."""
MAX_REPLY_BYTES = 256 << 20
"""The largest message that a `Connection` accepts. It leaves room for any model's tokenizer."""
NO_PAYLOAD = memoryview(b"")
encode = msgspec.msgpack.Encoder().encode

RejectReason = Literal["malformed", "oversized", "unauthenticated", "incompatible"]
_FAILED_HANDSHAKES: dict[int, RejectReason] = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "unauthenticated",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "unauthenticated",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "malformed",
}


@dataclass
class SocketGuard:
    """The keys that authenticate a process's sockets, and a count of the frames that they have rejected."""

    keys: ClusterKeys | None = None
    rejected: Counter[str] = field(default_factory=Counter)

    def reject(self, reason: RejectReason, detail: str) -> None:
        self.rejected[reason] += 1
        count = self.rejected[reason]
        if count.bit_count() == 1:  # only the 1st, 2nd, 4th, ... are logged, so that a flood cannot fill the log
            log.warning("dropped a frame as %s (%d so far): %.200r", reason, count, detail)

    def without_curve(self) -> "SocketGuard":
        """Returns a guard without CURVE, for a socket that authenticates its own frames. It shares this one's count."""
        return SocketGuard(None, self.rejected)

    def fits(self, frames: list[zmq.Frame], limit: int) -> bool:
        """Whether the frames together have at most `limit` bytes. If not, they are counted as rejected."""
        if (size := sum(map(len, frames))) > limit:
            self.reject("oversized", f"{size} bytes")
        return size <= limit

    def decode(self, decoder: msgspec.msgpack.Decoder[In], data: memoryview) -> In | None:
        """Returns the decoded message, or None after counting it as malformed."""
        try:
            return decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.reject("malformed", str(error))
            return None


class Endpoint(NamedTuple):
    """The address to listen on, and the host name to advertise to peers. Port 0 takes a free port."""

    bind_host: str = "127.0.0.1"
    advertise_host: str = "127.0.0.1"
    port: int = 0


def _address(host: str, port: int | str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _open(context: zmq.Context[Any], kind: int, limit: int) -> zmq.Socket[bytes]:
    raw: zmq.Socket[bytes] = context.socket(kind)
    raw.set(zmq.SNDHWM, 0)
    raw.set(zmq.MAXMSGSIZE, 2 * limit)  # a frame that claims more ends its connection before it is read
    raw.set(zmq.HEARTBEAT_IVL, PING_MS)
    raw.set(zmq.HEARTBEAT_TIMEOUT, SILENCE_MS)
    raw.set(zmq.HANDSHAKE_IVL, SILENCE_MS)
    return raw


class Listener(Generic[In, Out]):
    """The server side of the channel.

    A peer is the id of one connection. `accepts` is the type of the incoming messages, and each may have at most
    `limit` bytes.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        guard: SocketGuard,
        accepts: Any,
        limit: int,
        deliver: Callable[[bytes, In, memoryview], None],
    ) -> None:
        self._decoder: msgspec.msgpack.Decoder[In] = msgspec.msgpack.Decoder(accepts)
        self._guard = guard
        self._limit = limit
        self._deliver = deliver
        self.disconnects = 0
        # A context of its own has its own I/O thread, so bulk data on one socket delays nothing on another.
        self._context: zmq.Context[Any] = zmq.Context()
        address = _address(endpoint.bind_host, endpoint.port or "*")
        raw = _open(self._context, zmq.ROUTER, limit)
        raw.set(zmq.IPV6, "[" in address)
        raw.set(zmq.ROUTER_MANDATORY, 1)
        self._socket = Socket(raw, self._receive)
        self._socket.watch(sum(_FAILED_HANDSHAKES) | zmq.EVENT_DISCONNECTED, self._on_event)
        self._authenticator = self._start_authenticator(guard.keys) if guard.keys else None
        try:
            raw.bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise StartupError(f"cannot listen on {address} ({error.strerror}); check the host and port") from None
        self.address = _address(endpoint.advertise_host, raw.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _start_authenticator(self, keys: ClusterKeys) -> Socket:
        """Turns CURVE on, and answers ZeroMQ's authentication (ZAP) requests with the cluster's keys."""
        keys.secure_server(self._socket.raw)
        raw = self._context.socket(zmq.REP)
        raw.bind("inproc://zeromq.zap.01")
        authenticator: Socket = Socket(
            raw, lambda frames: authenticator.send(keys.verdict([frame.bytes for frame in frames]))
        )
        return authenticator

    def _on_event(self, event: int) -> None:
        if event in _FAILED_HANDSHAKES:
            self._guard.reject(_FAILED_HANDSHAKES[event], "a handshake failed; do both sides have the same secret?")
        else:
            self.disconnects += 1

    def _receive(self, frames: list[zmq.Frame]) -> None:
        if not self._guard.fits(frames[1:], self._limit):
            return
        if (message := self._guard.decode(self._decoder, frames[1].buffer)) is not None:
            self._deliver(frames[0].bytes, message, frames[2].buffer if len(frames) > 2 else NO_PAYLOAD)

    def send(self, peer: bytes, message: Out) -> bool:
        """Returns False if the peer has disconnected."""
        return self._socket.send([peer, encode(message)])

    def close(self) -> None:
        self._socket.close()
        if self._authenticator:
            self._authenticator.close()
        self._context.term()


class Connection(Generic[In, Out]):
    """The client side of the channel: one connection to a `Listener`.

    `lost` is called once if the connection ends other than by `close`. Messages that are sent before the host's name is
    resolved wait in a queue.
    """

    def __init__(
        self, address: str, guard: SocketGuard, accepts: Any, deliver: Callable[[In], None], lost: Callable[[], None]
    ) -> None:
        self._decoder: msgspec.msgpack.Decoder[In] = msgspec.msgpack.Decoder(accepts)
        self._guard = guard
        self._deliver = deliver
        self._lost = lost
        raw = _open(zmq.Context.instance(), zmq.DEALER, MAX_REPLY_BYTES)
        raw.set(zmq.RECONNECT_IVL, -1)
        raw.set(zmq.CONNECT_TIMEOUT, SILENCE_MS)
        if guard.keys:
            guard.keys.secure_client(raw)
        self._socket = Socket(raw, self._receive)
        self._socket.watch(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED, self._end)
        self._early: list[list[Any]] | None = []
        self._connecting = asyncio.ensure_future(self._connect(address))

    async def _connect(self, address: str) -> None:
        """Resolves the name here, since ZeroMQ would do it on the thread that keeps all other connections alive."""
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        try:
            if not 0 < int(port) < 1 << 16:  # ZeroMQ would take its low bits
                raise ValueError(f"{port} is not a port")
            host = await resolve(host.strip("[]"))
            self._socket.raw.set(zmq.IPV6, ":" in host)
            self._socket.raw.connect(_address(host, port))
        except (OSError, ValueError, zmq.ZMQError):
            self._end()
        else:
            self._begin(host)

    def _begin(self, host: str) -> None:
        """Called with the listener's IP address. A subclass may do a handshake before it sends the queued messages."""
        self._send_early()

    def _send_early(self) -> None:
        early, self._early = self._early or [], None
        for frames in early:
            self._transmit(frames)

    def _transmit(self, frames: list[Any]) -> None:
        self._socket.send(frames)

    def _receive(self, frames: list[zmq.Frame]) -> None:
        if not self._guard.fits(frames, MAX_REPLY_BYTES):
            return
        if (message := self._guard.decode(self._decoder, frames[0].buffer)) is not None:
            self._deliver(message)

    def _end(self, _cause: object = None) -> None:
        if not self._socket.raw.closed:
            self.close()
            self._lost()

    def send(self, message: Out, payload: memoryview | None = None) -> None:
        """The payload is not copied, and must not change afterwards."""
        frames = [encode(message)] if payload is None else [encode(message), payload]
        if self._early is None:
            self._transmit(frames)
        elif not self._socket.raw.closed:
            self._early.append(frames)

    def close(self) -> None:
        self._connecting.cancel()
        self._socket.close()
