"""Paged attention from Baton's own Triton kernels, which take any head size and dtype."""

from itertools import pairwise

import numpy as np
import torch
from triton import next_power_of_2

from baton.engine.kernels.gpu import triton_attention
from baton.engine.kernels.gpu.step import DeviceStep
from baton.engine.kernels.interface import AttentionLayer, StepInput
from baton.engine.model_shape import ModelShape
from baton.engine.platform.device import upload

_NO_WINDOW = 1 << 30
_TILE_BYTES = 16 << 10
"""The size of a tile of queries or of keys. With two pipeline stages, a program then fits any GPU's shared memory."""
_SMALLEST_TILE = 16
_SPLITS = (16, 4)
"""The numbers of parts that a decode's keys may be split into. They are few, because each is a kernel to compile."""


class TritonBackend:
    name = "triton"
    _tiles: torch.Tensor

    def __init__(self, shape: ModelShape, dtype: torch.dtype, device: torch.device, block_size: int) -> None:
        self._shape = shape
        self._device = device
        self._block_size = block_size
        self._group = shape.num_heads // shape.num_kv_heads
        self._tile_dims = max(_SMALLEST_TILE, next_power_of_2(shape.head_size))
        self._tile_keys = min(64, max(_SMALLEST_TILE, _TILE_BYTES // (self._tile_dims * dtype.itemsize)))
        self._warps = 4
        if dtype == torch.float32:  # Float32 is multiplied without tensor cores, which takes many more registers.
            self._tile_keys, self._warps = _SMALLEST_TILE, 8
        self._decode_rows = max(_SMALLEST_TILE, next_power_of_2(self._group))
        self._prefill_rows = max(self._decode_rows, self._tile_keys)
        processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
        self._programs = 4 * processors

    def plan(self, host: StepInput, step: DeviceStep) -> None:
        if step.decodes:
            return
        tokens = self._prefill_rows // self._group
        tiles = [
            (sequence, first, min(first + tokens, end))
            for sequence, (start, end) in enumerate(pairwise(host.row_starts.tolist()))
            for first in range(start, end, tokens)
        ]
        self._tiles = upload(np.array(tiles[::-1], np.int32), self._device)  # The tiles with the most keys go first.

    def drop_graphs(self) -> None:
        """This back end keeps nothing for CUDA graphs."""

    def attend(self, qkv: torch.Tensor, layer: AttentionLayer, step: DeviceStep) -> torch.Tensor:
        shape, rows = layer.shape, len(qkv)
        fitting = (count for count in _SPLITS if count * rows * shape.num_kv_heads <= self._programs)
        splits = next(fitting, 1) if step.decodes else 1
        out = parts = log_totals = qkv.new_empty(rows, shape.num_heads * shape.head_size)
        if splits > 1:
            parts = qkv.new_empty(rows * shape.num_heads, splits, shape.head_size, dtype=torch.float32)
            log_totals = qkv.new_empty(rows * shape.num_heads, splits, dtype=torch.float32)
        tiles = step.positions if step.decodes else self._tiles  # In a decode step only its length matters.
        triton_attention.attend[(len(tiles), shape.num_kv_heads, splits)](
            *(qkv, layer.blocks, parts, log_totals, qkv if layer.sinks is None else layer.sinks),
            *(tiles, step.positions, step.block_starts, step.blocks, layer.window or _NO_WINDOW),
            scale=(layer.scale or shape.head_size**-0.5) * layer.kv_scales.key,
            value_scale=layer.kv_scales.value,
            soft_cap=shape.soft_cap or 0.0,
            has_sinks=layer.sinks is not None,
            decodes=step.decodes,
            splits=splits,
            kv_heads=shape.num_kv_heads,
            group=self._group,
            head_size=shape.head_size,
            block_size=self._block_size,
            tile_rows=self._decode_rows if step.decodes else self._prefill_rows,
            tile_keys=self._tile_keys,
            tile_dims=self._tile_dims,
            num_warps=self._warps,
            num_stages=2,
        )
        if splits > 1:
            triton_attention.merge[(len(parts),)](parts, log_totals, out, splits, shape.head_size, self._tile_dims)
        return out
