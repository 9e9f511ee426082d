"""Baton's paged attention, as an attention function of `transformers`.

The model sees a step as one sequence, which is all of the step's rows end to end. Only attention tells them apart.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from baton.engine.distributed.shard import Shard
from baton.engine.kernels.interface import AttentionLayer, EagerKernels
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.models.transformers_backend.rope import RopeInterceptor

NAME = "baton"
_HARMLESS = ("position_ids", "cache_position", "s_aux")
"""The tensor arguments that are safe. Any other would change the scores in a way that the kernels do not support."""


class Unsupported(Exception):
    pass


def _attend(module: Any, *arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
    return module.paged_attention(module, *arguments, **options), None


def _mask(*_: Any, local_size: int | None = None, use_vmap: bool = False, **__: Any) -> int:
    """Replaces an attention mask by its sliding window, or 0. Some models reveal their window nowhere else."""
    if use_vmap:
        raise Unsupported("it has a mask of its own")
    return local_size or 0


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)


class PagedAttention:
    def __init__(self, kernels: EagerKernels[Any], shard: Shard, cache: KVCache) -> None:
        self._calls = 0
        """The attention calls so far in this step. Each call uses the next layer of the KV cache."""
        self._kernels = kernels
        self._shard = shard
        self._cache = cache
        self._layers: list[AttentionLayer] = []
        self._rope = RopeInterceptor(
            shard.whole.max_positions, shard.whole.head_size, lambda: kernels.step_tensors()[1].long()
        )
        self._can_fuse_rope: list[bool] = []
        rank, heads, kv_heads = shard.tp_group.rank, shard.shape.num_heads, shard.kv_heads(shard.tp_group.rank)
        self._own_heads = slice(rank * heads, (rank + 1) * heads)
        self._own_kv_heads = slice(kv_heads.start, kv_heads.stop)

    def attach(self, model: Any) -> None:
        for module in model.modules():
            module.paged_attention = self
            if self._kernels.replaces_small_ops:
                self._rope.intercept(module)

    def end_step(self) -> None:
        calls, self._calls, layers = self._calls, 0, self._shard.whole.num_layers
        if calls != layers:
            raise Unsupported(f"only {calls} of its {layers} layers are attention")
        if not self._rope.is_fused and all(self._can_fuse_rope):
            self._rope.is_fused = True
            self._layers = [replace(layer, rotations=self._rope.table) for layer in self._layers]

    def __call__(
        self,
        module: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        attention_mask: torch.Tensor | int | None = None,
        **options: Any,
    ) -> torch.Tensor:
        """Runs one layer's attention. The inputs are [1, head, row, size], and the result is [1, row, head, size]."""
        if self._calls == len(self._layers):
            self._layers.append(self._make_layer(module, queries, keys, values, options | {"mask": attention_mask}))
            self._can_fuse_rope.append(self._rope.just_rotated(queries, keys))
        layer, shard, value_size = self._layers[self._calls], self._shard, values.shape[3]
        self._calls += 1
        size, rows, parts = layer.shape.head_size, queries.shape[2], [queries, keys, values]
        # The cache has as many KV heads as the layer with the most.
        if (copies := shard.whole.num_kv_heads // keys.shape[1]) > 1:
            parts[1:] = keys, values = keys.repeat_interleave(copies, 1), values.repeat_interleave(copies, 1)
        if shard.tp_group.size > 1:
            parts = [queries[:, self._own_heads], keys[:, self._own_kv_heads], values[:, self._own_kv_heads]]
        if is_padded := not queries.shape[3] == value_size == size:
            parts = [functional.pad(part, (0, size - part.shape[3])) for part in parts]
        qkv = torch.cat(parts, 1)
        qkv = (qkv.transpose(1, 2) if rows > 1 else qkv).reshape(rows, -1)
        output = shard.join(self._kernels.attention(qkv, layer), shard.whole.num_heads * size).view(1, rows, -1, size)
        return output[..., :value_size].contiguous() if is_padded else output

    def _make_layer(
        self, module: Any, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, options: dict[str, Any]
    ) -> AttentionLayer:
        whole, index = self._shard.whole, self._calls
        if index == whole.num_layers:
            raise Unsupported(f"it attends more often than its {index} layers call for")
        if extra := [name for name, value in options.items() if torch.is_tensor(value) and name not in _HARMLESS]:
            raise Unsupported(f"its attention takes a {extra[0]} of its own")
        if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
            raise Unsupported("its attention is not causal")
        found = [(each.shape[:3], each.shape[3] <= whole.head_size) for each in (queries, keys, values)]
        expected = [
            ((1, count, len(self._kernels.step_tensors()[0])), True)
            for count in (whole.num_heads, *[keys.shape[1]] * 2)
        ]
        if found != expected or whole.num_kv_heads % keys.shape[1]:
            raise Unsupported(f"the heads of its layer {index} are not those that its config gives")
        sinks = options.get("s_aux")
        return AttentionLayer(
            shape=replace(self._shard.shape, soft_cap=options.get("softcap")),
            cache=self._cache,
            index=index,
            rotations=None,
            window=options.get("sliding_window") or options["mask"] or None,
            head_norms=None,
            sinks=None if sinks is None else self._kernels.vector(sinks[self._own_heads]),
            scale=float(options.get("scaling") or queries.shape[3] ** -0.5),
        )
