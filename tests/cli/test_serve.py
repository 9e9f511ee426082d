"""The `baton` command from the outside."""

import json
import os
import re
import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from baton.cli.client import printable
from tests.models.oracle import save_adapter
from tests.support.cluster import MODEL, essence, events, request
from tests.support.processes import is_alive, wait_for
from tests.support.serving import BATON, serving
from tests.support.tiny_models import save_model


def workers(server):
    listing = httpx.get(f"{server.url}/cluster").json()["workers"]
    return {worker["role"]: worker for worker in listing if worker["state"] == "ready"}


@pytest.mark.slow
def test_serve_answers_the_pasted_request_and_replaces_what_dies(tmp_path, tiny_model, whole):
    (tmp_path / "router.py").write_text("raise SystemExit('imported from the working directory')")
    with serving(tmp_path, tiny_model, "--served-model-name", MODEL, "--split", "always") as server:
        pasted = re.search(r"curl .*'\n", server.log.read_text(), re.DOTALL)[0]
        assert json.loads(subprocess.check_output(pasted, shell=True))["object"] == "chat.completion"
        assert "loading weights" in server.log.read_text()
        before = workers(server)
        assert before["decode"]["kv_bytes_received"] > 0

        body = request("a", max_tokens=4000, stream=True, stream_options={"include_usage": True})
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as reply:
            chunks = events(reply)
            taken = [next(chunks) for _ in range(10)]
            os.kill(before["decode"]["pid"], signal.SIGKILL)
            assert essence([*taken, *chunks]) == whole.answer("a", max_tokens=4000)
        assert workers(server)["decode"]["tokens_generated"] > 0
        assert workers(server)["decode"]["id"] != before["decode"]["id"]

        (router,) = [child for child in psutil.Process(server.process.pid).children() if "router" in child.cmdline()]
        for pid in (router.pid, server.process.pid):
            assert "libtorch" not in "".join(region.path for region in psutil.Process(pid).memory_maps())
        router.kill()
        wait_for(lambda: not is_alive(router.pid), "the router to die")
        wait_for(lambda: httpx.get(f"{server.url}/health", timeout=60).is_success, "a new router on the same port")
        wait_for(lambda: not any(worker["kv_blocks_held"] for worker in workers(server).values()), "free blocks")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_no_process_is_left_behind(tmp_path, tiny_model, how):
    with serving(tmp_path, tiny_model, *(["--prefill", "0"] if how == signal.SIGTERM else [])) as server:
        children = [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]
        assert len(children) == (2 if how == signal.SIGTERM else 3)
        os.killpg(server.process.pid, how)  # as a terminal does
        assert server.process.wait(60) == (-how if how == signal.SIGKILL else 0)
        wait_for(lambda: not any(map(is_alive, children)), "the children to end")
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_a_new_run_serves_what_was_recorded_and_says_so_although_memory_was_released(tmp_path, tiny_model):
    newer, adapter = save_model(tmp_path / "newer", seed=1), save_adapter(tmp_path / "adapter", tiny_model)
    flags, body = ("--served-model-name", MODEL, "--prefill", "0"), request("a") | {"model": "poems"}
    with serving(tmp_path, tiny_model, *flags) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        http.post("/update_weights", json={"model_path": str(newer), "weight_version": "step-7"}).raise_for_status()
        http.post("/load_lora_adapter", json={"lora_name": "poems", "lora_path": str(adapter)}).raise_for_status()
        expected = essence([http.post("/v1/completions", json=body).json()])
        http.post("/release_memory").raise_for_status()
    with serving(tmp_path, tiny_model, *flags) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        assert f"weights  version step-7, from {newer}\n  adapter  poems, from {adapter}\n" in server.log.read_text()
        assert http.get("/health").is_success
        assert essence([http.post("/v1/completions", json=body).json()]) == expected


def refusal(tmp_path, *arguments, **variables):
    variables = os.environ | {"BATON_PORT": "0", "BATON_STATE_DIR": str(tmp_path)} | variables
    result = subprocess.run([BATON, *map(str, arguments)], capture_output=True, text=True, env=variables, timeout=120)
    assert result.returncode != 0
    (line,) = (result.stdout + result.stderr).splitlines()
    return line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "not a name"], "neither a folder nor a model.*check the name"),
        (["serve", "./missing"], "./missing is not a folder"),
        (["serve", "dslim/bert-base-NER"], "BertForTokenClassification, which Baton cannot run"),
        (["serve", "TINY", "--kv-cache-tokens", 10**12], "not enough memory.*lower --kv-cache-tokens"),
        (["serve", "TINY", "--decode", "0"], "--decode is '0'; use a whole number from 1 up"),
        (["serve", "TINY", "--block-size", "20"], "not a multiple of 16"),
        (["serve", "TINY", "--frobnicate"], "unrecognized arguments: --frobnicate"),
        (["serve", "TINY", "--device", "cuda"], "--device cuda needs a GPU, and CUDA finds 0"),
        (["serve", "TINY", "--gpu-memory-utilization", "0.5"], "--gpu-memory-utilization needs a GPU"),
        (
            ["serve", "TINY", "--tensor-parallel-size", "4"],
            "4 does not divide the model's 6 heads.*one of 1, 2$",
        ),
        (["worker", "decode", "TINY", "--chat-template", "{{ messages"], "--chat-template is wrong on line 1"),
        (["worker", "decode", "TINY", "--logits-processors", "a=nowhere:f"], "cannot load the logits processor"),
        (["worker", "decode", "TINY", "--core-share", "3/2"], "not a part of the cores"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(tmp_path, tiny_model, arguments, message):
    assert re.search(message, refusal(tmp_path, *(tiny_model if each == "TINY" else each for each in arguments)))


def test_a_model_that_cannot_be_downloaded_gets_one_line(tmp_path):
    assert "check the name" in refusal(tmp_path, "serve", "nobody/nothing", HF_HUB_OFFLINE="1")


def test_a_port_that_is_taken_or_silent_gets_one_line(tmp_path, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in refusal(tmp_path, "serve", tiny_model, "--port", port)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert "cannot reach" in refusal(tmp_path, "chat", "--url", f"127.0.0.1:{silent.getsockname()[1]}")


def test_chat_keeps_the_conversation(split):
    def answer(*turns):
        messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
        reply = split.client.chat.completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=20)
        return reply.choices[0].message.content

    command = [BATON, "chat", "--url", split.router.url, "--temperature", "0", "--max-tokens", "20"]
    output = subprocess.check_output(command, input=b"one\n\ntwo\n/clear\ntwo\n").decode()
    assert output == printable(f"{answer('one')}\n{answer('one', answer('one'), 'two')}\n{answer('two')}\n")


def test_variables_that_are_meant_for_a_benchmark_do_not_stop_serve(tmp_path):
    assert "is not a folder" in refusal(tmp_path, "serve", "./missing", BATON_TTFT_TARGET="2", BATON_MAX_WORKERS="4")
