"""SIGTERM, which no client should notice. Members meet in a real etcd."""

import signal
from contextlib import ExitStack

import httpx
import pytest

from tests.cluster.test_one_answer import BLOCK_BYTES
from tests.cluster.test_recovery import LONG, PROMPT
from tests.support.cluster import essence, events
from tests.support.engines import random_tokens
from tests.support.processes import free_ports, wait_for

pytestmark = pytest.mark.slow


def test_a_decode_worker_moves_its_streams_with_their_kv(etcd_cluster, whole):
    cluster = etcd_cluster.with_workers("decode")
    with cluster.under_way(PROMPT, **LONG) as one, cluster.under_way([5, 6], **LONG) as two:
        new = cluster.add_worker("decode")
        one.decode.signal(signal.SIGTERM)
        assert one.decode.wait() == 0
        assert cluster.figures(new)["running"]  # the old worker did not stay for the end
        assert [one.finish(), two.finish()] == [whole.answer(each, **LONG) for each in (PROMPT, [5, 6])]
    assert (cluster.metric("baton_moves_total"), cluster.metric("baton_recoveries_total")) == (2, 0)
    assert cluster.total("prompt_tokens_computed") == 0
    assert cluster.total("kv_bytes_received") > 13 * BLOCK_BYTES


def test_streams_that_do_not_fit_the_new_worker_stay_and_lose_no_kv(etcd_cluster, whole):
    """Two routers see the same free blocks, which are enough for one stream."""
    cluster, prompts = etcd_cluster.with_workers("decode"), [random_tokens(500, seed) for seed in range(4)]
    with ExitStack() as stack:
        streams = [stack.enter_context(cluster.under_way(prompt, max_tokens=200)) for prompt in prompts[:2]]
        cluster.use(cluster.add_router())
        cluster.wait_until_healthy()
        streams += [stack.enter_context(cluster.under_way(prompt, max_tokens=200)) for prompt in prompts[2:]]
        new = cluster.add_worker("decode", kv_cache_tokens=1024)
        streams[0].decode.signal(signal.SIGTERM)
        wait_for(lambda: cluster.figures(new)["running"], "a move")
        assert [stream.finish() for stream in streams] == [whole.answer(each, max_tokens=200) for each in prompts]
    assert streams[0].decode.wait() == 0
    assert cluster.total("prompt_tokens_computed") == 0


def test_the_last_decode_worker_finishes_its_streams_and_takes_no_more(etcd_cluster, etcd, whole):
    (port,) = free_ports(1)
    cluster = etcd_cluster.with_workers("decode", health_port=port)
    with cluster.under_way(PROMPT, **LONG) as stream:
        stream.decode.signal(signal.SIGTERM)
        wait_for(lambda: not etcd.entries(), "the worker to leave the registry")
        assert cluster.figures(stream.decode)["state"] == "draining"
        assert [httpx.get(f"http://127.0.0.1:{port}/{path}").status_code for path in ("health", "live")] == [503, 200]
        assert cluster.http.get("/health").status_code == 503
        assert stream.finish() == whole.answer(PROMPT, **LONG)
    assert stream.decode.wait() == 0
    assert cluster.metric("baton_recoveries_total") == 0


def test_a_stream_survives_the_death_of_the_worker_that_it_is_moving_from(etcd_cluster, whole):
    cluster = etcd_cluster.with_workers("decode")
    with cluster.under_way(PROMPT, **LONG) as stream:
        cluster.add_proxied_worker("decode").kv.allow(0)
        stream.decode.signal(signal.SIGTERM)
        wait_for(lambda: cluster.metric("baton_moves_total"), "the move to begin")
        stream.decode.kill()
        assert stream.finish() == whole.answer(PROMPT, **LONG)


def test_a_prefill_worker_finishes_its_transfers(etcd_cluster, whole):
    cluster = etcd_cluster
    prefill, decode = cluster.add_worker("prefill", max_num_batched_tokens=16), cluster.add_proxied_worker("decode")
    decode.kv.allow(3 * BLOCK_BYTES)
    with cluster.wait_until_healthy().stream(PROMPT) as reply:
        wait_for(lambda: cluster.figures(decode)["kv_bytes_received"], "part of the KV")
        prefill.signal(signal.SIGTERM)
        wait_for(lambda: cluster.figures(prefill)["state"] == "draining", "the drain")
        assert "x-baton-prefill-worker" not in cluster.post([5, 6]).headers
        decode.kv.allow()
        assert essence(events(reply)) == whole.answer(PROMPT)
    assert prefill.wait() == 0
    assert (cluster.total("prompt_tokens_computed"), cluster.metric("baton_recoveries_total")) == (2, 0)


def test_a_drain_that_runs_out_of_time_is_a_recovery(etcd_cluster, whole):
    cluster = etcd_cluster.with_workers("decode", drain_timeout=0)
    with cluster.under_way(PROMPT, **LONG) as stream:
        stream.decode.signal(signal.SIGTERM)
        assert stream.decode.wait() == 0
        cluster.add_worker("decode")
        assert stream.finish() == whole.answer(PROMPT, **LONG)
    assert "out of time" in stream.decode.log


def test_a_router_finishes_its_streams_and_takes_no_more(etcd_cluster, whole):
    cluster = etcd_cluster.with_workers("prefill", "decode")
    with cluster.under_way(PROMPT, **LONG) as stream:
        cluster.router.signal(signal.SIGTERM)
        cluster.router.wait_for_log("finishing 1 requests")
        assert stream.finish() == whole.answer(PROMPT, **LONG)
    assert cluster.router.wait() == 0
    with pytest.raises(httpx.TransportError):
        cluster.post(PROMPT)


def test_a_router_that_runs_out_of_time_says_so_in_the_stream(new_cluster):
    router = new_cluster.add_router(drain_timeout=0)
    with new_cluster.with_workers("decode").under_way(PROMPT, **LONG) as stream:
        router.signal(signal.SIGTERM)
        assert list(stream.rest)[-1]["error"]["code"] == "shutting_down"
    assert router.wait() == 0
