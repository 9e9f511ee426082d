"""NaNs and infinities in weights, in logits and in KV, and keys and values outside the range of float16."""

import shutil

import pytest
import torch
from msgspec import structs

from baton.engine import builder
from baton.engine.core.sequence import Sequence
from baton.engine.kernels.native_library import usable_builds
from baton.protocol.failures import NOT_FINITE
from baton.protocol.model_spec import WeightSource
from baton.runtime.startup import StartupError
from tests.models.oracle import check_cluster, check_engine, edit_tensors, oracle_of, save_adapter, save_family
from tests.support.cluster import MODEL, events
from tests.support.engines import add_adapter, job, load, random_tokens
from tests.support.fp8 import save_fp8
from tests.support.tiny_models import save_model

BAD_TOKEN = 0
"""Also the prompt of /health_generate."""
UP = "model.layers.1.mlp.up_proj.weight"
FLOAT16_KV = 0.02
"""How far a logprob may be from that of float32."""


def spoil(folder, name, value, file="model.safetensors"):
    return edit_tensors(folder, lambda tensors: tensors[name][-1, -1:].copy_(torch.tensor([value])), file)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.bfloat16, torch.nan), (torch.float16, -torch.inf), (torch.float32, torch.inf)], ids=str
)
def test_a_checkpoint_with_one_is_refused_at_load_and_at_an_update_s_check(tmp_path, model_impl, dtype, value):
    engine = load(spoil(save_model(tmp_path, dtype=dtype), UP, -60000), model_impl=model_impl)
    spoil(tmp_path, UP, value)
    for read in (
        lambda: load(tmp_path, model_impl=model_impl),
        lambda: engine.executor.loader.check_update(WeightSource(str(tmp_path))),
    ):
        with pytest.raises(StartupError, match=r"layers.1.mlp.up_proj.weight in .* holds a NaN or an infinity"):
            read()


@pytest.mark.parametrize("suffix", ["", "_scale_inv"])
def test_so_is_one_in_fp8_values_or_in_their_scales(tmp_path, tiny_model, suffix):
    with pytest.raises(StartupError, match=f"{UP} in .* holds a NaN"):
        load(spoil(save_fp8(tmp_path, tiny_model, "blocks")[0], UP + suffix, torch.nan))


def test_so_is_one_in_an_adapter(tmp_path, tiny_model):
    name = "model.layers.1.mlp.up_proj.lora_B.weight"
    spoil(save_adapter(tmp_path, tiny_model), f"base_model.model.{name}", torch.nan, "adapter_model.safetensors")
    with pytest.raises(StartupError, match=f"{name} in .* not finite"):
        load(tiny_model).executor.lora.check(WeightSource(str(tmp_path)))


def save_overflowing(folder, **options):
    """Every weight is finite, but `BAD_TOKEN`'s embedding is not once it is loaded as float16."""
    return edit_tensors(
        save_model(folder, **options), lambda tensors: tensors["model.embed_tokens.weight"][BAD_TOKEN].fill_(1e6)
    )


def faults(engine, jobs):
    """Of jobs that share their steps, after the one token that each asks for."""
    sequences = [Sequence(each, engine.fingerprint) for each in jobs]
    for sequence in sequences:
        sequence.logits_processors = (
            engine.logits_processors_factory(sequence.job) if sequence.job.has_logits_processors else None
        )
        engine.scheduler.enqueue(sequence)
    while (chunks := engine.scheduler.schedule(10_000)) or engine.overlap.busy:
        if step := engine.overlap.advance(chunks):
            engine.scheduler.commit(step.chunks, step.samples)
    return [sequence.fault for sequence in sequences]


@pytest.fixture(params=[*usable_builds(), "reference"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(builder, "usable_builds", lambda: [request.param])
    return "reference" if request.param == "reference" else "cpu"


@pytest.mark.parametrize("kv_cache_dtype", ["float16", "float32"])
def test_a_job_whose_logits_are_not_finite_fails_alone(tmp_path, kernels, kv_cache_dtype):
    """The last job's NaN is in an earlier step than its logits, and reaches them only through the cache."""
    settings = {"dtype": "float16", "kv_cache_dtype": kv_cache_dtype, "max_num_batched_tokens": 16}
    jobs = [
        job([BAD_TOKEN], 1, allowed_token_ids=(8,), logprobs=None),
        job([5, 6], 1, allowed_token_ids=(8,), prompt_logprobs=1),
        job([5, BAD_TOKEN], 1, prompt_logprobs=1),
        job([BAD_TOKEN, *random_tokens(40, 0)], 1),
    ]
    found = faults(load(save_overflowing(tmp_path), kernels=kernels, **settings), jobs)
    assert found == [(1, NOT_FINITE), None, (2, NOT_FINITE), (41, NOT_FINITE)]


def test_its_request_and_the_health_check_get_an_error_and_others_their_answers(tmp_path, serve):
    cluster, start = serve(save_overflowing(tmp_path / "model"), dtype="float16"), random_tokens(32, 0)
    options = {"allowed_token_ids": [5, 6, 7], "max_tokens": 4}
    reply = cluster.post([*start[:20], BAD_TOKEN, *start])
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "not_finite")
    assert len(cluster.answer(start, **options)["token_ids"]) == 4  # it shares the failed prompt's first block
    with cluster.stream(start, allowed_token_ids=[BAD_TOKEN]) as stream:  # it fails on the decode worker
        assert list(events(stream))[-1]["error"]["code"] == "not_finite"
    reply = cluster.http.get("/health_generate")
    assert (reply.status_code, NOT_FINITE in reply.text) == (503, True)


def magnified(folder, factor):
    """The same model, with keys and values that are `factor` times as large."""

    def edit(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("k_proj.weight", "v_proj.weight", "k_norm.weight")):
                tensor *= 1 if "k_proj" in name and name.replace("k_proj", "k_norm") in tensors else factor
            elif name.endswith(("q_proj.weight", "o_proj.weight", "q_norm.weight")):
                tensor /= 1 if "q_proj" in name and name.replace("q_proj", "q_norm") in tensors else factor
            elif "c_attn" in name:
                tensor[..., 2 * tensor.shape[-1] // 3 :] *= factor
            elif name.endswith("attn.c_proj.weight"):
                tensor /= factor

    return edit_tensors(folder, edit)


@pytest.mark.parametrize(
    ("family", "factor", "kv_dtype"),
    [
        *[(family, 2.0**17, "float16 with the scales") for family in ("llama", "qwen3", "gpt2", "gemma2")],
        ("llama", 2.0**40, "float32"),
        ("llama", 2.0**-24, "float32"),
    ],
)
def test_keys_and_values_outside_the_range_of_float16_give_the_model_s_answer(tmp_path, family, factor, kv_dtype):
    assert load(save_family(tmp_path, family)).fingerprint.kv_dtype == "float16"
    engine = load(magnified(tmp_path, factor))
    assert engine.fingerprint.kv_dtype.startswith(kv_dtype)
    check_engine(engine, oracle_of(tmp_path), tolerance=FLOAT16_KV)


def test_an_update_may_bring_them_and_the_split_changes_no_bit(tmp_path, serve, tiny_model):
    large, huge = (magnified(shutil.copytree(tiny_model, tmp_path / str(n)), 2.0**n) for n in (17, 40))
    cluster, prompt = serve(tiny_model), random_tokens(40, 0)
    refusal = cluster.http.post("/update_weights", json={"model_path": str(huge)})
    assert (refusal.status_code, "k_proj" in refusal.text, "float32" in refusal.text) == (400, True, True)
    cluster.http.post("/update_weights", json={"model_path": str(large)}).raise_for_status()
    check_cluster(cluster, {MODEL: oracle_of(large)}, [prompt[:9]], FLOAT16_KV)
    split = cluster.answer(prompt)
    cluster.workers[0].kill()
    cluster.http.post("/flush_cache").raise_for_status()
    assert cluster.answer(prompt) == split


@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_an_overflow_that_the_weights_do_not_foretell_fails_the_job(tmp_path, tiny_model, kernels, projection):
    folder = save_adapter(tmp_path, tiny_model, target_modules=[projection], lora_alpha=1e8)
    engine, plain = load(tiny_model, kernels=kernels), job([5, 6, 7], 1)
    adapted = structs.replace(plain, adapter=add_adapter(engine, folder))
    assert faults(engine, [adapted, plain]) == [(3, NOT_FINITE), None]
