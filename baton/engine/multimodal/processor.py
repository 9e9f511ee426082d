"""Runs a model's `transformers` processor, which turns an image or audio into tokens and the encoder's inputs."""

import math
import threading
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs

from baton.engine.checkpoint.tokenizer import match_tokenizer_file
from baton.engine.models.architecture import Architecture
from baton.protocol.jobs import Modality, MRopeGrid, MultiModalItem
from baton.protocol.media import InvalidTask, PreprocessedItem
from baton.runtime.startup import first_line

_TILING = ("do_image_splitting", "crop_to_patches")
_LOW_DETAIL_SIZE = (512, 512)
"""A model with M-RoPE has no tiles to turn off, and takes an image at its own size. At low detail it must fit this."""
_FULLY_TILED_PIXELS = 2048 * 2048


class MultiModalProcessor:
    """Its methods block, and it loads on first use. An image is one of PIL's, and audio is float32 samples."""

    def __init__(self, folder: Path, architecture: Architecture, max_image_tokens: int) -> None:
        self._folder, self._architecture, self._media = folder, architecture, architecture.media
        self._max_image_tokens = max_image_tokens
        self.video_format = architecture.media.video
        configs = [each.read_bytes() for each in sorted(folder.glob("*processor_config.json"))]
        encoders = [architecture.raw_config.get(name) for name in ("vision_config", "audio_config")]
        self.identity = sha256(repr((configs, encoders)).encode()).hexdigest()
        """Covers the settings that decide an item's embeddings beside the weights, since its KV may outlive them."""
        self._loaded: Any = None
        self._lock = threading.Lock()
        """A tokenizer is not thread-safe."""

    @property
    def sample_rate(self) -> int:
        with self._lock:
            return int(self._processor().feature_extractor.sampling_rate)

    @property
    def max_pixels(self) -> int | None:
        """The size to which a larger image must be shrunk. Only with M-RoPE do its tokens grow with its size."""
        if not self._media.has_mrope:
            return None
        vision = self._architecture.config.vision_config
        return int(self._max_image_tokens * (vision.patch_size * vision.spatial_merge_size) ** 2)

    def largest_image(self) -> Any:
        """Returns a blank image that takes as much of the encoder's memory as any."""
        side = math.isqrt(self.max_pixels or _FULLY_TILED_PIXELS)
        return torch.zeros(3, side, side, dtype=torch.uint8)

    def inputs(self, content: Any, is_low: bool, num_frames: int = 0) -> Any:
        """Returns the model's arguments for a prompt that has nothing but this image, audio or group of frames."""
        if not num_frames:
            return self._run(content, is_low, {})
        assert self.video_format
        options = self.video_format.low_detail_options if is_low else None
        width, height = content.width, content.height // num_frames
        frames = (content.crop((0, index * height, width, (index + 1) * height)) for index in range(num_frames))
        inputs = [self._run(frame, is_low, options or {}) for frame in frames]
        if num_frames > 1:
            # Qwen's patch is [channel, frame, pixel], with an image repeated as each frame. Here each has its own.
            patches = [each["pixel_values"].unflatten(1, (3, num_frames, -1))[:, :, 0] for each in inputs]
            inputs[0]["pixel_values"] = torch.stack(patches, 2).flatten(1)
        return inputs[0]

    def _run(self, content: Any, is_low: bool, options: dict[str, Any]) -> Any:
        modality = _modality(content)
        with self._lock:
            processor = self._processor()
            if modality == "audio":
                options = {"audio": [content]}
            else:
                # Pan and scan would put text between an image's crops, so it is always off, as it is by default.
                turned_off = ("do_pan_and_scan", *(_TILING if is_low else ()))
                options = options | {name: False for name in turned_off if hasattr(processor.image_processor, name)}
                if is_low and self._media.has_mrope:
                    (content := content.copy()).thumbnail(_LOW_DETAIL_SIZE)
                options["images"] = [[content]]
            text = processor.tokenizer.convert_ids_to_tokens(self._media.tokens[modality].marker)
            try:
                return processor(text=[text], add_special_tokens=False, return_tensors="pt", **options)
            except (ValueError, ZeroDivisionError, RuntimeError) as error:
                raise InvalidTask(f"The model cannot take the {modality} ({first_line(error)[:200]}).") from None

    def preprocess(self, content: Any, is_low: bool, digest: str, data: bytes, num_frames: int = 0) -> PreprocessedItem:
        modality, inputs = _modality(content), self.inputs(content, is_low, num_frames)
        own, tokens = self._media.tokens[modality], inputs["input_ids"][0].tolist()
        if own.padding:  # The router writes it as text, because it may merge with the text around it.
            tokens = tokens[
                tokens.index(own.marker) : tokens.index(own.placeholder) + tokens.count(own.placeholder) + 1
            ]
        if not (rows := tokens.count(own.placeholder)):
            raise InvalidTask(f"The {modality} is too short or small to make a single token.")
        grid = None
        if self._media.has_mrope:
            merged = self._architecture.config.vision_config.spatial_merge_size
            height, width = (size // merged for size in inputs["image_grid_thw"][0, 1:].tolist())
            grid = MRopeGrid(width, 0, max(height, width))
        is_bidirectional = modality == "image" and bool(self._media.bidirectional_tokens)
        mm_item = MultiModalItem(
            digest, data, is_low, rows, 0, len(tokens), modality, grid, is_bidirectional, num_frames
        )
        return PreprocessedItem(mm_item, tokens)

    def as_video(self, items: list[PreprocessedItem], times: list[float], interval: float) -> list[PreprocessedItem]:
        """Gives a video's items their text and their positions in time. All times are in seconds."""
        assert self.video_format
        with self._lock:
            marker = self._processor().tokenizer.convert_ids_to_tokens(self._media.tokens["image"].marker)
        texts = [self.video_format.text(index, seconds).format(marker) for index, seconds in enumerate(times)]
        items = [structs.replace(item, text=text) for item, text in zip(items, texts, strict=True)]
        if self.video_format.time_step is None:
            return items
        steps = (torch.arange(len(items)) * self.video_format.time_step(interval)).long().tolist()
        return [_at_time(item, time, item is items[-1]) for item, time in zip(items, steps, strict=True)]

    def _processor(self) -> Any:
        if self._loaded is None:
            try:
                loaded = load_processor(self._folder, self._architecture.config, self._architecture.runs_own_code)
                loaded.tokenizer = match_tokenizer_file(loaded.tokenizer, self._folder)
            except Exception as error:  # transformers raises many kinds of exception.
                raise InvalidTask(f"The model's processor cannot be loaded ({first_line(error)[:200]}).") from None
            self._loaded = loaded
        return self._loaded


def _at_time(item: PreprocessedItem, time: int, is_last: bool) -> PreprocessedItem:
    mm_item = item.mm_item
    assert mm_item.grid
    grid = MRopeGrid(mm_item.grid.width, time, max(mm_item.grid.span, time + 1) if is_last else 0)
    # The KV of the same frames differs with their positions, so the prefix cache must tell those apart.
    digest = f"{mm_item.digest} {grid.time} {grid.span}"
    return structs.replace(item, mm_item=structs.replace(mm_item, grid=grid, digest=digest))


def _modality(content: Any) -> Modality:
    return "audio" if isinstance(content, np.ndarray) else "image"


def load_processor(folder: Path, config: Any, trusts_code: bool = False) -> Any:
    """Leaves out a processor's part for videos. It needs torchvision, and the image processor can do its work."""
    from transformers import PROCESSOR_MAPPING, AutoProcessor

    known: Any = PROCESSOR_MAPPING.get(type(config), None)
    if known is None or "video_processor" not in known.get_attributes():
        return AutoProcessor.from_pretrained(folder, trust_remote_code=trusts_code)
    unchecked: Any = type(known.__name__, (known,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked.from_pretrained(folder, video_processor=False)
