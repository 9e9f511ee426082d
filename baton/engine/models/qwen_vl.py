"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen's decoders, with positions in three dimensions for images (M-RoPE).

Qwen3-VL also adds outputs of the vision encoder's inner layers to those of its own first layers (DeepStack).
"""

from functools import partial
from typing import Any, ClassVar

import torch

from baton.engine.models.decoder import Decoder, PreNormLayer, head_size
from baton.engine.models.layers.attention import Attention
from baton.engine.models.layers.mlp import GatedMLP
from baton.engine.models.layers.rope import Rope
from baton.engine.models.layers.scope import Rows, Scope
from baton.engine.models.media import MediaInputs, VideoFormat
from baton.engine.models.qwen3_moe import qwen3_layer
from baton.protocol.workers import MediaTokens


class MRopeDecoder(Decoder):
    """Text has the same position on all three axes, so only an image's rows need rotations of their own.

    Each step writes those into spare rows at the end of the cos/sin cache, where its `rope_positions` point.
    """

    default_sections: ClassVar[tuple[int, int, int]]
    """How many frequencies belong to time, height and width, unless the config says."""
    has_deepstack: ClassVar[bool] = False
    video_marker: ClassVar[str] = "<|vision_start|><|video_pad|><|vision_end|>"

    @classmethod
    def video_format(cls, vision: Any) -> VideoFormat:
        return VideoFormat(
            vision.temporal_patch_size, lambda _, seconds: f"<{seconds:.1f} seconds><|vision_start|>{{}}<|vision_end|>"
        )

    @classmethod
    def media_inputs(cls, config: Any) -> MediaInputs | None:
        if getattr(config, "vision_config", None) is None:
            return None
        layers = len(config.vision_config.deepstack_visual_indexes) if cls.has_deepstack else 0
        tokens = MediaTokens(config.image_token_id, config.image_token_id, video_marker=cls.video_marker)
        video = cls.video_format(config.vision_config)
        return MediaInputs({"image": tokens}, has_mrope=True, deepstack_layers=layers, video=video)

    def axes(self, sections: list[int], count: int) -> list[int]:
        """Returns the axis of each frequency. They take turns, until height and width have had their sections."""
        return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(count)]

    def read_own_parts(self, root: Scope) -> None:
        if not self.takes:
            return
        context, rope = root.context, Rope.of(self.config, head_size(self.config))
        sections = self.config.rope_parameters.get("mrope_section", self.default_sections)
        self._rotations = context.rotations(rope, spare_rows=context.step_tokens)
        self._axes = torch.tensor(2 * self.axes(sections, len(rope.frequencies)), device=self._rotations.device)
        self._first_spare, self._tp_group = context.max_length, context.shard.tp_group

    def run_layers(self, x: Rows) -> Rows:
        if not self.takes:
            return super().run_layers(x)
        self.kernels.apply(self._write_rotations)
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index < self.takes.deepstack_layers:
                self.kernels.apply(partial(self._add_deepstack, index), x)
        return x

    def _write_rotations(self) -> None:
        if self.media:
            mixed = self._rotations.gather(0, self.media.grid_positions.long()[:, self._axes])
            self._rotations[self._first_spare : self._first_spare + len(mixed)] = mixed

    def _add_deepstack(self, index: int, rows: torch.Tensor) -> None:
        if self.media and self.media.embeddings is not None:
            rows[self.media.rows] += self.media.embeddings[:, 1 + index].to(rows.dtype)
        if self.media and self._tp_group.size > 1:
            self._tp_group.steps.broadcast(rows)


class Qwen2VL(MRopeDecoder):
    architectures = ("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration")
    model_types = ("qwen2_vl_text", "qwen2_5_vl_text")
    default_sections = (16, 24, 24)
    video_marker = "<|video_pad|>"

    @classmethod
    def video_format(cls, vision: Any) -> VideoFormat:
        """These have no timestamps. Qwen2.5-VL reads the time from the positions, and Qwen2-VL only counts frames."""
        rate = getattr(vision, "tokens_per_second", None)
        return VideoFormat(vision.temporal_patch_size, lambda *_: "{}", lambda seconds: rate * seconds if rate else 1)

    def axes(self, sections: list[int], count: int) -> list[int]:
        return [axis % 3 for axis, size in enumerate(sections) for _ in range(size)]

    def make_layer(self, scope: Scope, index: int) -> PreNormLayer:
        attention = Attention(scope / "self_attn", index, Rope.of(self.config, head_size(self.config)), qkv_bias=True)
        return PreNormLayer(scope, attention, GatedMLP(scope / "mlp", self.config.intermediate_size))


class Qwen3VL(MRopeDecoder):
    architectures = ("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")
    model_types = ("qwen3_vl_text", "qwen3_vl_moe_text")
    fixed_options: ClassVar = {"norm_topk_prob": (True,)}
    default_sections = (24, 20, 20)
    has_deepstack = True

    def make_layer(self, scope: Scope, index: int) -> PreNormLayer:
        return qwen3_layer(scope, index, self.config)
