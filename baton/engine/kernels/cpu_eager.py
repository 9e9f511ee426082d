"""The C++ CPU back end for the transformers back end. Each kernel takes tensors, and runs eagerly."""

from collections.abc import Callable, Sequence

import torch

from baton.engine.kernels import native_library as native
from baton.engine.kernels.cpu_library import CpuLibrary, describe_attention
from baton.engine.kernels.interface import NO_SITE, AttentionLayer, Forward, LoRASegment, StepInput
from baton.engine.kv_cache.tensors import KVCache

_FLOAT = torch.float32


class EagerCpuKernels(CpuLibrary):
    replaces_small_ops = True
    hidden_states: torch.Tensor
    _has_adapters: bool
    _step: StepInput
    _calls: int
    _layers: dict[int, tuple[AttentionLayer, native.Attention]]

    def step_tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, self._step[:3]))

    def embed(self, table: native.Matrix) -> torch.Tensor:
        out = torch.empty(len(self._step.token_ids), table.depth, dtype=_FLOAT)
        self._library.baton_embed(self._calls, table, out.data_ptr())
        return out

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        x = _floats(x, width := weight.numel())
        out, rows = torch.empty_like(x), x.numel() // width
        self._library.baton_norm(self._calls, rows, x.data_ptr(), weight.data_ptr(), eps, width, out.data_ptr())
        return out

    def linear(self, x: torch.Tensor, matrix: native.Matrix, site: int = NO_SITE) -> torch.Tensor:
        x = _floats(x, depth := matrix.depth)
        out = torch.empty(*x.shape[:-1], matrix.columns, dtype=_FLOAT)
        if self._has_adapters and site != NO_SITE and x.numel() != depth * len(self._step.token_ids):
            raise ValueError("an adapter changes a layer that sees only some of a step's rows")
        self._library.baton_linear(self._calls, site, x.numel() // depth, x.data_ptr(), matrix, out.data_ptr())
        return out

    def attention(self, qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
        shape = layer.shape
        qkv = _floats(qkv, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_size)
        if (known := self._layers.get(layer.index)) is None or known[0] is not layer:
            known = self._layers[layer.index] = layer, describe_attention(layer, self._arithmetic)
        out = torch.empty(qkv.shape[0], shape.num_heads * shape.head_size, dtype=_FLOAT)
        self._library.baton_attend(self._calls, known[1], qkv.data_ptr(), out.data_ptr())
        return out

    def save_hidden_states(self, x: torch.Tensor) -> None:
        self.hidden_states = x

    def compile(self, forward: Callable[[], torch.Tensor], cache: KVCache, max_length: int) -> Forward:
        self._layers = {}

        def run(step: StepInput, segments: Sequence[LoRASegment] = ()) -> torch.Tensor:
            self._step, self._has_adapters, native_step = step, bool(segments), self._native_step(step, segments)
            self._calls = self._library.baton_begin(self._threads, native_step)
            try:
                return forward()
            finally:
                self._library.baton_end(self._calls)

        return run


def _floats(x: torch.Tensor, width: int) -> torch.Tensor:
    """Checks a tensor's width and makes it contiguous float32, because the C++ kernels check nothing themselves."""
    if x.shape[-1] != width:
        raise ValueError(f"rows of {x.shape[-1]} values came where {width} were due")
    return (x if x.dtype is _FLOAT else x.float()).contiguous()
