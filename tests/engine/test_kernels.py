"""The compiled kernels: against the reference back end, and against themselves bit for bit."""

import logging
import threading
from collections import Counter

import numpy as np
import pytest
import torch

from baton.engine import builder
from baton.engine.kernels.cpu import CpuKernels
from baton.engine.kernels.cpu_arithmetic import CpuArithmetic
from baton.engine.kernels.native_library import usable_builds
from baton.engine.kernels.sampling import ReferenceSampler, SamplingMetadata, gumbel_noise
from baton.engine.platform.host import Core, CoreShare
from baton.engine.sample.sampler import noise_key
from baton.runtime.startup import StartupError
from tests.support.engines import generate, job, load, random_tokens
from tests.support.processes import wait_for
from tests.support.sampling_cases import awkward_logits, random_draws
from tests.support.tiny_models import VOCAB_SIZE, save_model


@pytest.fixture(params=usable_builds() or ["base"])
def build(request, monkeypatch):
    monkeypatch.setattr(builder, "usable_builds", lambda: [request.param])
    return request.param


def test_the_compiled_kernels_are_the_default(tiny_model):
    assert load(tiny_model).kernels == f"cpu-{usable_builds()[-1]}"


def test_without_them_the_engine_warns_and_still_runs(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(builder, "usable_builds", list)
    with caplog.at_level(logging.WARNING):
        engine = load(tiny_model)
    assert engine.kernels == "reference"
    assert "install a C++ compiler" in caplog.text
    assert len(generate(engine, [job([5, 6], 3)])[0]) == 3
    with pytest.raises(StartupError, match="not built"):
        load(tiny_model, kernels="cpu")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("kv_dtype", "block_size", "tolerance"), [("float32", 48, 1e-4), ("float16", 16, 3e-3)])
def test_logits_match_the_reference_back_end(tiny_model, build, dtype, kv_dtype, block_size, tolerance):
    jobs = [job(random_tokens(n, n), 3, temperature=0, logprobs=VOCAB_SIZE) for n in (*range(1, 15), 100, 333)]
    results = []
    for kernels in ("cpu", "reference"):
        engine = load(tiny_model, kernels=kernels, dtype=dtype, kv_cache_dtype=kv_dtype, block_size=block_size)
        samples = [sample for answer in generate(engine, jobs) for sample in answer]
        results.append(torch.tensor([[value for _, value in sorted(sample.alternatives)] for sample in samples]))
    torch.testing.assert_close(*results, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("window", "numbers"),
    [
        (None, {}),
        (37, {}),
        (None, {"arithmetic": "bfloat16"}),
        (37, {"arithmetic": "bfloat16", "quantization": "int4"}),
        (None, {"quantization": "int8"}),
    ],
)
def test_batch_chunk_thread_count_and_block_size_change_no_bit(tmp_path, build, window, numbers):
    folder = save_model(tmp_path, "mistral", sliding_window=window, head_dim=40)
    jobs = [job(random_tokens(5 + 13 * n, n), top_p=0.9, seed=n) for n in range(17)]
    engine = load(folder, CoreShare.alone(1), **numbers)
    alone = [generate(engine, [each])[0] for each in jobs]
    assert generate(engine, jobs) == alone  # now from the prefix cache
    for threads, chunk, block_size in ((1, 240, 16), (2, 1, 16), (3, 7, 32), (4, 61, 16)):
        engine = load(folder, CoreShare.alone(threads), block_size=block_size, **numbers)
        assert generate(engine, jobs, chunk) == alone


@pytest.mark.parametrize("arithmetic", ["float32", "bfloat16"])
def test_what_an_earlier_request_left_in_a_block_is_never_read(tiny_model, build, arithmetic):
    jobs = [job(random_tokens(length, length)) for length in (3, 21, 70)]
    engine = load(tiny_model, kv_cache_tokens=256, arithmetic=arithmetic)
    engine.cache.write(list(range(16)), memoryview(bytearray(b"\xff" * 16 * engine.cache.block_bytes)))  # all NaN
    assert generate(engine, jobs) == generate(load(tiny_model, arithmetic=arithmetic), jobs)


def sampler(build):
    return CpuKernels(CpuArithmetic(build), torch.float32, 16, 1, 1, CoreShare.alone(2)).sampler


def test_the_sampler_draws_what_the_reference_draws(build):
    for size in (1, 7, 331, 5000):
        logits, draws = awkward_logits(300, size), random_draws(300, size)
        assert sampler(build).sample(logits, draws).tolist() == ReferenceSampler().sample(logits, draws).tolist()


def test_the_noise_is_gumbel_and_independent_between_tokens_and_between_positions():
    noise = torch.tensor(np.array([gumbel_noise(noise_key(1, 0, position), 2000) for position in range(500)]))
    uniforms = (-(-noise).exp()).exp()  # Gumbel's distribution function
    assert (uniforms.flatten().sort().values - torch.linspace(0, 1, 10**6)).abs().max() < 0.002
    for first, second in ((uniforms[1:], uniforms[:-1]), (uniforms[:, 1:], uniforms[:, :-1])):
        assert torch.stack([first.flatten(), second.flatten()]).corrcoef()[0, 1].abs() < 0.004


def test_similar_distributions_usually_give_the_same_token(build):
    """A draft model will need that. One uniform number against running sums agrees on almost none of these."""
    torch.manual_seed(0)
    logits, draws = (
        2 * torch.randn(400, 5000),
        [SamplingMetadata(noise_key(1, 0, position), 1, 1, 0) for position in range(400)],
    )
    same = sampler(build).sample(logits, draws) == sampler(build).sample(logits + 0.2 * torch.randn(400, 5000), draws)
    assert 0.85 < same.float().mean() < 1


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "weights"),
    [(1, 1, 0, [1, 4, 2, 3]), (0.5, 1, 0, [1, 16, 4, 9]), (1, 1, 2, [0, 4, 0, 3]), (1, 0.75, 0, [0, 4, 2, 3])],
)
def test_tokens_come_as_often_as_their_probability(build, temperature, top_p, top_k, weights):
    count = 20_000
    draws = [SamplingMetadata(noise_key(1, 0, position), temperature, top_p, top_k) for position in range(count)]
    drawn = Counter(sampler(build).sample(torch.tensor([1.0, 4, 2, 3]).log().repeat(count, 1), draws).tolist())
    assert set(drawn) == {token for token, weight in enumerate(weights) if weight}
    assert [drawn[token] / count for token in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.012)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_numbers_still_give_a_token(build, value):
    logits = torch.full((4, 37), value)
    logits[2:, 5] = 0
    assert all(
        0 <= token < 37
        for token in sampler(build).sample(logits, [SamplingMetadata(5, 1, 0.9, 3), SamplingMetadata(5, 0, 1, 0)] * 2)
    )


def test_a_core_is_borrowed_only_while_its_owner_is_idle(tmp_path, real_model):
    def engine(own):
        cores = [Core(own, -1, True), Core(1 - own, -1, False)]
        return load(real_model, CoreShare(cores, own + 1, tmp_path / "cores"), max_num_batched_tokens=1024)

    def borrowed_by_one_request():
        before = borrower.executor.kernels.borrowed_tasks
        generate(borrower, [job([5], 8)])
        return borrower.executor.kernels.borrowed_tasks - before

    borrower, owner = engine(0), engine(1)
    while_idle = borrowed_by_one_request()
    one_long_step = threading.Thread(target=generate, args=(owner, [job(random_tokens(1024, 0), 1)]))
    one_long_step.start()
    wait_for(lambda: owner.executor.kernels.borrowed_tasks, "the owner's step to begin")
    while_busy = borrowed_by_one_request()
    assert one_long_step.is_alive()
    one_long_step.join()
    assert while_busy == 0 < while_idle
    assert borrowed_by_one_request() > 0
