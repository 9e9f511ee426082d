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
from baton.engine.quantization.integers import GROUP, INT4, IntegerWeight, quantize

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3, torch.float8_e4m3fn: 4, INT4: 5}
PANEL = 16

Arrange = Callable[[torch.Tensor], torch.Tensor]


def padded(rows: torch.Tensor) -> torch.Tensor:
    missing = -len(rows) % PANEL
    return functional.pad(rows, (0, 0, 0, missing)) if missing else rows


def alternating(rows: torch.Tensor) -> torch.Tensor:
    """Interleaves the panels of a matrix's two halves, which are the gate and the up projection."""
    return torch.stack([padded(half).unflatten(0, (-1, PANEL)) for half in rows.chunk(2)], dim=1).flatten(0, 2)


def _panels(rows: torch.Tensor, together: int) -> torch.Tensor:
    """Returns [panel, depth / together, column, together]. A 32-bit word holds that many neighbouring depths."""
    if missing := -rows.shape[1] % GROUP:
        rows = functional.pad(rows, (0, missing))
    return rows.reshape(len(rows) // PANEL, PANEL, -1, together).transpose(1, 2)


def _integer_panels(weight: IntegerWeight, arrange: Arrange) -> torch.Tensor:
    """Returns an `Int8Group` or an `Int4Group` of native/integer_product.cpp, for each panel and group."""
    values = arrange(weight.values.flatten(1))
    if weight.scales is None or weight.zeros is None:
        return _panels(values, 4)
    scales, zeros = arrange(weight.scales.flatten(1)), arrange(weight.zeros.flatten(1))
    quads = values.view(torch.int32)
    nibbles = (quads[:, 0::2] | quads[:, 1::2] << 4).unflatten(1, (-1, GROUP // 8))
    parts = (each.unflatten(0, (-1, PANEL)).movedim(1, -1).contiguous() for each in (nibbles, scales, zeros))
    return torch.cat([each.flatten(2).view(torch.uint8) for each in parts], dim=2)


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

    def _copy(self, panels: torch.Tensor, dtype: torch.dtype) -> int:
        stored = self.allocate(panels.shape, dtype)
        if panels.dtype == dtype and panels.shape[-1] * dtype.itemsize == 4 and panels.stride(-1) == 1:
            stored, panels = stored.view(torch.int32), panels.view(torch.int32)  # Whole words are copied much faster.
        return stored.copy_(panels).data_ptr()

    def _floats(self, tensor: torch.Tensor) -> int:
        return self.allocate(tensor.shape, torch.float32).copy_(tensor).data_ptr()

    def pack(
        self,
        weight: torch.Tensor,
        dtype: torch.dtype,
        instructions: native.Instructions = native.Instructions.FLOATS,
        bias: torch.Tensor | None = None,
        scales: torch.Tensor | None = None,
        is_gated: bool = False,
    ) -> native.Matrix:
        arrange: Arrange = alternating if is_gated else padded
        if dtype.is_floating_point:
            panels = _panels(arrange(weight), 2 if dtype == torch.bfloat16 else 1)
        else:
            integers = quantize(weight, dtype)
            panels, scales = _integer_panels(integers, arrange), integers.output_scales
        return native.Matrix(
            panels=self._copy(panels, dtype if dtype.is_floating_point else panels.dtype),
            instructions=instructions,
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
