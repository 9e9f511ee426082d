"""A cluster on separate hosts, with links that fail in silence."""

import pytest

from tests.cluster.test_recovery import LONG, PROMPT
from tests.support.cluster import Cluster, essence, events
from tests.support.engines import random_tokens
from tests.support.etcd import Etcd
from tests.support.hosts import Network
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def network():
    with Network() as network:
        yield network


@pytest.fixture
def cluster(network, tmp_path, tiny_model, whole):
    """etcd, the router and the test are on one host. The test's own connections to `whole` would not reach it."""
    prompts = [PROMPT, random_tokens(2000, 1), random_tokens(200, 2), random_tokens(200, 3)]
    cases = [(prompt, whole.answer(prompt, **LONG)) for prompt in prompts]
    front = network.add_host("front")
    with (
        Etcd(tmp_path, host=front.address) as etcd,
        front.entered(),
        Cluster(tmp_path, tiny_model, etcd=etcd.start().url, cluster_secret="a secret of the test") as cluster,
    ):
        cluster.add_router(before=front.join, state_dir=tmp_path / "front")
        cluster.cases = cases
        yield cluster


def worker_on_new_host(cluster, network, role, name, **options):
    host = network.add_host(name)
    place = {"before": host.join, "advertise_host": host.address, "state_dir": cluster.folder / name}
    worker = cluster.add_worker(role, **place, **options)
    worker.host = host
    return worker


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
