"""The dimensions of a decoder, from which the kernels, the KV cache and the tensor-parallel shards are sized."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class ModelShape:
    """The dimensions and attention parameters of a whole model, or of one rank's shard of it.

    The weights' digest covers the fields that `_DIGEST_FIELDS` in checkpoint/architecture.py names, by name and value.
    So a field can be added freely, but renaming one or changing its type would change the digest of every model.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]
    """The sliding window of each layer in tokens, or None for a layer with full attention."""
    norm_eps: float
    tied_embeddings: bool
    max_positions: int
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    soft_cap: float | None = None
    """The limit to which tanh soft-caps the attention scores, or None for no cap."""
    has_sinks: bool = False

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def activation_bytes(self, tokens: int, outputs: int) -> int:
        """Estimates the memory for the float32 activations of a step with that many tokens and rows of logits."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size
        return 4 * (tokens * (2 * self.hidden_size + attention + self.intermediate_size) + outputs * self.vocab_size)

    def rotations(self, num_positions: int) -> torch.Tensor:
        """Builds RoPE's cos/sin cache. Each position has a row, which holds its cosines and then its sines."""
        # Angles are rounded to float32 as in training. The rest is done in float64, so that the table does not
        # depend on its length or on the processor, and is the same on every worker.
        angles = np.outer(np.arange(num_positions, dtype=np.float32), np.array(self.rope_frequencies, np.float32))
        table = np.hstack([function(angles, dtype=np.float64) for function in (np.cos, np.sin)])
        return torch.from_numpy((table * self.rope_scale).astype(np.float32))
