"""Timelines, steps, cache events, metrics, spans and logs, from real routers and workers."""

import json
import os
import signal
import time
from datetime import datetime

import httpx
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.router.test_phases import unaccounted
from tests.support.cluster import Cluster, request
from tests.support.engines import random_tokens
from tests.support.processes import free_ports, wait_for
from tests.support.servers import Inbox

pytestmark = pytest.mark.slow

SKEWS = {"prefill": 5000.0, "decode": 123.0}


def skew_prefill():
    _skew(SKEWS["prefill"])


def skew_decode():
    _skew(SKEWS["decode"])


def _skew(seconds):
    steady, wall = time.monotonic, time.time
    time.monotonic, time.time = lambda: steady() + seconds, lambda: wall() - seconds


@pytest.fixture(scope="module")
def skewed(tmp_path_factory, tiny_model):
    """Its workers' clocks are as far apart as other hosts' would be."""
    with Cluster(tmp_path_factory.mktemp("skewed"), tiny_model) as cluster:
        cluster.add_router()
        (cluster.health_port,) = free_ports(1)
        cluster.workers = [
            cluster.add_worker("prefill", before=skew_prefill, kv_cache_tokens=1024, health_port=cluster.health_port),
            cluster.add_worker("decode", before=skew_decode),
        ]
        yield cluster.wait_until_healthy()


def timeline(cluster, request_id, url=""):
    def found():
        return cluster.http.get(f"{url}/perf_metrics", params={"request_id": request_id}).json()

    (only,) = wait_for(found, "a timeline")
    assert unaccounted([(span["start"], span["end"]) for span in only["spans"]], only["seconds"]) == 0
    return only


def running(cluster, **params):
    found = cluster.http.get("/perf_metrics", params={"state": "running"} | params).json()
    return {each["request_id"]: each for each in found}


def test_a_timeline_is_in_order_whatever_the_hosts_clocks_say(skewed):
    prefill, decode = skewed.workers
    for worker in skewed.listing():
        assert worker["clock_offset"] == pytest.approx(SKEWS[worker["role"]], abs=1)
    prompt, sent = random_tokens(600, "timeline"), skewed.total("kv_bytes_sent")
    skewed.post(prompt[:161])
    sent, began = skewed.total("kv_bytes_sent"), time.time()
    (skewed.folder / "brake").touch()
    skewed.post(prompt, {"x-request-id": "mine"}, max_tokens=4)
    (skewed.folder / "brake").unlink()
    found, ended = timeline(skewed, "mine"), time.time()

    figures, times = found["perf_metrics"], found["perf_metrics"]["timing_metrics"]
    order = "server_arrival_time first_scheduled_time kv_cache_transfer_start kv_cache_transfer_end last_token_time"
    moments = [began, *(times[name] for name in order.split()), ended]
    assert moments == sorted(moments)
    assert times["arrival_time"] < times["first_token_time"] < times["last_token_time"]
    assert times["server_first_token_time"] == pytest.approx(times["first_token_time"], abs=1)
    assert times["kv_cache_size"] == skewed.total("kv_bytes_sent") - sent
    assert [figures["kv_cache_metrics"][f"num_{name}_blocks"] for name in ("reused", "missed")] == [10, 28]
    assert figures["last_iter"] == skewed.figures(decode)["steps"]
    places = {span["name"]: span["worker"] for span in found["spans"]}
    on_prefill = dict.fromkeys(["wait", "prefill", "transfer"], prefill.id)
    assert places == {"prepare": None, "queue": None, "reply": None, "decode": decode.id} | on_prefill
    assert all(0 <= span["start"] <= span["end"] <= found["seconds"] for span in found["spans"])


def test_any_router_finds_a_request_by_either_id_even_one_that_was_stopped_early(skewed):
    other, text = skewed.add_router(min_workers=2), skewed.complete("the fox")["choices"][0]["text"]
    other.wait_for_log("ready to serve")
    body = request("the fox", max_tokens=5000, stop=[text[5:8]])
    reply = httpx.post(f"{other.url}/v1/completions", json=body)
    found = timeline(skewed, reply.headers["x-request-id"])
    other.kill()
    assert timeline(skewed, reply.json()["id"]) == found
    assert found["completion_tokens"] == reply.json()["usage"]["completion_tokens"] < 24
    assert "prefill" in [span["name"] for span in found["spans"]]
    assert skewed.http.get("/perf_metrics?request_id=unknown").json() == []


def test_any_router_lists_the_requests_that_run_or_queue_at_another(new_cluster):
    cluster = new_cluster.with_workers("decode", max_num_seqs=1)
    first, other = cluster.router, cluster.add_router()
    other.wait_for_log("ready to serve")
    with cluster.under_way("a", max_tokens=4000, request_id="Streams"), cluster.open_socket("b", request_id="queues"):
        cluster.use(other)
        wait_for(lambda: [each["phase"] for each in running(cluster).values()] == ["queue", "decode"], "both requests")
        (streams,) = running(cluster, search="stream").values()
        assert (streams["status"], streams["spans"][-1]["worker"]) == (None, cluster.workers[0].id)
        assert streams["completion_tokens"] >= 3
        assert cluster.http.get("/perf_metrics").json() == []
        first.signal(signal.SIGSTOP)
        assert running(cluster) == {}  # a frozen router does not hold up the answer
        first.kill()


def test_the_wait_for_a_worker_after_a_failure_is_a_span_even_if_none_comes(new_cluster):
    cluster = new_cluster
    cluster.add_router(recovery_timeout=5)
    (decode,) = cluster.with_workers("decode").workers
    with cluster.under_way("a", max_tokens=4000, request_id="failed") as stream:
        decode.kill()
        wait_for(lambda: [each["phase"] for each in running(cluster).values()] == ["recovery"], "the recovery")
        assert "No decode worker is ready for tiny" in cluster.http.get("/cluster").json()["problems"][0]
        assert list(stream.rest)[-1]["error"]["code"] == "no_workers"
    found = timeline(cluster, "failed")
    spans = {span["name"]: span for span in found["spans"]}
    assert (found["status"], found["error"]) == (503, "No worker came to take the request; try again.")
    assert spans["recovery"]["cause"] == f"decode worker {decode.id} was lost"
    assert spans["decode"]["worker"] == spans["lost"]["worker"] == decode.id
    assert spans["recovery"]["end"] == found["seconds"]


def test_a_failure_is_explained_without_the_requests_text(skewed):
    chat = {"messages": [{"role": "user", "content": "a"}], "tool_choice": {"type": "function"}}
    chat["tool_choice"]["function"] = {"name": "secret"}
    refusal = skewed.http.post("/v1/chat/completions", json=chat, headers={"x-request-id": "quotes"})
    assert "secret" in refusal.json()["error"]["message"]
    assert timeline(skewed, "quotes")["error"].startswith("The request's tool_choice is not valid")
    assert "secret" not in skewed.http.get("/perf_metrics").text
    for name, fields in (("long", {"max_tokens": 10**6}), ("misnamed", {"model": "other"})):
        reply = skewed.post("a", {"x-request-id": name}, **fields)
        assert timeline(skewed, name)["error"] == reply.json()["error"]["message"]
    with skewed.under_way("a", max_tokens=4000, request_id="left"):
        pass
    assert "disconnected" in timeline(skewed, "left")["error"]
    with skewed.under_way("a", max_tokens=4000, request_id="aborted") as stream:
        skewed.http.post("/abort_request", json={"rid": "aborted"})
        assert list(stream.rest)
    assert "/abort_request" in timeline(skewed, "aborted")["error"]
    skewed.post("a")
    failed = skewed.http.get("/perf_metrics?state=failed").json()
    assert [each["status"] for each in failed] == [200, 499, 404, 400, 400]
    assert running(skewed) == {}


def test_early_refusals_push_no_timeline_out_and_keep_no_key_that_a_client_chose(skewed):
    skewed.post("a", request_id="served")
    for _ in range(1300):
        assert skewed.post("a", logit_bias={"secret": "x"}).status_code == 400
    assert timeline(skewed, "served")["status"] == 200
    assert "secret" not in skewed.http.get("/perf_metrics").text


def test_steps_and_cache_events_add_up_to_what_happened(skewed):
    prefill, _ = skewed.workers
    before = skewed.total("prompt_tokens_computed"), skewed.figures(prefill)["steps"]
    for n in range(3):  # more than its pool holds
        skewed.post(random_tokens(480, f"events {n}"))
    steps = [
        step for step in skewed.http.get(f"/iteration_stats?worker={prefill.id}").json() if step["iter"] > before[1]
    ]
    assert [step["inflightBatchingStats"]["numCtxTokens"] for step in steps] == [240] * 6
    assert skewed.total("prompt_tokens_computed") - before[0] == 1440
    assert datetime.fromisoformat(steps[-1]["timestamp"]).timestamp() == pytest.approx(time.time(), abs=60)

    cache, events = set(), skewed.http.post(f"/kv_cache_events?worker={prefill.id}&limit=1000").json()
    assert [event["event_id"] for event in events] == list(range(len(events)))
    for data in (event["data"] for event in events):
        cache = (cache | {block["block_hash"] for block in data.get("blocks", ())}) - set(data.get("block_hashes", ()))
    assert 60 <= len(cache) <= 64
    assert skewed.http.get("/iteration_stats?worker=nobody").status_code == 404


def test_a_worker_serves_the_figures_that_routers_give_for_it(skewed):
    skewed.post("the fox")
    steps = skewed.total("steps") - skewed.figures(skewed.workers[1])["steps"]
    line = f'baton_worker_steps_total{{model="tiny",role="prefill",worker="{skewed.workers[0].id}"}} {steps}.0\n'
    for url in (skewed.router.url, f"http://127.0.0.1:{skewed.health_port}"):
        for path in ("/metrics", "/prometheus/metrics"):
            assert line in httpx.get(url + path).text


def test_the_load_counts_what_waits_at_other_routers(new_cluster):
    cluster = new_cluster.with_workers("decode", max_num_seqs=1)
    other = cluster.add_router()
    other.wait_for_log("ready to serve")
    with cluster.under_way("a", max_tokens=4000), cluster.open_socket("b"), cluster.open_socket("c"):
        wait_for(lambda: httpx.get(f"{other.url}/load").json()["server_load"] == 3, "the backlog to be shared")
        gauges = httpx.get(f"{other.url}/metrics/load").text
        assert "\nbaton_requests_waiting 2.0\n" in gauges
        assert "\nbaton_requests_running 1.0\n" in gauges
        assert 0 < cluster.metric("baton_kv_cache_usage_ratio") < 0.2
    wait_for(lambda: httpx.get(f"{other.url}/load").json()["server_load"] == 0, "an idle cluster")


def test_a_router_without_workers_is_ready_but_not_healthy(new_cluster):
    new_cluster.add_router()
    wait_for(lambda: new_cluster.http.get("/ready").is_success, "/ready")
    assert new_cluster.http.get("/health").status_code == 503


def test_processes_that_share_a_port_give_their_sums_by_key_and_label(new_cluster, tmp_path):
    cluster = new_cluster
    (tmp_path / "keys").write_text("one name=alice\ntwo name=bob\n")
    cluster.add_worker("decode")
    parent = cluster.add_router(router_processes=2, api_key_file=tmp_path / "keys", metric_labels="team")
    parent.wait_for_log("ready to serve")
    children = psutil.Process(parent.pid).children()

    def post(key, labels):
        headers = {"authorization": f"Bearer {key}", "x-custom-labels": labels}
        return httpx.post(f"{parent.url}/v1/completions", json=request("a"), headers=headers, timeout=60)

    for child, key in zip(children, ("one", "two"), strict=True):  # while one is frozen, the other answers
        child.suspend()
        assert post(key, json.dumps({"team": 'a"\nb', "other": "x"})).is_success
        child.resume()
    assert post("one", "team=a").json()["error"]["param"] == "x-custom-labels"

    def counts():
        cluster.use(parent)  # a new connection
        by_key = [cluster.metric("baton_key_tokens_total", key=name, kind="completion") for name in ("alice", "bob")]
        return by_key, cluster.metric("baton_time_to_first_token_seconds_count", team='a"\nb')

    wait_for(lambda: counts() == ([24, 24], 2), "the counts")
    assert 'other="x"' not in cluster.http.get("/metrics").text
    children[0].kill()
    parent.wait_for_log("starting it again")
    assert counts() == ([24, 24], 2)
    parent.signal(signal.SIGTERM)
    assert parent.wait() == 0


def test_a_lost_worker_shows_in_the_timeline_the_trace_and_the_log(tmp_path, tiny_model):
    trace, caller = "ab" * 16, "cd" * 8
    with Inbox() as collector, Cluster(tmp_path, tiny_model, log_format="json") as cluster:
        router = cluster.start("router", port=0, split="always", otlp_traces_endpoint=collector.url)
        router.url = router.wait_for_log(r'listening at ([^"]+)')[1]
        cluster.use(router)
        cluster.with_workers("prefill", "decode", "decode")
        cluster.post("a", {"traceparent": f"00-{'ef' * 16}-{caller}-00"})  # its caller does not sample it
        assert cluster.post("a", {"traceparent": "nonsense"}).is_success
        cluster.http.headers.update({"x-request-id": 'odd "id"', "traceparent": f"00-{trace}-{caller}-01"})
        with cluster.under_way("my secret words", max_tokens=200) as stream:
            os.kill(stream.decode.pid, signal.SIGKILL)
            stream.finish()
        found = timeline(cluster, 'odd "id"')
        assert [span["worker"] for span in found["spans"] if span["name"] == "lost"] == [stream.decode.id]
        names = [span["name"] for span in found["spans"]]
        assert names.index("lost") < names.index("recovery") < names.index("reply")
        router.signal(signal.SIGTERM)
        assert router.wait() == 0

    assert {letter.path for letter in collector.letters} == {"/v1/traces"}
    batches = [ExportTraceServiceRequest.FromString(letter.body) for letter in collector.letters]
    spans = [span for b in batches for r in b.resource_spans for s in r.scope_spans for span in s.spans]
    assert len({span.trace_id for span in spans}) == 2
    (root,) = [span for span in spans if span.parent_span_id.hex() == caller]
    assert root.trace_id.hex() == trace
    parts = [span for span in spans if span.parent_span_id == root.span_id]
    assert [span.name for span in parts] == [span["name"] for span in found["spans"]]
    assert root.start_time_unix_nano / 1e9 == pytest.approx(found["arrival"], abs=0.001)

    lines = [json.loads(line) for process in cluster.processes for line in process.log.splitlines()]
    recovery, end = [line for line in lines if line.get("request_id") == 'odd "id"']
    assert "goes on from token" in recovery["message"]
    assert (end["status"], end["completion_tokens"], end["process"]) == (200, 200, "router")
    assert not any("secret" in process.log for process in cluster.processes)
