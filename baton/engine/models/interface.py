"""What the engine needs from a model."""

from typing import Any, NamedTuple, Protocol

import torch


class LoRATarget(NamedTuple):
    """A projection that an adapter can change."""

    site: int
    first_column: int
    """Where this rank's outputs are, among those of the site's product."""
    shape: tuple[int, int]
    outputs: range
    inputs: range
    """The ones that this rank has."""


class Model(Protocol):
    targets: dict[str, LoRATarget]
    routing: list[torch.Tensor]
    """After a step, the experts that each of its rows went to, for each layer that has experts."""
    given_rows: tuple[torch.Tensor, torch.Tensor] | None
    """Before a step, those of its rows whose embeddings come from pictures, and those embeddings."""

    def forward(self) -> Any:
        """The logits of a step's output rows: all of them, or this rank's part of the vocabulary."""
