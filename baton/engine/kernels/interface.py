"""What a model needs from a kernel back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from baton.engine.kernels.sampling import Sampler
from baton.engine.kv_cache.tensors import KVCache, KVScales
from baton.engine.model_shape import ModelShape
from baton.engine.quantization.formats import Weight

Rows = TypeVar("Rows")
"""Activations, a row for each token, in whatever form the back end likes."""
Matrix = TypeVar("Matrix")
"""Weights that the back end has prepared."""
NO_SITE = -1
"""A site is the number of a product that adapters can change."""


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
    cache: KVCache
    index: int
    rotations: torch.Tensor | None
    """None if the model has rotated queries and keys itself."""
    window: int | None
    head_norms: tuple[torch.Tensor, torch.Tensor] | None
    """RMS norm weights for each query head and each key head."""
    sinks: torch.Tensor | None = None
    """For each head, a score that takes part in the softmax and has no value."""
    scale: float | None = None
    """Of the scores; by default one over the root of the head size."""

    @property
    def blocks(self) -> torch.Tensor:
        return self.cache.layers[self.index]

    @property
    def kv_scales(self) -> KVScales:
        return self.cache.scales[self.index]


class LoRAUpdate(NamedTuple):
    """What an adapter adds to some of a product's outputs: `scale * x @ down.T @ up.T`."""

    down: torch.Tensor
    up: torch.Tensor
    scale: float
    first_column: int


class LoRASegment(NamedTuple):
    """Neighbouring rows of a step that have the same adapter, as the back end has prepared it."""

    start: int
    end: int
    adapter: Any


class Forward(Protocol):
    def __call__(self, step: StepInput, runs: Sequence[LoRASegment] = ()) -> torch.Tensor: ...


class Backend(Protocol[Rows, Matrix]):
    """What every model needs. A result may be overwritten by the next call of the same kernel, at the same width."""

    name: str
    warnings: tuple[str, ...]
    """Why it is slower than it could be here, and what to do about that."""
    kv_layout: str
    device: torch.device
    activations: torch.dtype
    overlaps: bool
    """Whether a step may be launched before the last one's tokens are known."""
    sampler: Sampler
    kept: torch.Tensor
    """After a step, this starts with the rows that were given to `keep`."""

    def block_shape(self, shape: ModelShape) -> tuple[int, int, int]:
        """One block of one layer. The middle dimension is the KV head."""

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        """A copy of a norm's weights."""

    def matrix(self, weight: Weight, bias: torch.Tensor | None) -> Matrix:
        """A copy, since the checkpoint's files may change."""

    def adapter(self, sites: list[list[LoRAUpdate]]) -> object: ...

    def embed(self, table: Matrix) -> Rows: ...

    def norm(self, x: Rows, weight: torch.Tensor, eps: float) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix, site: int = NO_SITE) -> Rows:
        """With a site, `x` has a row for each of the step's tokens."""

    def attention(self, qkv: Rows, layer: AttentionLayer) -> Rows:
        """Norm and rotate queries and keys, cache keys and values, and attend causally."""

    def keep(self, x: Rows) -> None:
        """`x` has the output rows."""

    def compile(self, forward: Callable[[], Rows], cache: KVCache, max_length: int) -> Forward:
        """Turn a function of the kernels into one that runs a step."""


class Kernels(Backend[Rows, Matrix], Protocol):
    """For the native decoder, which may be traced just once."""

    def gated_matrix(self, weight: Weight, bias: torch.Tensor | None) -> Matrix:
        """The gate projection, stacked on the up projection."""

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix, site: int) -> Rows:
        """`residual + linear(x)`, which may overwrite `residual`."""

    def gated_linear(self, x: Rows, matrix: Matrix, site: int) -> Rows:
        """`silu(gate(x)) * up(x)`"""

    def outputs(self, x: Rows) -> Rows:
        """Only the step's output rows."""

    def apply(self, function: Callable[..., object], *rows: Rows) -> None:
        """Calls the function with the rows as tensors, which it may change in place."""


class EagerKernels(Backend[torch.Tensor, Matrix], Protocol):
    """For a model that runs its own code in every step. Each result is a new tensor."""

    calls_are_dear: bool
    """Whether torch's small calls are worth replacing. If so, `norm` takes float32 of any shape."""

    def places(self) -> tuple[torch.Tensor, ...]:
        """The step's tokens, their positions, and its output rows."""
