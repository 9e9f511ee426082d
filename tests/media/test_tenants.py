"""Tenants take turns at a media pool, as they do at the workers of a language model."""

import select
from contextlib import ExitStack

import pytest

from tests.media.requests import while_there
from tests.support.cluster import Cluster, read_reply
from tests.support.processes import wait_for


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, image_model):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "keys").write_text("sk-a\nsk-b\n")
    with Cluster(folder, image_model) as cluster:
        cluster.add_router(api_key_file=folder / "keys", max_queue_size=5)
        yield cluster.with_workers("image")


@pytest.fixture
def send(cluster):
    """Opens a request for an image with an API key, and returns its socket."""
    with ExitStack() as sockets:
        fields = {"prompt": "a red fox", "steps": 4}
        yield lambda key: sockets.enter_context(cluster.open_route("/v1/images/generations", fields, key))


def occupy_and_enqueue(cluster, send, keys):
    """Returns the sockets of a task that holds the worker, and of one queued task for each key."""
    cluster.wait_until_idle()
    sockets = [send("sk-a")]
    wait_for(lambda: cluster.figures(cluster.workers[0])["running"], "the first task to start")
    for key in keys:
        sockets.append(send(key))
        wait_for(lambda: cluster.metric("baton_queued_jobs") == len(sockets) - 1, "the task to queue")
    return sockets


def test_tenants_take_turns_for_media_tasks(cluster, send):
    with while_there(cluster.folder / "hold"):
        a0, a1, a2, a3, b1, b2 = occupy_and_enqueue(cluster, send, ["sk-a", "sk-a", "sk-a", "sk-b", "sk-b"])
    expected = [a0, b1, a1, b2, a2, a3]
    while expected:  # whatever has been answered by now is a head of the right order
        answered = select.select(expected, [], [], 60)[0]
        assert answered
        assert set(answered) == set(expected[: len(answered)])
        assert all(read_reply(each)["data"] for each in answered)
        expected = expected[len(answered) :]


def test_a_full_pool_queue_sheds_from_the_tenant_with_the_most_tasks(cluster, send):
    with while_there(cluster.folder / "hold"):
        *kept, last = occupy_and_enqueue(cluster, send, ["sk-a"] * 5)
        assert read_reply(send("sk-a"))["error"]["code"] == "queue_full"
        kept.append(send("sk-b"))
        assert read_reply(last)["error"]["code"] == "queue_full"
    assert all(read_reply(each)["data"] for each in kept)
