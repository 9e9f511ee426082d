"""The Responses API on one router."""

import json

import openai
import pytest
from openai.types.responses import ResponseItemList

from tests.responses.checks import final_response, gist, read_events
from tests.router.test_api import assert_error
from tests.router.test_structured import SCHEMA, TOOLS, TWO_CALLS
from tests.support.cluster import MODEL
from tests.support.processes import wait_for

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ARGUMENTS = '{"name": "é🎉", "sizes": []}'
SHORT = {"input": "the fox", "max_output_tokens": 20, "seed": 1, "ignore_eos": True}
UNKNOWN = "resp_" + "0" * 32


def post(cluster, path="", **fields):
    return cluster.http.post(f"/v1/responses{path}", json=SHORT | fields)


def create(cluster, **fields):
    """The response, which must be the same when streamed and when fetched."""
    reply = post(cluster, **fields)
    assert reply.status_code == 200, reply.text
    with cluster.http.stream("POST", "/v1/responses", json=SHORT | fields | {"stream": True}) as stream:
        streamed = final_response(list(read_events(stream)))
    assert gist(streamed) == gist(reply.json())
    for response in (reply.json(), streamed):
        assert not response["store"] or cluster.http.get(f"/v1/responses/{response['id']}").json() == response
    return reply.json()


def scripted(qwen, text):
    return qwen.say(text) | {"max_output_tokens": 400, "ignore_eos": False}


def test_reasoning_text_and_calls_through_the_stream_helper(qwen):
    script = scripted(qwen, f"<think>\nhm\n</think>\n\nOn it.\n{TWO_CALLS}")
    calls = [("function_call", name, ARGUMENTS) for name in ("pack", "ship")]
    response = create(qwen, tools=FLAT_TOOLS, **script)
    assert gist(response) == ("completed", [("reasoning", None, "hm"), ("message", None, "On it."), *calls])
    assert (response["output_text"], response["usage"]["output_tokens_details"]) == ("On it.", {"reasoning_tokens": 6})
    with qwen.client.responses.stream(model=MODEL, input="a", tools=FLAT_TOOLS, extra_body=script) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.function_call_arguments.delta"]
        assert snapshots[-1] == stream.get_final_response().output[3].arguments == ARGUMENTS


def test_one_conversation_gives_chats_tokens_whether_chained_sent_back_or_referred_to(qwen):
    first = create(
        qwen, tools=FLAT_TOOLS, instructions="forgotten", **scripted(qwen, f"<think>hm</think>On it.\n{TWO_CALLS}")
    )
    ids = [item["call_id"] for item in first["output"][2:]]
    results = [{"type": "function_call_output", "call_id": id_, "output": "done"} for id_ in ids]
    calls = [
        {"id": id_, "function": {"name": name, "arguments": ARGUMENTS}}
        for id_, name in zip(ids, ["pack", "ship"], strict=True)
    ]
    messages = [
        {"role": "developer", "content": "be brief"},
        {"role": "user", "content": "the fox"},
        {"role": "assistant", "content": "On it.", "reasoning": "hm", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id_, "content": "done"} for id_ in ids),
    ]
    body = {"messages": messages, "tools": TOOLS, "max_tokens": 20, "seed": 1, "ignore_eos": True, "logprobs": True}
    chat = qwen.http.post("/v1/chat/completions", json=body).json()
    bare = [{key: value for key, value in item.items() if key not in ("id", "status")} for item in first["output"]]
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    for fields in (
        {"previous_response_id": first["id"], "input": results},
        *({"input": [messages[1], *earlier, *results]} for earlier in (bare, references)),
    ):
        fields |= {"tools": FLAT_TOOLS, "instructions": "be brief", "top_logprobs": 1}
        response = create(qwen, **fields)
        assert response["output_text"] == chat["choices"][0]["message"]["content"]
        scores = [each["logprob"] for each in response["output"][0]["content"][0]["logprobs"]]
        assert scores == [each["logprob"] for each in chat["choices"][0]["logprobs"]["content"]][: len(scores)] != []
        counted = post(qwen, "/input_tokens", **fields).json()["input_tokens"]
        assert counted == response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]


def test_an_answer_that_is_cut_short_is_incomplete_and_can_be_continued(split):
    cut = create(split, tools=FLAT_TOOLS, tool_choice="required", max_output_tokens=50)
    assert (cut["status"], cut["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [(item["type"], item["status"]) for item in cut["output"]] == [("function_call", "incomplete")]
    assert create(split, previous_response_id=cut["id"])["previous_response_id"] == cut["id"]
    empty = [{"role": "assistant", "content": content} for content in ([], "")]
    assert gist(
        create(split, input=[*empty, {"role": "user", "content": "a"}], logit_bias={1: 100}, ignore_eos=False)
    ) == ("completed", [("message", None, "")])


def test_a_failure_in_mid_stream_ends_it_as_failed(split):
    fields = {"logits_processors": ["up"], "custom_params": {"step": 1, "fail_at": 5}}
    with split.http.stream("POST", "/v1/responses", json=SHORT | fields | {"stream": True}) as stream:
        events = list(read_events(stream))
    assert "out of ideas" in events[-2]["message"] == final_response(events)["error"]["message"]
    assert_error(post(split, **fields), 400, None)


def test_a_text_format_and_a_free_form_tool(split):
    wanted = {"format": {"type": "json_schema", "name": "thing", "schema": SCHEMA}}
    shaped = create(split, text=wanted, max_output_tokens=400, metadata={"a": "b"})
    assert (list(json.loads(shaped["output_text"])), shaped["text"], shaped["metadata"]) == (
        ["name", "sizes"],
        wanted,
        {"a": "b"},
    )
    shell = {"type": "custom", "name": "sh", "format": {"type": "grammar", "syntax": "regex", "definition": "ls"}}
    called = create(split, tools=[shell], tool_choice={"type": "custom", "name": "sh"}, max_output_tokens=400)
    assert (gist(called), called["tools"]) == (("completed", [("custom_tool_call", "sh", "ls")]), [shell])
    result = {"type": "custom_tool_call_output", "call_id": called["output"][0]["call_id"], "output": "a.txt"}
    assert post(split, previous_response_id=called["id"], input=[result]).is_success


def test_hosted_tools_are_left_out_and_reported_but_cannot_be_forced(split):
    hosted = [{"type": "web_search"}, {"type": "mcp", "server_label": "a", "authorization": "hush"}]
    response, plain = create(split, tools=hosted), create(split)
    assert (response["tools"], response["ignored_tools"], gist(response)) == ([], ["web_search", "mcp"], gist(plain))
    assert "hush" not in json.dumps(response)
    for choice in ({"type": "web_search"}, "required"):
        assert_error(post(split, tools=hosted, tool_choice=choice), 400, "tool_choice")


def test_truncation_drops_the_oldest_exchanges_only_when_asked(split):
    turns = [{"role": role, "content": f"{n}" * 1000} for n in range(6) for role in ("user", "assistant")][:-1]
    fields = {"instructions": "be brief", "max_output_tokens": 2}
    assert post(split, input=turns, **fields).json()["error"]["code"] == "context_length_exceeded"
    kept, expected = (
        post(split, input=turns, truncation="auto", **fields).json(),
        post(split, input=turns[4:], **fields).json(),
    )
    assert (kept["usage"]["input_tokens"], gist(kept)) == (expected["usage"]["input_tokens"], gist(expected))


def test_input_items_come_in_pages(split):
    id_ = create(split, input=[{"role": "user", "content": str(n), "id": "twin" * (n < 3)} for n in range(5)])["id"]
    for order, expected in (("asc", "01234"), ("desc", "43210")):
        assert (
            "".join(item.content[0].text for item in split.client.responses.input_items.list(id_, limit=2, order=order))
            == expected
        )
    assert ResponseItemList.model_validate(split.http.get(f"/v1/responses/{id_}/input_items?limit=4").json()).has_more
    for query, param in (("limit=0", "limit"), ("order=up", "order"), ("after=x", "after")):
        assert_error(split.http.get(f"/v1/responses/{id_}/input_items?{query}"), 400, param)


def test_ids_that_lead_nowhere_are_named_and_no_history_is_lost_in_silence(split):
    first = create(split)["id"]
    second, unstored = create(split, previous_response_id=first)["id"], create(split, store=False)["id"]
    split.client.responses.delete(first)
    for id_, status, named in (
        (UNKNOWN, 404, UNKNOWN),
        (unstored, 404, unstored),
        ("a b", 400, "a b"),
        (second, 400, first),
    ):
        assert_error(reply := post(split, previous_response_id=id_), status, "previous_response_id")
        assert named in reply.text
    for method, path in (
        ("GET", ""),
        ("GET", "?stream=true"),
        ("DELETE", ""),
        ("POST", "/cancel"),
        ("GET", "/input_items"),
    ):
        assert_error(split.http.request(method, f"/v1/responses/{first}{path}"), 404, "response_id")
    assert_error(split.http.post(f"/v1/responses/{second}/cancel"), 400, "response_id")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "computer_call"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
        ({"max_output_tokens": 9000}, "max_output_tokens"),
        ({"background": True, "store": False}, "store"),
        ({"input": [{"type": "function_call_output", "call_id": "lost", "output": "a"}]}, "input"),
        ({"conversation": "conv_1", "previous_response_id": "resp_1"}, "conversation"),
        ({"n": 2}, "n"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "blob"}}}}, "text.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_field(split, fields, param):
    assert_error(post(split, **fields), 400, param)


def test_a_response_belongs_to_its_key_survives_a_restart_and_expires(router_with, tmp_path):
    def client(key):
        return openai.OpenAI(base_url=f"{cluster.router.url}/v1", api_key=key, max_retries=0).responses

    options = {"api_key": "mine,theirs", "store": f"sqlite:{tmp_path}/own.sqlite"}
    cluster = router_with(**options)
    made = client("mine").create(model=MODEL, input="a", max_output_tokens=3)
    cluster.router.kill()
    cluster = router_with(**options, store_ttl=0.3)
    assert client("mine").retrieve(made.id) == made
    for attempt in (
        lambda: client("theirs").retrieve(made.id),
        lambda: client("theirs").retrieve(made.id, stream=True),
        lambda: client("theirs").cancel(made.id),
        lambda: client("theirs").input_items.list(made.id),
        lambda: client("theirs").delete(made.id),
        lambda: client("theirs").create(model=MODEL, input="a", previous_response_id=made.id),
        lambda: client("theirs").create(model=MODEL, input=[{"id": made.output[0].id}]),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()
    brief = client("mine").create(model=MODEL, input="a", max_output_tokens=3).id
    wait_for(
        lambda: cluster.http.get(f"/v1/responses/{brief}", headers={"authorization": "Bearer mine"}).status_code == 404,
        "expiry",
    )


def test_with_no_store_only_what_needs_one_is_refused(router_with):
    cluster = router_with(store="none")
    assert create(cluster)["store"] is False
    for name, value in (("store", True), ("background", True), ("previous_response_id", UNKNOWN)):
        assert_error(post(cluster, **{name: value}), 400, name)


def test_with_the_store_down_only_what_needs_it_gets_a_503(router_with, redis):
    cluster = router_with(store=redis.url)
    id_ = create(cluster)["id"]
    with cluster.http.stream(
        "POST", "/v1/responses", json=SHORT | {"stream": True, "max_output_tokens": 3000}
    ) as stream:
        events = read_events(stream)
        taken = [next(events)]
        redis.kill()
        assert final_response([*taken, *events])["status"] == "failed"  # not told that it is complete
    for reply in (post(cluster, stream=True), cluster.http.get(f"/v1/responses/{id_}")):
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "store_unavailable")
    assert post(cluster, store=False).status_code == cluster.post("a").status_code == 200
    redis.start()
    wait_for(lambda: post(cluster, previous_response_id=id_).is_success, "the store to be used again")
    assert "hush" not in cluster.router.log
