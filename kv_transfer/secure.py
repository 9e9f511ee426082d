"""The two ends of a KV connection in a cluster that has a secret.

They replace ZeroMQ's CURVE, which other connections use but which is too slow for KV. Nothing is decoded before it is
authenticated, and the first frame that is not authentic ends the connection. Payloads are encrypted and decrypted off
the event loop.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import zmq

from baton.kv_transfer.cipher import Ciphers, Handshake, NotAuthentic
from baton.kv_transfer.interface import Encryption
from baton.kv_transfer.messages import Ping, ToReceiver, ToSender
from baton.protocol.channel import NO_PAYLOAD, Connection, Endpoint, Listener, SocketGuard, encode
from baton.runtime.addresses import is_on_this_host

_FIRST_SWEEP_SENDERS = 16


def _handshake(guard: SocketGuard, encryption: Encryption, peer_host: str | None) -> Handshake:
    """Starts a handshake, and decides whether this side wants payloads encrypted.

    Each side judges by the peer address that it sees, so a proxy beside one of them cannot make both believe that they
    share a host.
    """
    assert guard.keys
    if encryption == "between hosts":
        return Handshake(guard.keys.kv_key, peer_host is None or not is_on_this_host(peer_host))
    return Handshake(guard.keys.kv_key, encryption == "always")


class _CipherThread:
    """Encrypts or decrypts payloads in order on one thread, and reports on the event loop in the same order."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "kv cipher")

    def submit(
        self, work: Callable[[], memoryview], done: Callable[[memoryview], object], failed: Callable[[str], None]
    ) -> None:
        def run() -> None:
            try:
                self._loop.call_soon_threadsafe(done, work())
            except (NotAuthentic, MemoryError) as error:
                self._loop.call_soon_threadsafe(failed, str(error))

        self._thread.submit(run)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


@dataclass
class _SenderState:
    peer: bytes
    ciphers: Ciphers
    is_refused: bool = False


class SecureListener(Listener[ToReceiver, ToSender]):
    """The receiving end, which has one handshake and one pair of ciphers for each sender."""

    def __init__(
        self,
        endpoint: Endpoint,
        guard: SocketGuard,
        encryption: Encryption,
        limit: int,
        deliver: Callable[[bytes, ToReceiver, memoryview], None],
        silence_ms: int,
    ) -> None:
        self._handshake = partial(_handshake, guard, encryption)
        self._senders: dict[bytes, _SenderState] = {}
        self._sweep_at = _FIRST_SWEEP_SENDERS
        self._thread = _CipherThread()
        super().__init__(endpoint, guard.without_curve(), ToReceiver, limit, deliver, silence_ms)

    def encrypts_payloads(self, peer: bytes) -> bool:
        return peer not in self._senders or self._senders[peer].ciphers.encrypts_payloads

    def _receive(self, frames: list[zmq.Frame]) -> None:
        if not self._guard.fits(frames[1:], self._limit):
            return
        if (sender := self._senders.get(frames[0].bytes)) is None:
            self._welcome(frames[0].bytes, frames[1])
            return
        cipher = sender.ciphers.incoming.next()
        try:
            header = cipher.decrypt_header(frames[1].buffer)
        except NotAuthentic as error:
            self._refuse(sender, str(error))
            return
        payload = frames[2].buffer if len(frames) > 2 else NO_PAYLOAD
        if sender.ciphers.encrypts_payloads:
            deliver = partial(self._deliver_authentic, sender, header)
            refuse = partial(self._refuse, sender)
            self._thread.submit(partial(cipher.decrypt_payload, payload), deliver, refuse)
        else:
            self._deliver_authentic(sender, header, payload)

    def _welcome(self, peer: bytes, greeting: zmq.Frame) -> None:
        try:
            host = str(greeting.get("Peer-Address"))
        except zmq.ZMQError:  # a frame in an old version of ZeroMQ's wire format has no peer address
            host = None
        try:
            welcome, ciphers = self._handshake(host).welcome(greeting.bytes)
        except NotAuthentic as error:
            self._guard.reject("unauthenticated", str(error))
            return
        if len(self._senders) >= self._sweep_at:  # ZeroMQ reveals that a peer has left only when a send fails
            self._senders = {each: sender for each, sender in self._senders.items() if self.send(each, Ping())}
            self._sweep_at = max(_FIRST_SWEEP_SENDERS, 2 * len(self._senders))
        self._senders[peer] = _SenderState(peer, ciphers)
        self._socket.send([peer, welcome])

    def _deliver_authentic(self, sender: _SenderState, header: memoryview, payload: memoryview) -> None:
        if sender.is_refused or self._socket.raw.closed:
            return
        if (message := self._guard.decode(self._decoder, header)) is not None:
            self._deliver(sender.peer, message, payload)

    def _refuse(self, sender: _SenderState, reason: str) -> None:
        """Ends a connection. A listener cannot close just one, so it sends an empty frame, and the sender closes it."""
        self._guard.reject("unauthenticated", reason)
        if not sender.is_refused:
            sender.is_refused = True
            self._socket.send([sender.peer, b""])

    def send(self, peer: bytes, message: ToSender) -> bool:
        if (sender := self._senders.get(peer)) is None:
            return False
        return self._socket.send([peer, sender.ciphers.outgoing.next().encrypt_header(encode(message))])

    def close(self) -> None:
        self._thread.close()
        super().close()


class SecureConnection(Connection[ToSender, ToReceiver]):
    """The sending end. Messages are queued until the handshake is done."""

    def __init__(
        self,
        address: str,
        guard: SocketGuard,
        encryption: Encryption,
        deliver: Callable[[ToSender], None],
        lost: Callable[[], None],
    ) -> None:
        super().__init__(address, guard.without_curve(), ToSender, deliver, lost)
        self._start_handshake = partial(_handshake, guard, encryption)
        self._ciphers: Ciphers | None = None
        self._thread = _CipherThread()

    def _begin(self, host: str) -> None:
        self._handshake = self._start_handshake(host)
        self._socket.send([self._handshake.greet()])

    def _receive(self, frames: list[zmq.Frame]) -> None:
        try:
            if self._ciphers is None:
                self._ciphers = self._handshake.finish(frames[0].bytes)
                self._send_early()
                return
            header = self._ciphers.incoming.next().decrypt_header(frames[0].buffer)
        except NotAuthentic as error:
            self._guard.reject("unauthenticated", str(error))
            self._end()
            return
        if (message := self._guard.decode(self._decoder, header)) is not None:
            self._deliver(message)

    def _transmit(self, frames: list[Any]) -> None:
        if self._socket.raw.closed:
            return
        assert self._ciphers
        cipher = self._ciphers.outgoing.next()
        header, payloads = cipher.encrypt_header(frames[0]), frames[1:]
        if self._ciphers.encrypts_payloads:
            # Even an empty payload is encrypted, so that nobody can strip one from a message unnoticed.
            encrypt = partial(cipher.encrypt_payload, payloads[0] if payloads else NO_PAYLOAD)
            self._thread.submit(encrypt, lambda payload: self._socket.send([header, payload]), self._end)
        else:
            self._socket.send([header, *payloads])

    def close(self) -> None:
        self._thread.close()
        super().close()
