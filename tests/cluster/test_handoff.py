"""The hand-off as a client sees it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.test_one_answer import BLOCK_BYTES, at_once
from tests.support.cluster import essence, events
from tests.support.engines import random_tokens
from tests.support.processes import wait_for
from tests.support.tiny_models import save_model


def test_one_token(split, whole):
    answer = split.answer(random_tokens(50, "one"), max_tokens=1)
    assert (len(answer["token_ids"]), answer["finish_reason"]) == (1, "length")
    assert answer == whole.answer(random_tokens(50, "one"), max_tokens=1)
    assert split.total("kv_blocks_held") == 0


def test_three_choices_count_the_prompt_once(split, whole):
    computed, sent = split.total("prompt_tokens_computed"), split.total("kv_bytes_sent")
    reply = split.complete(random_tokens(40, "n"), n=3)
    assert split.total("prompt_tokens_computed") - computed == 40 + 8 + 8
    assert split.total("kv_bytes_sent") - sent == (3 + 1 + 1) * BLOCK_BYTES
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 3
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (40, 72)
    assert reply["choices"] == whole.complete(random_tokens(40, "n"), n=3)["choices"]


def test_two_requests_with_the_same_request_id(split, whole):
    prompts = [random_tokens(300, f"twin {n}") for n in range(2)]
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda p: split.post(p, headers={"x-request-id": "same"}, max_tokens=300), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.headers["x-request-id"] == "same"
        assert reply.json()["choices"] == whole.complete(prompt, max_tokens=300)["choices"]


def test_what_can_never_fit_is_refused_and_two_prompts_that_fill_the_pool_finish(new_cluster, whole):
    cluster = new_cluster.with_workers("prefill", "decode", kv_cache_tokens=256)
    refused = cluster.post(random_tokens(300, 0))
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert cluster.answer([5, 6]) == whole.answer([5, 6])
    assert cluster.total("kv_bytes_received") == BLOCK_BYTES
    halves = [random_tokens(128, seed) for seed in (1, 2)]
    assert at_once(cluster, halves, max_tokens=128) == [whole.answer(half, max_tokens=128) for half in halves]
    assert cluster.total("kv_bytes_received") == 17 * BLOCK_BYTES


def test_a_prompt_too_long_for_the_prefill_pool_is_read_by_the_decode_worker(new_cluster, whole):
    cluster = new_cluster.with_workers("decode")
    cluster.add_worker("prefill", kv_cache_tokens=128)
    assert cluster.answer(random_tokens(300, 0)) == whole.answer(random_tokens(300, 0))
    assert cluster.total("kv_bytes_sent") == 0
    cluster.answer(random_tokens(128, 1), max_tokens=300)  # the answer takes no room there
    assert cluster.total("kv_bytes_sent") == 8 * BLOCK_BYTES


def test_a_job_whose_ticket_is_taken_back_for_a_stream_still_finishes(new_cluster, whole):
    cluster = new_cluster.with_workers("decode", kv_cache_tokens=4096)
    prefill = cluster.add_worker("prefill", max_num_batched_tokens=1)
    long = random_tokens(3000, 0)
    with cluster.stream([5, 6], max_tokens=4000) as first:
        chunks = events(first)
        taken = [next(chunks) for _ in range(2)]
        with cluster.stream(long) as second:
            assert second.headers["x-baton-prefill-worker"] == prefill.id
            assert essence([*taken, *chunks]) == whole.answer([5, 6], max_tokens=4000)
            assert essence(events(second)) == whole.answer(long)
    assert cluster.total("preemptions") >= 1
    assert cluster.metric("baton_recoveries_total") == 0


@pytest.mark.parametrize("field", ["weights", "kv_dtype", "block_size"])
def test_workers_that_differ_are_never_paired(new_cluster, whole, tmp_path, field):
    cluster = new_cluster.with_workers("decode")
    options = {"kv_dtype": {"kv_cache_dtype": "float32"}, "block_size": {"block_size": 32}}
    cluster.add_worker("prefill", **options.get(field) or {"model": save_model(tmp_path / "other", seed=1)})
    reply = cluster.post(random_tokens(100, 0))
    assert "x-baton-prefill-worker" not in reply.headers
    assert reply.json()["choices"] == whole.complete(random_tokens(100, 0))["choices"]
    assert cluster.total("kv_bytes_sent") == 0
    assert f"never be paired: they differ in {field} (" in cluster.router.log


def test_the_jobs_of_a_router_that_is_gone_are_dropped(new_cluster):
    cluster = new_cluster.with_workers("prefill", "decode")
    prefill, decode = cluster.workers
    doomed, survivor = cluster.router, cluster.add_router()
    with cluster.open_socket([5, 6], max_tokens=8000):
        wait_for(lambda: cluster.figures(decode)["running"], "one job to run")
        prefill.signal(signal.SIGSTOP)
        with cluster.open_socket([7, 8]):
            wait_for(lambda: cluster.figures(decode)["waiting"], "another to hold a ticket")
            doomed.kill()
    prefill.signal(signal.SIGCONT)
    cluster.use(survivor)
    cluster.wait_for_worker(prefill)
    cluster.wait_for_worker(decode)
    assert cluster.total("tokens_generated") < 8000
    assert "a router is gone; dropping its 2 jobs" in decode.log
