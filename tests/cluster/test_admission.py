"""The router's queue, in front of a worker that takes one job at a time."""

import select
from contextlib import ExitStack, contextmanager

import pytest

from baton.protocol.messages import Cancel, Decode
from tests.support.cluster import read_reply
from tests.support.control import Control, listed
from tests.support.engines import job
from tests.support.processes import wait_for


@pytest.fixture
def clients():
    with ExitStack() as stack:
        yield stack


@contextmanager
def occupied(cluster, **router_options):
    """Another router holds the worker's only slot until the block ends."""
    worker = cluster.add_worker("decode", max_num_seqs=1)
    rival = Control(listed(cluster, worker))
    assert rival.offer(Decode(job([5, 6]), local_tokens=0)).ticket
    cluster.add_router(**router_options)
    cluster.wait_until_healthy()
    yield
    rival.send(Cancel("job"))
    rival.wait_until_idle()


def enqueue(cluster, clients, **fields):
    before = cluster.metric("baton_queued_jobs")
    client = clients.enter_context(cluster.open_socket([5, 6], **fields))
    wait_for(lambda: cluster.metric("baton_queued_jobs") > before, "the job to queue")
    return client


@pytest.mark.parametrize("sign", [1, -1], ids=["as vLLM", "as SGLang"])
def test_lower_priority_goes_first_and_equals_keep_their_order(new_cluster, clients, sign):
    with occupied(new_cluster, higher_priority_first=sign < 0 or None):
        waiting = [enqueue(new_cluster, clients, priority=sign * each, max_tokens=50) for each in (5, 0, -3, 0)]
        expected = [waiting[index] for index in (2, 1, 3, 0)]
        assert new_cluster.listing()[0]["kv_blocks_held"] == 1  # the rival's: a queued job holds nothing
    while expected:  # whatever has been answered by now is a head of the right order
        answered = select.select(waiting, [], [], 60)[0]
        assert set(answered) == set(expected[: len(answered)])
        waiting = expected = expected[len(answered) :]


def test_a_full_queue_refuses_at_once_unless_the_newcomer_goes_first(new_cluster, clients):
    with occupied(new_cluster, max_queue_size=2):
        first, second = (enqueue(new_cluster, clients) for _ in range(2))
        refused = new_cluster.post([5, 6], stream=True)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert (refused.json()["error"]["code"], refused.json()["error"]["type"]) == ("queue_full", "rate_limit_error")
        urgent = clients.enter_context(new_cluster.open_socket([5, 6], priority=-1))
        assert read_reply(second)["error"]["code"] == "queue_full"
    assert read_reply(urgent)["choices"] == read_reply(first)["choices"]


def test_a_job_that_waits_too_long_is_refused(new_cluster):
    with occupied(new_cluster, queue_timeout=0.2):
        refused = new_cluster.post([5, 6], stream=True)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_timeout")
    assert refused.headers["retry-after"]
    assert new_cluster.post([5, 6]).status_code == 200


def test_a_request_does_not_queue_behind_itself_until_it_is_refused(new_cluster):
    new_cluster.add_router(max_queue_size=1, queue_timeout=0.2)
    new_cluster.with_workers("decode", max_num_seqs=1)
    (new_cluster.folder / "brake").touch()
    assert len(new_cluster.complete([[5, n] for n in range(12)], max_tokens=2)["choices"]) == 12


def test_a_key_is_limited_to_its_own_share(new_cluster, clients, tmp_path):
    def post(key):
        return new_cluster.post([5, 6], headers={"authorization": f"Bearer {key}"})

    (keys := tmp_path / "keys").write_text("small\nlarge limit=2\n")
    with occupied(new_cluster, api_key_file=keys, max_requests_per_key=1):
        leaver, *others = (enqueue(new_cluster, clients, key=key) for key in ("small", "large", "large"))
        assert [post(key).json()["error"]["code"] for key in ("small", "large")] == ["too_many_requests"] * 2
        leaver.close()
        wait_for(lambda: new_cluster.metric("baton_queued_jobs") == 2, "a client to leave")
        others.append(enqueue(new_cluster, clients, key="small"))
    assert all("choices" in read_reply(client) for client in others)
    assert post("small").status_code == 200
