"""Tiny models of each family, against `transformers`."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from baton.engine.checkpoint.files import fetch
from baton.runtime.startup import StartupError
from tests.support.engines import generate, job, load, random_tokens
from tests.support.tiny_models import VOCAB_SIZE, save_model


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}, "max_position_embeddings": 256}


STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "llama": {},
    "llama-tied-sharded": {"tie_word_embeddings": True, "shard_size": "50KB"},
    "llama-biases-fp16": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16},
    "llama-odd-sizes-fp32": {"hidden_size": 54, "head_dim": 10, "intermediate_size": 41, "dtype": torch.float32},
    "llama-ungrouped-wide-heads": {"num_key_value_heads": 6, "head_dim": 80},
    "llama-one-kv-head": {"num_attention_heads": 32, "num_key_value_heads": 1},
    "llama-rope-llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH),
    "llama-rope-linear": rope("linear", factor=4.0),
    "llama-rope-dynamic": rope("dynamic", factor=4.0),
    "llama-rope-yarn": rope("yarn", **STRETCH),
    "mistral": {"family": "mistral", "sliding_window": None},
    "mistral-window": {"family": "mistral", "sliding_window": 21},
    "qwen2": {"family": "qwen2"},
    "qwen2-window": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_and_greedy_tokens_match_transformers(tmp_path, variant, kernels):
    folder = fetch(str(save_model(tmp_path, **VARIANTS[variant])), None)
    engine = load(folder, kernels=kernels, kv_cache_dtype="float32", max_num_batched_tokens=50)
    jobs = [job(random_tokens(length, length), 20, temperature=0, logprobs=VOCAB_SIZE) for length in (1, 17, 150)]
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for each, samples in zip(jobs, generate(engine, jobs), strict=True):
        tokens = [sample.token_id for sample in samples]
        with torch.no_grad():
            logits = oracle(torch.tensor([each.prompt + tokens[:-1]])).logits[0, len(each.prompt) - 1 :]
        ours = torch.tensor([[logprob for _, logprob in sorted(sample.alternatives)] for sample in samples])
        torch.testing.assert_close(ours, logits.log_softmax(-1), atol=5e-4, rtol=0)
        assert tokens == logits.argmax(-1).tolist()


def test_weights_are_identified_by_content(tmp_path, tiny_model):
    def weights(name, **options):
        return load(save_model(tmp_path / name, **options)).fingerprint.weights

    original = load(tiny_model).fingerprint.weights
    assert weights("sharded", shard_size="50KB") == original
    assert weights("retrained", seed=1) != original
    assert weights("reconfigured", rms_norm_eps=0.1) != original


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_sampling_defaults_come_from_the_generation_config(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=0.9, eos_token_id=[5, 6])
    text = load(folder).text
    assert (text.temperature, text.top_k, text.top_p, text.eos_token_ids) == (0.6, 20, 0.9, (5, 6, 1))
    edit_json(folder / "generation_config.json", do_sample=False)
    assert load(folder).text.temperature == 0


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_json(f / "config.json", architectures=["BertForTokenClassification"]), "Bert.*use a decoder"),
        (lambda f: edit_json(f / "config.json", quantization_config={"quant_method": "hqq"}), r"quantized \(hqq\)"),
        (lambda f: edit_json(f / "config.json", intermediate_size=128), r"gate_proj.*\[136, 96\].*\[128, 96\]"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=3), "no tensor model.layers.2"),
        (lambda f: edit_json(f / "config.json", hidden_size="wide"), "config.json is not valid"),
        (lambda f: edit_json(f / "generation_config.json", temperature="warm"), "generation_config.*temperature"),
        (lambda f: edit_json(f / "generation_config.json", top_p=1.5), "generation_config.*top_p"),
        (lambda f: cut_short(f / "config.json"), "cannot read .*config.json"),
        (lambda f: cut_short(f / "model.safetensors"), "cannot read .*model.safetensors"),
        (lambda f: cut_short(f / "tokenizer.json"), "cannot load the tokenizer"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer"),
    ],
)
def test_a_bad_checkpoint_gets_one_line_with_the_cause(tmp_path, tiny_model, damage, message):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    damage(folder)
    with pytest.raises(StartupError, match=message) as error:
        load(fetch(str(folder), None))
    assert "\n" not in str(error.value)
