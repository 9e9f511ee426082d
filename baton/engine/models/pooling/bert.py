"""BERT and the encoders that are built like it, as embedding models and as cross-encoders.

Attention uses the paged kernels, with each token allowed to see the end of its text. So a batch has no padding.
"""

from typing import Any, NamedTuple

import torch

from baton.engine.distributed.shard import WHOLE
from baton.engine.kernels.layers import Activation, AttentionLayer
from baton.engine.models.layers.scope import ModelContext, Projection, Rows, Scope
from baton.engine.models.native import NativeModel
from baton.engine.models.pooling.interface import HeadLayer, PoolingModel

_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
BERT_TYPES = ("bert", *_ROBERTAS)


def why_not_bert(config: Any) -> str | None:
    if config.model_type not in BERT_TYPES or config.is_decoder:
        return f"its model_type is {config.model_type}"
    if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
        return f"its positions are {kind}"
    if config.hidden_size // config.num_attention_heads % 16:
        return "its head size is no multiple of 16"
    return None if config.hidden_act == "gelu" else f"its activation is {config.hidden_act}"


def first_position(config: Any) -> int:
    """RoBERTa and MPNet count positions from after their padding token's id."""
    return int(config.pad_token_id) + 1 if config.model_type in (*_ROBERTAS, "mpnet") else 0


class _LayerNorm(NamedTuple):
    scope: Scope
    weight: torch.Tensor
    bias: torch.Tensor
    eps: float

    @classmethod
    def read(cls, scope: Scope, config: Any) -> "_LayerNorm":
        names = ("gamma", "beta") if "LayerNorm.gamma" in scope else ("weight", "bias")  # Google's own have the first.
        weight, bias = (scope.kernels.vector(scope.read(f"LayerNorm.{name}", config.hidden_size)) for name in names)
        return cls(scope, weight, bias, config.layer_norm_eps)

    def __call__(self, x: Rows) -> Rows:
        return self.scope.kernels.layer_norm(x, self.weight, self.bias, self.eps)


class _PostNormLayer:
    def __init__(self, scope: Scope, config: Any) -> None:
        width, inner, cache = config.hidden_size, config.intermediate_size, scope.context.cache
        parts = (Projection(f"attention.self.{name}", width) for name in ("query", "key", "value"))
        self._kernels = scope.kernels
        self._qkv = scope.linear(width, *parts, has_bias=True)
        spec = cache.spec.groups[0].spec
        self._attention = AttentionLayer(cache, 0, spec, config.num_attention_heads, sees_whole_images=True)
        self._out = scope.row_parallel("attention.output.dense", width, WHOLE, has_bias=True)
        self._attention_norm = _LayerNorm.read(scope / "attention.output", config)
        up = Projection("intermediate.dense", inner)
        self._up = scope.linear(width, up, has_bias=True, activation=Activation("exact_gelu"))
        self._down = scope.row_parallel("output.dense", inner, WHOLE, has_bias=True)
        self._mlp_norm = _LayerNorm.read(scope / "output", config)

    def __call__(self, x: Rows) -> Rows:
        x = self._attention_norm(self._out(self._kernels.attention(self._qkv(x), self._attention), x))
        return self._mlp_norm(self._down(self._up(x), x))


class Bert(NativeModel, PoolingModel):
    def __init__(self, context: ModelContext, config: Any) -> None:
        super().__init__(context, config)
        context.weights.hash_whole_tensors(context.shard.tp_group, drop_prefix="model.")
        words, k, width = "embeddings.word_embeddings.weight", self.kernels, config.hidden_size
        prefix = next((each for each in ("bert.", "roberta.") if each + words in context.weights), "")
        self._root = root = Scope(context, prefix, prefix)
        self._words = k.table(root.read(words, config.vocab_size, width), None)
        positions = root.read("embeddings.position_embeddings.weight", config.max_position_embeddings, width)
        self._by_position = k.vector(positions[first_position(config) :])
        self._by_type = k.vector(root.read("embeddings.token_type_embeddings.weight", config.type_vocab_size, width))
        self._norm = _LayerNorm.read(root / "embeddings", config)
        numbers = range(config.num_hidden_layers)
        self._layers = [_PostNormLayer(root / f"encoder.layer.{index}", config) for index in numbers]

    def _add_positions(self, rows: torch.Tensor) -> None:
        types = self.token_types.clamp(max=len(self._by_type) - 1)
        rows += self._by_position.index_select(0, self.positions).add_(self._by_type.index_select(0, types))

    def forward(self) -> Rows:
        self.kernels.apply(self._add_positions, x := self.kernels.embed(self._words))
        x = self._norm(x)
        for layer in self._layers:
            x = layer(x)
        return x


class BertCrossEncoder(Bert):
    def __init__(self, context: ModelContext, config: Any) -> None:
        super().__init__(context, config)
        top, width = Scope(context, "", ""), config.hidden_size
        if config.model_type in _ROBERTAS:
            first, last = top / "classifier.dense", top / "classifier.out_proj"
        else:
            first, last = self._root / "pooler.dense", top / "classifier"

        def read(scope: Scope, outputs: int, has_tanh: bool) -> HeadLayer:
            weight, bias = scope.read("weight", outputs, width), scope.read("bias", outputs)
            return HeadLayer(self.kernels.vector(weight), self.kernels.vector(bias), has_tanh)

        self.head = read(first, width, has_tanh=True), read(last, 1, has_tanh=False)
