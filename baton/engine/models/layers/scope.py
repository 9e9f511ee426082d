"""Reads the tensors of one module of a checkpoint, and makes norms and tensor-parallel linear layers of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from baton.engine.checkpoint.weights import TensorSource
from baton.engine.distributed.shard import WHOLE, Shard, ShardSpec
from baton.engine.kernels.interface import Kernels
from baton.engine.kernels.layers import Activation
from baton.engine.kv_cache.specs import KVCacheSpec
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.models.interface import LoRATarget
from baton.engine.models.layers.rope import Rope
from baton.engine.quantization.weight import Weight, select_outputs

Rows = Any
"""Activations, in the kernel back end's own form."""


@dataclass
class ModelContext:
    """What all the layers of one rank's model share."""

    kernels: Kernels[Any, Any]
    shard: Shard
    weights: TensorSource
    kv_spec: KVCacheSpec
    """The whole model's spec. `cache.spec` is this rank's part of it."""
    cache: KVCache
    max_length: int
    step_tokens: int = 0
    norm_offset: float = 0.0
    """Some families store a norm's weights less one."""
    targets: dict[str, LoRATarget] = field(default_factory=dict)
    num_sites: int = 0
    routing: list[torch.Tensor] = field(default_factory=list)
    _rotations: dict[Rope, torch.Tensor] = field(default_factory=dict)

    def rotations(self, rope: Rope, spare_rows: int = 0) -> torch.Tensor:
        """Returns the cos/sin cache, which all layers with this RoPE share. The first call decides its spare rows."""
        if rope not in self._rotations:
            self._rotations[rope] = self.kernels.vector(rope.table(self.max_length + spare_rows))
        return self._rotations[rope]

    def reduce(self, part: Rows, residual: Rows = None) -> Rows:
        """Sums the ranks' parts of a result, and adds that to the residual if there is one."""
        tp_group = self.shard.tp_group
        if tp_group.size == 1:
            return part if residual is None else self.kernels.add(residual, part)
        if residual is None:
            self.kernels.apply(tp_group.steps.all_reduce, part)
            return part
        self.kernels.apply(tp_group.steps.add_sum, residual, part)
        return residual


class Norm(NamedTuple):
    kernels: Kernels[Any, Any]
    weight: torch.Tensor
    eps: float

    def __call__(self, x: Rows) -> Rows:
        return self.kernels.norm(x, self.weight, self.eps)


class Linear(NamedTuple):
    """A column-parallel or replicated linear layer. With a gated activation, it is a gate and an up projection."""

    kernels: Kernels[Any, Any]
    matrix: Any
    site: int
    activation: Activation | None = None

    def __call__(self, x: Rows) -> Rows:
        if self.activation:
            multiply = self.kernels.gated_linear if self.activation.is_gated else self.kernels.activated_linear
            return multiply(x, self.matrix, self.site, self.activation)
        return self.kernels.linear(x, self.matrix, self.site)


class RowParallelLinear(NamedTuple):
    context: ModelContext
    part: Linear
    """It computes this rank's part of the sum."""

    def __call__(self, x: Rows, residual: Rows = None) -> Rows:
        if residual is not None and self.context.shard.tp_group.size == 1:
            return self.context.kernels.add_linear(residual, x, self.part.matrix, self.part.site)
        return self.context.reduce(self.part(x), residual)


class Projection(NamedTuple):
    """A matrix of the checkpoint, and which of its outputs this rank computes: a shard, or a list in any order."""

    name: str
    outputs: int
    own: ShardSpec | list[int] = WHOLE


class Scope:
    def __init__(self, context: ModelContext, prefix: str, module: str) -> None:
        """`prefix` begins the names of its tensors, and `module` its names in `transformers`, which adapters use."""
        self.context, self.kernels, self.shard = context, context.kernels, context.shard
        self.prefix, self._module = prefix, module

    def __truediv__(self, name: str) -> "Scope":
        return Scope(self.context, f"{self.prefix}{name}.", f"{self._module}{name}.")

    def layer(self, index: int) -> "Scope":
        """`transformers` saves the layers of Kimi K2.5 under the name "blocks"."""
        stored = "blocks" if "blocks.0.input_layernorm.weight" in self else "layers"
        return Scope(self.context, f"{self.prefix}{stored}.{index}.", f"{self._module}layers.{index}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.context.weights

    def read(self, name: str, *shape: int, spec: ShardSpec = WHOLE) -> torch.Tensor:
        return self.context.weights.read(self.prefix + name, *shape, spec=spec)

    def norm_weight(self, name: str, size: int) -> torch.Tensor:
        return self.kernels.vector(self.read(f"{name}.weight", size).float() + self.context.norm_offset)

    def norm(self, name: str, size: int | None = None, eps: float | None = None) -> Norm:
        shape = self.shard.whole
        return Norm(self.kernels, self.norm_weight(name, size or shape.hidden_size), eps or shape.norm_eps)

    def linear(
        self, inputs: int, *parts: Projection, has_bias: bool = False, activation: Activation | None = None
    ) -> Linear:
        """Fuses several projections of one input into one matrix multiplication."""
        site, column, matrices, biases = self._new_site(), 0, [], []
        for name, outputs, own in parts:
            rows: Sequence[int] = own.span(outputs) if isinstance(own, ShardSpec) else own
            self.context.targets[self._module + name] = LoRATarget(site, column, (outputs, inputs), rows, range(inputs))
            column += len(rows)
            matrices.append(self._own_outputs(f"{name}.weight", (outputs, inputs), own))
            if has_bias:
                biases.append(self._own_outputs(f"{name}.bias", (outputs,), own))
        prepare = self.kernels.gated_matrix if activation and activation.is_gated else self.kernels.matrix
        bias = torch.cat([each for each in biases if isinstance(each, torch.Tensor)]) if biases else None
        return Linear(self.kernels, prepare(matrices, bias), site, activation)

    def _own_outputs(self, name: str, shape: tuple[int, ...], own: ShardSpec | list[int]) -> Weight:
        if isinstance(own, ShardSpec):
            return self.context.weights.matrix(self.prefix + name, *shape, spec=own)
        return select_outputs(self.context.weights.matrix(self.prefix + name, *shape), own)

    def row_parallel(self, name: str, inputs: int, spec: ShardSpec, has_bias: bool = False) -> RowParallelLinear:
        """Reads this rank's inputs of a projection to the hidden size. Only rank 0 adds the bias."""
        site, outputs, weights, bias = self._new_site(), self.shard.whole.hidden_size, self.context.weights, None
        self.context.targets[self._module + name] = LoRATarget(
            site, 0, (outputs, inputs), range(outputs), spec.span(inputs)
        )
        if has_bias and self.shard.tp_group.rank:
            weights.skip(f"{self.prefix}{name}.bias", outputs)
        elif has_bias:
            bias = self.read(f"{name}.bias", outputs)
        matrix = self.kernels.matrix([weights.matrix(f"{self.prefix}{name}.weight", outputs, inputs, spec=spec)], bias)
        return RowParallelLinear(self.context, Linear(self.kernels, matrix, site))

    def _new_site(self) -> int:
        self.context.num_sites += 1
        return self.context.num_sites - 1
