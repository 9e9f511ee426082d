"""The kernel interface on a GPU: torch's matrix multiplications, an attention back end, and Triton for the rest."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch.nn import functional

from baton.engine.kernels.gpu import fp8, rows, weight_only
from baton.engine.kernels.gpu.attention_selector import AttentionSelector
from baton.engine.kernels.gpu.gated_delta import gated_delta
from baton.engine.kernels.gpu.graphs import DecodeGraphs
from baton.engine.kernels.gpu.linear import DenseLinear, Linear, SplitK, warm_up
from baton.engine.kernels.gpu.lora import GRAPHED_WIDTH, GpuAdapter, LoRABatch
from baton.engine.kernels.gpu.moe import GpuExperts, GpuRouter
from baton.engine.kernels.gpu.sampler import GpuSampler
from baton.engine.kernels.gpu.step import AttentionBackend, DeviceStep, pack, unpack
from baton.engine.kernels.gpu.triton_backend import Pair, TritonBackend
from baton.engine.kernels.interface import NO_SITE, Forward, LoRASegment, LoRAUpdate, StepInput
from baton.engine.kernels.layers import Activation, AttentionLayer, Expert, GatedDeltaLayer, Router
from baton.engine.kernels.reference import token_major
from baton.engine.kernels.sampling import Sampler
from baton.engine.kernels.torch_ops import TorchOps
from baton.engine.kv_cache.specs import AttentionSpec
from baton.engine.kv_cache.tensors import BlockShape, KVCache
from baton.engine.platform.device import upload
from baton.engine.quantization.rounding import round_to_nearest
from baton.engine.quantization.weight import Element, Weight, dequantize, stack
from baton.engine.settings import EngineSettings


class GpuKernels(TorchOps):
    kv_layout = "token-major"
    replaces_small_ops = False
    host_step: StepInput
    _step: DeviceStep
    _lora_width = 0
    """The largest total rank that one of the current step's adapters adds to one matrix multiplication."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        attention: AttentionSelector,
        settings: EngineSettings,
        rounding: Element | None,
    ) -> None:
        """`rounding` is the type to which matrices are quantized as they load."""
        self.name = f"{device.type}-{attention.backend.name}"
        self.warnings = tuple(attention.warnings)
        self.device = device
        self.overlaps = not settings.disable_overlap
        self._graphed_sequences = 0 if settings.enforce_eager else settings.max_step_outputs
        self.activations = dtype
        self.hidden_states = torch.empty(settings.max_step_outputs, 0)
        self._attention = self._step_attention = attention.backend
        self._bidirectional_attention = TritonBackend(device, settings.block_size)
        """FlashInfer is only causal, so this takes the steps that have bidirectional attention."""
        self._block_size = settings.block_size
        self._step_tokens = settings.step_tokens
        self._rounding = rounding
        self._split_k = SplitK(device)
        self._compiled: set[tuple[object, ...]] = set()
        self._lora = LoRABatch(device, settings.step_tokens)
        sampler = GpuSampler(device, settings.max_step_outputs)
        self.sampler: Sampler = sampler
        self._last_tokens = sampler.last_tokens

    def block_shape(self, spec: AttentionSpec) -> BlockShape:
        return token_major(spec, self._block_size)

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.device, torch.float32, copy=True).contiguous()

    def head_matrices(self, weight: torch.Tensor) -> torch.Tensor:
        return self._dense(weight)

    def matrix(self, parts: Sequence[Weight], bias: torch.Tensor | None) -> Linear:
        linear = self._prepare(parts, bias)
        variant = (
            *(getattr(each, "shape", each) for each in linear.operands),
            getattr(linear.operands.scales, "dtype", 0),
        )
        if self.device.type == "cuda" and not isinstance(linear, DenseLinear) and variant not in self._compiled:
            self._compiled.add(variant)
            tilings = fp8.TILINGS if isinstance(linear, fp8.Fp8Linear) else weight_only.TILINGS
            warm_up(linear, parts[0].shape[1], self.activations, self.device, tilings)
        return linear

    gated_matrix = matrix

    def _prepare(self, parts: Sequence[Weight], bias: torch.Tensor | None) -> Linear:
        weight = stack(parts)
        if self._rounding:
            weight = round_to_nearest(dequantize(weight).to(self.device), self._rounding)
        if isinstance(weight, torch.Tensor):
            return self.table(weight, bias)
        is_fp8 = fp8.multiplies_in_fp8(weight, self.activations, self.device)
        kind = fp8.Fp8Linear if is_fp8 else weight_only.WeightOnlyLinear
        return kind(weight, None if bias is None else self._dense(bias), self.device, self._split_k)

    def table(self, weight: Weight, bias: torch.Tensor | None) -> Linear:
        return DenseLinear(self._dense(dequantize(weight)), None if bias is None else self._dense(bias))

    def _dense(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.device, self.activations, copy=True).contiguous()

    def experts(self, experts: Iterable[Expert], held: range, activation: Activation) -> GpuExperts:
        matrices = (
            (self._prepare(each.up, each.up_bias), self._prepare([each.down], each.down_bias)) for each in experts
        )
        return GpuExperts(matrices, held, activation)

    def router(self, router: Router) -> tuple[GpuRouter, torch.Tensor]:
        prepared = GpuRouter(router.with_tensors(self.vector), self._step_tokens)
        return prepared, prepared.chosen

    def adapter(self, sites: list[list[LoRAUpdate]]) -> GpuAdapter:
        return GpuAdapter(sites, self.activations, self.device)

    def step_tensors(self) -> tuple[torch.Tensor, ...]:
        ids = self._step.token_ids
        carried = self._last_tokens.index_select(0, (-1 - ids).clamp_(min=0))
        return torch.where(ids < 0, carried, ids), self._step.positions, self._step.output_rows

    def save_hidden_states(self, x: torch.Tensor) -> None:
        """Copies the hidden states into one fixed buffer, which every CUDA graph writes to."""
        if self.hidden_states.shape[1] != x.shape[1]:
            self.hidden_states = x.new_empty(len(self.hidden_states), x.shape[1])
        self.hidden_states[: len(x)].copy_(x)

    def embed(self, table: Linear) -> torch.Tensor:
        assert isinstance(table, DenseLinear)
        return functional.embedding(self.step_tensors()[0], table.weight)

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return rows.norm(x, weight, eps)

    def linear(self, x: torch.Tensor, matrix: Linear, site: int = NO_SITE) -> torch.Tensor:
        out = matrix(x.reshape(-1, x.shape[-1]).contiguous())
        return self._with_adapters(out.view(*x.shape[:-1], out.shape[1]), x, site)

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: Linear, site: int) -> torch.Tensor:
        return self._with_adapters(matrix(x, residual), x, site)

    def _with_adapters(self, out: torch.Tensor, x: torch.Tensor, site: int) -> torch.Tensor:
        if self._lora_width and site != NO_SITE:
            if x.shape[:-1].numel() != len(self._step.token_ids):  # The LoRA kernels would write out of bounds.
                raise ValueError("an adapter changes a layer that sees only some of a step's rows")
            self._lora.add_updates(out, x, site, self._lora_width)
        return out

    def gated_linear(self, x: torch.Tensor, matrix: Linear, site: int, activation: Activation) -> torch.Tensor:
        return rows.activate(self.linear(x, matrix, site), activation)

    def activated_linear(self, x: torch.Tensor, matrix: Linear, site: int, activation: Activation) -> torch.Tensor:
        return activation(self.linear(x, matrix, site))

    def attention(self, qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
        rows.rotate_and_store(qkv, layer, self._step)
        return self._step_attention.attend(qkv, layer, self._step)

    def latent_attention(self, queries: Pair, keys: Pair, layer: AttentionLayer) -> torch.Tensor:
        assert isinstance(self._attention, TritonBackend)
        return self._attention.attend_latent(queries, keys, layer, self._step)

    def gated_delta(self, qkvz: torch.Tensor, ba: torch.Tensor, layer: GatedDeltaLayer) -> torch.Tensor:
        return gated_delta(qkvz, ba, layer, self._step)

    def route(self, x: torch.Tensor, router: GpuRouter) -> Pair:
        return router(x)

    def fused_moe(
        self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor, experts: GpuExperts
    ) -> torch.Tensor:
        return experts(x.contiguous(), chosen.int().contiguous(), weights.float().contiguous())

    def outputs(self, x: torch.Tensor) -> torch.Tensor:
        return x if self._step.decodes else x.index_select(0, self._step.output_rows)

    def _attention_for(self, step: DeviceStep) -> AttentionBackend:
        return self._bidirectional_attention if len(step.last_visible) else self._attention

    def compile(self, forward: Callable[[], torch.Tensor], cache: KVCache, max_length: int) -> Forward:
        def launch(step: DeviceStep, lora_width: int) -> torch.Tensor:
            self._step, self._lora_width, self._step_attention = step, lora_width, self._attention_for(step)
            return forward()

        def launch_in_graph(step: DeviceStep, has_adapters: bool) -> torch.Tensor:
            return launch(step, GRAPHED_WIDTH if has_adapters else 0)

        self._attention.drop_graphs()
        self._lora.plan([])  # The last plan may hold the address of an adapter that has been removed.
        graphs, sequences = None, self._graphed_sequences
        if sequences:
            graphs = DecodeGraphs(launch_in_graph, self._attention, cache, self._block_size, sequences, max_length)

        def run(step: StepInput, segments: Sequence[LoRASegment] = ()) -> torch.Tensor:
            self.host_step, lora_width = step, max((each.adapter.width for each in segments), default=0)
            if segments:
                self._lora.plan(segments)
            if graphs and step.decodes and len(step.token_ids) <= graphs.largest and lora_width <= GRAPHED_WIDTH:
                return graphs(step, has_adapters=bool(segments))
            uploaded = unpack(upload(pack(step, self._block_size), self.device), step, graphed=False)
            self._attention_for(uploaded).plan(step, uploaded)
            return launch(uploaded, lora_width)

        return run
