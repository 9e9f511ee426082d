"""The HTTP surface, through the `openai` client where it can say the thing."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.cluster import MODEL, essence, events
from tests.support.tiny_models import VOCAB_SIZE, make_tokenizer

HELLO = [{"role": "user", "content": "the quick fox"}]
CHAT = {"model": MODEL, "messages": HELLO, "max_tokens": 40, "seed": 3, "ignore_eos": True}


def test_chat_streamed_and_not(split):
    body = {**CHAT, "logprobs": True, "top_logprobs": 2}
    whole = ChatCompletion.model_validate(split.http.post("/v1/chat/completions", json=body).json())
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with split.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        first, *middle, last = [ChatCompletionChunk.model_validate(chunk) for chunk in events(reply)]
    assert reply.headers["content-type"] == "text/event-stream"
    assert [reply.headers[f"x-baton-{role}-worker"] for role in ("prefill", "decode")] == [w.id for w in split.workers]
    assert first.choices[0].delta.role == "assistant"
    choices = [chunk.choices[0] for chunk in middle]
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [entry for choice in choices for entry in choice.logprobs.content] == whole.choices[0].logprobs.content
    assert [choice.finish_reason for choice in choices] == [None] * 39 + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.prompt_tokens + 40)


def test_chat_gives_the_templates_tokens_with_one_bos(split):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    sent = [{"role": "developer", "content": "be brief"}, {"role": "user", "content": parts}]
    meant = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "a\nb"}]
    reply = split.http.post("/v1/chat/completions", json={**CHAT, "messages": sent, "return_token_ids": True}).json()
    expected = make_tokenizer().apply_chat_template(meant, add_generation_prompt=True)["input_ids"]
    assert reply["choices"][0]["prompt_token_ids"] == expected
    assert expected.count(0) == 1


def test_completions_take_text_ids_and_lists_of_either(split):
    tokenizer = make_tokenizer()
    reply = Completion.model_validate(split.complete(["the fox", tokenizer.encode("the fox"), "a dog"]))
    first, second, third = reply.choices
    assert first.text == second.text == tokenizer.decode(first.token_ids, skip_special_tokens=True) != third.text
    assert split.client.completions.create(model=MODEL, prompt="a", temperature=0).usage.completion_tokens == 16


def test_prompts_without_a_seed_are_sampled_apart(split):
    assert len({choice["text"] for choice in split.complete(["a"] * 3, seed=None)["choices"]}) == 3


def test_an_end_token_finishes_the_answer_and_is_not_shown(split):
    unbounded = split.answer("the fox", max_tokens=3000, temperature=5)
    answer = split.answer("the fox", max_tokens=3000, temperature=5, ignore_eos=False)
    assert answer["token_ids"] == unbounded["token_ids"][: unbounded["token_ids"].index(1) + 1]
    assert answer["finish_reason"] == "stop"
    assert "</s>" not in answer["text"]


def test_a_stop_string_that_spans_tokens_is_never_sent(split):
    text = split.answer("the fox", max_tokens=60)["text"]
    stop = text[20:32]
    stopped = split.streamed_answer("the fox", max_tokens=60, stop=stop)
    assert (stopped["text"], stopped["finish_reason"]) == (text[:20], "stop")
    assert split.streamed_answer("the fox", max_tokens=60, stop=[stop + "never", text[-3:] + "never"])["text"] == text


def test_bodies_as_people_send_them(split):
    fields = {"prompt": "a", "max_tokens": 5.0, "stop": None, "n": None, "tools": [], "user": "x", "frobnicate": 1}
    for _ in range(2):
        reply = split.http.post(
            "/v1/completions", content=b"\xef\xbb\xbf" + json.dumps(fields | {"ignore_eos": True}).encode()
        )
        assert reply.json()["usage"]["completion_tokens"] == 5
    assert split.router.log.count("unknown request field 'frobnicate'") == 1


BAD_COMPLETIONS = [
    ({"model": "other"}, 404, "model"),
    ({"prompt": None}, 400, "prompt"),
    ({"prompt": []}, 400, "prompt"),
    ({"prompt": [1, "a"]}, 400, "prompt"),
    ({"prompt": [True]}, 400, "prompt"),
    ({"prompt": [-1]}, 400, "prompt"),
    ({"prompt": [VOCAB_SIZE]}, 400, "prompt"),
    ({"prompt": [5] * 8192, "stream": True}, 400, "prompt"),
    ({"prompt": "x" * 1_000_000}, 400, "prompt"),
    ({"prompt": ["a"] * 9, "n": 128}, 400, "prompt"),
    ({"max_tokens": 0}, 400, "max_tokens"),
    ({"max_tokens": 10**30}, 400, "max_tokens"),
    ({"temperature": -1}, 400, "temperature"),
    ({"temperature": "hot"}, 400, "temperature"),
    ({"top_p": 1.5}, 400, "top_p"),
    ({"top_k": -2}, 400, "top_k"),
    ({"seed": 2**70}, 400, "seed"),
    ({"n": 0}, 400, "n"),
    ({"logprobs": 21}, 400, "logprobs"),
    ({"stop": [1]}, 400, "stop[0]"),
    ({"stop_token_ids": [VOCAB_SIZE]}, 400, "stop_token_ids"),
    ({"kv_transfer_params": {"a": 1}}, 400, "kv_transfer_params"),
]
BAD_CHATS = [
    ({"messages": []}, 400, "messages"),
    ({"messages": "hi"}, 400, "messages"),
    ({"messages": [{"role": "king", "content": "hi"}]}, 400, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, 400, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages[0].content"),
    ({"messages": [*HELLO, {"role": "system", "content": "late"}]}, 400, "messages"),
    ({"messages": HELLO * 10_001}, 400, "messages"),
    ({"top_logprobs": 2}, 400, "top_logprobs"),
]


def assert_error(reply, status, param):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert (error["param"], bool(error["message"]), "x-request-id" in reply.headers) == (param, True, True)


def test_bad_requests_get_a_4xx_and_harm_no_other_request(split):
    expected = split.answer("a", max_tokens=2000)
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(split.streamed_answer, "a", max_tokens=2000)
        for fields, status, param in BAD_COMPLETIONS:
            assert_error(split.post(**{"prompt": "a"} | fields), status, param)
        for fields, status, param in BAD_CHATS:
            assert_error(split.http.post("/v1/chat/completions", json=CHAT | fields), status, param)
        for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud83d"}', b'{"top_p": NaN}'):
            assert_error(split.http.post("/v1/completions", content=body), 400, None)
        assert_error(split.http.post("/v1/completions", content=b" " * (33 << 20)), 413, None)
        assert_error(split.http.post("/v1/chat/completions", json={"messages": [{}] * 700_000}), 413, None)
        assert_error(split.http.get("/v1/completions"), 405, None)
        assert_error(split.http.get("/nowhere"), 404, None)
    assert bystander.result() == expected


def test_an_overlong_prompt_is_refused_before_the_stream_begins(split):
    with pytest.raises(openai.BadRequestError, match=r"8192 tokens.*lower it to 192") as error:
        split.client.completions.create(model=MODEL, prompt=[5] * 8000, max_tokens=200, stream=True)
    assert error.value.code == "context_length_exceeded"


def test_the_operational_routes(split):
    assert [(model.id, model.max_model_len) for model in split.client.models.list()] == [(MODEL, 8192)]
    assert split.http.get("/version").json()["version"].count(".") == 2
    for worker, role in zip(split.workers, ("prefill", "decode"), strict=True):
        expected = {"role": role, "model": MODEL, "state": "ready", "pid": worker.pid, "kv_blocks_total": 2048}
        assert split.figures(worker).items() >= expected.items()
        assert split.figures(worker).keys() >= {"id", "host", "running", "waiting", "kv_blocks_held"}


def test_metrics_count_requests_tokens_and_transfers(split):
    def read():
        split.wait_until_idle()
        names = "requests", "prompt_tokens", "completion_tokens", "worker_kv_bytes_received"
        return [split.metric(f"baton_{name}_total") for name in names]

    before = read()
    with split.stream([9] * 10, max_tokens=7) as reply:
        essence(events(reply))
    assert [b - a for a, b in zip(before, read(), strict=True)] == [1, 10, 7, 4096]


def test_a_router_with_no_workers_is_live_but_not_healthy(new_cluster):
    new_cluster.add_router()
    assert new_cluster.http.get("/live").status_code == 200
    assert_error(new_cluster.http.get("/health"), 503, None)
    assert_error(new_cluster.post("a"), 503, None)
    assert new_cluster.http.get("/v1/models").json()["data"] == []
