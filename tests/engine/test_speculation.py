"""Prompt look-up: it saves steps, and changes no bit of an answer."""

import random

import pytest
from msgspec import structs

from baton.engine.spec_decode.ngram_proposer import NgramProposer
from tests.support.engines import generate, job, load, random_tokens

FEW = {"allowed_token_ids": (5, 6, 7)}
"""A random model repeats itself only if it has little choice."""


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, **FEW},
        {"temperature": 0.3, "top_k": 2, **FEW},
        {"temperature": 0.3, "logit_bias": {5: 20, 6: 20, 9: 17}, "stop_token_ids": (9,), "min_tokens": 30},
    ],
    ids=str,
)
@pytest.mark.parametrize("pool", [4096, 160])
def test_tokens_and_logprobs_are_those_without_it(tiny_model, options, pool):
    jobs = [job(random_tokens(3 + 7 * n, n), 100 + n, seed=n, **options) for n in range(4)]
    expected = generate(load(tiny_model, num_speculative_tokens=0), jobs)
    engine = load(tiny_model, kv_cache_tokens=pool)
    assert generate(engine, jobs) == expected
    assert [generate(engine, [each])[0] for each in jobs] == expected
    assert 20 < engine.scheduler.draft_tokens_accepted < engine.scheduler.draft_tokens
    assert bool(engine.scheduler.preemptions) == (pool < 4096)


def test_the_kv_of_a_rejected_draft_token_never_enters_the_cache(tiny_model):
    first, engine = job([5, 6, 7], 200, temperature=0.5, **FEW), load(tiny_model)
    answer = [sample.token_id for sample in generate(engine, [first])[0]]
    assert engine.scheduler.draft_tokens - engine.scheduler.draft_tokens_accepted > 5
    second = structs.replace(first, prompt=first.prompt + answer)
    assert generate(engine, [second]) == generate(load(tiny_model, num_speculative_tokens=0), [second])


def test_a_job_whose_penalties_read_the_answer_gets_no_draft_tokens(tiny_model):
    engine = load(tiny_model)
    generate(engine, [job([5, 6, 7], 60, temperature=0, presence_penalty=0.01, **FEW)])
    assert engine.scheduler.draft_tokens == 0


def test_it_copies_what_followed_the_longest_match():
    tokens = [1, 2, 3, 4, 50, 51, 52, 9, 3, 4, 60, 61, 9, 1, 2, 3, 4]
    assert NgramProposer(tokens).propose(3, 0) == (50, 51, 52)
    assert NgramProposer([1, 2, 3, 4]).propose(3, 0) == ()


def test_it_backs_off_while_its_drafts_are_rejected_and_resumes_when_they_would_be_accepted():
    rng, tokens = random.Random(0), [0]
    proposer = NgramProposer(tokens)

    def drafted_over(more):
        count = 0
        for token in more:
            count += len(proposer.propose(7, 0.3))
            tokens.append(token)
        return count

    drafted_over(rng.choices(range(12), k=3000))
    assert drafted_over(rng.choices(range(12), k=500)) < 10
    drafted_over(tokens[100:140])
    assert drafted_over(tokens[140:160]) == 20 * 7
