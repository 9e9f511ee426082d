"""Reads the config of a Llama-family model, for the native decoder."""

from typing import Any, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton.engine.model_shape import ModelShape

# "dynamic" changes nothing within max_position_embeddings, which is as far as Baton then goes.
_ROPE_SCALINGS = ("linear", "llama3", "yarn", "dynamic")


class LayerParts(NamedTuple):
    """Says which optional tensors a layer has. The config decides this, whatever else the checkpoint holds."""

    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool


def layer_parts(config: Any) -> LayerParts:
    kind = config.model_type
    attention_bias = kind in ("llama", "qwen3") and config.attention_bias
    return LayerParts(
        qkv_bias=attention_bias or kind == "qwen2",
        out_bias=attention_bias,
        mlp_bias=kind == "llama" and config.mlp_bias,
        head_norms=kind == "qwen3",
    )


def why_not_native(config: Any) -> str | None:
    """Returns the reason why the native decoder cannot run a Llama-family model, or None if it can."""
    rope = config.rope_parameters
    if config.hidden_act not in ("silu", "swish"):
        return f"its activation is {config.hidden_act}"
    if rope["rope_type"] not in ("default", *_ROPE_SCALINGS) or rope.get("partial_rotary_factor", 1.0) != 1.0:
        return f"its RoPE is {rope['rope_type']}, over {rope.get('partial_rotary_factor', 1.0):.0%} of a head"
    return None


def native_shape(config: Any) -> ModelShape:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale = _rope(config, head_size)
    window = getattr(config, "sliding_window", None) if config.model_type != "llama" else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return ModelShape(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=head_size,
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        max_positions=max_positions(config),
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=scale,
    )


def _rope(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def max_positions(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    is_yarn = rope.get("rope_type") == "yarn"
    # Qwen's instructions for YaRN add the scaling and leave max_position_embeddings as it was.
    stretched = rope["original_max_position_embeddings"] * (rope["factor"] or 1) if is_yarn else 0
    return int(max(config.max_position_embeddings, stretched))
