"""A large message on a slow link is not taken for a frozen peer, and a frozen peer is not taken for a slow link."""

import asyncio
import os
import shutil
from contextlib import closing
from functools import partial

import zmq

from baton.kv_transfer.interface import Segment
from baton.kv_transfer.zeromq import ZmqTransport
from baton.protocol.channel import Connection, Endpoint, Listener, SocketGuard, encode
from baton.protocol.fragments import cut
from baton.protocol.keys import ClusterKeys
from baton.router.cluster import worker_handle
from tests.support import processors
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.tiny_models import TEMPLATE

KEYS = ClusterKeys.derive("a secret of the test")
RATE = 100_000
LARGE = 5 * RATE
"""This many bytes take five seconds, which is longer than any timeout for silence."""


def run(*scenarios):
    """The scenarios mostly wait for their links, so they run side by side."""

    async def main():
        await asyncio.wait_for(asyncio.gather(*scenarios), 60)

    asyncio.run(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


class Echo:
    """A listener that sends each message back, and a connection to it through a proxy."""

    def __init__(self, keys=None, limit=1 << 25):
        self.guard, self.echoed, self.is_lost = SocketGuard(keys), [], False
        self.listener = Listener(Endpoint(), self.guard, bytes, limit, self._echo)
        self.proxy = Proxy(self.listener.address)
        lost = partial(setattr, self, "is_lost", True)
        self.connection = Connection(self.proxy.address, SocketGuard(keys), bytes, self.echoed.append, lost)

    def _echo(self, peer, message, _payload):
        self.listener.send(peer, message)

    async def check_echoes(self, *messages):
        self.echoed.clear()
        for message in messages:
            self.connection.send(message)
        await until(lambda: len(self.echoed) == len(messages) or self.is_lost)
        assert self.echoed == list(messages)

    def close(self):
        self.connection.close()
        self.proxy.__exit__()
        self.listener.close()


def test_a_large_message_crosses_a_slow_link_in_either_direction_and_keeps_its_place():
    async def scenario(keys, direction):
        with closing(Echo(keys)) as echo:
            echo.proxy.throttle(RATE, direction)
            await echo.check_echoes(b"before", os.urandom(LARGE), b"after")

    run(*(scenario(keys, direction) for keys in (None, KEYS) for direction in ("forth", "back")))


def test_messages_of_every_size_arrive_whole():
    async def scenario():
        sizes = [edge + offset for edge in (64 << 10, 128 << 10) for offset in range(-6, 2)]
        with closing(Echo()) as echo:
            await echo.check_echoes(*map(os.urandom, [0, *sizes, (17 << 20) + 1]))

    run(scenario())


def test_a_link_that_freezes_in_mid_message_is_noticed_and_the_fragments_are_freed():
    async def scenario(direction):
        with closing(Echo()) as echo:
            await echo.check_echoes(b"connected")
            echo.proxy.allow(LARGE // 2, direction)
            echo.connection.send(bytes(LARGE))
            await until(lambda: echo.is_lost and echo.listener.disconnects and not echo.listener._reassemblies)
            assert (echo.echoed, echo.guard.rejected) == ([b"connected"], {})

    run(scenario("forth"), scenario("back"))


def test_fragments_that_make_no_message_are_dropped_and_counted():
    async def scenario():
        first, second, third = cut(encode(bytes(160_000)))
        overlong = [third[0], bytes(len(third[1]) + 1)]
        with closing(Echo(limit=200_000)) as echo, zmq.Context.instance().socket(zmq.DEALER) as raw:
            raw.connect(echo.listener.address)
            for frames in (second, first, third, first, second, overlong, *cut(encode(bytes(240_000))), [encode(b"")]):
                raw.send_multipart(frames)
            await until(lambda: raw.poll(0))
            assert raw.recv() == encode(b"")
            assert echo.guard.rejected == {"malformed": 3, "oversized": 1}
            await echo.check_echoes(bytes(160_000))

    run(scenario())


def test_a_kv_segment_crosses_a_slow_link():
    async def scenario(keys):
        taken, outcome, payload = [], asyncio.Future(), os.urandom(LARGE)

        def take(_segment, data, acknowledge):
            taken.append(bytes(data))
            acknowledge(None)

        sender, receiver = (ZmqTransport(Endpoint(), SocketGuard(keys), LARGE, take) for _ in range(2))
        with closing(sender), closing(receiver), Proxy(receiver.address) as proxy:
            proxy.throttle(RATE)
            sender.send(proxy.address, Segment(bytes(16), 0, 1), memoryview(payload), outcome.set_result)
            assert (await outcome, taken) == (None, [payload])

    run(scenario(None), scenario(KEYS))


def expect_answers_sooner():
    """Runs in the router's process, so that the test need not take ten seconds over one job."""
    worker_handle.ANSWER_SECONDS = 3.0


def test_a_router_gets_a_large_tokenizer_and_sends_a_large_job_over_a_slow_link(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(f"{{# {'x' * LARGE} #}}{TEMPLATE}")
    with Cluster(tmp_path, model) as cluster:
        worker = cluster.add_proxied_worker("decode", logits_processors=processors.FLAG)
        worker.control.throttle(RATE, "back")
        worker.control.throttle(RATE, "forth")
        router = cluster.add_router(before=expect_answers_sooner)
        cluster.wait_until_healthy()
        say = {"logits_processors": ["say"], "custom_params": {"tokens": [7, 8], "padding": "x" * LARGE}}
        assert cluster.answer([5, 6], max_tokens=2, **say)["token_ids"] == [7, 8]
        assert len(worker.control.seen) > 2 * LARGE
        assert "was lost" not in router.log
        assert cluster.metric("baton_recoveries_total") == 0
