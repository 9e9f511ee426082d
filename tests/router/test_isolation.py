"""Requests that would cost a router or a worker too much harm only themselves."""

import asyncio
import json
import signal
import socket
import time
from contextlib import suppress

import httpx
import openai
import psutil
import pytest
from msgspec import structs

from baton.benchmarks.figures.costly_requests import HELLO, chained_references, chained_rules, strict_tools
from baton.protocol.messages import Decode, Failed
from baton.router.http.tenant_memory import TenantMemory
from tests.support.cluster import MODEL, Cluster, read_reply, request
from tests.support.control import Control, listed
from tests.support.engines import job
from tests.support.faults import FATAL_PROMPT
from tests.support.processes import is_alive, wait_for

ENDLESS_TEMPLATE = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
LETTERS = {"structured_outputs": {"regex": "[a-z]{200}"}, "max_tokens": 40}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "keys").write_text("sk-one limit=1\nsk-other\n")
    with Cluster(folder, tiny_model) as cluster:
        limits = {"client_timeout": 3, "tenant_memory_mib": 4}
        cluster.add_router(api_key_file=folder / "keys", trust_request_chat_template=True, **limits)
        cluster.http.headers["authorization"] = "Bearer sk-other"
        yield cluster.with_workers("decode")


def sandboxes(process):
    found = []
    for server in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            found += [each for each in server.children() if is_alive(each.pid)]
    return found


def chat(cluster, **fields):
    return cluster.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 2} | fields)


def connect(cluster):
    return socket.create_connection((cluster.http.base_url.host, cluster.http.base_url.port), timeout=60)


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"grammar": chained_rules(60_000)}},
        {"structured_outputs": {"json": chained_references(15_000)}},
        {"stop_regex": ["(?:[a-z]|1q){100000}"] * 16},
        {"chat_template": "{{ 'a' * 2_000_000_000 }}"},
    ],
    ids=["rules", "references", "patterns", "template"],
)
def test_work_that_crashes_or_swells_is_refused_and_the_router_lives(guarded, fields):
    reply = chat(guarded, **fields)
    assert reply.status_code == 400, reply.text
    assert reply.json()["error"]["param"].startswith(("structured_outputs", "stop_regex", "messages"))
    assert chat(guarded, response_format={"type": "json_object"}).is_success


def test_a_refusal_of_many_tools_is_no_backtrace(guarded):
    reply = chat(guarded, tools=strict_tools(512, 40), truncate_prompt_tokens=8)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"] == "tools cannot be enforced: it is too large or too complex for llguidance"


def test_a_grammar_that_crashes_a_workers_sandbox_fails_only_its_job(guarded):
    grammar = json.dumps({"grammars": [{"lark_grammar": chained_rules(60_000)}]})
    with guarded.under_way("a", max_tokens=60) as bystander:
        router = Control(listed(guarded, guarded.workers[0]))
        router.offer(Decode(structs.replace(job([5, 6]), grammar=grammar), None))
        failure = wait_for(lambda: router.events("job")[1:], "the job to fail")[0]
        assert isinstance(failure, Failed)
        assert "nested too deeply" in failure.reason
        assert bystander.finish() == guarded.answer("a", max_tokens=60)


def test_work_stops_when_its_client_leaves_and_holds_up_no_other_tenant(guarded):
    def is_busy(sandbox):
        with suppress(psutil.Error):
            return sum(sandbox.cpu_times()[:2]) > 0.5

    def post_as_one():
        return guarded.post("a", {"authorization": "Bearer sk-one"})

    with guarded.open_route("/v1/chat/completions", {"messages": HELLO, "chat_template": ENDLESS_TEMPLATE}, "sk-one"):
        (busy,) = wait_for(lambda: list(filter(is_busy, sandboxes(guarded.router))), "the template to run")
        assert post_as_one().status_code == 429
        assert chat(guarded, structured_outputs={"regex": "[a-f]+"}).is_success
    wait_for(lambda: not is_alive(busy.pid), "the sandbox to be killed", seconds=10)
    wait_for(lambda: post_as_one().is_success, "the tenant's place to be free")


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_stream_outlives_its_grammars_sandbox(guarded, harm):
    expected = guarded.answer("a", **LETTERS)
    with guarded.under_way("a", **LETTERS) as stream:
        harmed = sandboxes(guarded.workers[0])
        for sandbox in harmed:
            sandbox.send_signal(harm)
        assert stream.finish() == expected
    assert harmed
    for sandbox in harmed:
        with suppress(psutil.Error):
            sandbox.resume()


def test_a_fork_server_that_dies_is_replaced(guarded):
    assert chat(guarded, structured_outputs={"regex": "[a-g]+"}).is_success
    for process in (guarded.router, guarded.workers[0]):
        for helper in psutil.Process(process.pid).children(recursive=True):
            helper.kill()
    assert chat(guarded, structured_outputs={"regex": "[a-h]+"}).is_success


def test_sandboxes_end_with_their_process(new_cluster):
    new_cluster.with_workers("decode").complete("a", **LETTERS)
    helpers = [each for owner in new_cluster.processes for each in psutil.Process(owner.pid).children(recursive=True)]
    assert len(helpers) == 4
    for process in new_cluster.processes:
        process.kill()
    wait_for(lambda: not any(is_alive(each.pid) for each in helpers), "the helpers to end")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [5] * 2000, "prompt_logprobs": 20, "n": 128}, "prompt_logprobs"),
        ({"prompt": [5] * 2000, "echo": True, "logprobs": 20, "n": 128}, "logprobs"),
        ({"max_tokens": 8000, "logprobs": 20, "n": 128}, "max_tokens"),
        ({"prompt": ["a"] * 8, "n": 128, "custom_params": {"a": "a" * 100_000}}, "n"),
    ],
)
def test_what_choices_multiply_has_a_limit(guarded, fields, param):
    error = guarded.post(**{"prompt": "a"} | fields).json()["error"]
    assert (error["code"], error["param"]) == ("request_too_large", param)


def test_repeats_in_allowed_tokens_cost_the_worker_nothing(guarded):
    choices = guarded.complete("a", allowed_token_ids=[7, 9] * 245_000, n=60, max_tokens=2)["choices"]
    assert {token for choice in choices for token in choice["token_ids"]} <= {7, 9}


def test_a_long_text_is_tokenized_in_a_sandbox_up_to_a_limit(guarded):
    def tokenize(text):
        return guarded.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()

    assert tokenize("7" * 300_000)["tokens"] == tokenize("7")["tokens"] * 300_000
    for digits in (3_200_000, 30_000_000):
        assert "over 3,000,000 tokens" in tokenize("7" * digits)["error"]["message"]


def test_a_huge_head_is_refused(guarded):
    start = b"GET /live HTTP/1.1\r\nx-filler: "
    with connect(guarded) as client:
        client.sendall(start + b"a" * 66_000 + b"\r\n\r\n")
        assert read_reply(client)["error"]["code"] == "headers_too_large"
    with connect(guarded) as client, pytest.raises(ConnectionError):
        client.sendall(start + b"a" * 100_000_000)
    assert guarded.http.get("/live", headers={"x-filler": "a" * 60_000}).is_success


def test_a_client_that_stops_sending_is_cut_off(guarded):
    head = b"POST /v1/completions HTTP/1.1\r\nauthorization: Bearer sk-other\r\ncontent-length: 99\r\n"
    with connect(guarded) as in_head, connect(guarded) as in_body:
        in_head.sendall(head)
        in_body.sendall(head + b"\r\n{")
        for client in (in_head, in_body):
            assert read_reply(client)["error"]["code"] == "request_timeout"
            assert client.recv(1) == b""


def test_large_bodies_wait_for_their_own_tenants_memory_only(guarded):
    large = {"user": "a" * 2_000_000}
    body = json.dumps(request("a", **large)).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nauthorization: Bearer sk-other\r\ncontent-length: {len(body)}\r\n\r\n"
    with connect(guarded) as holder:
        holder.sendall(head.encode() + body[:-1])
        time.sleep(0.3)
        with pytest.raises(httpx.TimeoutException):
            guarded.http.post("/v1/completions", content=body, timeout=0.5)
        assert guarded.post("a").is_success
        assert guarded.post("a", {"authorization": "Bearer sk-one"}, **large).is_success
        with suppress(OSError):
            holder.sendall(body[-1:])
    assert guarded.post("a", **large).is_success


def test_a_stream_that_is_not_read_is_ended(guarded):
    before, fields = guarded.total("tokens_generated"), {"stream": True, "logprobs": 20, "n": 16, "max_tokens": 8000}
    with guarded.open_socket("a", key="sk-other", **fields):
        wait_for(lambda: guarded.listing()[0]["tokens_generated"] > before, "the stream to begin")
        assert guarded.total("tokens_generated") - before < 30_000


def test_the_openai_client_does_not_repeat_a_request_that_kills_workers(new_cluster):
    new_cluster.add_router(max_failures=1)
    new_cluster.with_workers("decode", "decode")
    with pytest.raises(openai.InternalServerError, match="times in a row"):
        new_cluster.client.with_options(max_retries=2).completions.create(model=MODEL, prompt=FATAL_PROMPT)
    assert new_cluster.metric("baton_requests_total") == 1


def test_large_requests_that_fit_together_run_together():
    memory, running, most = TenantMemory(100 << 20, timeout=60), set(), 0

    async def serve(number):
        nonlocal most
        with memory.account("tenant") as account:
            await account.reserve(30 << 20)
            for _ in range(5):
                await account.reserve(1 << 20)
                await asyncio.sleep(0)
            running.add(number)
            await asyncio.sleep(0.01)
            most = max(most, len(running))
            running.remove(number)

    async def serve_all():
        await asyncio.gather(*map(serve, range(20)))

    asyncio.run(serve_all())
    assert (most, memory.tenants) == (3, {})
