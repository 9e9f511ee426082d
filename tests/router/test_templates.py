"""With every real chat template, all that a client says reaches the model, and the model's calls are read back."""

import json
import logging
import re
from functools import cache

import pytest

from baton.router.apis.openai.chat import ChatRequest
from baton.router.errors import ApiError
from baton.router.http.bodies import parse
from baton.router.text.chat_template import QUESTION, ChatTemplate
from baton.router.text.conversation import Call, Tool, Turn
from baton.router.text.formats import FORMATS
from baton.router.text.prompting import render_prompt
from tests.router.test_parser import every_way
from tests.support import templates

template_named = cache(templates.chat_template)
every_template = pytest.mark.parametrize("name", templates.names())

DAY = {"type": "integer", "enum": [1, 2], "default": 1}
CODE = {"type": "string", "pattern": "SAID_pattern", "format": "SAID_format"}
PORT = {"type": "object", "properties": {"name": {"type": ["string", "null"], "description": "SAID_nested"}}}
TIDE = {"name": "tide", "description": "SAID_tool", "parameters": {"type": "object", "properties": {"day": DAY}}}
LOCK = {"name": "lock", "description": "?", "parameters": {"type": "object", "properties": {"code": CODE}}}
BERTH = {"name": "berth", "parameters": {"properties": {"port": {"$ref": "#/$defs/port"}}, "$defs": {"port": PORT}}}


def said(role, word, **fields):
    return {"role": role, "content": f"SAID_{word}", **fields}


def calls(*words):
    functions = {word: {"name": "tide", "arguments": json.dumps({"day": f"SAID_{word}"})} for word in words}
    return [{"id": f"call_{word}", "type": "function", "function": function} for word, function in functions.items()]


def result(word):
    return said("tool", f"result_{word}", tool_call_id=f"call_{word}")


CONVERSATIONS = {
    "an agent's": [
        *(said("system", "rules"), said("user", "question"), {"role": "assistant", "tool_calls": calls("one")}),
        *(result("one"), said("developer", "reminder"), said("user", "again")),
    ],
    "parallel calls beside text": [
        *(said("system", "rules"), said("developer", "more"), said("user", "context"), said("user", "question")),
        *(said("assistant", "aside", tool_calls=calls("one", "two")), result("one"), result("two")),
        *(said("assistant", "answer"), said("user", "again")),
    ],
    "a greeting, and a system message between a call and its result": [
        *(said("assistant", "greeting"), said("user", "question"), {"role": "assistant", "tool_calls": calls("one")}),
        *(said("system", "approved"), result("one")),
    ],
    "named speakers": [said("user", "question", name="SAID_ada"), said("user", "more", name="SAID_bob")],
    "a result whose call was trimmed": [said("user", "question"), result("lost"), said("user", "again")],
}


def prompt_of(template, messages, functions=(TIDE, BERTH, LOCK)):
    body = {"messages": messages, "tools": [{"type": "function", "function": function} for function in functions]}
    return render_prompt(parse(json.dumps(body).encode(), ChatRequest).conversation(), template)


def words(value):
    return re.findall(r"SAID_[a-z_]+", value if isinstance(value, str) else json.dumps(value))


@every_template
def test_all_that_a_client_says_reaches_the_model(name):
    for kind, messages in CONVERSATIONS.items():
        shown = words(prompt_of(template_named(name), messages))
        assert set(shown) == set(words([messages, TIDE, BERTH, LOCK])), kind
        assert all(shown.count(word) == 1 for word in words(messages)), kind


@every_template
def test_a_late_system_message_stays_in_its_place(name):
    messages = CONVERSATIONS["an agent's"]
    in_order = words(messages)[1:]  # Mistral's templates put the system prompt before the last user message
    assert [word for word in words(prompt_of(template_named(name), messages)) if word in in_order] == in_order


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("qwen3", "SAID_before `</think>` SAID_after"),
        ("qwen3", "SAID_before <think>SAID_within</think> SAID_after"),
        ("gemma4", "SAID_before <|channel>thought SAID_after"),
    ],
)
def test_an_answer_that_mentions_a_reasoning_marker_is_shown_whole(name, answer):
    messages = [said("user", "question"), {"role": "assistant", "content": answer}, said("user", "again")]
    assert words(prompt_of(templates.model_text(name).template, messages, functions=())) == words(messages)


def test_a_template_variable_may_have_the_name_of_one_of_batons_own():
    body = {"messages": [said("user", "question")], "chat_template_kwargs": {"turns": 1}}
    conversation = parse(json.dumps(body).encode(), ChatRequest).conversation()
    assert words(render_prompt(conversation, template_named("qwen3"))) == ["SAID_question"]


ARGUMENTS = {"city": 'L\'Aquila, "old" <b>\\ 🎉\nnorth', "days": 3, "exact": True, "hours": [1.5, "a"], "zip": "75001"}
TYPES = {"city": "string", "days": "integer", "exact": "boolean", "hours": "array", "zip": "string"}
WEATHER = Tool("weather", None, {"properties": {key: {"type": kind} for key, kind in TYPES.items()}})


def one_template_for_each_rendering():
    """Many templates write a call alike. Returns each distinct text with its format's name."""
    found = {}
    for name in templates.names():
        if (template := template_named(name)).writes_calls:
            form = template.format
            call = Call(form.new_id("weather", 0), "weather", ARGUMENTS)
            rendered = template.render_turns([QUESTION, Turn("assistant", "", calls=(call,))])
            start = next(head.start() for head in form.head_pattern.finditer(rendered) if head["name"] == "weather")
            parser = next(key for key, each in FORMATS.items() if each is form)
            found.setdefault((parser, rendered[start:].replace(call.id, form.own_id("a", "weather", 0))), name)
    return found


def test_each_parser_reads_what_its_templates_write_cut_at_every_position():
    renderings = one_template_for_each_rendering()
    for (parser, output), name in renderings.items():
        *_, found = every_way(parser, output, tools={"weather": WEATHER})
        assert [(called, json.loads(arguments)) for called, arguments in found] == [("weather", ARGUMENTS)], name
    assert FORMATS.keys() - {parser for parser, _ in renderings} <= {"deepseek_v4", "internlm", "seed_oss"}


def own_template(source):
    return ChatTemplate(source, templates.model_text("qwen3").assets)


def test_a_template_that_cannot_show_a_message_in_any_form_refuses_the_request():
    template = own_template("{{ messages[0].content }}")
    with pytest.raises(ApiError, match="leaves out the assistant message that begins 'SAID_answer'"):
        prompt_of(template, [said("user", "question"), said("assistant", "answer")], functions=())


def test_a_template_that_refuses_every_form_gives_its_reason():
    with pytest.raises(ApiError, match="refused the messages: closed today"):
        prompt_of(own_template("{{ raise_exception('closed today') }}"), [said("user", "question")], functions=())


def test_a_template_cannot_change_what_it_is_given():
    template = own_template("{% set own = [] %}{{ own.append(1) or own }}{{ messages.append(1) }}")
    with pytest.raises(ApiError, match="unsafe"):
        prompt_of(template, [said("user", "question")], functions=())


@pytest.mark.parametrize(("name", "is_named"), [("olmo3_instruct", True), ("smollm2", False), ("glm4_7", False)])
def test_an_unknown_tool_format_is_named_in_the_log(name, is_named, caplog):
    with caplog.at_level(logging.WARNING):
        templates.model_text(name).log_unknown_tool_format("the-model")
    assert ("the chat template of the-model has a tool-call format that Baton does not know" in caplog.text) == is_named
