"""Attention and the fused operations from FlashInfer."""

from typing import Any

import numpy as np
import torch

from engine.device import marker, pinned
from engine.kernels.gpu.step import DeviceStep
from engine.kernels.interface import AttentionLayer, StepInput
from engine.models.shape import ModelShape
from engine.settings import EngineSettings

_LEAST_WORKSPACE = 384 << 20
_HEAD_SIZES = (64, 128, 256)


def objection(shape: ModelShape, dtype: torch.dtype, kv_dtype: torch.dtype) -> str | None:
    """Why FlashInfer cannot take this model. It would not always say so itself."""
    if shape.head_size not in _HEAD_SIZES:
        return f"FlashInfer is right only for head sizes 64, 128 and 256, not {shape.head_size}"
    if dtype == torch.float32:
        return "FlashInfer has no float32"
    if kv_dtype != dtype:
        return "FlashInfer needs KV of the weights' type"
    if shape.has_sinks:
        return "FlashInfer would ignore the attention sinks"
    if shape.intermediate_size % 8:
        return f"FlashInfer needs an MLP width that is a multiple of 8, not {shape.intermediate_size}"
    return None


class FlashInferBackend:
    name = "flashinfer"

    def __init__(
        self, flashinfer: Any, shape: ModelShape, dtype: torch.dtype, device: torch.device, settings: EngineSettings
    ) -> None:
        self._flashinfer = flashinfer
        self._shape = shape
        self._dtype = dtype
        self._device = device
        self._block_size = settings.block_size
        # A graph's plan keeps float32 results for a tile of 16 rows of each head, and may split every sequence.
        partial_results = 2 * settings.max_step_outputs * shape.num_heads * 16 * (shape.head_size + 1) * 4
        self._workspace = torch.zeros(max(_LEAST_WORKSPACE, partial_results), dtype=torch.uint8, device=device)
        self._wrappers: dict[tuple[int | None, bool, int], Any] = {}
        self._last_plan = marker(device)

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        result: torch.Tensor = self._flashinfer.rmsnorm(x, weight, eps)
        return result

    def activate(self, gate_up: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._flashinfer.silu_and_mul(gate_up)
        return result

    def forget_graphs(self) -> None:
        self._wrappers.clear()

    def _wrapper(self, window: int | None, step: DeviceStep) -> Any:
        """A wrapper holds one plan, for one window. A graph's is also tied to its batch size."""
        key = window, step.decodes, len(step.token_ids) if step.graphed else 0
        if key not in self._wrappers:
            self._wrappers[key] = self._new_wrapper(step)
        return self._wrappers[key]

    def _new_wrapper(self, step: DeviceStep) -> Any:
        # FA2 on tensor cores takes any number of queries to a KV head, and one build serves prefill and decode.
        options: dict[str, Any] = {"kv_layout": "NHD", "backend": "fa2"}
        if not step.decodes:
            return self._flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, **options)
        if step.graphed:
            options |= {
                "use_cuda_graph": True,
                "paged_kv_indptr_buffer": torch.zeros_like(step.block_starts),
                "paged_kv_indices_buffer": step.blocks,
                "paged_kv_last_page_len_buffer": torch.zeros_like(step.positions),
            }
        return self._flashinfer.BatchDecodeWithPagedKVCacheWrapper(self._workspace, use_tensor_cores=True, **options)

    def plan(self, host: StepInput, step: DeviceStep) -> None:
        shape, device = self._shape, self._device
        last_page_lengths = (host.positions[host.row_starts[1:] - 1] % self._block_size + 1).astype(np.int32)
        # FlashInfer reads the starts and lengths on the host, and would wait for a device to hand them back.
        pages = pinned(host.block_starts, device), step.blocks[: len(host.blocks)], pinned(last_page_lengths, device)
        arguments = *pages, shape.num_heads, shape.num_kv_heads, shape.head_size, self._block_size
        options = {"q_data_type": self._dtype, "kv_data_type": self._dtype, "logits_soft_cap": shape.soft_cap}
        self._last_plan()  # a plan is copied to the device from a pinned buffer, which the next one overwrites
        for window in set(shape.windows):
            wrapper, left = self._wrapper(window, step), window - 1 if window else -1
            if step.decodes:
                wrapper.plan(*arguments, window_left=left, **options)
            else:
                wrapper.plan(pinned(host.row_starts, device), *arguments, causal=True, window_left=left, **options)
        self._last_plan = marker(device)

    def attention(self, qkv: torch.Tensor, layer: AttentionLayer, step: DeviceStep) -> torch.Tensor:
        shape, flashinfer = self._shape, self._flashinfer
        heads = qkv.unflatten(1, (-1, shape.head_size))
        queries, keys, _ = heads.split([shape.num_heads, shape.num_kv_heads, shape.num_kv_heads], dim=1)
        for x, weight in zip((queries, keys), layer.head_norms or (), strict=False):
            flashinfer.rmsnorm(x, weight, shape.norm_eps, out=x)
        flashinfer.apply_rope_with_cos_sin_cache_inplace(
            step.positions, queries.flatten(1), keys.flatten(1), shape.head_size, layer.rotations
        )
        pages = layer.blocks.view(-1, self._block_size, 2, shape.num_kv_heads, shape.head_size)
        pages.flatten(0, 1).flatten(1, 2).index_copy_(0, step.slots, heads[:, shape.num_heads :])
        result: torch.Tensor = self._wrapper(layer.window, step).run(queries, tuple(pages.unbind(2)))
        return result.flatten(1)
