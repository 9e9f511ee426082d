"""Each family's real template: what is found out about it, what it is given, and what its grammar lets through."""

import json
import random
import re
from functools import cache

import jsonschema
import pytest

from baton.protocol.grammars import Grammars
from baton.protocol.jobs import Sample, Token
from baton.router.apis.openai import chat
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError
from baton.router.http.bodies import parse
from baton.router.serving.preparation import ModelContext
from baton.router.text.formats import FORMATS, THINKINGS
from baton.router.text.pipeline import ChoicePipeline, Delta
from tests.router.test_input_grammars import CASE_NAMES, CASES
from tests.support.templates import model_text, tokenizer_for

grammars_of = cache(lambda text: Grammars(text.assets))
FAMILIES = {  # its tool format, whether it shows tools, and its thinking
    "qwen3": ("hermes", True, "qwen3"),
    "qwen2_5": ("hermes", True, None),
    "qwen3_coder": ("qwen3_coder", True, None),
    "qwen3_5_think": ("qwen3_coder", True, "qwen3"),
    "llama3_1": ("llama3_json", True, None),
    "mistral_medium_3_5": ("mistral", True, "mistral"),
    "mistral_7b": ("mistral_list", True, None),
    "deepseekv3": ("deepseek_v3", False, "qwen3"),
    "deepseekv3_v6": ("deepseek_v31", False, "qwen3"),
    "kimi_k2": ("kimi_k2", True, None),
    "gptoss": ("openai", True, "openai_gptoss"),
    "smollm2": ("hermes", False, None),
    "gemma": ("hermes", False, None),
    "glm4moe": ("glm45", True, "qwen3"),
    "glm4_7": ("glm47", True, "qwen3"),
    "gemma4": ("gemma4", True, "gemma4"),
    "lfm2_2_5": ("lfm2", True, "qwen3"),
    "minimax_m2": ("minimax_m2", True, None),
    "deepseek_v32": ("deepseek_v32", True, None),
    "deepseekv4_1_flash": ("deepseek_v41", True, "qwen3"),
    "olmo3_instruct": ("hermes", False, None),  # it has a format of its own, which Baton cannot read
}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/hour"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "$defs": {"hour": {"type": "boolean"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "weather_now", "description": "Today's"}},
]
DOCUMENT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
QUESTION = [{"role": "user", "content": "Is it raining?"}]
family = pytest.mark.parametrize("name", FAMILIES)


def prepare(name, with_markers=True, **fields):
    context = ModelContext(ServedModel("m", max_model_len=100_000), model_text(name, with_markers), False)
    return chat.prepare(parse(json.dumps({"messages": QUESTION} | fields).encode(), chat.ChatRequest), context)


def prompt_of(name, **fields):
    return model_text(name).decode(prepare(name, **fields).prepared.jobs[0].prompt)


def history(encode, ids=("call_first", "call_second")):
    calls = [
        {"id": id_, "type": "function", "function": {"name": "weather", "arguments": encode({"city": city})}}
        for id_, city in zip(ids, ["Lima", "Oslo"], strict=False)
    ]
    results = [{"role": "tool", "tool_call_id": id_, "content": f"result {n}"} for n, id_ in enumerate(ids)]
    return [*QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


@family
def test_the_format_is_found_without_a_flag(name):
    template, (form, shows_tools, thinking) = model_text(name).template, FAMILIES[name]
    assert (template.format, template.shows_tools, template.thinking) == (
        FORMATS[form],
        shows_tools,
        THINKINGS.get(thinking),
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "qwen3_coder", "llama3_1", "mistral_medium_3_5"])
def test_a_conversation_with_tools_gives_the_tokens_of_transformers(name):
    ids = ["abcdefghi"]
    expected = tokenizer_for(name).apply_chat_template(history(dict, ids), tools=TOOLS, add_generation_prompt=True)
    assert (
        prepare(name, messages=history(json.dumps, ids), tools=TOOLS).prepared.jobs[0].prompt == expected["input_ids"]
    )


@family
def test_every_model_is_shown_the_tools_and_all_calls_and_results(name):
    prompt = prompt_of(name, messages=history(json.dumps), tools=TOOLS)
    assert all(prompt.count(text) == 1 for text in ("The forecast", "Lima", "Oslo", "result 0", "result 1"))
    assert "The forecast" not in prompt_of(name, tools=TOOLS, tool_choice="none")


def test_the_last_message_can_be_continued_and_templates_get_their_arguments():
    messages = [*QUESTION, {"role": "assistant", "content": "I think"}]
    expected = tokenizer_for("qwen2_5").apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert prompt_of("qwen2_5", messages=messages, continue_final_message=True) == expected
    assert prompt_of("qwen2_5", add_generation_prompt=False).endswith("raining?<|im_end|>\n")
    for fields in (
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert prompt_of("qwen3", **fields).endswith("<think>\n\n</think>\n\n")
    assert "Reasoning: high" in prompt_of("gptoss", reasoning_effort="xhigh")
    with pytest.raises(ApiError, match="takes no documents"):
        prepare("qwen3", documents=[{"text": "a"}])


def walk(name, seed, with_markers=True, **fields):
    """The answer of a model that takes any token that the grammar allows, and likes those that end things."""
    rendering, rng = prepare(name, with_markers, **fields), random.Random(seed)
    plan, whole = rendering.prepared, Delta(0)
    text, matcher = plan.text, grammars_of(plan.text).matcher(plan.jobs[0].grammar)
    pipeline, syntax = ChoicePipeline(0, text, plan.options), plan.options.syntax
    markers = [
        syntax.format.trigger,
        syntax.thinking.closing if syntax.thinking else "]",
        getattr(syntax.format.arguments, "closing", '<|"|>'),
        '"',
        "}",
        "</s>",
    ]
    while not whole.finish_reason:
        allowed = [id_ for id_, bit in enumerate(matcher.compute_logit_bias()) if bit]
        wanted = text.encode(rng.choice(markers), add_special_tokens=False)
        fits = rng.random() < 0.7 and matcher.validate_tokens(wanted) == len(wanted) and wanted[0] in allowed
        for token_id in wanted if fits else [rng.choice(allowed)]:
            assert matcher.consume_token(token_id), matcher.get_error()
            whole.extend(pipeline.push(Token("", 0, Sample(token_id), "stop" if token_id == 1 else None, 0)))
        assert len(whole.samples) < 5000
    message = rendering.content(whole, streamed=False, first=True)["message"]
    for call in message.get("tool_calls", ()):
        schema = SCHEMA if call["function"]["name"] == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
    assert whole.finish_reason == ("tool_calls" if "tool_calls" in message else "stop")
    return message


@family
@pytest.mark.parametrize("with_markers", [True, False], ids=["as tokens", "spelled out"])
def test_whatever_the_grammar_allows_is_read_as_what_was_asked_for(name, with_markers):
    def answers(**fields):
        return [walk(name, seed, with_markers, tools=TOOLS, **fields) for seed in range(12)]

    def names(answers):
        return {tuple(call["function"]["name"] for call in answer.get("tool_calls", ())) for answer in answers}

    required = answers(tool_choice="required")
    assert () not in names(required)
    assert {answer["content"] for answer in required} == {None}
    assert (max(map(len, names(required))) > 1) == (FORMATS[FAMILIES[name][0]].between is not None)
    assert names(answers(tool_choice={"type": "function", "function": {"name": "weather"}})) == {("weather",)}
    assert max(map(len, names(answers(parallel_tool_calls=False)))) == 1

    either = answers(response_format={"type": "json_schema", "json_schema": {"schema": DOCUMENT}})
    documents = [json.loads(answer["content"]) for answer in either if "tool_calls" not in answer]
    assert 0 < len(documents) < len(either)
    assert all(document in ({"ok": True}, {"ok": False}) for document in documents)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe"])
def test_a_grammar_starts_after_the_thinking(name):
    answers = [walk(name, seed, guided_regex="[0-9]{3}") for seed in range(20)]
    assert all(re.fullmatch("[0-9]{3}", answer["content"]) for answer in answers)
    assert any(answer.get("reasoning") == answer.get("reasoning_content") is not None for answer in answers)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("qwen3", "call_[0-9a-f]{24}"), ("mistral_7b", "[a-zA-Z0-9]{9}"), ("kimi_k2", r"functions\.\w+:2")],
)
def test_ids_are_in_the_familys_style(name, pattern):
    answer = walk(name, 0, messages=history(json.dumps), tools=TOOLS, tool_choice="required")
    assert re.fullmatch(pattern, answer["tool_calls"][0]["id"])


def allows(name, answer, **fields):
    plan = prepare(name, **fields).prepared
    tokens = [*plan.text.encode(answer, add_special_tokens=False), 1]
    return grammars_of(plan.text).matcher(plan.jobs[0].grammar).validate_tokens(tokens) == len(tokens)


def test_llamas_bare_calls_do_not_crowd_out_a_document():
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    for answer in (
        '{"answer": "Bob"}',
        '{"name":"Bob"}',
        '{"name": "Bob", "a": 1}',
        '{"name": "weather_now", "parameters": {}}',
    ):
        assert allows("llama3_1", answer, **fields)


def test_qwen3_coder_writes_every_kind_of_string_bare():
    properties = {
        "maybe": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "code": {"$ref": "#/$defs/code"},
        "next": {"$ref": "#"},
    }
    root = {"type": "object", "properties": properties, "$defs": {"code": {"type": "string", "pattern": "^[0-9]+$"}}}

    def call(key, value):
        answer = f"<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
        return allows("qwen3_coder", answer, tools=[{"function": {"name": "f", "parameters": root, "strict": True}}])

    assert all([call("maybe", "a b"), call("maybe", "null"), call("code", "12"), call("next", '{"code": "1"}')])
    assert not any([call("maybe", "too long"), call("code", "x"), call("next", '{"code": 1}'), call("other", "1")])


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "qwen3"])
def test_a_developer_message_after_a_system_message_reaches_the_model(name):
    messages = [{"role": "system", "content": "Be kind."}, {"role": "developer", "content": "Be brief."}, *QUESTION]
    assert re.search("Be kind.*Be brief", prompt_of(name, messages=messages), re.DOTALL)


def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced():
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "string", "pattern": "(?<=a)b"}}}}
    assert prepare("qwen3", tools=[*TOOLS, {"function": function}], tool_choice="required").prepared.jobs[0].grammar
    with pytest.raises(ApiError, match=r"tools\[2] cannot be enforced"):
        prepare("qwen3", tools=[*TOOLS, {"function": function | {"strict": True}}])


def allowed_calls(name, tool, key, values):
    """For each value, whether the grammar of a forced call lets the model write it as the argument `key`."""
    plan = prepare(name, tools=[tool], tool_choice="required").prepared
    syntax, matcher = plan.options.syntax, grammars_of(plan.text).matcher(plan.jobs[0].grammar)
    reasoning = syntax.thinking.closing if syntax.starts_thinking else ""
    answers = (reasoning + syntax.format.write([("f", {key: value})]) for value in values)
    tokenized = ([*plan.text.encode(answer, add_special_tokens=False), 1] for answer in answers)
    return [matcher.validate_tokens(tokens) == len(tokens) for tokens in tokenized]


@family
def test_a_pattern_means_the_same_in_every_format(name):
    cases = {r"^\d{2}$": (["42"], ["٤٢", "4", "420"]), r"^\w$": (["a"], ["é"]), "^a|b$": (["ax", "xb"], ["xa", "bx"])}
    for pattern, (good, bad) in cases.items():
        parameters = {"properties": {"code": {"type": "string", "pattern": pattern}}}
        tool = {"function": {"name": "f", "parameters": parameters, "strict": True}}
        assert allowed_calls(name, tool, "code", good + bad) == [True] * len(good) + [False] * len(bad), pattern


@family
@pytest.mark.parametrize("definition", CASES, ids=CASE_NAMES)
def test_a_custom_tools_lark_grammar_is_enforced_in_every_format(name, definition):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": definition}}
    tool, (good, bad) = {"type": "custom", "custom": {"name": "f", "format": grammar}}, CASES[definition]
    assert allowed_calls(name, tool, "input", good + bad) == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize("fields", [{}, {"include_reasoning": False}], ids=["shown", "left out"])
def test_gemmas_thinking_is_not_content(fields):
    rendering, whole = prepare("gemma4", **fields), Delta(0)
    plan = rendering.prepared
    pipeline = ChoicePipeline(0, plan.text, plan.options)
    for token_id in [*plan.text.encode("<|channel>thought\nClouds.\n<channel|>Yes.", add_special_tokens=False), 1]:
        whole.extend(pipeline.push(Token("", 0, Sample(token_id), "stop" if token_id == 1 else None, 0)))
    message = rendering.content(whole, streamed=False, first=True)["message"]
    assert (message["content"], message.get("reasoning")) == ("Yes.", None if fields else "Clouds.")


def test_harmony_may_call_a_tool_after_its_thinking_budget_but_cannot_think_again():
    plan, forced = prepare("gptoss", tools=TOOLS, thinking_token_budget=1).prepared, []
    pipeline = ChoicePipeline(0, plan.text, plan.options)
    for opening in ("", "<|start|>assistant"):
        for token_id in plan.text.encode(f"{opening}<|channel|>analysis<|message|>Clouds", add_special_tokens=False):
            pipeline.push(Token("", 0, Sample(token_id), None, 0))
            if ending := pipeline.tokens_to_force():
                break
        forced.append(ending)
        for token_id in ending:
            pipeline.push(Token("", 0, Sample(token_id), None, 0))
    texts = "<|end|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
    assert forced == [plan.text.encode(text, add_special_tokens=False) for text in texts]


@pytest.mark.parametrize("arguments", ['{"city": "Li', "[1]", "7", "null", ""])
def test_any_arguments_that_a_model_wrote_can_be_sent_back(arguments):
    prompt = prompt_of("qwen3_coder", messages=history(lambda _: arguments), tools=TOOLS)
    expected = "" if arguments in ("null", "") else f"<parameter=unfinished>\n{arguments}\n</parameter>\n"
    assert f"<function=weather>\n{expected}</function>" in prompt
