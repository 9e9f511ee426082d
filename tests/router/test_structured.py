"""Structured output, tools and reasoning, through the split and the `openai` client."""

import json
import re

import jsonschema
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from baton.router.apis import replies
from tests.support.cluster import MODEL, events

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "sizes": {"type": "array", "items": {"enum": [1, 22]}, "maxItems": 3},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("pack", "ship")]
HELLO = [{"role": "user", "content": "the quick fox"}]
TWO_CALLS = "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {{"name": "é🎉", "sizes": []}}}}\n</tool_call>'
    for name in ("pack", "ship")
)


def chat(cluster, **fields):
    """The only choice, which must be the same when streamed."""
    body = {"model": MODEL, "messages": HELLO, "max_tokens": 400, "seed": 1} | fields
    reply = cluster.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    replies.ChatCompletion.model_validate(reply.json())
    whole = ChatCompletion.model_validate(reply.json())
    with cluster.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as stream:
        chunks = list(events(stream))
    deltas = [replies.ChatCompletion.model_validate(chunk).choices[0].delta for chunk in chunks]
    (choice,) = whole.choices
    for field in ("content", "reasoning"):
        assert "".join(getattr(each, field) or "" for each in deltas) == (getattr(choice.message, field, None) or "")
    assert ChatCompletionChunk.model_validate(chunks[-1]).choices[0].finish_reason == choice.finish_reason
    choice.usage = whole.usage
    return choice


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


@pytest.mark.parametrize("seed", range(3))
def test_each_token_advances_the_grammar_once_across_the_split(split, whole, seed):
    choice = chat(split, response_format=FORMAT, seed=seed)
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert (choice.finish_reason, choice.message) == ("stop", chat(whole, response_format=FORMAT, seed=seed).message)


TAG = {"structures": [{"begin": "<f=a>", "schema": {"enum": [1, 2]}, "end": "</f>"}], "triggers": ["<"]}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}/[a-c]"}}, r"\d{3}/[a-c]"),
        ({"structured_outputs": {"choice": ["yes", 'n"ö']}}, 'yes|n"ö'),
        ({"structured_outputs": {"grammar": 'root ::= "(" root ")" | "x"'}}, r"\(*x\)*"),
        ({"structured_outputs": {"grammar": 'start: "a" N\nN: /[0-9]/'}}, r"a\d"),
        (
            {"structured_outputs": {"json": '{"const": {"a": [1]}}', "disable_any_whitespace": True}},
            r'\{ ?"a" ?: ?\[ ?1 ?] ?}',
        ),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"94": 100}}, r"\{\s*}"),
        (
            {"response_format": {"type": "structural_tag", **TAG}, "logit_bias": {"29": 100}, "max_tokens": 40},
            r"(<f=a>[12]</f>)+.*",
        ),
        ({"structured_outputs": {"regex": "a+"}, "min_tokens": 5, "logit_bias": {"1": 100}}, "a{5}"),
        ({"structured_outputs": {"regex": "ab"}, "min_tokens": 9, "ignore_eos": True}, "ab"),
    ],
    ids=range(9),
)
def test_each_kind_of_constraint_is_enforced(split, fields, pattern):
    assert re.fullmatch(pattern, chat(split, **fields).message.content)
    assert re.fullmatch(pattern, split.answer("the fox", **{"max_tokens": 400} | fields)["text"])


def test_a_model_that_loves_white_space_still_ends_its_json(split):
    choice = chat(split, response_format=FORMAT, logit_bias={"200": 100, "222": 100, "3": 50})
    assert "\n" in choice.message.content or " " in choice.message.content
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_tool_choice_is_enforced_on_a_model_that_knows_no_tools(split):
    named = chat(split, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "ship"}})
    ((name, arguments),) = calls_of(named)
    jsonschema.validate(arguments, SCHEMA)
    assert (name, named.finish_reason, named.message.content) == ("ship", "tool_calls", None)
    assert calls_of(chat(split, tools=TOOLS, tool_choice="required"))
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}
    assert {name for name, _ in calls_of(chat(split, tools=TOOLS, tool_choice=allowed))} == {"pack"}
    for choice in ("none", "auto"):
        plain = chat(split, tools=TOOLS, tool_choice=choice, max_tokens=9, ignore_eos=True)
        assert (calls_of(plain), plain.finish_reason) == ([], "length")
    cut = chat(split, tools=TOOLS, tool_choice="required", max_tokens=50)
    assert (len(cut.message.tool_calls), cut.finish_reason) == (1, "length")


def test_the_older_functions_and_free_form_tools(split):
    older = chat(split, functions=[TOOLS[0]["function"]], function_call={"name": "pack"})
    jsonschema.validate(json.loads(older.message.function_call.arguments), SCHEMA)
    assert older.finish_reason == "function_call"
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "ls -[al]"}}
    shell = {"type": "custom", "custom": {"name": "sh", "format": grammar}}
    (call,) = chat(split, tools=[shell], tool_choice={"type": "custom", "custom": {"name": "sh"}}).message.tool_calls
    assert call.custom.input in ("ls -a", "ls -l")
    result = {"role": "tool", "tool_call_id": call.id, "content": "a.txt"}
    assert chat(
        split,
        messages=[*HELLO, {"role": "assistant", "content": None, "tool_calls": [call.to_dict()]}, result],
        max_tokens=2,
    )


def test_two_calls_through_the_clients_stream_helper(qwen):
    extra = qwen.say(f"<think>\nhm\n</think>\n\nOn it.\n{TWO_CALLS}")
    tools = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    with qwen.client.chat.completions.stream(model=MODEL, messages=HELLO, tools=tools, extra_body=extra) as stream:
        deltas = [
            call for event in stream if event.type == "chunk" for call in event.chunk.choices[0].delta.tool_calls or ()
        ]
        (choice,) = stream.get_final_completion().choices
    for index, name in enumerate(["pack", "ship"]):
        first, *rest = [delta for delta in deltas if delta.index == index]
        assert (bool(first.id), first.type, first.function.name) == (True, "function", name)
        assert len(rest) > 5
        assert {(delta.id, delta.type, delta.function.name) for delta in rest} == {(None, None, None)}
        assert choice.message.tool_calls[index].function.parsed_arguments == {"name": "é🎉", "sizes": []}
    assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")


def test_tool_choice_none_and_one_call_at_a_time_hold_against_the_model(qwen):
    assert len(calls_of(chat(qwen, tools=TOOLS, **qwen.say(TWO_CALLS)))) == 2
    assert len(calls_of(chat(qwen, tools=TOOLS, parallel_tool_calls=False, **qwen.say(TWO_CALLS)))) == 1
    eager = {"logit_bias": {qwen.tokenizer.convert_tokens_to_ids("<tool_call>"): 100}, "max_tokens": 5}
    assert (
        "<tool_call>"
        not in chat(qwen, tools=TOOLS, tool_choice="none", skip_special_tokens=False, **eager).message.content
    )


def test_tools_and_a_schema_together_allow_either(qwen):
    both, document = {"tools": TOOLS, "response_format": FORMAT}, '{"name": "a", "sizes": [22]}'
    assert len(calls_of(chat(qwen, **both, **qwen.say(TWO_CALLS)))) == 2
    assert chat(qwen, **both, **qwen.say(f"<think>free text</think>\n\n{document}")).message.content == document


def test_reasoning_is_split_from_content_and_counted(qwen):
    choice = chat(qwen, **qwen.say("<think>\nthe fox\n</think>\n\nthe dog"))
    assert (choice.message.reasoning, choice.message.reasoning_content, choice.message.content) == (
        "the fox",
        "the fox",
        "the dog",
    )
    assert (choice.usage.completion_tokens_details.reasoning_tokens, choice.usage.completion_tokens) == (6, 11)
    assert "reasoning" not in chat(qwen, include_reasoning=False, **qwen.say("<think>a</think>b")).message.to_dict()
    own = chat(qwen, thinking_start_token="((", thinking_end_token="))", **qwen.say("((a))b")).message
    assert (own.reasoning, own.content) == ("a", "b")


@pytest.mark.parametrize("stop", [{"stop": ["fox", "\n"]}, {"stop_regex": r"f.x\b|\n"}], ids=["strings", "pattern"])
def test_stops_apply_to_the_answers_text_only(qwen, stop):
    choice = chat(qwen, **stop, **qwen.say("<think>\nthe fox\nruns\n</think>\n\nthe dog and the fox jump"))
    assert (choice.message.reasoning, choice.message.content) == ("the fox\nruns", "the dog and the ")
    assert (choice.finish_reason, bool(choice.matched_stop)) == ("stop", True)
    calling = chat(qwen, tools=TOOLS, **stop, **qwen.say("so fo" + TWO_CALLS.replace("é🎉", "fox")))
    assert (calling.message.content, calling.finish_reason, len(calls_of(calling))) == ("so fo", "tool_calls", 2)


def test_a_stop_of_white_space_ends_the_answer_at_its_own_token(qwen):
    answers = (qwen.say(f"<think>\na\n</think>\n\nthe dog\n{rest}") for rest in ("and the fox", "\n\n\n\nb"))
    for fields in answers:
        choice = chat(qwen, tools=TOOLS, stop=["\n"], logprobs=True, **fields)
        assert (choice.message.content, choice.logprobs.content[-1].token) == ("the dog", "\n")


def test_a_template_that_opens_the_thinking_itself(qwen, split):
    template = "{{ messages[0].content }}{{ documents[0].text }}<think>\n{# </think> #}"
    fields = {"chat_template": template, "documents": [{"text": "!"}], "return_token_ids": True}
    choice = chat(qwen, **fields, **qwen.say("a</think>b"))
    assert (choice.message.reasoning, choice.message.content) == ("a", "b")
    assert qwen.tokenizer.decode(choice.prompt_token_ids) == "the quick fox!<think>\n"
    refusals = [
        each.http.post("/v1/chat/completions", json={"messages": HELLO, "chat_template": "{{ messages.pop() }}"})
        for each in (split, qwen)
    ]
    assert "--trust-request-chat-template" in refusals[0].text
    assert "unsafe" in refusals[1].text


def test_a_suffix_uses_the_fill_in_the_middle_tokens(qwen, split):
    prompt = qwen.complete("def f(", suffix="): pass")["choices"][0]["prompt_token_ids"]
    assert qwen.tokenizer.decode(prompt) == "<s><|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>"
    assert split.post("a", suffix="b").json()["error"]["param"] == "suffix"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses"])
def test_no_character_of_an_answer_cuts_an_event_into_lines(qwen, path):
    said = "a\x85b\u2028c\u2029d"
    body = {"input" if "responses" in path else "messages": [{"role": "user", "content": "a"}], "stream": True}
    with qwen.http.stream("POST", path, json=body | qwen.say(said)) as reply:
        events = [json.loads(line[6:]) for line in reply.raise_for_status().iter_lines() if line.startswith("data: {")]
    deltas = (each["choices"][0]["delta"].get("content") if "choices" in each else each.get("delta") for each in events)
    assert "".join(filter(None, deltas)) == said
