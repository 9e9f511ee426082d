"""How a model describes its layers to a kernel back end: attention, Gated DeltaNet, activations and experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch.nn import functional

from baton.engine.kv_cache.specs import AttentionSpec
from baton.engine.kv_cache.tensors import KVCache, KVScales
from baton.engine.quantization.weight import Weight

CONV_TAPS = 4
"""The kernels' causal convolution has this many taps. A shorter one is filled up with zeros."""


@dataclass(frozen=True)
class AttentionLayer:
    cache: KVCache
    index: int
    """The layer whose KV it attends to."""
    spec: AttentionSpec
    num_heads: int
    rotations: torch.Tensor | None = None
    """RoPE's cos/sin cache, or None if the model has applied RoPE itself. It may cover only the start of a head."""
    head_norms: tuple[torch.Tensor, torch.Tensor] | None = None
    """The RMS norm weights for each query head and each key head (QK norm)."""
    norm_eps: float = 0.0
    sinks: torch.Tensor | None = None
    """The attention sinks: for each head, a score that takes part in the softmax and has no value."""
    scale: float | None = None
    """The scale of the attention scores. The default is one over the square root of the head size."""
    soft_cap: float | None = None
    """The limit to which tanh soft-caps the attention scores."""
    normalizes_values: bool = False
    """Whether each value head goes through an RMS norm that has no weights."""
    shares_kv: bool = False
    """Whether the layer has only queries, because an earlier layer has written the KV."""
    sees_whole_images: bool = False
    """Whether an image's tokens also attend to its later ones, up to the step's `last_visible`."""

    @property
    def group(self) -> int:
        return self.cache.group_of[self.index]

    @property
    def blocks(self) -> torch.Tensor:
        return self.cache.layers[self.index]

    @property
    def kv_scales(self) -> KVScales:
        return self.cache.scales[self.index]

    @property
    def input_heads(self) -> int:
        return self.num_heads + (0 if self.shares_kv else 2 * self.spec.num_kv_heads)


class GatedDeltaShape(NamedTuple):
    """Each key head serves `value_heads / key_heads` neighbouring value heads, and has one part of the state."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The channels of the convolution that belong to one key head: its query, its key and its values."""
        return 2 * self.key_size + self.group * self.value_size

    @property
    def history_size(self) -> int:
        """A head's state begins with the convolution's last inputs, as [input, channel]."""
        return _padded((CONV_TAPS - 1) * self.channels)

    @property
    def head_state_size(self) -> int:
        """After that comes a matrix for each value head."""
        return self.history_size + self.group * self.key_size * _padded(self.value_size)


def _padded(count: int) -> int:
    return count + -count % 16


@dataclass(frozen=True)
class GatedDeltaLayer:
    """A Gated DeltaNet layer. All its tensors are float32."""

    cache: KVCache
    index: int
    """Its number among the recurrent layers."""
    shape: GatedDeltaShape
    taps: torch.Tensor
    """The convolution's weights, as [tap, channel], for all queries, then all keys, then all values."""
    decay_rates: torch.Tensor
    step_biases: torch.Tensor
    """A value head's state decays by `exp(-decay_rate * softplus(a + step_bias))` at each token."""
    norm: torch.Tensor
    norm_eps: float

    @property
    def states(self) -> torch.Tensor:
        return self.cache.states[:, self.index]


ACTIVATIONS = ("silu", "gelu", "clamped_swiglu", "squared_relu", "exact_gelu")


class Activation(NamedTuple):
    """An MLP's activation. GELU is the approximation with tanh, and the clamped SwiGLU is that of gpt-oss."""

    kind: Literal["silu", "gelu", "clamped_swiglu", "squared_relu", "exact_gelu"] = "silu"
    alpha: float = 0.0
    limit: float = 0.0

    @property
    def is_gated(self) -> bool:
        return self.kind not in ("squared_relu", "exact_gelu")

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Applies it in torch. With a gate, each row has the gate's columns and then the up projection's."""
        if not self.is_gated:
            return functional.gelu(x) if self.kind == "exact_gelu" else x.relu().square()
        gate, up = x.chunk(2, dim=-1)
        if self.kind == "clamped_swiglu":
            gate = gate.clamp(max=self.limit)
            return gate * (gate * self.alpha).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)
        return (functional.silu(gate) if self.kind == "silu" else functional.gelu(gate, approximate="tanh")) * up


class Router(NamedTuple):
    """Chooses each token's experts, and their weights. It works in float32."""

    weight: torch.Tensor
    top_k: int
    bias: torch.Tensor | None = None
    is_sigmoid: bool = False
    """Whether the scores are the sigmoids of the logits, and not their softmax."""
    renormalizes: bool = True
    """Whether the chosen scores are divided by their sum."""
    choice_bias: torch.Tensor | None = None
    """It is added to the scores for choosing, and is no part of the weights."""
    num_groups: int = 1
    top_groups: int = 1
    """The experts come only from so many groups: those whose two best scores have the largest sums."""
    scale: float = 1.0
    expert_scales: torch.Tensor | None = None

    def with_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Router":
        return Router._make(convert(each) if isinstance(each, torch.Tensor) else each for each in self)


class Expert(NamedTuple):
    """One expert's MLP, or one rank's part of it."""

    up: list[Weight]
    """The gate projection and the up projection, or only the second if the activation has no gate."""
    down: Weight
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
