"""A batch outlives its router and a restart of everything, and the largest file takes little memory."""

import signal

import psutil
import pytest

from tests.batches.client import finish, line, numbered, submit, tokens_of, wait_for_lines
from tests.support.cluster import MODEL, request

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_each_line_is_answered_once_across_a_frozen_router_and_a_restart_of_everything(new_cluster, request, store):
    cluster, options = new_cluster, {"store": request.getfixturevalue("redis").url} if store == "redis" else {}
    first, second = cluster.add_router(**options), cluster.add_router(**options)
    cluster.with_workers("prefill", "decode", max_num_seqs=4)
    expected = tokens_of(finish(cluster.client, submit(cluster.client, lines := numbered(300, max_tokens=3)))[1])
    (brake := cluster.folder / "brake").touch()
    wait_for_lines(cluster.client, batch := submit(cluster.client, lines))
    psutil.Process(first.pid).send_signal(signal.SIGSTOP)
    cluster.use(second)
    saved = int(second.wait_for_log(r"taking over batch_\w+ after (\d+) lines")[1])
    psutil.Process(first.pid).send_signal(signal.SIGCONT)
    first.wait_for_log("no longer this router's")
    wait_for_lines(cluster.client, batch, saved + 1)
    for process in cluster.processes:
        process.kill()
    brake.unlink()
    cluster.use(cluster.add_router(**options))
    cluster.with_workers("decode", served_model_name="back-first")
    assert int(cluster.router.wait_for_log(r"taking over batch_\w+ after (\d+) lines")[1]) < 300
    cluster.add_worker("decode")
    ended, output, _ = finish(cluster.client, batch)
    assert (ended.status, tokens_of(output)) == ("completed", expected)


def test_the_largest_file_streams_through_bounded_memory(new_cluster, tmp_path):
    """All but a few lines name a model that is not served, so that the test need not wait for 50,000 answers."""
    cluster, padding = new_cluster.with_workers("decode"), {"user": "x" * 3900}
    with (path := tmp_path / "large.jsonl").open("w") as file:
        for number in range(50_000):
            body = request("the fox", max_tokens=1, **padding) | ({"model": "other"} if number % 1000 else {})
            print(line(number, body), file=file)
    assert path.stat().st_size > 200_000_000

    def peak():
        with open(f"/proc/{cluster.router.pid}/status") as status:  # noqa: PTH123
            return next(int(each.split()[1]) << 10 for each in status if each.startswith("VmHWM"))

    finish(cluster.client, submit(cluster.client, numbered(1)))
    before, client = peak(), cluster.client
    uploaded = client.files.create(file=path, purpose="batch")
    batch = client.batches.create(input_file_id=uploaded.id, endpoint="/v1/completions", completion_window="24h")
    assert [len(each) for each in finish(client, batch, 180)[1:]] == [50, 49_950]
    with client.files.with_streaming_response.content(uploaded.id) as reply:
        assert sum(map(len, reply.iter_bytes())) == path.stat().st_size
    assert peak() - before < 64 << 20


def test_lines_without_a_model_wait_for_their_own_and_hold_up_no_batch_for_another(new_cluster):
    cluster = new_cluster.with_workers("decode", max_num_seqs=2)
    (brake := cluster.folder / "brake").touch()
    wait_for_lines(cluster.client, batch := submit(cluster.client, numbered(100, max_tokens=2, model=None)))
    cluster.workers[0].kill()
    brake.unlink()
    cluster.add_worker("decode", served_model_name="other")
    assert finish(cluster.client, submit(cluster.client, numbered(1, model="other")))[0].request_counts.completed == 1
    cluster.add_worker("decode")
    assert [each["response"]["body"]["model"] for each in finish(cluster.client, batch)[1]] == [MODEL] * 100
    (error,) = finish(cluster.client, submit(cluster.client, numbered(1, model=None)))[0].errors.data
    assert error.param == "model"


def test_a_line_that_the_routers_memory_cannot_hold_fails_and_those_that_fit_alone_do_not(new_cluster):
    new_cluster.add_router(tenant_memory_mib=1)
    large = {"logprobs": 20, "max_tokens": 100}
    lines = [line("huge", request("fox", n=32, **large)), *numbered(12, n=2, **large)]
    _, output, errors = finish(new_cluster.client, submit(new_cluster.with_workers("decode").client, lines))
    assert (len(output), [each["custom_id"] for each in errors]) == (12, ["huge"])
