"""Whole models on the GPU back end, against the reference."""

from unittest import mock

import pytest
import torch
from msgspec import structs

from baton.runtime.startup import StartupError
from tests.gpu.conftest import DEVICE
from tests.gpu.models import FAMILIES, SIZES, TOLERANCE, all_logprobs, assert_right_at_every_position, on_device
from tests.models.oracle import FAMILIES as OTHERS
from tests.models.oracle import logprobs_of, oracle_of, save_adapter, save_family
from tests.support.engines import add_adapter, generate, job, load, random_tokens
from tests.support.fp8 import save_fp8, save_with_kv_scales
from tests.support.tiny_models import VOCAB_SIZE


def greedy(lengths, count):
    return [job(random_tokens(length, length), count, temperature=0, logprobs=VOCAB_SIZE) for length in lengths]


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_transformers(models, backend, family):
    jobs, engine = greedy((1, 15, 34), 3), on_device(models[family], backend, enforce_eager=True)
    assert (engine.kernels, engine.warnings) == (f"{DEVICE}-{backend}", ())
    for each, samples in zip(jobs, generate(engine, jobs, 20), strict=True):
        assert_right_at_every_position(engine, each, samples, oracle_of(models[family]))


@pytest.mark.parametrize("case", ["gemma2", "gpt_oss", "fp8 blocks", "fp8 rows", "fp8 in own code", "fp8 kv"])
def test_other_models_and_types_match_the_reference_back_end(tmp_path, case):
    from baton.engine.kernels.gpu import kernels

    family = case if case in OTHERS else "phi3" if "own code" in case else "llama"
    folder, settings = save_family(tmp_path / "model", family, **SIZES), {}
    if case == "fp8 kv":
        settings = {"kv_cache_dtype": "fp8", "dtype": "float32"}
    elif case not in OTHERS:
        folder, _ = save_fp8(tmp_path, folder, "rows" if "rows" in case else "blocks")
    jobs = greedy((1, 30), 2)
    expected = generate(load(folder, kernels="reference", **settings), jobs)
    with mock.patch.object(kernels, "scaled_linear", wraps=kernels.scaled_linear) as scaled:
        ours = generate(on_device(folder, "triton", max_num_seqs=2, **settings), jobs, 20)
    assert scaled.called == (folder.name == "narrow")
    torch.testing.assert_close(all_logprobs(*ours), all_logprobs(*expected), atol=TOLERANCE, rtol=0)


def test_fp8_kv_uses_the_scales_of_the_checkpoint(tmp_path, backend):
    """Its keys and values are far outside the range of FP8, so without the scales they would be cut off."""
    plain = save_family(tmp_path / "plain", "llama", **SIZES, num_hidden_layers=1)
    unscaled, scaled = save_with_kv_scales(tmp_path, plain)
    (asked,) = greedy([20], 3)

    def error(folder):
        (samples,) = generate(on_device(folder, backend, kv_cache_dtype="fp8", max_num_seqs=1), [asked])
        expected = logprobs_of(oracle_of(plain), asked.prompt, [sample.token_id for sample in samples])
        return (all_logprobs(samples) - expected).abs().mean()

    assert error(scaled) < 0.1 and error(unscaled) > 0.5


def test_adapters_beams_and_hidden_states_match_the_reference_back_end_after_a_release(tmp_path, models, backend):
    adapter, plain = save_adapter(tmp_path, models["qwen3"]), job(random_tokens(14, 1), 3, temperature=0)

    def run(engine):
        weights = engine.executor.weights
        adapted = structs.replace(plain, adapter=add_adapter(engine, adapter))
        engine.executor.set_weights(None, has_kv=False)
        engine.executor.set_weights(weights, has_kv=True)
        with_states = job(plain.prompt, 6, temperature=0, hidden_states=True)
        *answers, beams = generate(engine, [adapted, with_states, job(plain.prompt, 4, beams=2)])
        states = torch.frombuffer(bytearray(answers[1][-1].hidden), dtype=torch.float32)
        return [[sample.token_id for sample in answer] for answer in (*answers, *beams)], states

    ours, theirs = run(on_device(models["qwen3"], backend)), run(load(models["qwen3"], kernels="reference"))
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], atol=TOLERANCE, rtol=0)


def test_a_model_that_runs_its_own_code_takes_an_adapter(tmp_path):
    model = save_family(tmp_path / "model", "phi3", **SIZES, num_hidden_layers=1)
    engine, adapter = on_device(model, "triton"), save_adapter(tmp_path / "adapter", model)
    asked = structs.replace(greedy([5], 2)[0], adapter=add_adapter(engine, adapter))
    assert_right_at_every_position(engine, asked, generate(engine, [asked])[0], oracle_of(model, adapter))


def test_blocks_are_read_and_written_beside_the_steps(models):
    source, target = (on_device(models["qwen3"], "triton", enforce_eager=True) for _ in range(2))
    generate(source, [job(random_tokens(40, 0), 1)])
    data = bytes(source.cache.read([2, 0, 1], on_device=False))
    assert len(set(data)) > 200
    for blocks, keep_on_device in (([5, 6, 7], False), ([9, 3, 4], True)):
        target.cache.write(blocks, source.cache.read([2, 0, 1], keep_on_device))
        assert bytes(target.cache.read(blocks, on_device=False)) == data


@pytest.mark.needs_gpu
def test_the_pool_fills_the_share_of_memory(models, backend):
    engine = on_device(models["qwen3"], backend, kv_cache_tokens=None, gpu_memory_utilization=0.3)
    share = 0.3 * torch.cuda.mem_get_info()[1]
    assert share - (3 << 30) < engine.scheduler.pool.num_blocks * engine.cache.block_bytes < share
    with pytest.raises(StartupError, match=r"not enough GPU memory.*--gpu-memory-utilization"):
        on_device(models["qwen3"], backend, gpu_memory_utilization=0.001)
