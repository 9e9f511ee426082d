"""The decoder of the Llama family: Llama, Mistral, Qwen2 and Qwen3."""

from typing import Generic

import torch

from engine.kernels.interface import AttentionLayer, Kernels, Matrix, Rows
from engine.kv_cache import KvCache
from engine.models.shape import ModelShape
from engine.weights import Weights


class _Layer(Generic[Rows, Matrix]):
    def __init__(
        self,
        kernels: Kernels[Rows, Matrix],
        shape: ModelShape,
        weights: Weights,
        index: int,
        cache: KvCache,
        rotations: torch.Tensor,
    ) -> None:
        prefix = f"model.layers.{index}"
        hidden, inner = shape.hidden_size, shape.intermediate_size
        queries, keys = shape.num_heads * shape.head_size, shape.num_kv_heads * shape.head_size

        def norm(name: str, size: int) -> torch.Tensor:
            return weights.read(f"{prefix}.{name}.weight", size).to(torch.float32, copy=True)

        def projections(depth: int, widths: dict[str, int]) -> tuple[torch.Tensor, torch.Tensor | None]:
            """Several projections of one input, stacked into one matrix and one bias."""
            matrix = torch.cat([weights.read(f"{prefix}.{name}.weight", n, depth) for name, n in widths.items()])
            if f"{prefix}.{next(iter(widths))}.bias" not in weights:
                return matrix, None
            return matrix, torch.cat([weights.read(f"{prefix}.{name}.bias", n) for name, n in widths.items()])

        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        self.qkv = kernels.matrix(*projections(hidden, qkv))
        self.out = kernels.matrix(*projections(queries, {"self_attn.o_proj": hidden}))
        self.gate_up = kernels.gated_matrix(*projections(hidden, {"mlp.gate_proj": inner, "mlp.up_proj": inner}))
        self.down = kernels.matrix(*projections(inner, {"mlp.down_proj": hidden}))
        self.attention_norm = norm("input_layernorm", hidden)
        self.mlp_norm = norm("post_attention_layernorm", hidden)
        head_norms = None
        if f"{prefix}.self_attn.q_norm.weight" in weights:
            head_norms = norm("self_attn.q_norm", shape.head_size), norm("self_attn.k_norm", shape.head_size)
        self.attention = AttentionLayer(shape, cache.layer(index), rotations, shape.windows[index], head_norms)


class Llama(Generic[Rows, Matrix]):
    def __init__(
        self, kernels: Kernels[Rows, Matrix], shape: ModelShape, weights: Weights, cache: KvCache, max_model_len: int
    ) -> None:
        self._kernels = kernels
        self._eps = shape.norm_eps
        table = shape.vocab_size, shape.hidden_size
        self._embeddings = kernels.matrix(weights.read("model.embed_tokens.weight", *table), None)
        rotations = shape.rotations(max_model_len)
        self._layers = [_Layer(kernels, shape, weights, index, cache, rotations) for index in range(shape.num_layers)]
        self._norm = weights.read("model.norm.weight", shape.hidden_size).to(torch.float32, copy=True)
        self._head = (
            self._embeddings if shape.tied_embeddings else kernels.matrix(weights.read("lm_head.weight", *table), None)
        )

    def forward(self) -> Rows:
        """The logits of a step's output rows."""
        k = self._kernels
        x = k.embed(self._embeddings)
        for layer in self._layers:
            qkv = k.linear(k.norm(x, layer.attention_norm, self._eps), layer.qkv)
            x = k.add_linear(x, k.attention(qkv, layer.attention), layer.out)
            inner = k.gated_linear(k.norm(x, layer.mlp_norm, self._eps), layer.gate_up)
            x = k.add_linear(x, inner, layer.down)
        return k.linear(k.norm(k.outputs(x), self._norm, self._eps), self._head)
