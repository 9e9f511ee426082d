"""The kernels in plain torch. Tests compare the others with them, and they are the fallback without a compiler."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch.nn import functional

from baton.engine.kernels import reference_layers
from baton.engine.kernels.interface import NO_SITE, Forward, LoRASegment, LoRAUpdate, StepInput
from baton.engine.kernels.layers import Activation, AttentionLayer, Expert, GatedDeltaLayer, Router
from baton.engine.kernels.sampling import ReferenceSampler, Sampler
from baton.engine.kernels.torch_ops import TorchOps
from baton.engine.kv_cache.specs import AttentionSpec
from baton.engine.kv_cache.tensors import BlockShape, KVCache
from baton.engine.quantization.integers import rounded, table_dtype
from baton.engine.quantization.weight import QuantizedWeight, Weight, dequantize, stack

Linear = tuple[torch.Tensor, torch.Tensor | None]
Experts = tuple[dict[int, tuple[Linear, Linear]], Activation]
Pair = tuple[torch.Tensor, torch.Tensor]


class ReferenceKernels(TorchOps):
    name = "reference"
    kv_layout = "token-major"
    device = torch.device("cpu")
    activations = torch.float32
    overlaps = False
    replaces_small_ops = False
    sampler: Sampler = ReferenceSampler()
    hidden_states: torch.Tensor
    host_step: StepInput
    _segments: Sequence[LoRASegment]

    def __init__(self, dtype: torch.dtype, block_size: int, warnings: tuple[str, ...] = ()) -> None:
        self.warnings = warnings
        self._dtype = dtype
        self._block_size = block_size

    def block_shape(self, spec: AttentionSpec) -> BlockShape:
        return token_major(spec, self._block_size)

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(torch.float32, copy=True)

    def matrix(self, parts: Sequence[Weight], bias: torch.Tensor | None) -> Linear:
        return self._linear(stack(parts), self._dtype, bias)

    gated_matrix = matrix

    def table(self, weight: Weight, bias: torch.Tensor | None) -> Linear:
        return self._linear(weight, table_dtype(self._dtype), bias)

    def _linear(self, weight: Weight, dtype: torch.dtype, bias: torch.Tensor | None) -> Linear:
        is_exact = isinstance(weight, QuantizedWeight) and dtype.is_floating_point  # The CPU kernels do not round it.
        matrix = dequantize(weight) if is_exact else rounded(dequantize(weight), dtype)
        return self.vector(matrix), None if bias is None else self.vector(bias)

    def head_matrices(self, weight: torch.Tensor) -> torch.Tensor:
        return self.vector(weight)

    def experts(self, experts: Iterable[Expert], held: range, activation: Activation) -> Experts:
        matrices = ((self.matrix(each.up, each.up_bias), self.matrix([each.down], each.down_bias)) for each in experts)
        return dict(zip(held, matrices, strict=True)), activation

    def router(self, router: Router) -> tuple[tuple[Router, torch.Tensor], torch.Tensor]:
        chosen = torch.empty(0, dtype=torch.int32)
        return (router.with_tensors(self.vector), chosen), chosen

    def adapter(self, sites: list[list[LoRAUpdate]]) -> list[list[LoRAUpdate]]:
        return [
            [each._replace(down=self.vector(each.down), up=self.vector(each.up)) for each in site] for site in sites
        ]

    def step_tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, self.host_step[:3]))

    def save_hidden_states(self, x: torch.Tensor) -> None:
        self.hidden_states = x

    def embed(self, table: Linear) -> torch.Tensor:
        return table[0][torch.from_numpy(self.host_step.token_ids)]

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def linear(self, x: torch.Tensor, matrix: Linear, site: int = NO_SITE) -> torch.Tensor:
        out = functional.linear(x, *matrix)
        for start, end, sites in self._segments if site != NO_SITE else ():
            for down, up, scale, first in sites[site]:
                rows, columns = x.reshape(-1, x.shape[-1])[start:end], slice(first, first + len(up))
                out.view(-1, out.shape[-1])[start:end, columns].addmm_(rows @ down.T, up.T, alpha=scale)
        return out

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: Linear, site: int) -> torch.Tensor:
        return residual + self.linear(x, matrix, site)

    def gated_linear(self, x: torch.Tensor, matrix: Linear, site: int, activation: Activation) -> torch.Tensor:
        return activation(self.linear(x, matrix, site))

    activated_linear = gated_linear

    def attention(self, qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
        return reference_layers.attention(qkv, layer, self.host_step, self._block_size)

    def latent_attention(self, queries: Pair, keys: Pair, layer: AttentionLayer) -> torch.Tensor:
        return reference_layers.latent_attention(queries, keys, layer, self.host_step, self._block_size)

    def gated_delta(self, qkvz: torch.Tensor, ba: torch.Tensor, layer: GatedDeltaLayer) -> torch.Tensor:
        return reference_layers.gated_delta(qkvz, ba, layer, self.host_step)

    def route(self, x: torch.Tensor, router: tuple[Router, torch.Tensor]) -> Pair:
        chosen, weights = reference_layers.route(x, router[0])
        return router[1].resize_(chosen.shape).copy_(chosen), weights

    def fused_moe(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor, experts: Experts) -> torch.Tensor:
        (matrices, activation), out = experts, torch.zeros_like(x)
        for number, (up, down) in matrices.items():
            rows, places = (chosen == number).nonzero(as_tuple=True)
            out.index_add_(
                0, rows, self.linear(activation(self.linear(x[rows], up)), down) * weights[rows, places, None]
            )
        return out

    def outputs(self, x: torch.Tensor) -> torch.Tensor:
        return x[torch.from_numpy(self.host_step.output_rows)]

    def compile(self, forward: Callable[[], torch.Tensor], cache: KVCache, max_length: int) -> Forward:
        def run(step: StepInput, segments: Sequence[LoRASegment] = ()) -> torch.Tensor:
            self.host_step, self._segments = step, segments
            return forward()

        return run


def token_major(spec: AttentionSpec, block_size: int) -> BlockShape:
    """Returns the shape of a block that holds each token's keys and then its values, or with MLA its latent."""
    return block_size if spec.latent_size else 2 * block_size, spec.num_kv_heads, spec.head_size
