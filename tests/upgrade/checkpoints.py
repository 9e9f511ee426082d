"""A tiny Llama and a LoRA adapter for it, whose contents are the same with every version of every library.

Stored state holds the digests of these weights and of this vocabulary, so what is written here must never change. That
is why the values come from a hash instead of a random generator, and why nothing is shared with other tests.
"""

import json
import math
from hashlib import shake_256

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_VOCABULARY = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": len(_VOCABULARY),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_PROJECTIONS = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}
_LAYERS = ("model.layers.0", "model.layers.1")
_RANK = 4


def _tensor(label, shape):
    """Returns values that bfloat16 holds exactly: near one for a norm's vector, and near zero for a matrix."""
    data = bytearray(shake_256(label.encode()).digest(math.prod(shape)))
    integers = torch.frombuffer(data, dtype=torch.int8).reshape(shape)
    return (1 + (integers // 4) / 128 if len(shape) == 1 else integers / 512).to(torch.bfloat16)


def _save_tensors(path, seed, shapes):
    path.parent.mkdir(parents=True)
    save_file({name: _tensor(f"{seed} {name}", shape) for name, shape in shapes.items()}, path)


def _save_model(folder):
    shapes = {"model.norm.weight": (64,)}
    for name in ("model.embed_tokens", "lm_head"):
        shapes[f"{name}.weight"] = len(_VOCABULARY), 64
    for layer in _LAYERS:
        shapes |= {f"{layer}.{name}.weight": shape for name, shape in _PROJECTIONS.items()}
        shapes |= {f"{layer}.{name}_layernorm.weight": (64,) for name in ("input", "post_attention")}
    _save_tensors(folder / "model.safetensors", folder.name, shapes)
    (folder / "config.json").write_text(json.dumps(_CONFIG))

    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(_VOCABULARY)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": _TEMPLATE}))


def _save_adapter(folder):
    shapes = {}
    for layer in _LAYERS:
        for name, (outputs, inputs) in _PROJECTIONS.items():
            shapes[f"base_model.model.{layer}.{name}.lora_A.weight"] = _RANK, inputs
            shapes[f"base_model.model.{layer}.{name}.lora_B.weight"] = outputs, _RANK
    _save_tensors(folder / "adapter_model.safetensors", folder.name, shapes)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": _RANK, "lora_alpha": 2 * _RANK}))


def save_checkpoints(folder):
    """Writes the checkpoints `initial` and `updated`, and the adapter `adapter`, into the folder."""
    _save_model(folder / "initial")
    _save_model(folder / "updated")
    _save_adapter(folder / "adapter")
    return folder
