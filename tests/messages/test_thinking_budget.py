"""A thinking budget closes the reasoning, in every chat API and however the job is served."""

import json
import signal

import pytest

from tests.messages.test_messages import ASK, both_ways
from tests.responses.test_tools import PORT
from tests.support.cluster import MODEL, Cluster, events
from tests.support.templates import tokenizer_for
from tests.support.tiny_models import save_model


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template opens the reasoning, and its random weights would hardly ever close it."""
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), tokenizer_for("qwen3")
    tokenizer.chat_template += "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
    tokenizer.save_pretrained(save_model(folder / "model"))
    with Cluster(folder, folder / "model") as cluster:
        cluster.closing = tokenizer.encode("</think>", add_special_tokens=False)
        letters = [tokenizer.convert_tokens_to_ids(letter) for letter in "abcdefghij"]
        cluster.sampling = {"seed": 5, "logit_bias": dict.fromkeys(map(str, letters), 100)}
        yield cluster.with_workers("prefill", "decode", "decode")


def chat(cluster, **fields):
    body = {"messages": ASK, "max_tokens": 30, "return_token_ids": True} | cluster.sampling | fields
    reply = cluster.http.post("/v1/chat/completions", json=body)
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]


def test_all_three_apis_close_the_reasoning_at_the_same_token(thinker):
    free, cut = chat(thinker), chat(thinker, thinking_token_budget=10, logprobs=True)
    assert (len(free["message"]["reasoning"]), free["message"]["content"]) == (30, "")
    assert cut["token_ids"][: 10 + len(thinker.closing)] == free["token_ids"][:10] + thinker.closing
    thought, answer = cut["message"]["reasoning"], cut["message"]["content"]
    assert (thought, len(answer)) == (free["message"]["reasoning"][:10], 20 - len(thinker.closing))
    assert cut["logprobs"]["content"][10]["logprob"] == 0
    message = both_ways(thinker, thinker.sampling, max_tokens=30, thinking={"type": "enabled", "budget_tokens": 10})
    assert (message.content[0].thinking, message.content[1].text) == (thought, answer)
    for background in (False, True):
        extra = thinker.sampling | {"thinking_token_budget": 10}
        fields = {"model": MODEL, "input": ASK, "max_output_tokens": 30, "background": background, "extra_body": extra}
        response = list(thinker.client.responses.create(**fields, stream=True))[-1].response
        assert (response.output[0].content[0].text, response.output_text) == (thought, answer)


def test_the_edges_of_a_budget(thinker):
    assert "reasoning" not in chat(thinker, thinking_token_budget=0)["message"]
    assert chat(thinker, thinking_token_budget=-1) == chat(thinker) == chat(thinker, thinking_token_budget=30)
    last = chat(thinker, thinking_token_budget=29)
    assert (last["token_ids"][-1], len(last["token_ids"]), last["finish_reason"]) == (thinker.closing[0], 30, "length")


def test_a_grammar_goes_on_after_the_forced_end(thinker):
    schema = {"type": "json_schema", "json_schema": {"schema": PORT | {"additionalProperties": False}}}
    choice = chat(thinker, thinking_token_budget=7, response_format=schema, max_tokens=300)
    assert (len(choice["message"]["reasoning"]), json.loads(choice["message"]["content"])) == (7, {"port": "Brest"})


def test_the_budget_holds_after_a_recovery(thinker):
    expected = chat(thinker, thinking_token_budget=20, max_tokens=40)["token_ids"]
    body = {"messages": ASK, "max_tokens": 40, "return_token_ids": True, "stream": True, "thinking_token_budget": 20}
    (brake := thinker.folder / "brake").touch()
    with thinker.http.stream("POST", "/v1/chat/completions", json=body | thinker.sampling) as reply:
        chunks = events(reply)
        taken = [next(chunks) for _ in range(5)]
        thinker.decode_worker_of(reply).kill()
        brake.unlink()
        tokens = [each for chunk in (*taken, *chunks) for each in chunk["choices"][0].get("token_ids", ())]
    assert tokens == expected
    assert thinker.metric("baton_recoveries_total") == 1


def test_the_budget_holds_on_a_draining_worker_that_has_no_successor(thinker, tmp_path):
    expected = chat(thinker, thinking_token_budget=20, max_tokens=40)["token_ids"]
    body = {"messages": ASK, "max_tokens": 40, "return_token_ids": True, "stream": True, "thinking_token_budget": 20}
    with Cluster(tmp_path, thinker.model) as cluster:
        cluster.add_router(recovery_timeout=5)
        (tmp_path / "brake").touch()
        with cluster.with_workers("decode").http.stream(
            "POST", "/v1/chat/completions", json=body | thinker.sampling
        ) as reply:
            chunks = events(reply)
            taken = [next(chunks) for _ in range(3)]
            cluster.workers[0].signal(signal.SIGTERM)
            assert [
                each for chunk in (*taken, *chunks) for each in chunk["choices"][0].get("token_ids", ())
            ] == expected
