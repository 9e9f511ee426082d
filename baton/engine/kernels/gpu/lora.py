"""Batched multi-LoRA on a GPU: the layout of adapters in its memory, and the launches of the LoRA kernels."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch.nn import functional
from triton import cdiv

from baton.engine.kernels.gpu import triton_lora
from baton.engine.kernels.interface import LoRASegment, LoRAUpdate
from baton.engine.platform.device import pinned, upload

GRAPHED_WIDTH = 3 * 512
"""The total rank that a CUDA graph supports in one matrix multiplication: 512 each for queries, keys and values."""
_TILE_ROWS, _CHUNK_RANK = int(triton_lora.TILE_ROWS.value), int(triton_lora.CHUNK_RANK.value)
_TILE_BYTES, _TILE_COLUMNS = 512, 128
_CHUNK_PROGRAMS, _SPARE_TILE_PROGRAMS = 3, 7
_SPLITS, _MAX_SPLIT_ROWS = 8, 512
"""A step with few rows would leave most of the GPU idle, so its sums over the inputs are split (split-K)."""


class GpuAdapter:
    """An adapter in GPU memory. Each update is split into chunks of rank 16, and the last is padded with zeroes.

    `table` starts with the offset of each site's chunks, and of their end. A chunk is five words: the addresses of its
    A and its B, its first column, its end column, and the bits of its scale.
    """

    def __init__(self, sites: list[list[LoRAUpdate]], dtype: torch.dtype, device: torch.device) -> None:
        self._tensors: list[torch.Tensor] = []
        chunks = [[chunk for update in site for chunk in self._chunks(update, dtype, device)] for site in sites]
        offsets = accumulate((sum(map(len, site)) for site in chunks), initial=len(sites) + 1)
        self.table = upload(np.array([*offsets, *(word for site in chunks for c in site for word in c)]), device)
        self.width = _CHUNK_RANK * max(map(len, chunks))
        """The largest total rank that the adapter adds to one matrix multiplication."""

    def _chunks(self, update: LoRAUpdate, dtype: torch.dtype, device: torch.device) -> list[tuple[int, ...]]:
        spare = -len(update.down) % _CHUNK_RANK
        down = functional.pad(update.down, (0, 0, 0, spare)).unflatten(0, (-1, _CHUNK_RANK))
        up = functional.pad(update.up, (0, spare)).unflatten(1, (-1, _CHUNK_RANK)).transpose(0, 1)
        down, up = (each.contiguous().to(device, dtype, copy=True) for each in (down, up))
        self._tensors += down, up
        rest = update.first_column, update.first_column + len(update.up), int(np.float32(update.scale).view(np.int32))
        return [(a.data_ptr(), b.data_ptr(), *rest) for a, b in zip(down, up, strict=True)]


class LoRABatch:
    """Tells the kernels which adapter each row of the current step uses.

    Its buffer starts with the number of tiles. A tile is up to 16 rows with one adapter, as three words: its first
    row, its end row, and the address of the adapter's table.
    """

    def __init__(self, device: torch.device, max_rows: int) -> None:
        self._tiles = torch.zeros(1 + 3 * max_rows, dtype=torch.int64, device=device)

    def plan(self, segments: Sequence[LoRASegment]) -> None:
        """Uploads the tiles. Call it once before each step that has adapters, and never inside a CUDA graph."""
        words = [0]
        for start, end, adapter in segments:
            for first in range(start, end, _TILE_ROWS):
                words += first, min(end, first + _TILE_ROWS), adapter.table.data_ptr()
        words[0] = len(words) // 3
        self._tiles[: len(words)].copy_(pinned(np.array(words), self._tiles.device), non_blocking=True)

    def add_updates(self, out: torch.Tensor, x: torch.Tensor, site: int, width: int) -> None:
        """Adds the adapters' updates to `out`. `width` must be at least that of each adapter in the plan.

        The launch grids depend only on the tensors' shapes, so a CUDA graph can replay them.
        """
        depth, columns = x.shape[-1], out.shape[-1]
        rows = x.numel() // depth
        programs = min(rows, cdiv(rows, _TILE_ROWS) + _SPARE_TILE_PROGRAMS)
        tile_depth = _TILE_BYTES // x.itemsize
        splits = min(_SPLITS, cdiv(depth, tile_depth)) if rows <= _MAX_SPLIT_ROWS else 1
        low_rank = x.new_empty(rows, splits, width, dtype=torch.float32)
        triton_lora.shrink[programs, _CHUNK_PROGRAMS, splits](
            x.contiguous(), self._tiles, low_rank, site, depth, width, splits, tile_depth
        )
        triton_lora.expand[programs, cdiv(columns, _TILE_COLUMNS)](
            low_rank, self._tiles, out, site, columns, width, splits, _TILE_COLUMNS
        )
