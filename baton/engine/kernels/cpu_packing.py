"""Packs weight matrices into the panels of 16 columns that the CPU kernels read."""

import ctypes
from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch.nn import functional

from baton.engine.kernels import native_library as native
from baton.engine.kernels.interface import LoRAUpdate
from baton.engine.kv_cache.tensors import aligned_bytes
from baton.engine.quantization.formats import quantize

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3, torch.float8_e4m3fn: 4}
PANEL = 16

Arrange = Callable[[torch.Tensor], torch.Tensor]


def padded(rows: torch.Tensor) -> torch.Tensor:
    missing = -len(rows) % PANEL
    return functional.pad(rows, (0, 0, 0, missing)) if missing else rows


def alternating(rows: torch.Tensor) -> torch.Tensor:
    """Interleaves the panels of a matrix's two halves, which are the gate and the up projection."""
    return torch.stack([padded(half).unflatten(0, (-1, PANEL)) for half in rows.chunk(2)], dim=1).flatten(0, 2)


class Arena:
    """Owns the memory that the C++ kernels point into. It allocates in large pieces, which get huge pages."""

    def __init__(self, min_bytes: int) -> None:
        self._min_bytes = min_bytes
        self._left = torch.empty(0, dtype=torch.uint8)
        self._allocations: list[torch.Tensor] = []

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = int(np.prod(shape)) * dtype.itemsize
        if size > len(self._left):
            self._left = torch.from_numpy(aligned_bytes(max(size, self._min_bytes)))
            self._allocations.append(self._left)
        memory, self._left = self._left[:size], self._left[size + -size % 64 :]
        return memory.view(dtype).view(shape)

    def _floats(self, tensor: torch.Tensor) -> int:
        return self.allocate(tensor.shape, torch.float32).copy_(tensor).data_ptr()

    def pack(
        self,
        weight: torch.Tensor,
        dtype: torch.dtype,
        bias: torch.Tensor | None = None,
        scales: torch.Tensor | None = None,
        is_gated: bool = False,
    ) -> native.Matrix:
        arrange: Arrange = alternating if is_gated else padded
        if dtype == torch.int8:
            weight, scales = quantize(weight)
        panels = padded(arrange(weight).T).T.unflatten(0, (-1, PANEL)).transpose(1, 2)
        if dtype == torch.bfloat16:  # Depths k and k + 1 share a 32-bit word. See native/simd.h.
            panels = panels.unflatten(1, (-1, 2)).transpose(2, 3)
        return native.Matrix(
            panels=self.allocate(panels.shape, dtype).copy_(panels).data_ptr(),
            bias=None if bias is None else self._floats(arrange(bias[:, None])),
            dtype=DTYPES[dtype],
            depth=weight.shape[1],
            columns=len(weight) // 2 if is_gated else len(weight),
            scales=None if scales is None else self._floats(arrange(scales)),
        )


class PackedAdapter:
    """A LoRA adapter, packed for the CPU kernels. It has its own arena, so it outlives the base weights."""

    def __init__(self, sites: list[list[LoRAUpdate]]) -> None:
        self._arena = arena = Arena(4 << 20)
        updates = [
            native.LoRAUpdate(
                arena.pack(down, down.dtype, scales=torch.full((len(down), 1), scale, dtype=torch.float32)),
                arena.pack(up, up.dtype),
                first_column,
            )
            for site in sites
            for down, up, scale, first_column in site
        ]
        self._updates = (native.LoRAUpdate * len(updates))(*updates)
        self._site_starts = np.array([0, *accumulate(map(len, sites))], np.int32)
        self.addresses = self._site_starts.ctypes.data, ctypes.addressof(self._updates)
