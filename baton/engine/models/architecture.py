"""What a checkpoint's config says of its model: its shape, what it caches, and whose code runs it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from baton.engine.checkpoint.pooling import PoolingConfig
from baton.engine.distributed.shard import Shard, valid_sizes
from baton.engine.distributed.tp_group import TPGroup
from baton.engine.kv_cache.specs import KVCacheSpec
from baton.engine.model_shape import ModelShape
from baton.engine.models.decoder import Decoder
from baton.engine.models.media import MediaInputs, plain_media
from baton.engine.models.native import NativeModel
from baton.runtime.startup import StartupError

_IRRELEVANT = re.compile(
    r"_.*|.*(_token_id|dropout|pdrop|_loss_coef|_version)|output_.*|summary_.*|architectures|auto_map|dtype|id2label"
    r"|label2id|initializer_range|problem_type|quantization_config|return_dict|task_specific_params|use_cache"
)
"""The config keys that do not affect the logits."""
_DIGEST_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_heads",
    "num_kv_heads",
    "head_size",
    "windows",
    "norm_eps",
    "tied_embeddings",
    "max_positions",
    "rope_frequencies",
    "rope_scale",
    "soft_cap",
    "has_sinks",
)
"""The fields of `ModelShape` that the weights' digest covers for the Llama family, in the order of hashing.

This list is frozen. A model spec records weights by their digest, so any change here would orphan every such record.
"""


@dataclass(frozen=True)
class Architecture:
    name: str
    config: Any
    shape: ModelShape
    kv_spec: KVCacheSpec
    family: type[NativeModel] | None
    """The native model's class, or None for the transformers back end."""
    raw_config: dict[str, Any]
    runs_own_code: bool = False
    long_rope_after: int = 0
    """A sequence of more tokens than this has other RoPE frequencies at all its positions (LongRoPE). 0 is never."""
    pooling: PoolingConfig | None = None
    """How the model gives embeddings or scores, if it generates no text."""

    @property
    def is_causal(self) -> bool:
        """Whether Baton's kernels run the model from left to right, so that it can go on from cached KV."""
        return self.pooling is None or bool(self.family and issubclass(self.family, Decoder))

    @property
    def prefills_whole(self) -> bool:
        """Whether a prompt must be computed in one step, because all its tokens' states are needed at once."""
        return self.pooling is not None and not (self.is_causal and self.pooling.modes == ("lasttoken",))

    @property
    def is_native(self) -> bool:
        return self.family is not None

    @property
    def is_hashed_in_pieces(self) -> bool:
        return bool(self.family and self.family.is_hashed_in_pieces)

    @property
    def parallel_sizes(self) -> list[int]:
        """The tensor-parallel sizes that the model can be split into."""
        if not self.is_causal:
            return [1]
        state = self.kv_spec.state if self.is_native else None  # The transformers back end replicates a state.
        kv_heads = [group.spec.num_kv_heads for group in self.kv_spec.groups]
        return valid_sizes(self.shape, kv_heads, state.num_heads if state else 0)

    def shard(self, tp_group: TPGroup, is_expert_parallel: bool) -> Shard:
        if tp_group.size > 1 and not self.is_causal:
            raise StartupError(f"a {self.name} runs on one device; leave out --tensor-parallel-size, and add workers")
        if (size := tp_group.size) not in self.parallel_sizes:
            raise StartupError(
                f"--tensor-parallel-size {size} does not divide the model's {self.shape.num_heads} heads, "
                f"{self.shape.num_kv_heads} KV heads or other widths; "
                f"use one of {', '.join(map(str, self.parallel_sizes))}"
            )
        return Shard(self.shape, tp_group, is_expert_parallel, self.is_hashed_in_pieces)

    def refusal(self, reason: str) -> StartupError:
        return refusal(self.name, reason)

    @property
    def ties_head(self) -> bool:
        return bool(getattr(self.config, "tie_word_embeddings", False))

    @property
    def has_vision(self) -> bool:
        return not self.pooling and getattr(self.config, "vision_config", None) is not None

    @property
    def has_own_media_code(self) -> bool:
        return bool(self.family and self.family.media_inputs(self.config))

    @cached_property
    def media(self) -> MediaInputs:
        if self.pooling:
            return MediaInputs({}, "it takes only text")
        return (self.family.media_inputs(self.config) if self.family else None) or plain_media(self.name, self.config)

    @property
    def essentials(self) -> dict[str, Any]:
        """The config values that the checkpoint of a weight update must share with the served model."""
        text = self.config.get_text_config()
        known = text.to_dict()
        with suppress(Exception):  # Some config classes have no defaults.
            known = type(text)().to_dict()  # This leaves out a checkpoint's extra keys, which nothing reads.
        kept = {key: value for key, value in text.to_dict().items() if key in known and not _IRRELEVANT.fullmatch(key)}
        return {"architecture": self.name, "pooling": self.pooling} | kept

    @property
    def identity(self) -> bytes:
        """The part of the config that the weights' digest covers in addition to the tensors."""
        if self.is_hashed_in_pieces:
            return msgspec.msgpack.encode({name: getattr(self.shape, name) for name in _DIGEST_FIELDS})
        # Only the values in config.json count, because the defaults depend on the version of transformers.
        raw_config = self.raw_config.get("text_config") or self.raw_config
        kept = {key: value for key, value in raw_config.items() if not _IRRELEVANT.fullmatch(key)}
        return msgspec.json.encode([self.name, kept], order="sorted")


def refusal(name: str, reason: str) -> StartupError:
    return StartupError(f"Baton cannot run {name}: {reason}")
