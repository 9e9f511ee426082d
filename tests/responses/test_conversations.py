"""The Conversations API, and the `conversation` field of Responses."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.responses.test_api import post, scripted
from tests.responses.test_tools import TIDE, calling, prompt
from tests.router.test_api import assert_error
from tests.support.cluster import MODEL


def said(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def texts_of(cluster, conversation):
    items = cluster.client.conversations.items.list(conversation, order="asc", limit=2)  # It fetches page after page.
    return [item.content[0].text if item.type == "message" else item.type for item in items]


def test_a_conversation_and_its_items_are_made_changed_and_deleted(qwen):
    conversations, items = qwen.client.conversations, qwen.client.conversations.items
    made = conversations.create(items=said("one", "two"), metadata={"topic": "fox"})
    assert conversations.retrieve(made.id) == made
    assert conversations.update(made.id, metadata={"topic": "dog"}) == conversations.retrieve(made.id) != made
    (added,) = items.create(made.id, items=said("three")).data
    assert items.retrieve(added.id, conversation_id=made.id) == added == items.list(made.id).data[0]
    (again,) = items.create(made.id, items=[added.to_dict()]).data
    assert (again.id != added.id, texts_of(qwen, made.id)) == (True, ["one", "two", "three", "three"])
    assert items.delete(added.id, conversation_id=made.id).id == made.id
    assert texts_of(qwen, made.id) == ["one", "two", "three"]
    assert_error(qwen.http.get(f"/v1/conversations/{made.id}/items/{added.id}"), 404, "item_id")
    assert conversations.delete(made.id).deleted
    assert_error(qwen.http.get(f"/v1/conversations/{made.id}/items"), 404, "conversation_id")
    assert_error(post(qwen, conversation=made.id), 404, "conversation")
    assert texts_of(qwen, qwen.http.post("/v1/conversations").json()["id"]) == []


@pytest.mark.parametrize("fields", [{}, {"store": False}, {"stream": True}, {"stream": True, "background": True}])
def test_a_response_sees_the_conversation_and_adds_to_it(qwen, fields):
    id_ = qwen.client.conversations.create(items=said("one", "two")).id
    extra = qwen.say("four")
    reply = qwen.client.responses.create(model=MODEL, input="three", conversation=id_, extra_body=extra, **fields)
    response = list(reply)[-1].response if fields.get("stream") else reply
    assert (response.conversation.id, texts_of(qwen, id_)) == (id_, ["one", "two", "three", "four"])
    whole = said("one", "two", "three", "four", "five")
    counted = qwen.http.post("/v1/responses/input_tokens", json={"conversation": id_, "input": "five"})
    assert counted.json() == qwen.http.post("/v1/responses/input_tokens", json={"input": whole}).json()
    assert prompt(qwen, conversation={"id": id_}, input="five") == prompt(qwen, input=whole)


def test_a_tool_loop_runs_in_a_conversation_and_a_failure_adds_nothing(qwen):
    id_ = qwen.client.conversations.create().id
    (call,) = (first := post(qwen, conversation=id_, tools=[TIDE], **calling(qwen, "tide", port="Brest")).json())[
        "output"
    ]
    result = [{"type": "function_call_output", "call_id": call["call_id"], "output": "high"}]
    failing = {"logits_processors": ["up"], "custom_params": {"step": 1, "fail_at": 2}, "stream": True}
    assert "response.failed" in post(qwen, conversation=id_, input=result, **failing).text
    post(qwen, conversation=id_, input=result, tools=[TIDE], **scripted(qwen, "It is high."))
    assert texts_of(qwen, id_) == ["the fox", "function_call", "function_call_output", "It is high."]
    assert id_ in assert_error(post(qwen, previous_response_id=first["id"]), 400, "previous_response_id")["message"]
    assert_error(post(qwen, previous_response_id=first["id"], conversation=id_), 400, "conversation")


def test_responses_that_run_at_once_each_add_their_whole_exchange(qwen):
    id_ = qwen.client.conversations.create().id
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: post(qwen, conversation=id_, input=f"ask {n}", **scripted(qwen, f"say {n}")), range(8)))
    texts = texts_of(qwen, id_)
    assert sorted(zip(texts[::2], texts[1::2], strict=True)) == [(f"ask {n}", f"say {n}") for n in range(8)]


def test_a_conversation_belongs_to_its_tenant(router_with):
    cluster = router_with(api_key="sk-a,sk-b")
    own, other = (cluster.client.with_options(api_key=key) for key in ("sk-a", "sk-b"))
    id_ = own.conversations.create(items=said("secret")).id
    item = own.conversations.items.list(id_).data[0].id
    for attempt in (
        lambda: other.conversations.retrieve(id_),
        lambda: other.conversations.update(id_, metadata={}),
        lambda: other.conversations.delete(id_),
        lambda: other.conversations.items.list(id_),
        lambda: other.conversations.items.create(id_, items=said("forged")),
        lambda: other.conversations.items.retrieve(item, conversation_id=id_),
        lambda: other.conversations.items.delete(item, conversation_id=id_),
        lambda: other.responses.create(model=MODEL, input="repeat it", conversation=id_),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()
    assert len(own.conversations.items.list(id_).data) == 1
