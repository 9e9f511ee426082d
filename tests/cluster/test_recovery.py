"""Workers die, freeze and stall, and clients leave. Members meet in a real etcd."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import jsonschema
import pytest

from tests.cluster.test_one_answer import BLOCK_BYTES
from tests.support.cluster import essence, events, read_reply
from tests.support.engines import random_tokens
from tests.support.faults import FATAL_PROMPT
from tests.support.processes import free_ports, wait_for

PROMPT = random_tokens(200, "recovery")
LONG = {"max_tokens": 600, "temperature": 0.9, "top_k": 40}


@pytest.fixture(scope="module")
def undisturbed(shared_whole):
    return shared_whole.answer(PROMPT, **LONG)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_stream_goes_on_from_its_last_token_on_another_worker(etcd_cluster, undisturbed, how):
    cluster = etcd_cluster.with_workers("prefill", "decode", "decode")
    with cluster.under_way(PROMPT, **LONG) as stream:
        stream.decode.signal(how)
        assert stream.finish() == undisturbed
    assert cluster.metric("baton_recoveries_total") == 1
    assert 0 < cluster.total("tokens_generated") <= 600 - 2
    if how == signal.SIGSTOP:  # it wakes, drops the job that it has lost, and is used again
        stream.decode.signal(signal.SIGCONT)
        cluster.wait_for_worker(stream.decode)


def test_a_schema_constrained_stream_ends_as_one_valid_document(etcd_cluster, whole):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 30, "maxItems": 30}
    fields = {"guided_json": schema, "max_tokens": 2000, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
    with etcd_cluster.with_workers("prefill", "decode", "decode").under_way(PROMPT, **fields) as stream:
        stream.decode.kill()
        answer = stream.finish()
    jsonschema.validate(json.loads(answer["text"]), schema)
    assert answer == whole.answer(PROMPT, **fields)
    assert etcd_cluster.metric("baton_recoveries_total") == 1


def test_a_prompts_scores_are_computed_again_if_they_die_with_the_prefill_worker(etcd_cluster, whole):
    cluster, fields = etcd_cluster.with_workers("decode"), {"echo": True, "max_tokens": 5}
    prefill = cluster.add_proxied_worker("prefill")
    prefill.control.allow(0, "back")
    with cluster.open_socket(PROMPT, **fields) as client:
        wait_for(lambda: cluster.figures(cluster.workers[0])["tokens_generated"] == 4, "the whole answer")
        prefill.kill()
        assert read_reply(client)["choices"] == whole.complete(PROMPT, **fields)["choices"]


def test_a_stream_waits_for_a_replacement_on_the_same_address(etcd_cluster, undisturbed):
    cluster, ports = etcd_cluster, dict(zip(["control_port", "kv_port"], free_ports(2), strict=True))
    old = cluster.add_worker("decode", etcd_lease=1000, **ports)  # its entry stays, and names the same address
    cluster.with_workers("prefill")
    with cluster.under_way(PROMPT, **LONG) as stream, ThreadPoolExecutor() as pool:
        old.kill()
        wait_for(lambda: cluster.http.get("/health").status_code == 503, "the loss to be noticed")
        newcomer = pool.submit(cluster.post, PROMPT)
        new = cluster.add_worker("decode", **ports)
        assert stream.finish() == undisturbed
    assert newcomer.result().headers["x-baton-decode-worker"] == new.id
    assert cluster.figures(new)["kv_bytes_received"] > 0
    assert cluster.figures(old).get("state") != "ready"


def test_a_stream_is_not_sent_from_one_frozen_worker_to_the_next(new_cluster, undisturbed):
    new_cluster.add_router(max_failures=2)
    cluster = new_cluster.with_workers(*["decode"] * 4)
    with cluster.under_way(PROMPT, **LONG) as stream:
        for worker in cluster.workers:
            worker.signal(signal.SIGSTOP)
        cluster.add_worker("decode")
        assert stream.finish() == undisturbed
    assert cluster.metric("baton_recoveries_total") == 1


def test_the_wait_for_a_replacement_is_bounded(new_cluster):
    new_cluster.add_router(recovery_timeout=0.5)
    cluster = new_cluster.with_workers("decode")
    with cluster.under_way(PROMPT, **LONG) as stream:
        stream.decode.kill()
        *chunks, last = stream.rest
    assert last["error"]["code"] == "no_workers"
    assert not any("error" in chunk for chunk in chunks)
    assert cluster.post(PROMPT).status_code == 503


def test_decode_workers_prefill_once_the_prefill_worker_dies_mid_transfer(etcd_cluster, whole):
    cluster = etcd_cluster
    prefill, decode = cluster.add_worker("prefill", max_num_batched_tokens=16), cluster.add_proxied_worker("decode")
    decode.kv.allow(3 * BLOCK_BYTES)
    with cluster.wait_until_healthy().stream(PROMPT) as reply:
        wait_for(lambda: cluster.figures(decode)["kv_bytes_received"], "part of the KV")
        prefill.kill()
        assert essence(events(reply)) == whole.answer(PROMPT)
    assert cluster.total("prompt_tokens_computed") == len(PROMPT)


def test_the_first_token_arrives_once_if_prefill_dies_before_reporting_it(etcd_cluster, undisturbed):
    cluster = etcd_cluster.with_workers("decode")
    prefill = cluster.add_proxied_worker("prefill")
    prefill.control.allow(0, "back")
    with cluster.under_way(PROMPT, **LONG) as stream:
        prefill.kill()
        assert stream.finish() == undisturbed
    assert cluster.total("prompt_tokens_computed") == cluster.metric("baton_recoveries_total") == 0


def test_a_client_leaves_during_a_transfer_and_then_prefill_is_killed(etcd_cluster):
    cluster = etcd_cluster
    prefill, decode = cluster.add_worker("prefill", max_num_batched_tokens=16), cluster.add_proxied_worker("decode")
    decode.kv.allow(3 * BLOCK_BYTES)
    with cluster.wait_until_healthy().open_socket(PROMPT):
        wait_for(lambda: cluster.figures(decode)["kv_bytes_received"], "part of the KV")
        assert cluster.figures(decode)["kv_blocks_held"]
    wait_for(lambda: cluster.metric("baton_requests_total", status="499"), "the router to notice")
    prefill.kill()
    decode.kv.allow()
    assert cluster.total("kv_blocks_held") == cluster.total("tokens_generated") == 0


def test_prefill_stops_when_decode_drops_its_ticket(etcd_cluster, whole):
    cluster, prompt = etcd_cluster, random_tokens(8000, 0)
    prefill = cluster.add_worker("prefill", max_num_batched_tokens=1)
    cluster.add_proxied_worker("decode", ticket_timeout=0.2).kv.allow(0)
    assert cluster.wait_until_healthy().answer(prompt) == whole.answer(prompt)
    cluster.wait_until_idle()
    assert 0 < cluster.figures(prefill)["prompt_tokens_computed"] < 8000
    assert "no KV arrived for 0.2 s" in cluster.router.log


def test_190_of_200_requests_are_cancelled_during_prefill(etcd_cluster, whole):
    cluster = etcd_cluster.with_workers("decode")
    cluster.add_worker("prefill", max_num_batched_tokens=2)
    prompts = [random_tokens(600, seed) for seed in range(200)]
    with ExitStack() as stack:
        clients = [stack.enter_context(cluster.open_socket(prompt)) for prompt in prompts]
        wait_for(lambda: cluster.metric("baton_queued_jobs") > 180, "a long queue")
        for client in clients[:190]:
            client.close()
        assert cluster.answer(PROMPT) == whole.answer(PROMPT)
        assert [essence([read_reply(client)]) for client in clients[190:]] == list(map(whole.answer, prompts[190:]))
    assert cluster.total("prompt_tokens_computed") < 30 * 600


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_a_client_that_leaves_stops_its_generation(etcd_cluster, stream):
    cluster = etcd_cluster.with_workers("prefill", "decode")
    with cluster.open_socket([5, 6], max_tokens=8000, stream=stream):
        wait_for(lambda: cluster.figures(cluster.workers[1])["running"], "the job to run")
    assert cluster.total("tokens_generated") < 8000


def test_a_stalled_engine_fails_its_health_check_and_gives_up_its_streams(etcd_cluster, undisturbed):
    cluster, (port,) = etcd_cluster, free_ports(1)
    stalling = cluster.add_worker("decode", stall_timeout=1, health_port=port)
    jam = cluster.folder / f"jam-{stalling.pid}"

    def health():
        return [httpx.get(f"http://127.0.0.1:{port}{path}").status_code for path in ("/health", "/live", "/other")]

    assert health() == [200, 200, 404]
    with cluster.wait_until_healthy().under_way(PROMPT, **LONG) as stream:
        jam.touch()
        cluster.add_worker("decode")
        assert stream.finish() == undisturbed
    assert (health(), cluster.figures(stalling)["state"]) == ([503, 503, 404], "stalled")
    jam.unlink()
    cluster.wait_for_worker(stalling)
    assert health() == [200, 200, 404]


def test_a_stalled_worker_does_not_wait_out_its_drain(new_cluster):
    (worker,) = new_cluster.with_workers("decode", stall_timeout=0.5).workers
    (new_cluster.folder / f"jam-{worker.pid}").touch()
    with new_cluster.open_socket(PROMPT):
        worker.wait_for_log("giving up all jobs")
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 1


def test_a_request_that_kills_its_workers_fails_before_it_has_killed_them_all(new_cluster, undisturbed):
    new_cluster.add_router(max_failures=2)
    cluster = new_cluster.with_workers(*["decode"] * 3)
    reply = cluster.post(FATAL_PROMPT)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "worker_failed")
    wait_for(lambda: sum(worker.alive for worker in cluster.workers) == 1, "two deaths")
    assert cluster.answer(PROMPT, **LONG) == undisturbed


def test_a_stream_that_makes_progress_outlives_any_number_of_workers(new_cluster, undisturbed):
    new_cluster.add_router(max_failures=2)
    cluster = new_cluster.with_workers("decode")
    with cluster.under_way(PROMPT, **LONG) as stream:
        worker = stream.decode
        for _ in range(3):
            wait_for(lambda w=worker: cluster.figures(w)["tokens_generated"] > 1, "progress")
            worker.kill()
            worker = cluster.add_worker("decode")
        assert stream.finish() == undisturbed
    assert cluster.metric("baton_recoveries_total") == 3
