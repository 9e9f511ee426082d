"""A worker changes its role, and no client notices."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import random_tokens
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow


def flip(cluster, worker, role, **options):
    return cluster.http.post("/flip", params={"worker": worker.id, "role": role, **options})


def test_a_stream_moves_off_a_worker_that_turns_to_prefill(new_cluster, whole):
    cluster, prompt = new_cluster.with_workers("decode", "decode"), random_tokens(200, "flip")
    with cluster.under_way(prompt, max_tokens=2000) as stream:
        assert flip(cluster, stream.decode, "prefill").status_code == 200
        figures = cluster.figures(stream.decode)
        assert (figures["role"], figures["pool"], figures["pid"]) == ("prefill", "decode", stream.decode.pid)
        assert figures["tokens_generated"] < 2000
        assert stream.finish() == whole.answer(prompt, max_tokens=2000)
    assert (cluster.metric("baton_moves_total"), cluster.metric("baton_recoveries_total")) == (1, 0)
    assert sum(worker["jobs"] for worker in cluster.listing()) == 1  # or the planner would see a move as new load
    assert stream.decode.log.count("loading weights: 100%") == 1

    cluster.use(cluster.add_router(min_workers=2))  # the registry still has its old role
    reply = cluster.wait_until_healthy().post(random_tokens(100, "after"))
    assert reply.headers["x-baton-prefill-worker"] == stream.decode.id


def test_flips_back_and_forth_under_load_change_no_answer(new_cluster, whole):
    cluster = new_cluster.with_workers("prefill", "prefill", "decode")
    prompts = [random_tokens(30 + 40 * n, n) for n in range(12)]
    expected = [whole.answer(prompt, max_tokens=100) for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        answers, flips = [], 0
        while flips < 20 or not all(answer.done() for answer in answers):
            if flips < 20 and flips % 4 == 0:
                answers.extend(pool.submit(cluster.streamed_answer, prompt, max_tokens=100) for prompt in prompts)
            for role in ("decode", "prefill"):
                before = cluster.figures(cluster.workers[0])["jobs"]
                assert flip(cluster, cluster.workers[0], role).status_code == 200
                flips += 1

                def has_worked(before=before):
                    return cluster.figures(cluster.workers[0])["jobs"] > before or all(a.done() for a in answers)

                wait_for(has_worked, "a job in the new role")
    assert [answer.result() for answer in answers] == expected * 5
    assert cluster.metric("baton_worker_flips_total") == flips
    assert cluster.metric("baton_recoveries_total") == 0


def test_two_flips_at_once_leave_a_decoder(new_cluster):
    cluster = new_cluster.with_workers("decode", "decode")
    for worker in cluster.workers:  # so that neither can report in time
        worker.signal(signal.SIGSTOP)
    with ThreadPoolExecutor(2) as pool:
        flips = [pool.submit(flip, cluster, worker, "prefill") for worker in cluster.workers]
        wait_for(lambda: any(each.done() for each in flips), "a refusal")
        for worker in cluster.workers:
            worker.signal(signal.SIGCONT)
    assert sorted(each.result().status_code for each in flips) == [200, 409]


def test_a_flip_that_cannot_be_done_says_why_and_changes_nothing(new_cluster, whole):
    cluster = new_cluster.with_workers("decode")
    (first,) = cluster.workers
    assert "last decode worker" in flip(cluster, first, "prefill").json()["error"]["message"]
    assert flip(cluster, first, "decode").status_code == 200
    assert flip(cluster, first, "encode").json()["error"]["param"] == "role"
    assert cluster.http.post("/flip?worker=nobody&role=decode").status_code == 404

    cluster.add_worker("decode", max_model_len=64)  # too small for the stream
    with cluster.under_way("a", max_tokens=2000) as stream, ThreadPoolExecutor(1) as pool:
        refusal = flip(cluster, first, "prefill", timeout=0.3)
        assert (refusal.status_code, "no other worker had room" in refusal.text) == (409, True)
        assert (cluster.figures(first)["role"], cluster.figures(first)["state"]) == ("decode", "ready")

        waiting = pool.submit(flip, cluster, first, "prefill")
        wait_for(lambda: cluster.figures(first)["state"] == "flipping", "the flip to begin")
        first.signal(signal.SIGTERM)
        assert "it is draining" in waiting.result().text
        assert stream.finish() == whole.answer("a", max_tokens=2000)
    assert first.wait() == 0
