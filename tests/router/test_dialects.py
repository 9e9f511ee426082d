"""A test for each row of the table of other servers' fields, and for the fields that Baton takes as they are."""

from functools import partial
from pathlib import Path

import pytest

from baton.router.apis.openai.chat import ChatRequest
from baton.router.apis.openai.completions import CompletionRequest
from baton.router.apis.openai.responses.request import ResponsesRequest
from baton.router.http.dialects import DIALECTS, Alias, Harmless, Refusal
from tests.support.cluster import events
from tests.support.engines import random_tokens

BASE = {
    "messages": [{"role": "user", "content": "the fox"}],
    "seed": 1,
    "max_completion_tokens": None,
    "max_tokens": 12,
}
TAG = '{"structures": [{"begin": "a", "schema": {"const": 1}}], "triggers": ["a"]}'
SAMPLES = {  # for each target, a value that changes the answer, and what else that takes
    "max_tokens": (3, {"max_tokens": None, "allowed_token_ids": [66], "stop": "a" * 12}),
    "min_tokens": (3, {"logit_bias": {"1": 100}}),
    "repetition_penalty": (0.2, {}),
    "include_stop_str_in_output": (True, {"allowed_token_ids": [66], "stop": "aa"}),
    "request_id": ("mine", {}),
    "logits_processors": ("up", {"custom_params": {"step": 7}}),
    "custom_params": ({"step": 7}, {"logits_processors": ["up"]}),
    "chat_template_kwargs.enable_thinking": (False, {}),
    "structured_outputs.json": ({"enum": [1, 2]}, {}),
    "structured_outputs.regex": ("[0-9]{4}", {}),
    "structured_outputs.choice": (["x", "y"], {}),
    "structured_outputs.grammar": ('root ::= "g"', {}),
    "structured_outputs.structural_tag": (TAG, {"logit_bias": {"66": 100}}),
    "structured_outputs.whitespace_pattern": (
        "\t",
        {"response_format": {"type": "json_object"}, "logit_bias": {"199": 100}},
    ),
}


def rows(kind):
    return pytest.mark.parametrize("name", [name for name, row in DIALECTS.items() if isinstance(row, kind)])


def post(cluster, headers=None, **fields):
    return cluster.http.post("/v1/chat/completions", json=BASE | {"return_token_ids": True} | fields, headers=headers)


def gist(cluster, **fields):
    reply = post(cluster, **fields).json()
    return reply.get("choices"), reply.get("id") == "mine"


@rows(Alias)
def test_an_alias_does_what_its_target_does(whole, name):
    if (target := DIALECTS[name].target) == "lora_path":  # this cluster has no adapters; tests/models has
        error = post(whole, **{name: "nobody"}).json()["error"]
        assert (error["param"], "registered adapter" in error["message"]) == (name, True)
        return
    (value, others), (outer, _, inner) = SAMPLES[target], target.partition(".")
    expected = gist(whole, **others | {outer: {inner: value} if inner else value})
    assert expected[0]
    assert gist(whole, **others, **{name: value}) == expected != gist(whole, **others)


@rows(Refusal)
def test_a_refusal_names_its_field_unless_nothing_is_asked(whole, name):
    send = partial(whole.post, "a") if name in ChatRequest.model_fields else partial(post, whole)
    reply = send(**{name: "something"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
    assert DIALECTS[name].advice in reply.json()["error"]["message"]
    for value in (None, *DIALECTS[name].neutral):
        assert post(whole, **{name: value}).status_code == send(**{name: value}).status_code == 200


@rows(Harmless)
def test_a_harmless_field_changes_nothing(whole, name):
    assert gist(whole, **{name: "something"}) == gist(whole)
    assert f"field '{name}'" not in whole.router.log


def test_the_docs_name_every_row_and_every_field():
    docs = Path(__file__).parents[2] / "docs"
    assert not [name for name in DIALECTS if f"`{name}`" not in (docs / "migrating.md").read_text()]
    fields = ChatRequest.model_fields | CompletionRequest.model_fields
    assert not [name for name in fields if f"`{name}`" not in (docs / "api.md").read_text()]
    assert not [
        name
        for name in {each.alias or name for name, each in ResponsesRequest.model_fields.items()} - fields.keys()
        if f"`{name}" not in (docs / "responses.md").read_text()
    ]


def test_errors_use_the_clients_own_name(whole):
    for fields in ({"guided_regex": "("}, {"guided_choice": []}, {"ebnf": "root ::= ("}, {"max_new_tokens": 5}):
        assert post(whole, **fields).json()["error"]["param"] == next(iter(fields))


def test_the_prompt_can_be_given_as_tokens_or_cut(whole):
    assert post(whole, prompt_token_ids=[5, 6, 7]).json()["prompt_token_ids"] == [5, 6, 7]
    assert post(whole, add_special_tokens=True).json()["prompt_token_ids"][:2] == [0, 0]
    assert whole.complete([5, 6, 7], truncate_prompt_tokens=2)["choices"][0]["prompt_token_ids"] == [6, 7]
    assert whole.complete("a", add_special_tokens=False)["choices"][0]["prompt_token_ids"] == [66]


def test_tokens_can_be_named_by_id(whole):
    (choice,) = whole.complete([5], return_tokens_as_token_ids=True)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token_id}" for token_id in choice["token_ids"]]


@pytest.mark.parametrize("name", ["extra_key", "X-APC-Tenant", "X-Tenant-Id"])
def test_tenant_fields_join_the_cache_salt(whole, name):
    def cached(tenant):
        given = {"headers": {name: tenant}} if name.startswith("X-") else {name: tenant}
        reply = post(whole, prompt_token_ids=random_tokens(40, name), return_cached_tokens_details=True, **given)
        return reply.json()["sglext"]["cached_tokens_details"]["device"]

    assert [cached(tenant) for tenant in ("", "a", "b", "a")] == [0, 0, 0, 32]


def test_cache_details_come_in_a_last_chunk(whole):
    with whole.http.stream(
        "POST", "/v1/chat/completions", json=BASE | {"stream": True, "return_cached_tokens_details": True}
    ) as reply:
        last = list(events(reply))[-1]
    assert (last["choices"], list(last["sglext"])) == ([], ["cached_tokens_details"])
