"""The tuned CPU back end. It packs weights, and records the forward pass as a native program."""

import ctypes
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from engine.host import CoreShare
from engine.kernels import native_library as native
from engine.kernels.interface import AttentionLayer, Draw, StepInput
from engine.kernels.quantization import quantize
from engine.kv_cache import KvCache, aligned_bytes
from engine.models.shape import ModelShape

_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
_PANEL = _PAGE = 16
_ARENA_BYTES = 256 << 20


class Buffer(NamedTuple):
    """Where an operation leaves its rows."""

    tensor: torch.Tensor
    outputs_only: bool

    @property
    def address(self) -> int:
        return self.tensor.data_ptr()

    @property
    def width(self) -> int:
        return self.tensor.shape[1]

    def rows(self, step: native.Step) -> torch.Tensor:
        return self.tensor[: step.num_outputs if self.outputs_only else step.num_tokens]


class CpuKernels:
    kv_layout = "panels-of-16"
    device = torch.device("cpu")
    overlaps = False
    _program: int

    def __init__(
        self, build: str, dtype: torch.dtype, block_size: int, max_tokens: int, max_outputs: int, cores: CoreShare
    ) -> None:
        self.name = f"cpu-{build}"
        self._library = native.load(build)
        self._dtype = dtype
        self._pages_per_block = block_size // _PAGE
        self._max_tokens, self._max_outputs = max_tokens, max_outputs
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._buffers: dict[tuple[str, int, bool], Buffer] = {}
        self._stages: list[Callable[[native.Step], object]] = []
        self._kept: list[object] = []  # whatever native code points into
        table = cores.open_table()
        threads = (native.Core * len(cores.cores))(*(native.Core(*core) for core in cores.cores))
        self._threads = self._library.baton_threads_new(threads, len(threads), table.ctypes.data, cores.holder)
        # Not at exit: a step may still be running on another thread then.
        weakref.finalize(self, _free_threads, self._library, self._threads, table).atexit = False

    @property
    def borrowed_tasks(self) -> int:
        """How many tiles have run on other workers' cores."""
        return int(self._library.baton_borrowed_tasks(self._threads))

    def block_shape(self, shape: ModelShape) -> tuple[int, int, int]:
        padded = shape.head_size + -shape.head_size % _PANEL
        return self._pages_per_block, shape.num_kv_heads, _PAGE * (shape.head_size + padded)

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(torch.float32, copy=True)

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None) -> native.Matrix:
        return self._pack(weight, bias, len(weight), lambda rows: _pad(rows, _PANEL))

    def gated_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None) -> native.Matrix:
        def alternate(rows: torch.Tensor) -> torch.Tensor:
            halves = [_pad(half, _PANEL).unflatten(0, (-1, _PANEL)) for half in rows.chunk(2)]
            return torch.stack(halves, dim=1).flatten(0, 2)

        return self._pack(weight, bias, len(weight) // 2, alternate)

    def _pack(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        columns: int,
        arrange: Callable[[torch.Tensor], torch.Tensor],
    ) -> native.Matrix:
        depth, scales = weight.shape[1], None
        if self._dtype == torch.int8:
            weight, column_scales = quantize(weight)
            scales = self._keep(arrange(column_scales))
        panels = _pad(arrange(weight).T, _PANEL).T.unflatten(0, (-1, _PANEL)).transpose(1, 2)
        if self._dtype == torch.bfloat16:  # depths k and k + 1 share a word: see native/simd.h
            panels = panels.unflatten(1, (-1, 2)).transpose(2, 3)
        packed = self._allocate(panels.shape, self._dtype).copy_(panels)
        packed_bias = None if bias is None else self._keep(arrange(bias[:, None]))
        return native.Matrix(packed.data_ptr(), packed_bias, _DTYPES[self._dtype], depth, columns, scales)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Memory from a few large allocations, which get huge pages where small ones would not."""
        size = int(np.prod(shape)) * dtype.itemsize
        if size > len(self._arena):
            self._arena = torch.from_numpy(aligned_bytes(max(size, _ARENA_BYTES)))
            self._kept.append(self._arena)
        memory, self._arena = self._arena[:size], self._arena[size + -size % 64 :]
        return memory.view(dtype).view(shape)

    def _keep(self, tensor: torch.Tensor) -> int:
        tensor = tensor.float().contiguous()
        self._kept.append(tensor)
        return tensor.data_ptr()

    def _buffer(self, kernel: str, width: int, outputs_only: bool) -> Buffer:
        key = kernel, width, outputs_only
        if key not in self._buffers:
            rows = self._max_outputs if outputs_only else self._max_tokens
            self._buffers[key] = Buffer(self._allocate((rows, width), torch.float32), outputs_only)
        return self._buffers[key]

    def embed(self, table: native.Matrix) -> Buffer:
        out = self._buffer("embed", table.depth, False)
        self._library.baton_add_embed(self._program, table, out.address)
        return out

    def norm(self, x: Buffer, weight: torch.Tensor, eps: float) -> Buffer:
        out = self._buffer("norm", x.width, x.outputs_only)
        scales = self._keep(weight)
        self._library.baton_add_norm(self._program, x.outputs_only, x.address, scales, eps, x.width, out.address)
        return out

    def _product(self, x: Buffer, matrix: native.Matrix, finish: int, out: Buffer) -> Buffer:
        self._library.baton_add_linear(self._program, x.outputs_only, x.address, matrix, finish, out.address)
        return out

    def linear(self, x: Buffer, matrix: native.Matrix) -> Buffer:
        return self._product(x, matrix, native.STORE, self._buffer("linear", matrix.columns, x.outputs_only))

    def add_linear(self, residual: Buffer, x: Buffer, matrix: native.Matrix) -> Buffer:
        return self._product(x, matrix, native.ADD, residual)

    def gated_linear(self, x: Buffer, matrix: native.Matrix) -> Buffer:
        return self._product(x, matrix, native.GATED, self._buffer("gated", matrix.columns, x.outputs_only))

    def attention(self, qkv: Buffer, layer: AttentionLayer) -> Buffer:
        shape = layer.shape
        assert layer.sinks is None and not shape.soft_cap, "no model on these kernels has either"
        self._kept.append(layer.blocks)
        query_norm, key_norm = map(self._keep, layer.head_norms) if layer.head_norms else (None, None)
        description = native.Attention(
            cache=layer.blocks.data_ptr(),
            rotations=self._keep(layer.rotations),
            query_norm=query_norm,
            key_norm=key_norm,
            dtype=_DTYPES[layer.cache.dtype],
            heads=shape.num_heads,
            kv_heads=shape.num_kv_heads,
            head_size=shape.head_size,
            window=layer.window or 0,
            eps=shape.norm_eps,
        )
        out = self._buffer("attention", shape.num_heads * shape.head_size, False)
        self._library.baton_add_attention(self._program, description, qkv.address, out.address)
        return out

    def outputs(self, x: Buffer) -> Buffer:
        out = self._buffer("outputs", x.width, True)
        self._library.baton_add_outputs(self._program, x.address, x.width, out.address)
        return out

    def apply(self, function: Callable[..., object], *rows: Buffer) -> None:
        """Python runs between two native programs."""
        self._stages.append(lambda step: function(*(x.rows(step) for x in rows)))
        self._begin_program()

    def _begin_program(self) -> None:
        library, threads = self._library, self._threads
        program = self._program = library.baton_program_new()
        weakref.finalize(self, library.baton_program_free, program).atexit = False
        self._stages.append(lambda step: library.baton_run(threads, program, step))

    def compile(
        self, forward: Callable[[], Buffer], cache: KvCache, max_length: int
    ) -> Callable[[StepInput], torch.Tensor]:
        self._begin_program()
        result = forward()

        def run(step: StepInput) -> torch.Tensor:
            tokens, outputs, ratio = len(step.token_ids), len(step.output_rows), self._pages_per_block
            if tokens > self._max_tokens or outputs > self._max_outputs:
                raise ValueError(f"a step of {tokens} tokens and {outputs} outputs does not fit the buffers")
            pages, page_starts = step.blocks, step.block_starts
            if ratio > 1:
                pages = (pages[:, None] * ratio + np.arange(ratio)).astype(np.int32)
                page_starts = page_starts * ratio
            arrays = step.token_ids, step.positions, step.output_rows, step.row_starts, page_starts, pages
            described = native.Step(tokens, outputs, len(step.row_starts) - 1, *(a.ctypes.data for a in arrays))
            for stage in self._stages:
                stage(described)
            return result.rows(described)

        return run

    def sample(self, logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
        logits, count = logits.contiguous(), len(draws)
        tokens = (ctypes.c_int32 * count)()
        described = (native.Draw * count)(*(native.Draw(*draw) for draw in draws))
        self._library.baton_sample(self._threads, logits.data_ptr(), count, logits.shape[1], described, tokens)
        return torch.frombuffer(tokens, dtype=torch.int32)


def _pad(rows: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -len(rows) % multiple
    return functional.pad(rows, (0, 0, 0, missing)) if missing else rows


def _free_threads(library: ctypes.CDLL, threads: int, _table: object) -> None:
    """Takes the table only to keep it mapped until the threads have ended."""
    library.baton_threads_free(threads)
