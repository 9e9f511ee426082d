"""Gemma 4. Beyond Gemma 3, its full layers have wider heads, and it may have experts beside each dense MLP.

The small models also give each layer an embedding of its own, and their last layers attend to an earlier layer's KV.
"""

from collections.abc import Callable
from typing import Any

import torch

from baton.engine.kernels.layers import Router
from baton.engine.kv_cache.specs import KVCacheSpec
from baton.engine.models.decoder import Decoder, Embedding, attention_spec, windows
from baton.engine.models.gemma3 import SandwichLayer, dense_mlp
from baton.engine.models.layers.attention import Attention
from baton.engine.models.layers.experts import read_experts
from baton.engine.models.layers.mlp import GELU
from baton.engine.models.layers.moe import FusedMoE
from baton.engine.models.layers.rope import Rope
from baton.engine.models.layers.scope import Norm, Projection, Rows, Scope
from baton.engine.models.media import MediaInputs, VideoFormat
from baton.protocol.jobs import Modality
from baton.protocol.workers import MediaTokens


class Gemma4(Decoder):
    architectures = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    model_types = ("gemma4_text",)
    activations = ("gelu_pytorch_tanh",)

    @classmethod
    def why_not_native(cls, config: Any) -> str | None:
        if config.use_bidirectional_attention == "all":
            return "its attention is not causal"
        if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input < config.vocab_size:
            return "some of its tokens have no embeddings for the layers"
        return super().why_not_native(config)

    @classmethod
    def cache_spec(cls, config: Any) -> KVCacheSpec:
        own = windows(config)[: config.num_hidden_layers - config.num_kv_shared_layers]
        return KVCacheSpec.of([attention_spec(config.per_layer_config[n], window) for n, window in enumerate(own)])

    @classmethod
    def media_inputs(cls, config: Any) -> MediaInputs | None:
        if getattr(config, "vision_config", None) is None:
            return None
        image = MediaTokens(config.image_token_id, config.image_token_id, video_marker="<|video|>")
        tokens: dict[Modality, MediaTokens] = {"image": image}
        if config.audio_config is not None:
            tokens["audio"] = MediaTokens(config.audio_token_id, config.audio_token_id)
        media = MediaInputs(tokens, video=VideoFormat(1, _frame_text, low_detail_options={"max_soft_tokens": 70}))
        if config.text_config.use_bidirectional_attention != "vision":
            return media
        return media._replace(bidirectional_tokens=getattr(config, "vision_soft_tokens_per_image", 280) + 2)

    def read_own_parts(self, root: Scope) -> None:
        self.embedding_scale, self.logit_cap = self.config.hidden_size**0.5, self.config.final_logit_softcapping
        self._layer_inputs = _PerLayerInputs(root, self.config) if self.config.hidden_size_per_layer_input else None

    def make_layer(self, scope: Scope, index: int) -> Callable[[Rows], Rows]:
        config, kind, k = self.config, self.config.layer_types[index], self.kernels
        num_own = config.num_hidden_layers - config.num_kv_shared_layers
        source = max(n for n in range(min(index + 1, num_own)) if config.layer_types[n] == kind)
        if source != index:  # A checkpoint may have these although nothing uses them, and the digest covers them.
            unused = tuple(f"{scope.prefix}self_attn.{name}" for name in ("k_", "v_"))
            scope.context.weights.skip_where(lambda name: name.startswith(unused))
        own_config = config.per_layer_config[index]
        attention = Attention(
            *(scope / "self_attn", source, Rope.of(own_config, own_config.head_dim, kind)),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=True,
            scale=1.0,
            normalizes_values=True,
            values_are_keys=config.attention_k_eq_v and kind == "full_attention",
            shares_kv=source != index,
            sees_whole_images=kind == "sliding_attention",
        )
        mlp = dense_mlp(scope, config.intermediate_size * (2 if config.use_double_wide_mlp and source != index else 1))
        layer = SandwichLayer(scope, attention, _with_experts(scope, config, mlp) if config.enable_moe_block else mlp)
        add_input = self._layer_inputs.for_layer(scope, index) if self._layer_inputs else lambda x: x
        factor = scope.context.weights.number(f"{scope.prefix}layer_scalar")
        return lambda x: k.scale(add_input(layer(x)), factor)

    def run_layers(self, x: Rows) -> Rows:
        if self._layer_inputs:
            self._layer_inputs.begin_step(x)
        return super().run_layers(x)


def _with_experts(scope: Scope, config: Any, dense: Callable[[Rows], Rows]) -> Callable[[Rows], Rows]:
    k, hidden, count, own = scope.kernels, config.hidden_size, config.num_experts, scope / "router"
    router_norm = Norm(k, k.vector(own.read("scale", hidden).float() * hidden**-0.5), config.rms_norm_eps)
    # The logits come from an ordinary linear layer, because adapters change it. The router only passes them on.
    logits = own.linear(hidden, Projection("proj", count))
    router = Router(torch.eye(count), config.top_k_experts, expert_scales=own.read("per_expert_scale", count))
    moe = FusedMoE(scope, router, read_experts(scope / "experts", count, config.moe_intermediate_size), GELU)
    before, after = scope.norm("pre_feedforward_layernorm_2"), scope.norm("post_feedforward_layernorm_2")
    after_dense = scope.norm("post_feedforward_layernorm_1")
    return lambda x: k.add(after_dense(dense(x)), after(moe(before(x), router_input=logits(router_norm(x)))))


class _PerLayerInputs:
    def __init__(self, root: Scope, config: Any) -> None:
        self._kernels, self._size, self._hidden = root.kernels, config.hidden_size_per_layer_input, config.hidden_size
        name, width = f"{root.prefix}embed_tokens_per_layer.weight", config.num_hidden_layers * self._size
        self._embed = Embedding(root.context, name, config.vocab_size_per_layer_input, width, self._size**0.5)
        self._project = root.linear(self._hidden, Projection("per_layer_model_projection", width))
        self._norm = root.norm("per_layer_projection_norm", self._size)

    def begin_step(self, embeddings: Rows) -> None:
        self._step = self._embed(), self._kernels.scale(self._project(embeddings), self._hidden**-0.5)

    def for_layer(self, scope: Scope, index: int) -> Callable[[Rows], Rows]:
        k, norm = self._kernels, scope.norm("post_per_layer_input_norm")
        gate = scope.linear(self._hidden, Projection("per_layer_input_gate", self._size))
        project = scope.linear(self._size, Projection("per_layer_projection", self._hidden))

        def add_input(x: Rows) -> Rows:
            embedded, projected = (k.columns(each, index * self._size, self._size) for each in self._step)
            own = k.scale(k.add(self._norm(projected), embedded), 2**-0.5)
            return k.add(x, norm(project(k.gelu_gate(own, gate(x)))))

        return add_input


def _frame_text(index: int, seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{' ' if index else ''}{minutes:02d}:{rest:02d} {{}}"
