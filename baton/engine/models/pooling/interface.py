"""What the pooler needs from a model beside its forward pass."""

from typing import NamedTuple

import torch


class HeadLayer(NamedTuple):
    """A linear layer that follows the pooling."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    has_tanh: bool


class PoolingModel:
    head: tuple[HeadLayer, ...] = ()
    """A cross-encoder's layers from its pooled state to its score."""
    positions: torch.Tensor
    token_types: torch.Tensor
    """The runner sets these two before each step, with an entry for each row."""
