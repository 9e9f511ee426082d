"""Speculative decoding through the split, a move and a kill."""

import signal

import pytest

from tests.support.engines import generate, job, load, random_tokens

PROMPT, OPTIONS = (
    random_tokens(40, 0),
    {"max_tokens": 600, "temperature": 0.3, "allowed_token_ids": (5, 6, 7), "seed": 1},
)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_answer_is_the_one_without_speculative_decoding(new_cluster, tiny_model, ranks):
    cluster = new_cluster.with_workers("prefill", "decode", "decode", tensor_parallel_size=ranks)
    undisturbed = cluster.answer(PROMPT, prompt_logprobs=1, **OPTIONS)
    assert cluster.total("draft_tokens_accepted") > 50
    if ranks == 1:
        (samples,) = generate(load(tiny_model, num_speculative_tokens=0), [job(PROMPT, **OPTIONS)])
        assert list(zip(undisturbed["token_ids"], undisturbed["logprobs"], strict=True)) == [
            (sample.token_id, sample.logprob) for sample in samples
        ]
    for number in (signal.SIGTERM, signal.SIGKILL):
        with cluster.under_way(PROMPT, **OPTIONS) as stream:
            stream.decode.signal(number)
            stream.decode.wait()
            cluster.add_worker("decode", tensor_parallel_size=ranks, num_speculative_tokens=0)
            assert stream.finish() == undisturbed
