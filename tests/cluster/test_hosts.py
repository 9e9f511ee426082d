"""A cluster on separate hosts, with links that fail in silence."""

from contextlib import contextmanager
from functools import partial

import pytest

from baton.decode_worker.kv_receiver import KVReceiver
from baton.runtime.addresses import is_on_this_host
from tests.cluster.test_recovery import LONG, PROMPT
from tests.support.cluster import Cluster, essence, events
from tests.support.engines import random_tokens
from tests.support.etcd import Etcd
from tests.support.hosts import Network
from tests.support.processes import wait_for
from tests.support.wire import Capture, shows_kv

pytestmark = pytest.mark.slow


@pytest.fixture
def network():
    with Network() as network:
        yield network


@contextmanager
def cluster_on(network, tmp_path, tiny_model):
    """etcd, the router and the test are on one host. The test's own connections to `whole` would not reach it."""
    front = network.add_host("front")
    with (
        Etcd(tmp_path, host=front.address) as etcd,
        front.entered(),
        Cluster(tmp_path, tiny_model, etcd=etcd.start().url, cluster_secret="a secret of the test") as cluster,
    ):
        cluster.add_router(before=front.join, state_dir=tmp_path / "front")
        yield cluster


@pytest.fixture
def cluster(network, tmp_path, tiny_model, whole):
    prompts = [PROMPT, random_tokens(2000, 1), random_tokens(200, 2), random_tokens(200, 3)]
    cases = [(prompt, whole.answer(prompt, **LONG)) for prompt in prompts]
    with cluster_on(network, tmp_path, tiny_model) as cluster:
        cluster.cases = cases
        yield cluster


def worker_on_new_host(cluster, network, role, name, **options):
    host = network.add_host(name)
    place = {"before": host.join, "advertise_host": host.address, "state_dir": cluster.folder / name}
    worker = cluster.add_worker(role, **place, **options)
    worker.host = host
    return worker


def note_tickets(path, join):
    """Runs in a worker's process."""
    join()
    issue = KVReceiver.issue

    def noting(*arguments):
        ticket = issue(*arguments)
        path.write_bytes(ticket.secret)
        return ticket

    KVReceiver.issue = noting


@pytest.mark.parametrize("options", [{}, {"trusted_network": True, "transport": "nccl"}], ids=["default", "trusted"])
def test_only_a_trusted_network_sees_kv_and_none_sees_a_ticket(network, tmp_path, tiny_model, whole, options):
    prompts, ticket = [random_tokens(200, 2), random_tokens(200, 3)], tmp_path / "ticket"
    expected = [whole.answer(prompt) for prompt in prompts]
    with cluster_on(network, tmp_path, tiny_model) as cluster:
        host = network.add_host("decode")
        place = {"before": partial(note_tickets, ticket, host.join), "advertise_host": host.address}
        decode = cluster.add_worker("decode", wait=False, state_dir=tmp_path / "decode", **place, **options)
        prefill = worker_on_new_host(cluster, network, "prefill", "prefill", **options)
        cluster.wait_for_worker(decode)
        with Capture(host) as capture:
            assert cluster.wait_until_healthy().answer(prompts[0]) == expected[0]
        assert 0 < cluster.total("kv_bytes_received") < len(capture.seen)
        assert shows_kv(capture.seen, tiny_model, prompts[0]) == bool(options)
        assert ticket.read_bytes() not in capture.seen

        if options:
            prefill.wait_for_log("now goes through Gloo")
        assert cluster.answer(prompts[1]) == expected[1]
        assert bool(cluster.total("nccl_bytes_sent")) == bool(options)


def test_a_host_knows_its_own_addresses_from_its_neighbours(network):
    one, other = network.add_host("one"), network.add_host("other")
    with one.entered():
        assert all(map(is_on_this_host, [one.address, f"::ffff:{one.address}", "127.0.0.2", "::1"]))
        assert not any(map(is_on_this_host, [other.address, f"::ffff:{other.address}"]))


def test_requests_finish_when_the_link_between_the_pools_is_cut(cluster, network):
    prefill = worker_on_new_host(cluster, network, "prefill", "prefill", max_num_batched_tokens=16)
    decode = worker_on_new_host(cluster, network, "decode", "decode")
    before, during, after, mended = cluster.wait_until_healthy().cases
    assert cluster.answer(before[0], **LONG) == before[1]
    assert cluster.figures(decode)["prompt_tokens_computed"] == 0
    received = cluster.total("kv_bytes_received")
    assert received

    (brake := cluster.folder / "brake").touch()
    with cluster.stream(during[0], **LONG) as reply:
        wait_for(lambda: cluster.figures(decode)["kv_bytes_received"] > received, "part of the KV")
        network.isolate(prefill.host, decode.host)
        brake.unlink()
        assert essence(events(reply)) == during[1]
    assert cluster.answer(after[0], **LONG) == after[1]
    assert cluster.metric("baton_recoveries_total") == 1  # the pair was not tried again at once
    assert {entry["state"] for entry in cluster.listing()} == {"ready"}

    network.isolate(prefill.host, decode.host, on=False)
    wait_for(lambda: "x-baton-prefill-worker" in cluster.post([5, 6], max_tokens=1).headers, "the pair's next try")
    received = cluster.total("kv_bytes_received")
    assert cluster.answer(mended[0], **LONG) == mended[1]
    assert cluster.total("kv_bytes_received") > received


def test_a_stream_outlives_a_host_that_drops_off_the_network(cluster, network):
    for name in ("one", "two"):
        worker_on_new_host(cluster, network, "decode", name)
    prompt, expected = cluster.wait_until_healthy().cases[0]
    with cluster.under_way(prompt, **LONG) as stream:
        network.unplug(stream.decode.host)
        stream.decode.wait_for_log("a router is gone; dropping its 1 jobs")
        assert stream.finish() == expected
