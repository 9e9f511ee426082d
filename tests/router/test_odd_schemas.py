"""Tool schemas and arguments that the formats without JSON find hard."""

import json

import pytest

from baton.protocol.grammars import GrammarError
from baton.router.text.arguments.schema_grammar import SchemaGrammar
from baton.router.text.arguments.schemas import Parameters
from baton.router.text.conversation import Tool
from baton.router.text.formats import FORMATS
from baton.router.text.lark import Lark
from tests.router.test_parser import every_way

LOOP = {"$ref": "#/$defs/loop"}
LOOPING = {
    "properties": {f"key{number}": LOOP for number in range(1000)},
    "$defs": {"loop": {"anyOf": [LOOP, {"type": "string"}, LOOP]}},
}


def grammar_of(schema):
    return FORMATS["qwen3_coder"].arguments.grammar(SchemaGrammar(Lark({}, str), schema, strict=False))


def test_a_union_that_contains_itself_has_the_types_of_its_other_options():
    assert Parameters(LOOPING).types("key0") == {"string"}


def test_the_work_of_expanding_references_is_limited_for_a_whole_grammar():
    with pytest.raises(GrammarError, match="expand to over"):
        grammar_of(LOOPING)


def test_a_subschema_that_is_no_object_is_left_for_llguidance_to_refuse():
    lark = Lark({}, str)
    assert "allOf" in lark.grammar(SchemaGrammar(lark, {}, strict=False).json([LOOP]))


@pytest.mark.parametrize("parser", ["qwen3_coder", "glm47", "minimax_m2", "deepseek_v32"])
def test_a_key_may_have_angle_brackets(parser):
    arguments = {"a>b": 1, "a": "b>", "List<T>": "2"}
    types = {"a>b": {"type": "integer"}, "a": {"type": "string"}, "List<T>": {"type": "string"}}
    tools = {"f": Tool("f", None, {"properties": types})}
    *_, ((_, found),) = every_way(parser, FORMATS[parser].write([("f", arguments)]), tools=tools)
    assert json.loads(found) == arguments


def test_pythons_escape_for_a_character_past_the_basic_plane():
    output = FORMATS["lfm2"].write([("weather", {"city": "X"})]).replace("X", r"\U000e0041")
    *_, ((_, found),) = every_way("lfm2", output)
    assert json.loads(found) == {"city": "\U000e0041"}
