"""The kernel interface on a GPU: torch's matrix products, and FlashInfer or Triton for the rest."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
from torch.nn import functional

from engine.device import upload
from engine.kernels.gpu.graphs import Graphs
from engine.kernels.gpu.sampling import draw_tokens
from engine.kernels.gpu.step import DeviceStep, Fused, pack, unpack
from engine.kernels.interface import NO_SITE, AttentionLayer, Draw, Forward, Run, StepInput, Update
from engine.kernels.quantization import Scaled, Weight, widen
from engine.kernels.reference import add_updates, copy_updates, token_major
from engine.kv_cache import KvCache
from engine.models.shape import ModelShape
from engine.settings import EngineSettings

Linear = tuple[Weight, torch.Tensor | None]


class GpuKernels:
    kv_layout = "token-major"
    calls_are_dear = False
    _step: DeviceStep
    _runs: Sequence[Run] = ()

    def __init__(self, device: torch.device, dtype: torch.dtype, fused: Fused, settings: EngineSettings) -> None:
        self.name = f"{device.type}-{fused.name}"
        self.device = device
        self.overlaps = not settings.disable_overlap
        self._graphed_sequences = 0 if settings.enforce_eager else settings.max_step_outputs
        self.activations = dtype
        self.kept = torch.empty(settings.max_step_outputs, 0)
        self._fused = fused
        self._block_size = settings.block_size
        self._last_tokens = torch.zeros(settings.max_step_outputs, dtype=torch.int32, device=device)

    def block_shape(self, shape: ModelShape) -> tuple[int, int, int]:
        return token_major(shape, self._block_size)

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.device, self.activations, copy=True).contiguous()

    def matrix(self, weight: Weight, bias: torch.Tensor | None) -> Linear:
        bias = None if bias is None else self.vector(bias)
        if isinstance(weight, Scaled) and find_spec("triton"):
            from engine.kernels.gpu.triton_scaled import tile_depth

            if tile_depth(weight):
                values, scales = (each.to(self.device, copy=True).contiguous() for each in weight[:2])
                return Scaled(values, scales, weight.group), bias
        return self.vector(widen(weight)), bias

    gated_matrix = matrix

    def adapter(self, sites: list[list[Update]]) -> list[list[Update]]:
        return copy_updates(sites, self.vector)

    def places(self) -> tuple[torch.Tensor, ...]:
        ids = self._step.token_ids
        carried = self._last_tokens.index_select(0, (-1 - ids).clamp_(min=0))
        return torch.where(ids < 0, carried, ids), self._step.positions, self._step.output_rows

    def keep(self, x: torch.Tensor) -> None:
        """Into one place, which every graph writes to."""
        if self.kept.shape[1] != x.shape[1]:
            self.kept = x.new_empty(len(self.kept), x.shape[1])
        self.kept[: len(x)].copy_(x)

    def embed(self, table: Linear) -> torch.Tensor:
        assert isinstance(table[0], torch.Tensor)
        return functional.embedding(self.places()[0], table[0])

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return self._fused.norm(x, weight, eps) if len(x) else x

    def linear(self, x: torch.Tensor, matrix: Linear, site: int = NO_SITE) -> torch.Tensor:
        weight, bias = matrix
        if isinstance(weight, Scaled):
            from engine.kernels.gpu.triton_scaled import scaled_linear

            out = scaled_linear(x, weight) if bias is None else scaled_linear(x, weight).add_(bias)
        else:
            out = functional.linear(x, weight, bias)
        return add_updates(out, x, self._runs, site)

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: Linear, site: int) -> torch.Tensor:
        weight, bias = matrix
        if isinstance(weight, Scaled) or bias is not None:
            return residual.add_(self.linear(x, matrix, site))
        return add_updates(residual.addmm_(x, weight.T), x, self._runs, site)

    def gated_linear(self, x: torch.Tensor, matrix: Linear, site: int) -> torch.Tensor:
        return self._fused.activate(self.linear(x, matrix, site))

    def attention(self, qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
        return self._fused.attention(qkv, layer, self._step)

    def outputs(self, x: torch.Tensor) -> torch.Tensor:
        return x if self._step.decodes else x.index_select(0, self._step.output_rows)

    def apply(self, function: Callable[..., object], *rows: torch.Tensor) -> None:
        function(*rows)

    def compile(self, forward: Callable[[], torch.Tensor], cache: KvCache, max_length: int) -> Forward:
        def on_device(step: DeviceStep, runs: Sequence[Run] = ()) -> torch.Tensor:
            self._step, self._runs = step, runs
            return forward()

        self._fused.forget_graphs()
        graphs = None
        if self._graphed_sequences:
            graphs = Graphs(on_device, self._fused, cache, self._block_size, self._graphed_sequences, max_length)

        def run(step: StepInput, runs: Sequence[Run] = ()) -> torch.Tensor:
            if graphs and step.decodes and len(step.token_ids) <= graphs.largest and not runs:
                return graphs(step)
            uploaded = unpack(upload(pack(step, self._block_size), self.device), step, graphed=False)
            self._fused.plan(step, uploaded)
            return on_device(uploaded, runs)

        return run

    def sample(self, logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
        tokens = draw_tokens(logits, draws)
        self._last_tokens[: len(draws)].copy_(tokens)
        return tokens
