"""The kernel interface on a GPU: torch's matrix products, and FlashInfer or Triton for the rest."""

from collections.abc import Callable

import torch
from torch.nn import functional

from engine.device import upload
from engine.kernels.gpu.graphs import Graphs
from engine.kernels.gpu.sampling import draw_tokens
from engine.kernels.gpu.step import DeviceStep, Fused, pack, unpack
from engine.kernels.interface import AttentionLayer, Draw, StepInput
from engine.kernels.reference import Linear, token_major
from engine.kv_cache import KvCache
from engine.models.shape import ModelShape
from engine.settings import EngineSettings


class GpuKernels:
    kv_layout = "token-major"
    _step: DeviceStep

    def __init__(self, device: torch.device, dtype: torch.dtype, fused: Fused, settings: EngineSettings) -> None:
        self.name = f"{device.type}-{fused.name}"
        self.device = device
        self.overlaps = not settings.disable_overlap
        self._graphed_sequences = 0 if settings.enforce_eager else settings.max_step_outputs
        self._dtype = dtype
        self._fused = fused
        self._block_size = settings.block_size
        self._last_tokens = torch.zeros(settings.max_step_outputs, dtype=torch.int32, device=device)

    def block_shape(self, shape: ModelShape) -> tuple[int, int, int]:
        return token_major(shape, self._block_size)

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.device, self._dtype, copy=True).contiguous()

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        return self.vector(weight), None if bias is None else self.vector(bias)

    gated_matrix = matrix

    def embed(self, table: Linear) -> torch.Tensor:
        ids = self._step.token_ids
        carried = self._last_tokens.index_select(0, (-1 - ids).clamp_(min=0))
        return functional.embedding(torch.where(ids < 0, carried, ids), table[0])

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return self._fused.norm(x, weight, eps) if len(x) else x

    def linear(self, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        return functional.linear(x, *matrix)

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        weight, bias = matrix
        residual.addmm_(x, weight.T)
        return residual if bias is None else residual.add_(bias)

    def gated_linear(self, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        return self._fused.activate(self.linear(x, matrix))

    def attention(self, qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
        return self._fused.attention(qkv, layer, self._step)

    def outputs(self, x: torch.Tensor) -> torch.Tensor:
        return x if self._step.decodes else x.index_select(0, self._step.output_rows)

    def apply(self, function: Callable[..., object], *rows: torch.Tensor) -> None:
        function(*rows)

    def compile(
        self, forward: Callable[[], torch.Tensor], cache: KvCache, max_length: int
    ) -> Callable[[StepInput], torch.Tensor]:
        def on_device(step: DeviceStep) -> torch.Tensor:
            self._step = step
            return forward()

        self._fused.forget_graphs()
        graphs = None
        if self._graphed_sequences:
            graphs = Graphs(on_device, self._fused, cache, self._block_size, self._graphed_sequences, max_length)

        def run(host: StepInput) -> torch.Tensor:
            if graphs and host.decodes and len(host.token_ids) <= graphs.largest:
                return graphs(host)
            step = unpack(upload(pack(host, self._block_size), self.device), host, graphed=False)
            self._fused.plan(host, step)
            return on_device(step)

        return run

    def sample(self, logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
        tokens = draw_tokens(logits, draws)
        self._last_tokens[: len(draws)].copy_(tokens)
        return tokens
