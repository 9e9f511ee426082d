"""No answer makes the parser raise, lose text, depend on the cuts, or do work that grows faster than the answer."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.router.text import parser
from baton.router.text.formats import FORMATS, THINKINGS, Thinking
from baton.router.text.reader import LONGEST_MATCH, Reader
from tests.router.test_parser import OUTPUTS, cut_up, parse

JUNK = [*' \n"\\{}[],:<é🎉', "1e999", r'"\ud800"', "null", '"name": ', '"arguments": ', '"parameters": ', '"sh"']
LONG = [" " * (LONGEST_MATCH - 20), "[" * 1100]
WORD = "§"
"""No name or marker can hold it, so each one must come out again."""


def call_in(name, city="x"):
    return FORMATS[name].write([("weather", {"city": city, "days": 1})])


def answers(name):
    """Well-formed answers, with pieces deleted and inserted."""
    examples = [call_in(name), *(output for own, output, *_ in OUTPUTS if own == name)]
    markers = re.findall(r"<[^<>]*>|\[\w+]", "".join(examples) + "<think></think>")
    insertions = st.sampled_from([WORD, ""]) | st.sampled_from(JUNK + LONG) | st.sampled_from(markers + examples)
    edits = st.lists(st.tuples(st.integers(0, 400), st.sampled_from([0, 0, 1, 9, 400]), insertions), max_size=6)

    def edited(text, edits):
        for place, length, insertion in edits:
            place %= len(text) + 1
            text = text[:place] + insertion + text[place + length :]
        return text

    return st.builds(edited, st.sampled_from(examples), edits) | st.text(max_size=20)


@pytest.mark.parametrize("name", FORMATS)
def test_any_answer_is_read_whole_however_it_is_cut(name):
    @settings(max_examples=60)
    @given(st.data(), answers(name), st.booleans(), st.sampled_from([False, False, False, True]))
    def check(data, output, is_document, starts_thinking):
        options = {"is_document": is_document, "starts_thinking": starts_thinking}
        reasoning, text, calls = whole = parse(name, [output], **options)
        assert parse(name, cut_up(data, output), **options) == parse(name, list(output), **options) == whole
        assert "".join([reasoning, text, *(arguments for _, arguments in calls)]).count(WORD) == output.count(WORD)

    check()


@pytest.mark.parametrize(
    "output",
    [
        '<tool_call>{"arguments": {}, "parameters": {"city": "Paris"}, "name": "weather"}',
        '<tool_call>{"arguments": ' + "[" * 5000 + "]" * 5000 + ', "name": "weather"}',
        "<tool_call>" + " " * 2000 + '{"name": "now", "arguments": {}}',
    ],
    ids=["two sets of arguments", "deep", "a long opening"],
)
def test_what_cannot_be_read_as_a_call_is_text(output):
    assert parse("hermes", [output]) == parse("hermes", list(output)) == ("", output, [])


def test_a_call_after_a_broken_one_is_found():
    broken = '<tool_call>{"name": "now</tool_call>'
    assert parse("hermes", [broken, call_in("hermes")])[1:] == (broken, [("weather", '{"city": "x", "days": 1}')])


def test_a_free_form_tool_with_other_arguments_gets_them_all():
    arguments = json.dumps({"input": "ls", "folder": "/"})
    assert parse("mistral", [f"[TOOL_CALLS]sh[ARGS]{arguments}"])[2] == [("sh", arguments)]


XML = "<tool_call>\n<function=weather>\n<parameter="
ENDLESS = {  # the format, how the answer starts, and what it repeats
    "white space": ("hermes", "", " \n"),
    "white space after text": ("hermes", "a", " \n"),
    "white space in thinking": ("hermes", "<think>a", " \n"),
    "white space in an opening": ("hermes", "<tool_call>", " \n"),
    "white space in a value": ("qwen3_coder", f"{XML}city>\na", " \n"),
    "a key": ("qwen3_coder", XML, "ab"),
    "a value": ("qwen3_coder", f"{XML}days>\n", "12"),
    "an argument": ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "', "ab"),
    "a channel": ("openai", "<|channel|>", "ab"),
    "an id": ("mistral", "[TOOL_CALLS]now[CALL_ID]", "ab"),
    "calls": ("hermes", "", call_in("hermes")),
    "calls inside calls": ("hermes", "", "<tool_call>{"),
    "starts of a long marker": ("hermes", "[", "a" * 98 + " "),
}


@pytest.mark.parametrize("kind", ENDLESS)
@pytest.mark.parametrize("piece", [8, 10**6], ids=["in tokens", "at once"])
def test_work_grows_no_faster_than_the_answer(kind, piece, monkeypatch):
    class CountingReader(Reader):
        """Charges each look at the text with its whole length."""

        work = 0

        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if name == "text":
                CountingReader.work += len(value)
            return value

    def work(length):
        name, start, unit = ENDLESS[kind]
        output, CountingReader.work = start + unit * (length // len(unit)), 0
        thinking = Thinking("[", "a" * 99 + "b") if start == "[" else THINKINGS["qwen3"]
        parse(name, [output[place : place + piece] for place in range(0, len(output), piece)], thinking=thinking)
        return CountingReader.work

    monkeypatch.setattr(parser, "Reader", CountingReader)
    assert work(40_000) < 5 * work(10_000)
