"""KV connections in a cluster with a secret: what the wire shows, and what becomes of frames that were meddled with."""

import asyncio
import os
import threading
from contextlib import closing, contextmanager

import pytest
import zmq
import zmq.asyncio
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from baton.kv_transfer.cipher import Handshake, MessageCipher, NotAuthentic
from baton.kv_transfer.interface import Segment
from baton.kv_transfer.messages import InlineSegment, SegmentAck
from baton.kv_transfer.zeromq import ZmqTransport
from baton.protocol.channel import Endpoint, SocketGuard
from baton.protocol.keys import ClusterKeys
from tests.support.fuzzing import damaged
from tests.support.proxy import Proxy

KEYS = ClusterKeys.derive("a secret of the test")
TICKET = os.urandom(16)


class End:
    def __init__(self, encryption="always", keys=KEYS):
        self.guard, self.taken = SocketGuard(keys), []
        self.transport = ZmqTransport(Endpoint(), self.guard, 1 << 20, self._take, encryption=encryption)
        self.address, self.close = self.transport.address, self.transport.close

    def _take(self, segment, payload, outcome):
        self.taken.append((segment.first_block, bytes(payload)))
        outcome(None)

    def send(self, address, data, number=0):
        outcome = asyncio.Future()
        self.transport.send(address, Segment(TICKET, number, 1), memoryview(data), outcome.set_result)
        return outcome


@contextmanager
def raw_socket(kind=zmq.DEALER):
    with zmq.asyncio.Context() as context, context.socket(kind) as socket:
        socket.linger = 0
        yield socket


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario, 30))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def shake_hands(socket, address):
    socket.connect(address)
    handshake = Handshake(KEYS.kv_key, True)
    await socket.send(handshake.greet())
    return handshake.greet(), handshake.finish(await socket.recv())


def encrypted_parcel(ciphers, number):
    cipher, header = ciphers.outgoing.next(), msgpack.encode(InlineSegment(number, Segment(TICKET, number, 1)))
    return [cipher.encrypt_header(header), bytes(cipher.encrypt_payload(memoryview(b"KV %d" % number)))]


@pytest.mark.parametrize(
    ("sender", "receiver", "is_plain"),
    [
        ("between hosts", "between hosts", True),
        ("never", "never", True),
        ("always", "never", False),
        ("never", "always", False),
    ],
)
def test_kv_is_encrypted_if_either_worker_wants_that_and_a_ticket_always_is(sender, receiver, is_plain):
    payloads = [os.urandom(size) for size in (1 << 20, 0, 100, 1 << 20, 1)]

    async def scenario():
        with closing(End(sender)) as one, closing(End(receiver)) as other, Proxy(other.address) as proxy:
            outcomes = [one.send(proxy.address, data, number) for number, data in enumerate(payloads)]
            assert await asyncio.gather(*outcomes) == [None] * len(payloads)
            assert other.taken == list(enumerate(payloads))
            assert (payloads[0][:32] in proxy.seen) == is_plain
            assert TICKET not in proxy.seen

    run(scenario())


def test_no_two_frames_share_a_key_stream():
    """Encrypted zeros are the key stream itself."""
    streams, zeros = [], bytes(32)
    for _ in range(2):
        sender = Handshake(KEYS.kv_key, True)
        welcome, receivers = Handshake(KEYS.kv_key, True).welcome(sender.greet())
        for ciphers in (sender.finish(welcome), receivers):
            for cipher in (ciphers.outgoing.next(), ciphers.outgoing.next()):
                streams += [cipher.encrypt_header(zeros)[:32], bytes(cipher.encrypt_payload(memoryview(zeros))[:32])]
    assert len(set(streams)) == 16


def test_the_event_loop_goes_on_while_a_payload_is_encrypted_or_decrypted(monkeypatch):
    async def scenario():
        loop = asyncio.get_running_loop()

        def after_a_turn_of_the_loop(work):
            def waiting(*arguments):
                loop.call_soon_threadsafe((turned := threading.Event()).set)
                turns.append(turned.wait(5))
                return work(*arguments)

            return waiting

        for name in ("encrypt_payload", "decrypt_payload"):
            monkeypatch.setattr(MessageCipher, name, after_a_turn_of_the_loop(getattr(MessageCipher, name)))
        with closing(End()) as one, closing(End()) as other:
            assert await one.send(other.address, b"KV") is None

    turns = []
    run(scenario())
    assert turns == [True, True]


@given(st.data())
def test_a_changed_handshake_is_refused(data):
    sender, receiver = Handshake(KEYS.kv_key, True), Handshake(KEYS.kv_key, False)
    welcome, _ = receiver.welcome(sender.greet())
    to_another, _ = receiver.welcome(Handshake(KEYS.kv_key, True).greet())
    stranger = Handshake(ClusterKeys(b"other", b"secret").kv_key, True).greet()
    with pytest.raises(NotAuthentic):
        receiver.welcome(data.draw(damaged(sender.greet()) | st.sampled_from([stranger, welcome])))
    with pytest.raises(NotAuthentic):
        sender.finish(data.draw(damaged(welcome) | st.sampled_from([to_another, sender.greet()])))


@given(st.data(), st.integers(0, 2), st.sampled_from(["header", "payload", "drop", "repeat", "mix", "strip", "plain"]))
def test_nothing_gets_through_from_the_first_frame_that_was_meddled_with(data, at, way):
    async def scenario():
        with closing(End()) as end, raw_socket() as socket:
            _, ciphers = await shake_hands(socket, end.address)
            messages = [encrypted_parcel(ciphers, number) for number in range(5)]
            for number, message in enumerate(messages[: at + 1]):
                await socket.send_multipart(message)
                receipt = ciphers.incoming.next().decrypt_header(memoryview(await socket.recv()))
                assert msgpack.decode(receipt, type=SegmentAck) == SegmentAck(number, None)
            (header, payload), following = messages[at + 1], messages[at + 2]
            meddled = {
                "header": [data.draw(damaged(header)), payload],
                "payload": [header, data.draw(damaged(payload))],
                "drop": following,
                "repeat": messages[at],
                "mix": [header, following[1]],
                "strip": [header],
                "plain": [msgpack.encode(InlineSegment(9, Segment(TICKET, 9, 1))), b"KV 9"],
            }[way]
            for message in (meddled, following):
                await socket.send_multipart(message)
            assert await socket.recv() == b""
            await socket.send(b"the last frame")
            await until(lambda: end.guard.rejected["unauthenticated"] > 1)
            with closing(End()) as honest:
                assert await honest.send(end.address, b"next", 7) is None
            assert end.taken == [*((n, b"KV %d" % n) for n in range(at + 1)), (7, b"next")]

    run(scenario())


def test_a_recorded_connection_cannot_be_replayed_and_a_stranger_is_not_heard():
    async def scenario():
        with closing(End()) as end, raw_socket() as first, raw_socket() as second, closing(End(keys=None)) as stranger:
            greeting, ciphers = await shake_hands(first, end.address)
            await first.send_multipart(parcel := encrypted_parcel(ciphers, 0))
            await first.recv()
            second.connect(end.address)
            for frames in ([greeting], parcel):
                await second.send_multipart(frames)
            assert [len(await second.recv()) for _ in range(2)] == [len(greeting), 0]
            stranger.send(end.address, b"KV")
            await until(lambda: end.guard.rejected == {"unauthenticated": 2})
            assert end.taken == [(0, b"KV 0")]

    run(scenario())


@pytest.mark.parametrize("forges", ["welcome", "receipt"])
def test_a_sender_believes_no_forged_answer(forges):
    async def scenario():
        with closing(End()) as end, raw_socket(zmq.ROUTER) as socket:
            outcome = end.send(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}", b"KV")
            peer, greeting = await socket.recv_multipart()
            if forges == "receipt":
                await socket.send_multipart([peer, Handshake(KEYS.kv_key, True).welcome(greeting)[0]])
                await socket.recv_multipart()
            await socket.send_multipart([peer, msgpack.encode(SegmentAck(0, None))])
            assert (await outcome).endswith("was lost")
            assert end.guard.rejected == {"unauthenticated": 1}
            assert not await socket.poll(0)

    run(scenario())


def test_a_receiver_forgets_senders_that_left_and_keeps_the_others():
    async def scenario():
        with closing(End()) as end, closing(End()) as staying:
            assert await staying.send(end.address, b"before") is None
            for number in range(50):
                with raw_socket() as socket:
                    await shake_hands(socket, end.address)
                await until(lambda left=number: end.transport.disconnects > left)
            assert len(end.transport._listener._senders) < 25
            assert await staying.send(end.address, b"after") is None
            assert not staying.guard.rejected

    run(scenario())
