"""Whole models on the GPU back end: against the reference, and graphs and overlap against the plain loop."""

import logging
import random
import sys
from unittest import mock

import pytest
import torch
from msgspec import structs

from engine.kernels.gpu.sampling import draw_tokens
from engine.kernels.interface import Draw
from engine.kernels.reference import ReferenceKernels
from protocol.startup import StartupError
from tests.gpu import stand_in
from tests.gpu.conftest import DEVICE, HEAD_SIZE, ON_GPU
from tests.models.oracle import FAMILIES as OTHERS
from tests.models.oracle import save_adapter, save_family
from tests.support.engines import add_adapter, generate, job, load, random_tokens
from tests.support.fp8 import save_fp8
from tests.support.tiny_models import VOCAB_SIZE, save_model

SIZES = {"head_dim": HEAD_SIZE, "num_attention_heads": 2, "num_key_value_heads": 1, "dtype": torch.float16}
FAMILIES = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},  # biases, and two windows
    "qwen3": {"tie_word_embeddings": True},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: save_model(tmp_path_factory.mktemp(name), name, **SIZES, **FAMILIES[name]) for name in FAMILIES}


def on_device(folder, backend, **settings):
    defaults = {"device": DEVICE, "kernels": "gpu", "attention_backend": backend, "max_num_seqs": 4}
    return load(folder, **defaults | settings)


def all_logprobs(answers):
    return torch.tensor([[value for _, value in sorted(each.alternatives)] for answer in answers for each in answer])


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_the_reference_back_end(models, backend, family):
    jobs = [job(random_tokens(n, n), 3, temperature=0, logprobs=VOCAB_SIZE) for n in (1, 15, 34)]
    engine = on_device(models[family], backend)
    assert engine.kernels == f"{DEVICE}-{backend}"
    expected = generate(load(models[family], kernels="reference"), jobs)
    torch.testing.assert_close(all_logprobs(generate(engine, jobs, 20)), all_logprobs(expected), atol=0.05, rtol=0)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("case", ["gemma2", "gpt_oss", "fp8 blocks", "fp8 rows", "fp8 in own code", "fp8 kv"])
@pytest.mark.usefixtures("true_fp8_rounding")
def test_other_models_and_types_match_the_reference_back_end(tmp_path, backend, case):
    from engine.kernels.gpu import triton_scaled

    family = case if case in OTHERS else "phi3" if "own code" in case else "llama"
    folder, settings = save_family(tmp_path / "model", family, **SIZES), {}
    if case == "fp8 kv":
        settings = {"kv_cache_dtype": "fp8", "dtype": "float32"}
    elif case not in OTHERS:
        folder, _ = save_fp8(tmp_path, folder, "rows" if "rows" in case else "blocks")
    jobs = [job(random_tokens(n, n), 2, temperature=0, logprobs=VOCAB_SIZE) for n in (1, 30)]
    expected = generate(load(folder, kernels="reference", **settings), jobs)
    with mock.patch.object(triton_scaled, "scaled_linear", wraps=triton_scaled.scaled_linear) as scaled:
        ours = generate(on_device(folder, backend, **settings), jobs, 20)
    assert scaled.called == (folder.name == "narrow")
    torch.testing.assert_close(all_logprobs(ours), all_logprobs(expected), atol=0.05, rtol=0)


def test_adapters_beams_and_hidden_states_match_the_reference_back_end_after_a_release(tmp_path, models, backend):
    adapter, plain = save_adapter(tmp_path, models["qwen3"]), job(random_tokens(14, 1), 4, temperature=0)

    def run(engine):
        weights = engine.holder.weights
        adapted = structs.replace(plain, adapter=add_adapter(engine, adapter))
        engine.holder.hold(None, has_kv=False)
        engine.holder.hold(weights, has_kv=True)
        with_states = job(plain.prompt, 6, temperature=0, hidden_states=True)
        *answers, beams = generate(engine, [adapted, with_states, job(plain.prompt, 4, beams=2)])
        states = torch.frombuffer(bytearray(answers[1][-1].hidden), dtype=torch.float32)
        return [[sample.token_id for sample in answer] for answer in (*answers, *beams)], states

    ours, theirs = run(on_device(models["qwen3"], backend)), run(load(models["qwen3"], kernels="reference"))
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], atol=0.05, rtol=0)


def test_graphs_and_overlap_give_the_tokens_of_the_plain_loop(models, backend):
    """Batches of three are padded to four. Answers end in mid-flight, cross blocks, and are preempted."""
    jobs = [job(random_tokens(13, n), 6 + n, seed=n, top_k=3, stop_token_ids=tuple(range(0, 331, 9))) for n in range(5)]

    jobs[1] = structs.replace(jobs[1], sampling=structs.replace(jobs[1].sampling, frequency_penalty=2.0, top_k=0))
    jobs[2] = structs.replace(jobs[2], grammar="start: /(ab|cd|[0-9]x)+/")  # each mask needs the token before

    def run(**settings):
        engine = on_device(models["qwen2"], backend, kv_cache_tokens=64, **settings)
        answers = generate(engine, jobs, 15)
        assert engine.scheduler.preemptions
        return [[sample.token_id for sample in answer] for answer in answers]

    plain = run(enforce_eager=True, disable_overlap=True)
    assert any(len(tokens) < each.sampling.max_tokens for tokens, each in zip(plain, jobs, strict=True))
    for answers in (run(disable_overlap=True), run()):  # a GPU rounds with the batch, which may turn one draw
        assert sum(ours != theirs for ours, theirs in zip(answers, plain, strict=True)) <= ON_GPU


def test_blocks_are_read_and_written_beside_the_steps(models, backend):
    source, target = (on_device(models["qwen3"], backend, enforce_eager=True) for _ in range(2))
    generate(source, [job(random_tokens(40, 0), 1)])
    data = bytes(source.cache.read([2, 0, 1], on_device=False))
    assert len(set(data)) > 200
    for blocks, keep_on_device in (([5, 6, 7], False), ([9, 3, 4], True)):
        target.cache.write(blocks, source.cache.read([2, 0, 1], keep_on_device))
        assert bytes(target.cache.read(blocks, on_device=False)) == data


def test_the_device_draws_what_the_reference_draws():
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    for size in (1, 7, 331, 5000):
        for top_ps, top_ks in (([1], [0]), ([1, 0.9], [3, 40]), ([1, 0.93, 0.47, 0], [0, 1, 5, 900]), ([1], [0, 4])):
            logits = (torch.randn(60, size, generator=generator) * 4).bfloat16()  # with many ties
            logits[::5, 1::2] = -torch.inf
            draws = [
                Draw(rng.random(), rng.choice([0, 0.25, 1, 2]), rng.choice(top_ps), rng.choice(top_ks)) for _ in logits
            ]
            expected = ReferenceKernels(torch.float32, 16).sample(logits, draws)
            assert draw_tokens(logits.to(DEVICE), draws).tolist() == expected.tolist()
    for value in (torch.nan, torch.inf, -torch.inf):
        assert 0 <= draw_tokens(torch.full((1, 37), value, device=DEVICE), [Draw(0.5, 1, 0.9, 3)]).item() < 37


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_log_says_why_triton_is_used(models, tiny_model, backend, monkeypatch, caplog):
    def why(folder, **settings):
        with caplog.at_level(logging.INFO):
            assert on_device(folder, "auto", enforce_eager=True, **settings).kernels == f"{DEVICE}-triton"
        return next(line for line in reversed(caplog.messages) if "attention runs on" in line)

    def no_compiler(*_):
        raise RuntimeError("Could not find nvcc\nand more")

    assert "head sizes 64, 128 and 256, not 16" in why(tiny_model, dtype="float16")
    assert "no float32" in why(models["qwen3"], dtype="float32")
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert "FlashInfer is not installed" in why(models["qwen3"])
    monkeypatch.setitem(sys.modules, "flashinfer", stand_in)
    monkeypatch.setattr(stand_in, "apply_rope_with_cos_sin_cache_inplace", no_compiler)
    assert why(models["qwen3"]).endswith("FlashInfer failed (Could not find nvcc)")
    with pytest.raises(StartupError, match=r"Could not find nvcc.*leave out --attention-backend"):
        on_device(models["qwen3"], "flashinfer")


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_pool_fills_the_share_of_memory(models, backend):
    engine = on_device(models["qwen3"], backend, kv_cache_tokens=None, gpu_memory_utilization=0.3)
    share = 0.3 * torch.cuda.mem_get_info()[1]
    assert share - (3 << 30) < engine.scheduler.pool.num_blocks * engine.cache.block_bytes < share
    with pytest.raises(StartupError, match=r"not enough GPU memory.*--gpu-memory-utilization"):
        on_device(models["qwen3"], backend, gpu_memory_utilization=0.001)
