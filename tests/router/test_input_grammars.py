"""A custom tool's Lark grammar means the same in every tool-call format as it does to llguidance on plain text."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from baton.protocol.grammars import GrammarError, Grammars
from baton.router.text.input_grammar import COMMON_TERMINALS, MAX_NESTING, as_terminals
from baton.router.text.lark import Lark
from tests.support.templates import model_text

EDITS = r"""
// A list of edits, one file after another.
?start: "<<" LF edit+ ">>" LF?
edit: "new " path LF line+ -> create
    | "drop "i path LF
path: /[^\n]+/
line: ("+" | "-") /.*/ LF
%import common.LF
"""
NESTED = r"""
start: value
value: "[" (value (SEPARATOR value)*)? "]" | STRING | INT | "\\" "a".."c"~2..3
SEPARATOR: /,\s?/
%import common.ESCAPED_STRING -> STRING
%import common (INT, WS)
"""
SUMS = r"""
start: line | line start
line: sum /#.*/? "\n"
sum: sum ("+" | "*") sum | "-" sum | "(" sum ")" | NUMBER | ESCAPED_STRING
%import common (NUMBER, ESCAPED_STRING, WS_INLINE)
%ignore WS_INLINE
"""
CASES = {
    EDITS: (
        ['<<\nnew a b.txt\n+say "é\\n"\t</x>\n-\n>>', "<<\nDROP x\ndrop y\n>>\n"],
        ["", "<<\n>>", "<<\nnew a\n>>", "<<\nnew a\n+x\ny\n>>", "<<\ndrop x\n>>\n\n"],
    ),
    NESTED: (
        ["7", '[[1,\n2],"a\\"b",[]]', "[\\abc,\t\\ca]", "[" * MAX_NESTING + "]" * MAX_NESTING],
        ["", "[1", "[1]]", '"a"b"', "\\a", "\\abd", "[1,\n\n2]"],
    ),
    SUMS: (
        ['1 + \t"a" * -(2.5) # "b"\t\n3\n', "+".join("1" * 60) + "\n", "1\n" * 60],
        ["", "1", "1 +\n", "(1\n", "1 2\n"],
    ),
}
CASE_NAMES = ["edits", "nested", "sums"]


@cache
def grammars():
    return Grammars(model_text("qwen3").assets)


def accepts(grammar, text):
    matcher = grammars().matcher(grammar)
    tokens = grammars().tokenizer.tokenize_str(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def converted(definition, in_json_string):
    lark = Lark({}, str)
    return lark.grammar(lark.terminal(as_terminals(lark, definition, in_json_string)))


def verdicts(definition, text):
    """Whether the text is accepted by the grammar as it was given, and by each form that Baton makes of it."""
    return {
        accepts(LLMatcher.grammar_from_lark(definition), text),
        accepts(converted(definition, in_json_string=False), text),
        accepts(converted(definition, in_json_string=True), json.dumps(text, ensure_ascii=False)[1:-1]),
    }


@pytest.mark.parametrize("definition", CASES, ids=CASE_NAMES)
def test_each_form_accepts_the_same_texts(definition):
    good, bad = CASES[definition]
    assert [verdicts(definition, text) for text in good + bad] == [{True}] * len(good) + [{False}] * len(bad)


@pytest.mark.parametrize("name", COMMON_TERMINALS)
def test_the_common_terminals_are_llguidances(name):
    texts = [
        "7",
        "f",
        "Q",
        "-12",
        "1.",
        "+.5e-3",
        "2E4",
        "e4",
        "ab",
        "_a1",
        '"a\\"b"',
        '"',
        " \t",
        "\r",
        "\n",
        "\r\n\n",
    ]
    texts += ["# a", "// a", "/* a\n * b */", "/* a */ b */", "-- a", "-- a\n"]
    found = [verdicts(f"start: {name}\n%import common.{name}\n", text) for text in texts]
    assert all(len(each) == 1 for each in found) and {True} in found


PIECES = [".", "(?s:.)", r"\s", r"\S", r"\W", '"', r"\\", r"\n", "n", '[^"]', r"[\x00-\x7f&&[^n]]", r"\x{22}", "(?i:N)"]


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(PIECES), st.sampled_from(["", "*", "{2}"])).map("".join), min_size=1, max_size=3
    ),
    st.sampled_from(["", "s", "i"]),
    st.text('"\\\n\t\x01nN é', min_size=1, max_size=3),
)
def test_any_terminal_matches_a_text_exactly_if_its_escaped_form_matches_that_texts_json(pieces, flags, text):
    assert len(verdicts(f"start: /{''.join(pieces)}/{flags}\n", text)) == 1


def test_hexadecimal_escapes_priorities_and_verbose_patterns():
    definition = 'start: A B\nA.2: "\\x41\\\\x"\nB: / [ ]\\#  # a comment\n b+ /x'
    for in_json_string, good in ((False, r"A\x #bb"), (True, r"A\\x #bb")):
        grammar = converted(definition, in_json_string)
        assert (accepts(grammar, good), accepts(grammar, good.replace("bb", " b"))) == (True, False)


def test_no_terminal_can_end_the_json_string_or_leave_an_escape_open():
    grammar = converted(r"start: /[\s\S]+/i", in_json_string=True)
    assert accepts(grammar, r"a\"\\\n\u0001")
    assert not any(accepts(grammar, text) for text in ['a"', "a\\", "a\n", r"\N", r"\x"])


def test_a_grammar_that_doubles_with_each_rule_stays_small():
    rules = "".join(f"r{number}: r{number + 1} r{number + 1}\n" for number in range(35))
    assert len(converted(f'start: r0\n{rules}r35: "a"', in_json_string=True)) < 3000


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ('start: "a"\nother: %json {}', "line 2 .* '%json"),
        ("start: @answer", "line 1 .* '@answer'"),
        ('start: "a', "line 1"),
        (r'start: "\q"', "unknown escape"),
        (r'start: "\ud800"', "unknown escape"),
        ("%import common.NOTHING", "common.NOTHING"),
        ("start: /[a/", "not valid"),
        ("start: other", "does not define other"),
        ('start: "a"\nstart: "b"', "defines start twice"),
        ('start: A\nA: "(" A ")" | "a"', "terminal A is recursive"),
        ("start: A\nA: start", "terminal A uses the rule start"),
        ('start: "a"\n"b"', "is no rule"),
    ],
)
def test_what_cannot_be_enforced_is_named(definition, cause):
    with pytest.raises(GrammarError, match=cause):
        converted(definition, in_json_string=True)
