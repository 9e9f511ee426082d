"""FP8 and MXFP4 checkpoints against the same numbers in a wide one, and FP8 KV."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine import loading
from engine.kernels.native_library import usable_builds
from protocol.startup import StartupError
from tests.engine.test_models import edit_json
from tests.models.oracle import check_cluster, check_engine, full_jobs, oracle_of, save_family
from tests.support.cluster import MODEL
from tests.support.engines import generate, job, load, random_tokens
from tests.support.fp8 import FORMS, save_fp8


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_fp8_checkpoint_gives_what_its_numbers_do(tmp_path, family, form):
    narrow, wide = save_fp8(tmp_path, save_family(tmp_path / "plain", family, dtype=torch.float32), form)
    check_engine(load(narrow), oracle_of(wide))


def test_ranks_cut_fp8_blocks_anywhere(tmp_path, serve):
    narrow, wide = save_fp8(tmp_path, save_family(tmp_path / "plain", "llama", dtype=torch.float32), "blocks")
    cluster = serve(narrow, ["decode"], tensor_parallel_size=2)
    cluster.add_worker("prefill")
    check_cluster(cluster, {MODEL: oracle_of(wide)}, [random_tokens(40, 0)])


def test_gpt_oss_in_mxfp4_gives_what_transformers_unpacks(tmp_path):
    wide = save_family(tmp_path / "wide", "gpt_oss")
    narrow, plain = shutil.copytree(wide, tmp_path / "narrow"), load_file(wide / "model.safetensors")
    packed = dict(plain)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    save_file({name: tensor.clone() for name, tensor in packed.items()}, narrow / "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in plain.items()}, wide / "model.safetensors")
    edit_json(narrow / "config.json", quantization_config={"quant_method": "mxfp4"})
    check_engine(load(narrow, kv_cache_dtype="float32"), oracle_of(wide))


INT4 = {"format": "pack-quantized", "config_groups": {"0": {"weights": {"type": "int", "num_bits": 4}}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "compressed-tensors"} | INT4, "compressed-tensors, pack-quantized"),
        ("int4", "does not make clear"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, tiny_model, config, message):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_fp8_without_its_scales_is_refused(tmp_path, tiny_model):
    narrow, _ = save_fp8(tmp_path, tiny_model, "rows")
    tensors = {
        name: each.clone() for name, each in load_file(narrow / "model.safetensors").items() if "scale" not in name
    }
    save_file(tensors, narrow / "model.safetensors")
    with pytest.raises(StartupError, match="F8_E4M3 and has no scales"):
        load(narrow)


@pytest.mark.parametrize("build", usable_builds())
def test_fp8_kv_is_rounded_as_torch_rounds_it(tiny_model, monkeypatch, build):
    monkeypatch.setattr(loading, "usable_builds", lambda: [build])

    def logprobs(**settings):
        answers = generate(load(tiny_model, **settings), full_jobs())
        return torch.tensor([[value for _, value in sorted(answer[0].alternatives)] for answer in answers])

    narrow = logprobs(kv_cache_dtype="fp8")
    torch.testing.assert_close(narrow, logprobs(kv_cache_dtype="fp8", kernels="reference"), atol=1e-3, rtol=0)
    assert 0.01 < (narrow - logprobs()).abs().max() < 1.5


def test_fp8_kv_halves_the_transfer_and_keeps_one_answer(serve, split, tiny_model):
    def sent(cluster):
        before = cluster.total("kv_bytes_sent")
        answer = cluster.answer(prompt, temperature=0)
        return answer["token_ids"], cluster.total("kv_bytes_sent") - before

    prompt = random_tokens(200, 77)
    tokens, size = sent(serve(tiny_model, kv_cache_dtype="fp8"))
    assert 2 * size == sent(split)[1] > 0
    (alone,) = generate(load(tiny_model, kv_cache_dtype="fp8"), [job(prompt, 24, temperature=0)])
    assert tokens == [sample.token_id for sample in alone]
