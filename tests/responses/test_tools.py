"""The kinds of tools and input items that coding agents send."""

import json

import pytest
from openai.types.responses import ResponseItemList

from baton.router.apis.openai.responses.builder import OutputOptions, ResponseBuilder
from baton.router.apis.openai.responses.request import ResponsesRequest
from baton.router.text.parser import CallStart, Part
from baton.router.text.pipeline import Delta
from tests.responses.test_api import create, post, scripted
from tests.router.test_api import assert_error
from tests.router.test_input_grammars import CASES, EDITS, NESTED

PORT = {"type": "object", "properties": {"port": {"enum": ["Brest"]}}, "required": ["port"]}
TIDE = {"type": "function", "name": "tide", "parameters": PORT}
SEARCH = {"type": "tool_search", "execution": "client"}
FORCED = {"max_output_tokens": 400, "ignore_eos": False, "reasoning": {"effort": "none"}}


def namespace(name, *tools, **fields):
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools), **fields}


def calling(qwen, name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return scripted(qwen, f"<tool_call>\n{call}\n</tool_call>")


def prompt(qwen, **fields):
    """The prompt of a request, as the worker sees it."""
    saving = {"logits_processors": ["save_prompt"], "custom_params": {"path": str(path := qwen.folder / "prompt")}}
    reply = post(qwen, max_output_tokens=1, **saving, **fields)
    assert reply.is_success, reply.text
    return qwen.tokenizer.decode(json.loads(path.read_text()))


def test_two_namespaces_may_share_a_name(qwen):
    tools = [namespace("mcp__h", TIDE, description="Harbours"), namespace("mcp__k", TIDE)]
    response = create(qwen, tools=tools, **calling(qwen, "mcp__k__tide", port="Brest"))
    (call,) = response["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "mcp__k", "tide")
    assert ([tool["name"] for tool in response["tools"]], response["ignored_tools"]) == (["mcp__h", "mcp__k"], [])
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "high"}
    shown = prompt(qwen, tools=tools, previous_response_id=response["id"], input=[result])
    assert (shown.count('"mcp__h__tide"'), shown.count('"mcp__k__tide"'), shown.count("Harbours")) == (1, 2, 1)
    choice = {"type": "function", "name": "tide", "namespace": "mcp__h"}
    assert create(qwen, tools=tools, tool_choice=choice, **FORCED)["output"][0]["namespace"] == "mcp__h"


def test_a_tool_is_found_without_its_namespace_and_under_a_long_one(qwen):
    tools = [namespace("n" * 128, TIDE)]
    for fields in (calling(qwen, "tide", port="Brest"), FORCED | {"tool_choice": {"type": "function", "name": "tide"}}):
        (call,) = create(qwen, tools=tools, **fields)["output"]
        assert (call["namespace"], call["name"]) == ("n" * 128, "tide")
        assert json.loads(call["arguments"]) == {"port": "Brest"}


@pytest.mark.parametrize("definition", [EDITS, NESTED], ids=["edits", "nested"])
def test_a_lark_grammar_is_shown_and_enforced(qwen, definition):
    tool = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": definition}}
    good, bad = CASES[definition]
    response = create(qwen, tools=[tool], **calling(qwen, "edit", input=good[1]))
    assert (response["output"][0]["input"], response["tools"]) == (good[1], [tool])
    forbidden = post(qwen, tools=[tool], **calling(qwen, "edit", input=bad[1]))
    assert forbidden.json()["error"]["code"] == "generation_failed"  # the script and the grammar leave no token
    assert create(qwen, tools=[tool], **scripted(qwen, "the dog"))["output_text"] == "the dog"
    assert json.dumps(definition)[1:-1] in prompt(qwen, tools=[tool])
    tool["format"]["definition"] = "start: missing"
    assert "missing" in assert_error(post(qwen, tools=[tool]), 400, "tools[0]")["message"]


def test_a_search_loads_deferred_tools(qwen):
    deferred = namespace("mcp__h", TIDE | {"defer_loading": True})
    tools = [SEARCH, deferred]
    assert "mcp__h__tide" not in prompt(qwen, tools=tools)
    assert "mcp__h__tide" in prompt(qwen, tools=[{"type": "tool_search"}, deferred])  # no search could find it
    first = create(qwen, tools=tools, **calling(qwen, "tool_search", query="tides"))
    (call,) = first["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"query": "tides"})
    found = {"type": "tool_search_output", "call_id": call["call_id"], "execution": "client", "tools": [deferred]}
    going_on = {"tools": tools, "previous_response_id": first["id"], "input": [found]}
    shown = prompt(qwen, **going_on)
    assert '{"query": "tides"}' in shown and "You can now call: mcp__h__tide" in shown and '"Brest"' in shown
    second = create(qwen, **going_on, **calling(qwen, "mcp__h__tide", port="Brest"))
    assert second["output"][0]["namespace"] == "mcp__h"


def test_the_model_is_told_of_deferred_namespaces_and_of_skills(qwen):
    later = TIDE | {"defer_loading": True}
    partly = namespace("mcp__h", later, TIDE | {"name": "berth"}, description="Harbours")
    skill = {"name": "knots", "description": "Ties them", "path": "/skills/k"}
    shell = {"type": "shell", "environment": {"type": "local", "skills": [skill]}}
    shown = prompt(qwen, tools=[SEARCH, partly, namespace("mcp__k", later, description="Canals"), shell])
    assert all(text in shown for text in ("mcp__h tools: Harbours", "mcp__k: Canals", "knots (/skills/k): Ties them"))


def test_additional_tools_reach_the_model_and_their_secrets_are_not_stored(qwen):
    hosted = {"type": "mcp", "server_label": "a", "authorization": "hush"}
    added = {"type": "additional_tools", "role": "developer", "tools": [namespace("functions", TIDE), hosted]}
    items = [added, {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
    response = create(qwen, input=items, **calling(qwen, "tide", port="Brest"))
    assert (response["output"][0]["namespace"], response["ignored_tools"]) == ("functions", ["mcp"])
    listed = qwen.http.get(f"/v1/responses/{response['id']}/input_items")
    assert "hush" not in listed.text
    assert ResponseItemList.model_validate(listed.json()).data[0].content[0].logprobs == []
    many = [{"type": "function", "name": f"f{number}"} for number in range(512)]
    assert "513 tools" in assert_error(post(qwen, input=items, tools=many), 400, "tools")["message"]


@pytest.mark.parametrize(
    ("kind", "field", "arguments", "output"),
    [
        ("shell", "action", {"commands": ["ls"]}, [{"stdout": "a.txt", "stderr": "", "outcome": {"type": "timeout"}}]),
        ("local_shell", "action", {"command": ["ls"]}, "a.txt"),
        ("apply_patch", "operation", {"type": "update_file", "path": "b", "diff": "@@\n+c"}, "a.txt"),
    ],
)
def test_a_built_in_tool_that_the_client_runs(qwen, kind, field, arguments, output):
    tools = [{"type": kind}]
    choice = "required" if kind == "local_shell" else {"type": kind}  # OpenAI has no way to name that one
    first = create(qwen, tools=tools, tool_choice=choice, **calling(qwen, kind, **arguments))
    (call,) = first["output"]
    assert (call["type"], call[field].items() >= arguments.items()) == (f"{kind}_call", True)
    result = {"type": f"{kind}_call_output", "status": "completed", "output": output}
    result["id" if kind == "local_shell" else "call_id"] = call["call_id"]
    shown = prompt(qwen, tools=tools, previous_response_id=first["id"], input=[result])
    assert json.dumps({"name": kind, "arguments": arguments}) in shown and "a.txt" in shown


def test_calls_that_another_server_ran_are_shown_as_history(qwen):
    items = [
        {"role": "user", "content": "hi"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "neap"}},
        {"type": "mcp_call", "id": "m_1", "server_label": "h", "name": "tide", "arguments": "{}", "output": "ebb"},
        {"type": "tool_search_call", "call_id": None, "execution": "server", "arguments": {"paths": ["moon"]}},
        {"type": "tool_search_output", "call_id": None, "execution": "server", "tools": [TIDE]},
    ]
    shown = prompt(qwen, input=items, tools=[{"type": "shell", "environment": {"type": "container_auto"}}])
    assert all(word in shown for word in ("neap", "ebb", "moon", "Brest")) and "shell" not in shown


def test_a_call_that_is_sent_whole_survives_a_takeover():
    tools = {tool.name: tool for tool in ResponsesRequest(tools=[SEARCH]).conversation([], []).tools.allowed}
    call, options = CallStart(0, "call_1", "tool_search", False), OutputOptions(None, tools)
    before = Delta(0, [Part("call", "", call), Part("arguments", '{"query": "ti', call)])
    first = ResponseBuilder({"id": "resp_1"})
    first.write(before, options)
    second = ResponseBuilder({"id": "resp_1"}, first.take())
    second.replay(before)
    second.write(Delta(0, [Part("arguments", 'des"}', call)]), options)
    assert second.response["output"][0]["arguments"] == {"query": "tides"}
