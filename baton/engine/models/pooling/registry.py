"""Chooses the code that runs an embedding model or a cross-encoder."""

from dataclasses import replace
from typing import Any

from baton.engine.checkpoint.pooling import DECODER_TYPES, PoolingConfig
from baton.engine.kv_cache.specs import AttentionSpec, KVCacheSpec
from baton.engine.model_shape import ModelShape
from baton.engine.models.architecture import Architecture
from baton.engine.models.llama import llama_shape
from baton.engine.models.pooling.bert import Bert, BertCrossEncoder, first_position, why_not_bert
from baton.engine.models.pooling.decoder_embedder import DecoderEmbedder
from baton.runtime.startup import StartupError

_UNBOUNDED_POSITIONS = 512
"""The context of a model whose files name none, such as a T5 encoder."""


def pooling_architecture(
    name: str, config: Any, raw_config: dict[str, Any], own_code: bool, pooling: PoolingConfig, model_impl: str
) -> Architecture:
    is_decoder = config.model_type in DECODER_TYPES and pooling.task == "embed"
    is_bidirectional = raw_config.get("is_causal") is False or raw_config.get("use_bidirectional_attention")
    if own_code or (is_decoder and is_bidirectional):
        reason: str | None = "it has code of its own" if own_code else "it attends in both directions"
    else:
        reason = DecoderEmbedder.why_not_native(config) if is_decoder else why_not_bert(config)
    if reason and model_impl == "native":
        raise StartupError(f"Baton's own code cannot run the model, since {reason}; leave out --model-impl")
    if reason or model_impl == "transformers":
        spec = KVCacheSpec.of([AttentionSpec(1, 16)])  # It keeps no KV, but the scheduler counts in blocks.
        return Architecture(name, config, _shape(config, spec, pooling), spec, None, raw_config, own_code, 0, pooling)
    if is_decoder:
        spec = DecoderEmbedder.cache_spec(config)
        return Architecture(name, config, llama_shape(config), spec, DecoderEmbedder, raw_config, pooling=pooling)
    heads = config.num_attention_heads
    # A layer's KV is needed only by its own attention in the same step, so all layers use the cache of one.
    spec = KVCacheSpec.of([AttentionSpec(heads, config.hidden_size // heads)])
    shape = replace(_shape(config, spec, pooling), intermediate_size=config.intermediate_size)
    family = BertCrossEncoder if pooling.task == "score" else Bert
    return Architecture(name, config, shape, spec, family, raw_config, pooling=pooling)


def _shape(config: Any, spec: KVCacheSpec, pooling: PoolingConfig) -> ModelShape:
    positions, attention = getattr(config, "max_position_embeddings", None), spec.groups[0].spec
    return ModelShape(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=4 * config.hidden_size,
        num_heads=attention.num_kv_heads,
        num_kv_heads=attention.num_kv_heads,
        head_size=attention.head_size,
        windows=(None,),
        norm_eps=0.0,
        tied_embeddings=True,
        max_positions=positions - first_position(config) if positions else pooling.max_length or _UNBOUNDED_POSITIONS,
        rope_frequencies=(),
        rope_scale=1.0,
    )
