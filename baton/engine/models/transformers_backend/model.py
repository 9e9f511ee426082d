"""Runs the steps of a `transformers` model."""

from typing import Any

import torch

from baton.engine.checkpoint.architecture import Architecture
from baton.engine.checkpoint.weights import Layout, Weights
from baton.engine.distributed.shard import Shard
from baton.engine.kernels.interface import EagerKernels
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.models.transformers_backend import attention
from baton.engine.models.transformers_backend.builder import build
from baton.engine.models.transformers_backend.modules import ModuleReplacer
from baton.runtime.startup import first_line


class TransformersModel:
    def __init__(
        self,
        kind: Any,
        architecture: Architecture,
        kernels: EagerKernels[Any],
        shard: Shard,
        weights: Weights,
        cache: KVCache,
        layout: Layout,
    ) -> None:
        self._kernels = kernels
        self._team = shard.tp_group
        self._attention = attention.PagedAttention(kernels, shard, cache)
        # In the stored type, most tensors stay in their files until they are packed.
        dtype = weights.stored_dtype if kernels.activations == torch.float32 else kernels.activations
        with torch.no_grad():
            self._model, scaled = build(kind, architecture.config, weights, dtype, attention.NAME, layout)
            mover = ModuleReplacer(kernels, shard, scaled)
            try:
                mover.move(self._model)
            except (AttributeError, TypeError, ValueError) as error:
                raise architecture.refusal(f"its modules are not the usual ones ({first_line(error)})") from None
            scaled.clear()
        self._attention.attach(self._model)
        self._model.get_input_embeddings().register_forward_hook(self._embedded)
        self.given_rows: tuple[torch.Tensor, torch.Tensor] | None = None
        self.targets, self.routing, self._picks_rows = mover.targets, mover.routing, mover.model_picks_rows

    def _embedded(self, _module: object, _arguments: object, rows: torch.Tensor) -> None:
        if self.given_rows:
            rows[0, self.given_rows[0]] = self.given_rows[1].to(rows.dtype)
        if self._team.size > 1:  # only the leader has the table and the pictures
            self._team.steps.broadcast(rows)

    @torch.inference_mode()
    def _logits(self) -> torch.Tensor:
        token_ids, positions, output_rows = (each.long()[None] for each in self._kernels.places())
        self.routing.clear()
        if self._team.size > 1:  # only the leader knows them
            self._team.steps.broadcast(token_ids)
        options = {"logits_to_keep": output_rows[0]} if self._picks_rows else {}
        # Without a mask, it would look for sequences in the positions.
        options["attention_mask"] = torch.ones_like(positions, dtype=torch.bool)
        result = self._model(input_ids=token_ids, position_ids=positions, use_cache=False, **options)
        self._attention.end_step()
        logits: torch.Tensor = result.logits[0]
        return logits

    def forward(self) -> torch.Tensor:
        return self._logits().clone()  # steering changes it in place, which an inference tensor does not allow
