"""Moves the heavy modules of a `transformers` model onto Baton's kernels.

Under tensor parallelism each rank computes some columns of every product, and all ranks then join them. That needs no
knowledge of the model.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from baton.engine.distributed.shard import Shard
from baton.engine.kernels.interface import NO_SITE, EagerKernels
from baton.engine.models.interface import LoRATarget
from baton.engine.quantization.formats import Fp8Weight, Weight

Matmul = Callable[[torch.Tensor], torch.Tensor]

_EXPERT_TENSORS = ("gate_up_proj", "down_proj")


class _Table(nn.Embedding):
    """It goes beneath a model's own embedding class, which may scale what this gives."""

    look_up: Callable[[], torch.Tensor]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.look_up()


class ModuleReplacer:
    def __init__(self, kernels: EagerKernels[Any], shard: Shard, scaled: dict[int, Fp8Weight]) -> None:
        """`scaled` has the FP8 form of weights, by the address of their widened one."""
        self.targets: dict[str, LoRATarget] = {}
        self.routing: list[torch.Tensor] = []
        self._kernels = kernels
        self._shard = shard
        self._scaled = scaled

    def move(self, model: Any) -> None:
        self.model_picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = head.weight is embeddings.weight and head.bias is None and self._shard.tp_group.size == 1
        table = self._move_embeddings(embeddings)
        self._move_head(head, table if is_tied else None)
        is_seeing = getattr(model.config, "vision_config", None) is not None
        own = {head, *(model.get_decoder() if is_seeing else model).modules()}
        for name, module in model.named_modules():
            if module not in own:  # the encoders of other media, which run elsewhere
                for key in list(module._parameters):
                    if module._parameters[key] is not None:
                        _empty(module, key)
            elif type(module) in (nn.Linear, Conv1D) and module is not head:
                self._move_linear(name, module)
            elif hasattr(module, "_apply_gate") or name.endswith(".experts"):
                self._move_experts(module)
            elif type(module).__name__.endswith("RMSNorm") and self._kernels.calls_are_dear:
                self._move_norm(module)
        self._settle(model)
        _inline(model)

    def _settle(self, model: Any) -> None:
        """Copies what the kernels have not taken out of the checkpoint's files, and gives it the activations' type."""
        widens = self._kernels.activations == torch.float32
        for module in model.modules():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                dtype = torch.float32 if widens and tensor.is_floating_point() else tensor.dtype
                tensor.data = tensor.data.to(self._kernels.device, dtype, copy=True)
            if widens and hasattr(module, "scalar_embed_scale"):  # it was rounded to the checkpoint's type
                module.embed_scale.fill_(module.scalar_embed_scale)

    def _product(self, weight: Weight, bias: torch.Tensor | None, site: int = NO_SITE) -> Matmul:
        linear, shard = self._kernels.linear, self._shard
        total = len(weight.values if isinstance(weight, Fp8Weight) else weight)
        if shard.tp_group.size == 1 or total < shard.tp_group.size:
            matrix = self._kernels.matrix(weight, bias)
            return lambda x: linear(x, matrix, site)
        own = shard.cut(0).span(total)
        rows = weight.narrow(0, own) if isinstance(weight, Fp8Weight) else weight[own.start : own.stop]
        matrix = self._kernels.matrix(rows, None if bias is None else bias[own.start : own.stop])
        return lambda x: shard.join(linear(x, matrix, site), total)

    def _move_embeddings(self, module: Any) -> Any:
        kernels, tp_group = self._kernels, self._shard.tp_group
        table = kernels.matrix(module.weight[:1] if tp_group.rank else module.weight, None)

        kind = type(module)
        module.__class__ = _Table if kind is nn.Embedding else type(kind.__name__, (kind, _Table), {})
        module.look_up = lambda: kernels.embed(table)[None]
        _empty(module, "weight")
        return table

    def _move_head(self, module: Any, tied: Any) -> None:
        kernels = self._kernels
        product = (lambda x: kernels.linear(x, tied)) if tied else self._product(module.weight, module.bias)

        def forward(x: torch.Tensor) -> torch.Tensor:
            x = x if self.model_picks_rows else x.index_select(1, kernels.places()[2])
            kernels.keep(x[0])
            return product(x)

        module.forward = forward
        _empty(module, "weight")

    def _move_linear(self, name: str, module: Any) -> None:
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        if name.endswith((".gate", ".router")):  # it is small, and a mixture's code often reads its weight
            return
        site = NO_SITE
        if ".experts." not in name:  # an expert sees only some of a step's rows
            site, (outputs, inputs) = len(self.targets), weight.shape
            own = range(outputs) if outputs < self._shard.tp_group.size else self._shard.cut(0).span(outputs)
            self.targets[name] = LoRATarget(site, 0, (outputs, inputs), own, range(inputs))
        scaled = None if isinstance(module, Conv1D) else self._scaled.get(weight.data_ptr())
        module.forward = self._product(scaled or weight, module.bias, site)
        _empty(module, "weight")

    def _move_experts(self, module: Any) -> None:
        if not hasattr(module, "_apply_gate"):
            return
        routing = self.routing
        module.register_forward_pre_hook(lambda _module, arguments: routing.append(arguments[1]))
        if not module.has_gate or getattr(module, "has_post_expert_norm", False):
            return

        def products(name: str) -> list[Matmul]:
            weights = getattr(module, name).mT if module.is_transposed else getattr(module, name)
            biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)
            _empty(module, name)
            return [self._product(weight, bias) for weight, bias in zip(weights, biases, strict=True)]

        widening, narrowing = map(products, _EXPERT_TENSORS)

        def forward(x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
            experts, order = chosen.flatten().sort(stable=True)
            used, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
            groups = x[order // chosen.shape[1]].split(counts)
            inner = module._apply_gate(torch.cat([widening[n](rows) for n, rows in zip(used, groups, strict=True)]))
            outputs = torch.cat([narrowing[n](rows) for n, rows in zip(used, inner.split(counts), strict=True)])
            by_row = outputs[order.argsort()].view(*chosen.shape, -1)
            return (by_row * shares[..., None]).sum(1).to(x.dtype)

        module.forward = forward

    def _move_norm(self, module: Any) -> None:
        """Only if it behaves as one of the two usual kinds. In torch it is eight calls, which a small model feels."""
        weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if weight is None or weight.ndim != 1 or eps is None or len(inspect.signature(module.forward).parameters) != 1:
            return
        module.float()
        probe = torch.arange(3 * len(weight), dtype=torch.float32).sin().view(1, 3, -1) * (4 * eps) ** 0.5
        for scales in map(self._kernels.vector, (module.weight, 1 + module.weight)):
            if torch.allclose(module(probe), functional.rms_norm(probe, scales.shape, scales, eps), 1e-5, 1e-7):
                module.forward = lambda x, norm=self._kernels.norm, scales=scales: norm(x, scales, eps)
                return


def _inline(model: Any) -> None:
    """Lets a parent call what was moved as a plain function. A module's own calls cost as much as a small product."""
    for parent in model.modules():
        for name, child in parent.named_children():
            if isinstance(forward := vars(child).get("forward"), FunctionType) and not child._forward_pre_hooks:
                vars(forward).update(vars(child) | child._parameters)
                vars(parent)[name] = forward


def _empty(module: Any, name: str) -> None:
    """A model's code may still ask for its type and its device."""
    setattr(module, name, nn.Parameter(getattr(module, name).new_empty(0), requires_grad=False))
