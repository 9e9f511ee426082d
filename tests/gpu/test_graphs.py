"""Graphs and overlap against the plain loop. Without a GPU, a graph replays the launches that it recorded."""

from unittest import mock

import pytest
import torch
from msgspec import structs

from tests.gpu.conftest import ON_GPU
from tests.gpu.models import SIZES, assert_right_at_every_position, on_device
from tests.models.oracle import oracle_of, save_adapter
from tests.support.engines import add_adapter, generate, job, random_tokens
from tests.support.tiny_models import VOCAB_SIZE, save_model


def awkward_jobs():
    """Batches of three are padded to four. Answers end in mid-flight, cross blocks, and are preempted."""
    options = {"top_k": 3, "stop_token_ids": tuple(range(0, 331, 9)), "logprobs": VOCAB_SIZE}
    jobs = [job(random_tokens(13, n), 6 + n, seed=n, **options) for n in range(5)]
    jobs[1] = structs.replace(jobs[1], sampling=structs.replace(jobs[1].sampling, frequency_penalty=2.0, top_k=0))
    jobs[2] = structs.replace(jobs[2], grammar="start: /(ab|cd|[0-9]x)+/")  # each mask needs the token before
    return jobs


def test_every_token_is_right_with_graphs_and_overlap(models, backend):
    jobs, oracle = awkward_jobs(), oracle_of(models["qwen2"])

    def run(**settings):
        engine = on_device(models["qwen2"], backend, kv_cache_tokens=64, **settings)
        answers = generate(engine, jobs, 15)
        assert engine.scheduler.preemptions
        for each, samples in zip(jobs, answers, strict=True):
            assert_right_at_every_position(engine, each, samples, oracle)
            assert each.sampling.finish(len(samples) - 1, samples[-1])
        return [[sample.token_id for sample in answer] for answer in answers]

    plain = run(enforce_eager=True, disable_overlap=True)
    assert any(len(tokens) < each.sampling.max_tokens for tokens, each in zip(plain, jobs, strict=True))
    for answers in (run(disable_overlap=True), run()):
        # A GPU rounds with the batch, so a draw may turn there. Each position has been checked by itself above.
        assert answers == plain or ON_GPU


def test_adapters_that_are_loaded_later_run_in_the_same_graphs(tmp_path):
    from baton.engine.kernels.gpu.graphs import DecodeGraphs

    model = save_model(tmp_path / "model", **SIZES, num_hidden_layers=1)
    engine = on_device(model, "flashinfer")
    options = [{"r": 4}, {"r": 20, "target_modules": ["k_proj", "up_proj"]}]
    folders = [None, *(save_adapter(tmp_path / str(n), model, n, **each) for n, each in enumerate(options))]
    plain = job(random_tokens(5, 0), 4, temperature=0, logprobs=VOCAB_SIZE)
    jobs = [structs.replace(plain, adapter=add_adapter(engine, folder) if folder else "") for folder in folders]
    with mock.patch.object(DecodeGraphs, "__call__", autospec=True, side_effect=DecodeGraphs.__call__) as replayed:
        answers = generate(engine, jobs)
    assert [call.kwargs for call in replayed.call_args_list] == [{"has_adapters": True}] * 3
    for each, samples, folder in zip(jobs, answers, folders, strict=True):
        assert_right_at_every_position(engine, each, samples, oracle_of(model, folder))


def test_the_stand_in_refuses_what_a_cuda_graph_cannot_do():
    from tests.gpu.stand_ins.cuda import GraphPool, pinned

    pool, buffers = GraphPool(None), {"in": torch.ones(2), "out": torch.zeros(2)}
    with pytest.raises(AssertionError, match="waits for the device"):
        pool.capture(lambda: buffers["in"].sum().item())
    with pytest.raises(AssertionError, match="memory of the host"):
        pool.capture(lambda: pinned(buffers["in"].numpy(), None))
    replay = pool.capture(lambda: buffers["out"].copy_(2 * buffers["in"]))
    buffers["in"].fill_(3)
    assert buffers["out"].tolist() == [0, 0]
    replay()
    assert buffers["out"].tolist() == [6, 6]
    buffers["in"] = torch.ones(2)
    with pytest.raises(AssertionError, match="has been freed"):
        replay()
