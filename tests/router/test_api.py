"""The HTTP surface, through the `openai` client where it can say the thing."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from baton.router.apis import replies
from tests.support.cluster import MODEL, essence, events, request
from tests.support.processes import wait_for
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


TOOL = {"type": "function", "function": {"name": "f"}}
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
    ({"max_tokens": -1}, 400, "max_tokens"),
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
    *(({field: [id_]}, 400, field) for field in ("stop_token_ids", "allowed_token_ids") for id_ in (-1, VOCAB_SIZE)),
    *(({"logit_bias": {str(id_): 1}}, 400, "logit_bias") for id_ in (-1, VOCAB_SIZE)),
    ({"logit_bias": {"5": 101}}, 400, "logit_bias.5"),
    ({"min_tokens": 25}, 400, "min_tokens"),
    ({"best_of": 2, "stream": True}, 400, "best_of"),
    ({"stop": ["a"] * 65}, 400, "stop"),
    ({"stop_regex": "("}, 400, "stop_regex"),
    ({"stop_regex": ["a*"]}, 400, "stop_regex[0]"),
    ({"stop_regex": ["(a{1000}){1000}"]}, 400, "stop_regex[0]"),
    ({"regex": "(", "stream": True}, 400, "regex"),
    ({"regex": "(a{1,9999}b?){1,9999}c{99999999999}"}, 400, "regex"),
    ({"regex": "a", "guided_choice": ["a"]}, 400, "regex"),
    ({"guided_json": "{"}, 400, "guided_json"),
    ({"guided_json": '{"const": "\\ud83d"}'}, 400, "guided_json"),
    ({"guided_json": {"description": "a" * (1 << 20)}}, 400, "guided_json"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "blob"}}}}, 400, "response_format"),
    ({"response_format": {"type": "json_schema"}}, 400, "response_format.json_schema"),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
        400,
        "response_format.json_schema",
    ),
    ({"guided_choice": [1] * 500_000}, 400, "guided_choice[0]"),
    ({"guided_regex": "a\\"}, 400, "guided_regex"),
    ({"response_format": {"type": "yaml"}}, 400, "response_format"),
    ({"custom_params": json.loads("[" * 101 + "]" * 101)}, 400, None),
    ({"kv_transfer_params": {"a": 1}}, 400, "kv_transfer_params"),
]
BAD_CHATS = [
    ({"messages": []}, 400, "messages"),
    ({"messages": "hi"}, 400, "messages"),
    ({"messages": [{"role": "king", "content": "hi"}]}, 400, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, 400, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages[0].content"),
    ({"messages": HELLO * 10_001}, 400, "messages"),
    ({"max_tokens": 0}, 400, "max_tokens"),
    *(({"prompt_token_ids": [id_]}, 400, "prompt_token_ids") for id_ in (-1, VOCAB_SIZE)),
    ({"tool_choice": "required"}, 400, "tool_choice"),
    ({"tool_choice": "always"}, 400, "tool_choice"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "other"}}}, 400, "tool_choice"),
    ({"tools": [TOOL, TOOL]}, 400, "tools[0]"),
    ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, 400, "tools[0].function.name"),
    ({"continue_final_message": True, "add_generation_prompt": True}, 400, "continue_final_message"),
    ({"top_logprobs": 2}, 400, "top_logprobs"),
]


def assert_error(reply, status, param):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert (error["param"], bool(error["message"]), "x-request-id" in reply.headers) == (param, True, True)
    return error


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


def test_null_is_taken_for_any_optional_field_and_empty_lists_for_none(split):
    schemas = split.http.get("/openapi.json").json()["components"]["schemas"]
    for path, kind, needed in (
        ("completions", "CompletionRequest", {"prompt": [5.0]}),
        ("chat/completions", "ChatRequest", CHAT),
    ):
        assert len(schemas[kind]["properties"]) > 50
        assert split.http.post(f"/{path}", json=dict.fromkeys(schemas[kind]["properties"]) | needed).is_success
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": ""}}
    turns = [
        {"role": "assistant", "content": "a", "tool_calls": []},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    assert split.http.post("/v1/chat/completions", json=CHAT | {"messages": HELLO + turns, "tools": []}).is_success
    assert "swagger" in split.http.get("/docs").text


def test_usage_so_far_and_timings(split):
    prompt, options = [9] * 40, {"include_usage": True, "continuous_usage_stats": True}
    split.complete(prompt)
    with split.http.stream(
        "POST", "/v1/completions", json=request(prompt, stream=True, stream_options=options)
    ) as reply:
        *chunks, last = map(replies.Completion.model_validate, events(reply))
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts)
    assert all(count >= sent for sent, count in enumerate(counts, 1))
    assert (last.choices, last.usage.completion_tokens, last.usage.prompt_tokens_details) == (
        [],
        24,
        {"cached_tokens": 32},
    )
    timings = last.timings
    assert (timings.prompt_n, timings.cache_n, timings.predicted_n) == (8, 32, 24)
    assert min(timings.queue_ms, timings.prompt_ms, timings.predicted_ms) > 0
    assert timings.predicted_per_second == pytest.approx(23_000 / timings.predicted_ms, rel=0.01)


def test_a_stream_that_waits_for_its_kv_gets_comments_and_says_how_long(new_cluster):
    new_cluster.add_router(stream_keep_alive=0.05)
    new_cluster.add_worker("prefill")
    decode = new_cluster.add_proxied_worker("decode")
    decode.kv.allow(0)
    with new_cluster.wait_until_healthy().stream([5, 6]) as reply:
        lines = reply.iter_lines()
        for start in ("data: ", ": keep-alive", ": keep-alive"):
            next(line for line in lines if line.startswith(start))
        decode.kv.allow()
        timings = json.loads([line for line in lines if line][-2].removeprefix("data: "))["timings"]
    assert 0 < timings["transfer_ms"] <= timings["predicted_ms"]
    assert (reply.headers["x-accel-buffering"], reply.headers["cache-control"]) == ("no", "no-cache")


def test_tokenize_and_detokenize(split):
    tokenizer = make_tokenizer()
    reply = split.http.post("/tokenize", json={"prompt": "the fox é", "return_token_strs": True}).json()
    assert reply["tokens"] == tokenizer.encode("the fox é")
    assert (reply["count"], reply["token_strs"]) == (6, tokenizer.convert_ids_to_tokens(reply["tokens"]))
    assert split.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"] == "<s>the fox é"
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert split.http.post("/v1/tokenize", json={"messages": HELLO}).json()["tokens"] == expected
    assert split.http.post("/tokenize", json={"prompt": "!" * 9000}).json()["count"] == 9001
    assert_error(split.http.post("/tokenize", json={}), 400, "prompt")
    assert_error(split.http.post("/detokenize", json={"tokens": [VOCAB_SIZE]}), 400, "tokens")


def test_a_workers_own_template_and_parser_reach_the_router(new_cluster, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}\r\n{{ m.content }}?{% endfor %}", "utf-8-sig"
    )
    cluster = new_cluster.with_workers(
        "decode", chat_template=template, tool_call_parser="mistral", served_model_name="a/b"
    )
    assert (
        cluster.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
        == make_tokenizer().encode("the quick fox?")[1:]
    )
    assert cluster.http.get("/server_info").json()["models"][0]["tool_call_parser"] == "mistral"
    assert cluster.client.models.retrieve("a/b").id == cluster.http.get("/models/a/b").json()["id"] == "a/b"
    assert_error(cluster.http.get("/v1/models/other"), 404, "model")
    assert cluster.http.get("/health_generate").is_success
    assert cluster.total("tokens_generated") == 2


def test_an_aborted_test_request_is_no_sign_of_health(new_cluster):
    cluster = new_cluster.with_workers("decode")
    (jam := cluster.folder / f"jam-{cluster.workers[0].pid}").touch()
    with ThreadPoolExecutor() as threads:
        probing = threads.submit(cluster.http.get, "/health_generate")
        wait_for(lambda: any(entry["running"] or entry["waiting"] for entry in cluster.listing()), "the test request")
        aborting = threads.submit(cluster.http.post, "/abort_request", json={"abort_all": True})
        assert "/abort_request ended it" in probing.result().text
        jam.unlink()
        assert aborting.result().is_success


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
    assert_error(new_cluster.http.get("/health_generate"), 503, None)
    assert_error(new_cluster.post("a"), 503, None)
    assert new_cluster.http.get("/v1/models").json()["data"] == []
