"""Tenants share no cached prefix, and take turns at the workers."""

import select
from contextlib import ExitStack

import pytest

from tests.cluster.test_admission import enqueue, occupied
from tests.support.cluster import read_reply, request
from tests.support.engines import random_tokens
from tests.support.processes import wait_for

KEYS = 'sk-a1 name="Team A"\nsk-a2 name="Team A"\nsk-b\nsk-urgent priority=-1\n'


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text(KEYS)
    return tmp_path / "keys"


@pytest.fixture
def clients():
    with ExitStack() as stack:
        yield stack


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_only_a_tenants_own_requests_find_its_prefix_unless_the_operator_shares(new_cluster, keys):
    def cached(key, prompt, headers=None, **fields):
        reply = new_cluster.post(random_tokens(100, prompt), bearer(key) | (headers or {}), max_tokens=1, **fields)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    new_cluster.add_router(api_key_file=keys)
    new_cluster.with_workers("prefill", "decode")
    assert [cached(key, 0) for key in ("sk-a1", "sk-b", "sk-a2", "sk-b")] == [False, False, True, True]
    sharing = new_cluster.add_router(api_key_file=keys, share_prefix_cache=True)
    sharing.wait_for_log("ready to serve")
    new_cluster.use(sharing)
    assert [cached(key, 1) for key in ("sk-a1", "sk-b")] == [False, True]
    assert [cached("sk-b", 2, {"x-tenant-id": "x"}) for _ in range(2)] == [False, True]
    for crafted in ('["","","x"]', '["","","","x"]'):
        assert not cached("sk-b", 2, cache_salt=crafted)
    assert not cached("sk-b", 3, cache_salt="a", extra_key="b")
    assert not cached("sk-b", 3, cache_salt='["a","b"]')


def test_tenants_take_turns_and_priority_orders_only_a_tenants_own(new_cluster, clients, keys):
    sent = [("sk-a1", -1_000_000), ("sk-a2", -2_000_000), ("sk-a1", 0), ("sk-b", 9), ("sk-b", 9), ("sk-urgent", 9)]
    with occupied(new_cluster, api_key_file=keys):
        waiting = [enqueue(new_cluster, clients, key=key, priority=rank, max_tokens=50) for key, rank in sent]
    waiting = expected = [waiting[index] for index in (5, 1, 3, 0, 4, 2)]
    while expected:  # whatever has been answered by now is a head of the right order
        answered = select.select(waiting, [], [], 60)[0]
        assert set(answered) == set(expected[: len(answered)])
        waiting = expected = expected[len(answered) :]


def test_a_full_queue_sheds_from_the_tenant_with_the_most_jobs(new_cluster, clients, keys):
    with occupied(new_cluster, api_key_file=keys, max_queue_size=2):
        small = enqueue(new_cluster, clients, key="sk-b")
        large = enqueue(new_cluster, clients, key="sk-a1", n=20, priority=-1_000_000)
        assert new_cluster.post([5, 6], bearer("sk-a2"), priority=-5).status_code == 429
        newcomer = clients.enter_context(new_cluster.open_socket([5, 6], key="sk-b"))
        assert read_reply(large)["error"]["code"] == "queue_full"
    assert read_reply(small)["choices"] == read_reply(newcomer)["choices"]


def test_a_tenant_that_fills_the_workers_gives_way_and_its_answers_do_not_change(new_cluster, keys):
    new_cluster.add_router(api_key_file=keys)
    new_cluster.with_workers("prefill", "decode", max_num_seqs=4)
    many = {"n": 8, "max_tokens": 300}
    expected = new_cluster.post("a", bearer("sk-a1"), **many).json()["choices"]
    (new_cluster.folder / "brake").touch()  # no choice could end within 15 s
    with new_cluster.open_socket("a", key="sk-a1", **many) as hog:
        wait_for(lambda: any(each["running"] == 4 for each in new_cluster.listing()), "the decode worker to fill")
        assert new_cluster.http.post(
            "/v1/completions", json=request("b", max_tokens=2), headers=bearer("sk-b"), timeout=10
        ).is_success
        (new_cluster.folder / "brake").unlink()
        assert read_reply(hog)["choices"] == expected
    assert new_cluster.metric("baton_preemptions_total") >= 1
    assert new_cluster.metric("baton_recoveries_total") == 0
