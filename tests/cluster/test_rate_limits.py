"""A key's limits of requests, tokens and models, which hold over all routers."""

from contextlib import ExitStack

import httpx
import pytest

from tests.cluster.test_tenants import bearer
from tests.support.cluster import MODEL, Cluster, request
from tests.support.engines import random_tokens
from tests.support.processes import wait_for

KEYS = """
sk-one limit=1
sk-two limit=2
sk-lost limit=1
sk-tokens tokens_per_minute=500
sk-tiny models="tiny, gone"
sk-alias models=other-name
sk-else models=gone
sk-heavy weight=2.5
sk-light
sk-open name=team
sk-capped name=team limit=1 tokens_per_minute=50
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    (keys := (folder := tmp_path_factory.mktemp("limits")) / "keys").write_text(KEYS)
    with Cluster(folder, tiny_model) as running:
        running.routers = [running.add_router(api_key_file=keys) for _ in range(2)]
        running.with_workers("decode", max_num_seqs=2, model_aliases="other-name")
        running.routers[1].wait_for_log("ready to serve")
        yield running


def post(router, key, prompt="the fox", **fields):
    body = request(prompt, **{"max_tokens": 2} | fields)
    return httpx.post(f"{router.url}/v1/completions", json=body, headers=bearer(key), timeout=60, verify=False)


def holding(stack, router, key):
    body = request("the fox", max_tokens=8000, stream=True)
    url = f"{router.url}/v1/completions"
    return stack.enter_context(httpx.stream("POST", url, json=body, headers=bearer(key), verify=False))


def test_a_key_without_limits_counts_against_those_of_its_tenants_other_key(cluster):
    router = cluster.routers[0]
    with ExitStack() as stack:
        holding(stack, router, "sk-open")
        assert post(router, "sk-capped").json()["error"]["code"] == "too_many_requests"
    assert post(router, "sk-open", max_tokens=60).is_success
    assert post(router, "sk-capped").json()["error"]["code"] == "rate_limit_exceeded"


def test_requests_at_once_are_counted_over_all_routers(cluster):
    first, second = cluster.routers
    (brake := cluster.folder / "brake").touch()
    with ExitStack() as stack:
        assert holding(stack, first, "sk-two").headers["x-ratelimit-remaining-requests"] == "1"
        holding(stack, second, "sk-two").raise_for_status()
        for router in cluster.routers:
            refused = wait_for(lambda at=router: (reply := post(at, "sk-two", "")).status_code == 429 and reply, "429")
            assert refused.json()["error"]["code"] == "too_many_requests"
            assert [refused.headers[f"x-ratelimit-{name}-requests"] for name in ("limit", "remaining")] == ["2", "0"]
    brake.unlink()


def test_a_client_at_its_limit_may_go_from_router_to_router(cluster):
    assert {post(router, "sk-one").status_code for router in cluster.routers * 20} == {200}


def test_tokens_a_minute_are_counted_over_all_routers_and_by_a_new_one(cluster):
    first, second = cluster.routers

    def remaining(router):
        reply = httpx.post(f"{router.url}/tokenize", json={"prompt": "a"}, headers=bearer("sk-tokens"), verify=False)
        return int(reply.headers["x-ratelimit-remaining-tokens"])

    too_large = post(first, "sk-tokens", random_tokens(501, 0))
    assert (too_large.status_code, too_large.headers["x-should-retry"]) == (429, "false")
    assert post(first, "sk-tokens", random_tokens(100, 0), max_tokens=50, n=2).is_success
    assert post(second, "sk-tokens", random_tokens(100, 0), max_tokens=100).is_success
    late = cluster.add_router(api_key_file=cluster.folder / "keys")
    for router in (first, second, late):
        wait_for(lambda at=router: at.alive and "ready to" in at.log and remaining(at) == 100, "the count")
        refused = post(router, "sk-tokens", random_tokens(101, 0))
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
        assert 1 < int(refused.headers["retry-after"]) <= int(refused.headers["x-ratelimit-reset-tokens"][:-1]) <= 60
    assert post(late, "sk-tokens", random_tokens(100, 0)).is_success
    assert "x-ratelimit-limit-tokens" not in post(first, "sk-light").headers


def test_a_dead_router_s_requests_stop_counting(cluster):
    doomed = cluster.add_router(api_key_file=cluster.folder / "keys")
    doomed.wait_for_log("ready to serve")
    (brake := cluster.folder / "brake").touch()
    with ExitStack() as stack:
        holding(stack, doomed, "sk-lost").raise_for_status()
        wait_for(lambda: post(cluster.router, "sk-lost", "").status_code == 429, "the other router to know")
        doomed.kill()
    brake.unlink()
    wait_for(lambda: post(cluster.router, "sk-lost").is_success, "the limit to be free")


def test_a_key_sees_and_uses_only_its_models(cluster):
    def listed(key):
        return [card["id"] for card in cluster.http.get("/v1/models", headers=bearer(key)).json()["data"]]

    assert listed("sk-tiny") == listed("sk-alias") == [MODEL, "other-name"]
    assert listed("sk-else") == []
    assert post(cluster.router, "sk-alias").is_success
    for name in (MODEL, "no-such-model"):
        refused = post(cluster.router, "sk-else", model=name)
        assert (refused.status_code, refused.json()["error"]["code"]) == (403, "model_not_allowed")
        assert cluster.http.get(f"/v1/models/{name}", headers=bearer("sk-else")).json() == refused.json()
    for name in ("gone", None):
        missing = post(cluster.router, "sk-else", model=name)
        assert (missing.status_code, MODEL in missing.text) == (404, False)


def test_busy_workers_are_shared_by_tokens_and_weight(cluster):
    """One tenant's requests are half as long, and it has 2.5 times the weight, so it gets five for the other's one."""
    (jam := cluster.folder / f"jam-{cluster.workers[0].pid}").touch()
    with ExitStack() as stack:
        for _ in range(30):
            for key, tokens in (("sk-heavy", 19), ("sk-light", 39)):
                stack.enter_context(cluster.open_socket([5], key, max_tokens=tokens, request_id=key))
        wait_for(lambda: cluster.metric("baton_queued_jobs") >= 58, "the queue to fill")
        jam.unlink()
        wait_for(lambda: not cluster.metric("baton_queued_jobs"), "the queue to empty")
        cluster.wait_until_idle()
    timelines = cluster.as_admin("/perf_metrics?limit=200").json()
    ended = sorted((each["arrival"] + each["seconds"], each["response_id"]) for each in timelines)
    order = [key for _, key in ended if key.startswith("sk-")]
    assert 3 <= order[2:32].count("sk-light") <= 7
