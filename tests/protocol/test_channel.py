import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import zmq
from msgspec import Struct, msgpack

from baton.protocol.channel import Connection, Endpoint, Listener, SocketGuard
from baton.protocol.messages import Cancel, ToWorker


def test_messages_arrive_in_order_and_the_end_is_noticed():
    async def main():
        echoed, lost = asyncio.Queue(), asyncio.Event()
        listener = Listener(
            Endpoint(), SocketGuard(), int, 99, lambda peer, n, payload: listener.send(peer, n + len(payload))
        )
        connection = Connection(listener.address, SocketGuard(), int, echoed.put_nowait, lost.set)
        for n in range(3000):
            connection.send(n, memoryview(b"abc"))
        assert [await echoed.get() for _ in range(3000)] == list(range(3, 3003))
        assert not lost.is_set()
        listener.close()
        await lost.wait()
        assert not listener.send(b"gone", 0)

        for address in (listener.address, "nonsense"):
            lost.clear()
            Connection(address, SocketGuard(), int, echoed.put_nowait, lost.set)
            await lost.wait()

    asyncio.run(main())


def test_connecting_waits_neither_for_the_default_thread_pool_nor_for_other_names(monkeypatch):
    release, look_up = threading.Event(), socket.getaddrinfo

    def hanging(host, *rest, **options):
        if host == "localhost":
            return look_up(host, *rest, **options)
        release.wait()
        raise socket.gaierror

    async def main():
        loop, got, lost = asyncio.get_running_loop(), asyncio.Queue(), asyncio.Queue()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, release.wait)
        listener = Listener(Endpoint(), SocketGuard(), int, 99, lambda _peer, n, _payload: got.put_nowait(n))
        addresses = [*["tcp://gone.invalid:1"] * 40, listener.address.replace("127.0.0.1", "localhost")]
        connections = [Connection(each, SocketGuard(), int, print, lambda: lost.put_nowait(None)) for each in addresses]
        try:
            connections[-1].send(7)
            assert await asyncio.wait_for(got.get(), 20) == 7
        finally:
            release.set()
            listener.close()
        for _ in connections:
            await lost.get()

    monkeypatch.setattr(socket, "getaddrinfo", hanging)
    asyncio.run(main())


def test_a_malformed_message_is_dropped_and_a_newer_one_is_understood():
    class NewerCancel(Struct, tag="Cancel"):
        job_id: str
        reason: str

    async def main():
        got = asyncio.Queue()
        listener = Listener(
            Endpoint(), SocketGuard(), ToWorker, 99, lambda _peer, message, _payload: got.put_nowait(message)
        )
        with zmq.Context.instance().socket(zmq.DEALER) as raw:
            raw.connect(listener.address)
            for frame in (b"", b"\xc1", b"\x81\xa4type\xa4Nope", msgpack.encode(NewerCancel("a", "because"))):
                raw.send(frame)
            assert await got.get() == Cancel("a")
        listener.close()

    asyncio.run(main())
