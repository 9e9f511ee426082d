"""Sampling options and scores, against `transformers`."""

import json
from collections import Counter

import pytest
import torch
import transformers
from openai.types import Completion

from tests.support.cluster import events
from tests.support.engines import random_tokens
from tests.support.tiny_models import VOCAB_SIZE, make_tokenizer

PROMPT = random_tokens(40, "sampling")


@pytest.fixture(scope="module")
def logits_of(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0])


def penalised(logits, answer, presence_penalty=0, frequency_penalty=0, repetition_penalty=1.0, logit_bias=None):
    logits = transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty)(
        torch.tensor([PROMPT + answer]), logits[None]
    )[0]
    for token_id, count in Counter(answer).items():
        logits[token_id] -= presence_penalty + frequency_penalty * count
    for token_id, bias in (logit_bias or {}).items():
        logits[int(token_id)] += bias
    return logits


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.7},
        {"repetition_penalty": 1.8},
        {"logit_bias": {"7": 4, "8": 4.5}, "frequency_penalty": 0.2, "repetition_penalty": 1.1},
    ],
    ids=str,
)
def test_penalties_and_biases_choose_what_their_definition_does(split, logits_of, options):
    answer = split.answer(PROMPT, temperature=0, max_tokens=80, **options)
    tokens, rows = answer["token_ids"], logits_of(PROMPT + answer["token_ids"])[len(PROMPT) - 1 : -1]
    assert tokens != split.answer(PROMPT, temperature=0, max_tokens=80)["token_ids"]
    for position, row in enumerate(rows):
        assert answer["logprobs"][position] == pytest.approx(row.log_softmax(0)[tokens[position]].item(), abs=0.02)
        processed = penalised(row.clone(), tokens[:position], **options)
        assert processed.max() - processed[tokens[position]] < 0.02


def test_min_p_keeps_exactly_the_likely_tokens(split, logits_of):
    kept = transformers.MinPLogitsWarper(0.5)(None, logits_of(PROMPT)[-1:] / 2)[0].isfinite().nonzero().flatten()
    choices = split.complete([PROMPT] * 3, min_p=0.5, temperature=2, n=128, max_tokens=1, seed=None)["choices"]
    assert 3 < len(kept) < 25
    assert {choice["token_ids"][0] for choice in choices} == set(kept.tolist())


def test_min_tokens_holds_the_end_back_and_a_choice_says_what_stopped_it(split):
    def choice(**fields):
        (only,) = split.complete(PROMPT, ignore_eos=False, **fields)["choices"]
        return len(only["token_ids"]), only["finish_reason"], only["stop_reason"], only["matched_stop"], only["text"]

    a = make_tokenizer().convert_tokens_to_ids("a")
    assert choice(logit_bias={1: 100}) == (1, "stop", None, 1, "")
    assert choice(logit_bias={1: 100, a: 50}, min_tokens=3) == (4, "stop", None, 1, "aaa")
    assert choice(logit_bias={a: 100}, stop_token_ids=[a]) == (1, "stop", a, a, "")
    assert choice(logit_bias={a: 100}, stop="aaa", include_stop_str_in_output=True) == (3, "stop", "aaa", "aaa", "aaa")
    assert choice(logit_bias={a: 100}, stop="a", min_tokens=3) == (4, "stop", "a", "a", "aaa")
    assert choice(logit_bias={a: 100}, stop_regex=r"a\b", max_tokens=3) == (3, "stop", r"a\b", r"a\b", "aa")
    assert choice(logit_bias={a: 100}, stop_regex="a{4}") == (4, "stop", "a{4}", "a{4}", "")
    assert choice(allowed_token_ids=[0], max_tokens=2) == (2, "length", None, None, "")
    assert choice(allowed_token_ids=[0], max_completion_tokens=2, skip_special_tokens=False)[-1] == "<s><s>"


def test_best_of_returns_the_likeliest_and_counts_them_all(split):
    def merit(choice):
        return sum(choice["logprobs"]["token_logprobs"])

    prompts = [PROMPT, [5, 6]]
    everything, best = split.complete(prompts, n=5), split.complete(prompts, n=2, best_of=5, logprobs=None)
    groups = [sorted(everything["choices"][start : start + 5], key=merit, reverse=True)[:2] for start in (0, 5)]
    expected = [(index, choice["text"], None) for index, choice in enumerate(groups[0] + groups[1])]
    assert [(choice["index"], choice["text"], choice["logprobs"]) for choice in best["choices"]] == expected
    assert best["usage"]["completion_tokens"] == 10 * 24


def test_echo_scores_every_prompt_token_the_same_cached_or_not_split_or_not(split, whole, logits_of):
    prompt = random_tokens(300, "echo")
    replies = [cluster.complete(prompt, echo=True, n=2, max_tokens=3) for cluster in (split, split, whole)]
    assert replies[0]["choices"] == replies[1]["choices"] == replies[2]["choices"]
    expected = logits_of(prompt).log_softmax(1)[range(299), prompt[1:]].tolist()
    for choice in replies[0]["choices"]:
        scores = choice["logprobs"]
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert scores["token_logprobs"][1:300] == pytest.approx(expected, abs=0.02)
        assert {len(values) for values in scores.values()} == {303}
    with split.stream(prompt, echo=True, max_tokens=3) as reply:
        streamed = [choice for chunk in events(reply) for choice in chunk["choices"]]
    first = replies[0]["choices"][0]
    assert "".join(choice["text"] for choice in streamed) == first["text"]
    assert [value for each in streamed for value in each["logprobs"]["token_logprobs"]] == first["logprobs"][
        "token_logprobs"
    ]


def test_echo_with_no_new_tokens(split):
    reply = split.complete("the quick é", echo=True, max_tokens=0)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "the quick é",
        "length",
        0,
    )
    assert choice["logprobs"]["tokens"] == ["<s>", "the", " quick", " ", "bytes:\\xc3", "bytes:\\xa9"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 9, 10, 10]
    assert split.complete([5], echo=True, max_tokens=0)["choices"][0]["logprobs"]["token_logprobs"] == [None]


def test_prompt_logprobs_in_vllms_shape(split, logits_of):
    reply = split.complete(PROMPT, prompt_logprobs=2, logprobs=None)
    first, *rest = Completion.model_validate(reply).choices[0].prompt_logprobs
    assert first is None
    for token_id, entry, row in zip(PROMPT[1:], rest, logits_of(PROMPT).log_softmax(1)[:-1], strict=True):
        assert {key: each["logprob"] for key, each in entry.items()} == pytest.approx(
            {key: row[int(key)].item() for key in entry}, abs=0.02
        )
        assert (row > row[token_id] + 0.02).sum() < entry[str(token_id)]["rank"] <= (row > row[token_id] - 0.02).sum()
        assert {1, 2} <= {each["rank"] for each in entry.values()}


def test_an_installed_processor_is_chosen_by_name(split):
    def up(**params):
        return {"logits_processors": ["up"], "custom_params": params, "max_tokens": 4}

    assert split.answer([5, 10], **up(step=110))["token_ids"] == [120, 230, 340 - VOCAB_SIZE, 119]
    assert "refused custom_params: 'step'" in split.post([5], **up()).json()["error"]["message"]
    with split.stream([5], **up(step=1, fail_at=2)) as reply:
        *chunks, last = events(reply)
    assert [choice["token_ids"] for chunk in chunks for choice in chunk["choices"]] == [[6], [7]]
    assert "the logits processor up failed: out of ideas" in last["error"]["message"]
    refused = split.post([5], custom_logit_processor=json.dumps({"callable": "80049"})).json()["error"]
    assert refused["param"] == "custom_logit_processor"
    assert "(save_prompt, say, up), never code" in refused["message"]


def test_the_seed_minus_one_asks_for_a_random_one(split):
    def answers(seed):
        return {split.answer("the fox", seed=seed, temperature=2)["text"] for _ in range(3)}

    assert (len(answers(-1)), len(answers(-2))) == (3, 1)
