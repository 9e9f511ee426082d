"""Whatever frame comes, a channel delivers a valid message or counts a rejection."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from baton.kv_transfer.messages import ToReceiver, ToSender
from baton.protocol.channel import Connection, Endpoint, Listener, SocketGuard
from baton.protocol.messages import ToRouter, ToWorker
from tests.support.fuzzing import damaged, values


@pytest.mark.parametrize("kind", [ToWorker, ToRouter, ToReceiver, ToSender], ids=["worker", "router", "kv", "receipt"])
def test_a_damaged_frame_is_either_a_valid_message_or_counted(kind):
    decoder, frames = msgpack.Decoder(kind), values(kind).map(msgpack.encode)

    @settings(max_examples=150)
    @given(frames.flatmap(damaged) | st.binary())
    def check(frame):
        guard = SocketGuard()
        message = guard.decode(decoder, memoryview(frame))
        assert guard.rejected == ({"malformed": 1} if message is None else {})
        assert message is None or isinstance(message, kind)

    check()


@pytest.mark.parametrize("offset", [1 << 16, -(1 << 16), 1 << 70])
def test_a_port_out_of_range_ends_its_connection(offset):
    """The port would be the listener's if only its low bits were read."""

    async def main():
        lost = asyncio.Event()
        listener = Listener(Endpoint(), SocketGuard(), int, 99, print)
        Connection(
            f"tcp://127.0.0.1:{int(listener.address.rpartition(':')[2]) + offset}", SocketGuard(), int, print, lost.set
        )
        try:
            await asyncio.wait_for(lost.wait(), 10)
        finally:
            listener.close()

    asyncio.run(main())
