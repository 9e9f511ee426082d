"""Thinking, text and tool calls are told apart in the same way however the output is cut up."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.router.text.conversation import Tool
from baton.router.text.formats import FORMATS, THINKINGS
from baton.router.text.parser import OutputParser, OutputSyntax

SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "zip": {"type": ["string", "null"]}}}
TOOLS = {
    "weather": Tool("weather", None, SCHEMA),
    "now": Tool("now", None, None),
    "sh": Tool("sh", None, {}, custom=True),
}
PARIS, NOW = ("weather", {"city": "Paris"}), ("now", {})


def parse(name, pieces, **options):
    thinking = THINKINGS["openai_gptoss" if name == "openai" else "qwen3"]
    parser = OutputParser(OutputSyntax(**{"format": FORMATS[name], "thinking": thinking, "tools": TOOLS} | options))
    parts = [part for piece in pieces for part in parser.feed(piece, ended=False)] + parser.feed("", ended=True)
    calls = [part.call for part in parts if part.kind == "call"]
    assert [call.number for call in calls] == list(range(len(calls)))
    arguments = ["".join(part.text for part in parts if part.call == call) for call in calls]
    said = ("".join(part.text for part in parts if part.kind == kind) for kind in ("reasoning", "text"))
    return *said, [(call.name, text) for call, text in zip(calls, arguments, strict=True)]


def every_way(name, output, **options):
    whole = parse(name, [output], **options)
    assert parse(name, list(output), **options) == whole
    for cut in range(len(output)):
        assert parse(name, [output[:cut], output[cut:]], **options) == whole
    return whole


OUTPUTS = [
    ("hermes", " plain < text <tool \n", "", " plain < text <tool \n", []),
    ("hermes", "<think>\nhm <b>\n</think>\n\nHi <think> there", "hm <b>", "Hi <think> there", []),
    (
        "hermes",
        '<think>a</think>Let me see.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>\n'
        '<tool_call>{"name":"now","arguments":{}}</tool_call>\nDone.',
        *("a", "Let me see.\nDone.", [PARIS, NOW]),
    ),
    ("hermes", '<tool_call>{"arguments": {"city": "Paris"}, "name": "weather"}</tool_call>', "", "", [PARIS]),
    ("hermes", '<tool_call>\n{"name": "now"}\n</tool_call>', "", "", [NOW]),
    ("hermes", "Use <tool_call>{oops}</tool_call> tags", "", "Use <tool_call>{oops}</tool_call> tags", []),
    (
        "hermes",
        r'<tool_call>{"name": "weather", "arguments": {"city": "}</tool_call>\"\\"}}</tool_call>',
        *("", "", [("weather", {"city": '}</tool_call>"\\'})]),
    ),
    (
        "qwen3_coder",
        'Ok.\n\n<tool_call>\n<function=weather>\n<parameter=city>\n 1 <b>"\n\n</parameter>\n<parameter=days>\n3\n'
        "</parameter>\n<parameter=zip>\n75001\n</parameter>\n<parameter=x>\nTrue\n</parameter>\n</function>\n</tool_call>"
        "\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        *("", "Ok.", [("weather", {"city": ' 1 <b>"\n', "days": 3, "zip": "75001", "x": True}), NOW]),
    ),
    (
        "llama3_json",
        '<|python_tag|>{"name": "weather", "parameters": {"city": "Paris"}}; {"name": "now", "parameters": {}}',
        "",
        "",
        [PARIS, NOW],
    ),
    ("llama3_json", '{"type": "function", "name": "weather", "parameters": {"city": "Paris"}}', "", "", [PARIS]),
    ("llama3_json", '{"name": "Ada", "born": 1815}', "", '{"name": "Ada", "born": 1815}', []),
    (
        "mistral",
        'Hm[TOOL_CALLS]weather[ARGS]{"city": "Paris"}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}',
        "",
        "Hm",
        [PARIS, NOW],
    ),
    (
        "mistral_list",
        '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Paris"}, "id": "abc"}, '
        '{"name": "now", "arguments": {}}]',
        *("", "", [PARIS, NOW]),
    ),
    (
        "deepseek_v3",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        *("", "", [NOW]),
    ),
    (
        "kimi_k2",
        "Sure.<|tool_calls_section_begin|> <|tool_call_begin|> functions.weather:12 <|tool_call_argument_begin|> "
        '{"city": "Paris"} <|tool_call_end|> <|tool_calls_section_end|>',
        *("", "Sure.", [PARIS]),
    ),
    (
        "openai",
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>a <| b",
        "hm",
        "a <| b",
        [],
    ),
    (
        "openai",
        "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.weather <|constrain|>json<|message|>{"city": "Paris"}',
        *("", "One moment.", [PARIS]),
    ),
    ("qwen3_coder", "Look.\n\n<function=weather>\n<parameter=city>\nParis\n</function>", "", "Look.", [PARIS]),
    ("llama3_json", '{"name": "net", "parameters": {}, "x": 2}', "", '{"name": "net", "parameters": {}, "x": 2}', []),
    ("mistral_list", '[TOOL_CALLS][{"arguments": {"city": "Paris"}, "name": "weather"}]', "", "", [PARIS]),
    ("hermes", "<think>a</think>\n\n    indented", "a", "    indented", []),
    (
        "openai",
        "<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>analysis<|message|>b",
        "b",
        "A",
        [],
    ),
    ("openai", " to=functions.now<|channel|>commentary json<|message|>{}", "", "", [NOW]),
]


@pytest.mark.parametrize(("name", "output", "reasoning", "text", "calls"), OUTPUTS, ids=range(len(OUTPUTS)))
def test_output_split_at_every_position(name, output, reasoning, text, calls):
    *said, found = every_way(name, output)
    assert (*said, [(called, json.loads(arguments)) for called, arguments in found]) == (reasoning, text, calls)


def test_a_prompt_that_has_opened_the_thinking():
    assert every_way("hermes", "hm\n</think>\n\nHi", starts_thinking=True) == ("hm", "Hi", [])
    assert every_way("hermes", "cut short </thi", starts_thinking=True) == ("cut short </thi", "", [])


def test_nothing_inside_a_document_is_markup():
    output = '{"a": "<tool_call>{\\"name\\": \\"now\\"}", "b": "<tool_call>"}'
    assert every_way("hermes", output, is_document=True) == ("", output, [])


def test_a_free_form_tool_gets_its_text():
    assert every_way("mistral", '[TOOL_CALLS]sh[ARGS]{"input": "ls \\"a\\""}') == ("", "", [("sh", 'ls "a"')])


def test_arguments_stream_before_their_call_is_complete():
    for name, start, expected in (
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": "Pa', '{"city": "Pa'),
        ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nPa", '{"city": "Pa'),
    ):
        parser = OutputParser(OutputSyntax(FORMATS[name], tools=TOOLS))
        assert "".join(part.text for part in parser.feed(start, ended=False)) == expected
        assert parser.call_is_open


def cut_up(data, output):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(output)), max_size=12)))
    return [output[start:end] for start, end in pairwise([0, *cuts, len(output)])]


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=60)
@given(st.data(), st.lists(st.tuples(st.text('ab"\\{}<>\n é🎉'), st.integers()), min_size=1, max_size=3))
def test_any_calls_are_read_back(name, data, values):
    form = FORMATS[name]
    calls = [("weather", {"city": city, "days": days}) for city, days in values[: 1 if form.between is None else 3]]
    output = form.write(calls)
    *said, found = parse(name, cut_up(data, output))
    assert (*said, [(called, json.loads(arguments)) for called, arguments in found]) == ("", "", calls)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=150)
@given(st.data())
def test_even_broken_output_does_not_depend_on_the_cuts(name, data):
    form = FORMATS[name]
    call = form.write([("weather", {"city": "x"})])
    junk = [
        form.trigger,
        form.tail,
        form.last,
        form.text_prefix,
        "<think>",
        "</think>",
        "<|end|>",
        " ",
        "\n",
        "a",
        "{",
        '"',
    ]
    fragments = st.sampled_from([call, *junk]) | st.slices(len(call)).map(lambda part: call[part.start : part.stop])
    output = "".join(data.draw(st.lists(fragments, max_size=8)))
    assert parse(name, cut_up(data, output)) == parse(name, list(output)) == parse(name, [output])
