"""Beam search, against `generate`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.models.oracle import logprobs_of, oracle_of, save_family
from tests.support.cluster import Cluster, essence, events
from tests.support.engines import random_tokens
from tests.support.processes import wait_for

STOPS = list(range(1, 331, 14))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("model"), "llama", dtype=torch.float32)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, model):
    with Cluster(tmp_path_factory.mktemp("beams"), model) as running:
        yield running.with_workers("prefill", "decode")


def expected(model, prompt, width, max_tokens, length_penalty=1.0, stops=(), min_tokens=0):
    options = {"length_penalty": length_penalty, "early_stopping": False} if width > 1 else {}
    rows = oracle_of(model).generate(
        torch.tensor([prompt]),
        num_beams=width,
        num_return_sequences=width,
        do_sample=False,
        max_new_tokens=max_tokens,
        min_new_tokens=min_tokens,
        eos_token_id=list(stops) or None,
        pad_token_id=0,
        **options,
    )
    answers = [row[len(prompt) :].tolist() for row in rows]
    return [tokens[: next((n + 1 for n, token in enumerate(tokens) if token in stops), None)] for tokens in answers]


def search(cluster, prompt, width, max_tokens, stops=(), **fields):
    reply = cluster.complete(
        prompt, use_beam_search=True, n=width, max_tokens=max_tokens, stop_token_ids=stops, **fields
    )
    return [choice["token_ids"] for choice in reply["choices"]]


@pytest.mark.parametrize(
    ("length", "width", "max_tokens", "options"),
    [
        (5, 4, 40, {}),
        (32, 3, 20, {}),
        (47, 2, 1, {}),
        (20, 1, 20, {"stops": STOPS}),
        (20, 5, 40, {"stops": STOPS}),
        (21, 5, 40, {"stops": STOPS, "length_penalty": 0.0}),
        (22, 5, 40, {"stops": STOPS, "length_penalty": 2.0}),
        (23, 30, 20, {"stops": STOPS, "length_penalty": -1.0, "min_tokens": 6}),
    ],
)
def test_beams_match_generate_through_the_split(cluster, model, length, width, max_tokens, options):
    prompt = random_tokens(length, length)
    assert search(cluster, prompt, width, max_tokens, **options) == expected(
        model, prompt, width, max_tokens, **options
    )


def test_the_best_of_a_wider_search_is_given_with_its_logprobs_streamed_or_not(cluster, model):
    prompt, fields = random_tokens(20, 0), {"use_beam_search": True, "best_of": 4, "max_tokens": 12}
    answer = cluster.answer(prompt, **fields)
    assert answer["token_ids"] == expected(model, prompt, 4, 12)[0]
    own = logprobs_of(oracle_of(model), prompt, answer["token_ids"])[range(12), answer["token_ids"]]
    torch.testing.assert_close(torch.tensor(answer["logprobs"]), own, atol=5e-4, rtol=0)
    assert max(map(len, answer["top_logprobs"])) <= 3
    assert cluster.streamed_answer(prompt, **fields) == answer
    both = [random_tokens(9, 1), prompt]
    assert search(cluster, both, 2, 5) == [beam for each in both for beam in expected(model, each, 2, 5)]


@pytest.mark.parametrize(
    "field", [{"logit_bias": {"5": 1}}, {"regex": "a+"}, {"repetition_penalty": 2}, {"echo": True}]
)
def test_a_beam_search_refuses_logits_processors(cluster, field):
    assert cluster.post("hello", use_beam_search=True, **field).json()["error"]["param"] == "use_beam_search"


def test_beams_share_blocks_and_outlast_a_small_pool_and_few_rows(serve, model):
    """Eight copies of one prompt would not fit."""
    cluster = serve(model, ["decode"], kv_cache_tokens=640, max_num_seqs=3, tensor_parallel_size=2)
    prompts = [random_tokens(250, seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda prompt: search(cluster, prompt, 8, 30), prompts))
    assert found == [expected(model, prompt, 8, 30) for prompt in prompts]
    assert cluster.total("preemptions")
    refused = cluster.post(prompts[0], use_beam_search=True, n=8, max_tokens=300)
    assert (refused.status_code, "lower max_tokens" in refused.text) == (400, True)


def test_a_search_starts_again_when_its_worker_dies(serve, model):
    cluster, prompt = serve(model, ["decode", "decode"]), random_tokens(20, 0)
    (brake := cluster.folder / "brake").touch()
    with cluster.stream(prompt, use_beam_search=True, best_of=3, max_tokens=60) as reply:
        worker = cluster.decode_worker_of(reply)
        wait_for(lambda: cluster.figures(worker)["steps"] > 3, "the search to be under way")
        worker.kill()
        brake.unlink()
        assert essence(events(reply))["token_ids"] == expected(model, prompt, 3, 60)[0]
    assert cluster.metric("baton_recoveries_total") == 1
