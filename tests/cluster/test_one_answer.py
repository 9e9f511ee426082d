"""Promise 1: tokens, logprobs and usage are the same to the last bit, however a request is run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import random_tokens

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 2  # layers, K and V, heads, head size, tokens, float16
OPTIONS = [
    {},
    {"temperature": 0},
    {"temperature": 1.7},
    {"top_k": 5},
    {"top_p": 0.6},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": -5},
    {"stop": ["e", "o"], "max_tokens": 200},
    {"stop_token_ids": list(range(40)), "max_tokens": 200},
    {"min_p": 0.2, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"logit_bias": {"1": 6, "9": 3}, "min_tokens": 10, "ignore_eos": False},
    {"stop_regex": "[a-z] ", "include_stop_str_in_output": True, "max_tokens": 200},
    {"guided_json": {"type": "array", "items": {"type": "integer"}}},
    {"logits_processors": ["up"], "custom_params": {"step": 3}},
]


def at_once(cluster, prompts, **fields):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: cluster.answer(prompt, **fields), prompts))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_split_or_not_streamed_or_not(split, whole, options):
    prompt = random_tokens(100, str(options))
    received = split.total("kv_bytes_received")
    answer = split.answer(prompt, **options)
    assert len(answer["token_ids"]) > 1
    assert split.total("kv_bytes_received") - received == 7 * BLOCK_BYTES
    assert split.streamed_answer(prompt, **options) == answer
    assert whole.answer(prompt, **options) == answer
    assert whole.streamed_answer(prompt, **options) == answer
    assert whole.total("kv_bytes_received") == 0


def test_the_seed_decides(split):
    assert len({tuple(split.answer([5, 6], seed=seed)["token_ids"]) for seed in (1, 1, 2, None, None)}) == 4


@pytest.mark.parametrize("name", ["split", "whole"])
def test_alone_or_among_sixteen_others(request, name):
    cluster = request.getfixturevalue(name)
    prompts = [random_tokens(3 + 41 * n, n) for n in range(17)]
    alone = [cluster.answer(prompt, max_tokens=150, cache_salt="alone") for prompt in prompts]
    assert at_once(cluster, prompts, max_tokens=150, cache_salt="together") == alone


def test_cold_or_cached_and_only_missing_blocks_are_sent(split):
    def run(prompt, **fields):
        before = [split.total(field) for field in ("kv_bytes_sent", "kv_bytes_received", "prompt_tokens_computed")]
        reply = split.complete(prompt, **fields)
        after = [split.total(field) for field in ("kv_bytes_sent", "kv_bytes_received", "prompt_tokens_computed")]
        sent, received, computed = (b - a for a, b in zip(before, after, strict=True))
        assert sent == received
        return reply["choices"], (
            sent / BLOCK_BYTES,
            computed,
            reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        )

    prompt = random_tokens(600, "cached")
    longer = prompt[:500] + random_tokens(140, "tail")
    (cold, cold_cost), (warm, warm_cost), (partly, partly_cost) = run(prompt), run(prompt), run(longer)
    assert warm == cold
    assert (cold_cost, warm_cost, partly_cost) == ((38, 600, 0), (1, 8, 592), (9, 144, 496))
    assert run(longer, cache_salt="another tenant") == (partly, (40, 640, 0))
    assert split.figures(split.workers[1])["prompt_tokens_computed"] == 0


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("decode",)], ids="+".join)
def test_preempted_or_not(new_cluster, whole, roles):
    cluster = new_cluster.with_workers(*roles, kv_cache_tokens=512)
    prompts = [random_tokens(20 + n, n) for n in range(8)]
    assert at_once(cluster, prompts, max_tokens=400) == [whole.answer(prompt, max_tokens=400) for prompt in prompts]
    assert cluster.total("preemptions") > 0


def test_with_split_auto_only_a_short_uncached_prompt_stays_on_the_decode_worker(new_cluster, whole):
    new_cluster.add_router(split="auto")
    cluster = new_cluster.with_workers("prefill", "decode")
    long = random_tokens(300, 0)
    for prompt, is_split in ((long[:64], False), (long, True), (long + random_tokens(30, 1), False)):
        reply = cluster.post(prompt)
        assert reply.headers["x-baton-decode-worker"] == cluster.workers[1].id
        assert reply.headers.get("x-baton-prefill-worker") == (cluster.workers[0].id if is_split else None)
        assert reply.json()["choices"] == whole.complete(prompt)["choices"]
    assert cluster.total("kv_bytes_received") == (19 - 4) * BLOCK_BYTES


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_in_bfloat16_and_integer_arithmetic_split_cached_batched_or_recovered(new_cluster, quantization):
    cluster = new_cluster.with_workers("prefill", "decode", "decode", arithmetic="bfloat16", quantization=quantization)
    prompts, long = [random_tokens(20 + 41 * n, n) for n in range(5)], {"max_tokens": 600, "top_k": 40}
    alone = [cluster.answer(prompt, cache_salt="alone", **long) for prompt in prompts]
    assert cluster.total("kv_bytes_received") > 0
    assert at_once(cluster, prompts, cache_salt="alone", **long) == alone
    with cluster.under_way(prompts[-1], **long) as stream:
        stream.decode.kill()
        assert stream.finish() == alone[-1]
    assert cluster.metric("baton_recoveries_total") == 1
    cluster.workers[0].kill()
    assert at_once(cluster, prompts, cache_salt="not split", **long) == alone
