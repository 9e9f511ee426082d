"""What a model needs from a kernel back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from engine.kv_cache import KvCache
from engine.models.shape import ModelShape

Rows = TypeVar("Rows")
"""Activations, a row for each token, in whatever form the back end likes."""
Matrix = TypeVar("Matrix")
"""Weights that the back end has prepared."""


class StepInput(NamedTuple):
    """The tokens of all the sequences in one step, end to end."""

    token_ids: NDArray[np.int32]
    """For kernels that overlap steps, -1 - n stands for the token that the step before samples in its row n."""
    positions: NDArray[np.int32]
    output_rows: NDArray[np.int32]
    """The rows whose logits are wanted."""
    row_starts: NDArray[np.int32]
    """Where each sequence's rows start, and where the last one's end."""
    block_starts: NDArray[np.int32]
    """The same for `blocks`."""
    blocks: NDArray[np.int32]

    @property
    def decodes(self) -> bool:
        """Whether every sequence has one row, and wants its logits."""
        return np.array_equal(self.output_rows, self.row_starts[:-1]) and len(self.output_rows) == len(self.token_ids)


@dataclass(frozen=True)
class AttentionLayer:
    shape: ModelShape
    cache: KvCache
    index: int
    rotations: torch.Tensor
    window: int | None
    head_norms: tuple[torch.Tensor, torch.Tensor] | None
    """RMS norm weights for each query head and each key head."""
    sinks: torch.Tensor | None = None
    """For each head, a score that takes part in the softmax and has no value."""

    @property
    def blocks(self) -> torch.Tensor:
        return self.cache.layers[self.index]


class Draw(NamedTuple):
    """How to choose from one row of logits. Temperature 0 takes the largest.

    Top-k, then top-p, each keep every token that ties with the last one kept. The token is where
    the running sum of the kept probabilities, in order of id, passes `uniform`.
    """

    uniform: float
    temperature: float
    top_p: float
    top_k: int


class Kernels(Protocol[Rows, Matrix]):
    """A result may be overwritten by the next call of the same kernel that gives rows of that width."""

    name: str
    kv_layout: str
    device: torch.device
    overlaps: bool
    """Whether a step may be launched before the last one's tokens are known."""

    def block_shape(self, shape: ModelShape) -> tuple[int, int, int]:
        """One block of one layer. The middle dimension is the KV head."""

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        """A norm's weights."""

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Matrix:
        """`weight` is [outputs, inputs]."""

    def gated_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Matrix:
        """The gate projection, stacked on the up projection."""

    def embed(self, table: Matrix) -> Rows: ...

    def norm(self, x: Rows, weight: torch.Tensor, eps: float) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix) -> Rows:
        """`residual + linear(x)`, which may overwrite `residual`."""

    def gated_linear(self, x: Rows, matrix: Matrix) -> Rows:
        """`silu(gate(x)) * up(x)`"""

    def attention(self, qkv: Rows, layer: AttentionLayer) -> Rows:
        """Norm and rotate queries and keys, cache keys and values, and attend causally."""

    def outputs(self, x: Rows) -> Rows:
        """Only the step's output rows."""

    def apply(self, function: Callable[..., object], *rows: Rows) -> None:
        """Calls the function with the rows as tensors, which it may change in place."""

    def compile(
        self, forward: Callable[[], Rows], cache: KvCache, max_length: int
    ) -> Callable[[StepInput], torch.Tensor]:
        """Turn a function of the kernels above into one that runs a step. It may be traced just once."""

    def sample(self, logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor: ...
