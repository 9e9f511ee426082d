"""Turns media files into placeholder tokens and embeddings, on an encode worker or beside a language model."""

import math
import threading
from contextlib import suppress
from hashlib import sha256

import numpy as np
from cachetools import LRUCache
from msgspec import structs
from PIL import Image, ImageOps

from baton.engine.multimodal.encoder import MultiModalEncoder
from baton.media_worker.audio_io import read_audio
from baton.media_worker.image_io import read_image, write_image
from baton.media_worker.settings import MediaSettings
from baton.media_worker.video_io import SampledVideo, sample_frames
from baton.protocol.jobs import MultiModalItem
from baton.protocol.media import EncodeItem, InvalidTask, MediaFile, Preprocess, PreprocessedItem, TaskInput, TaskResult
from baton.protocol.workers import Totals
from baton.worker.task_runner import ReportProgress

MAX_FRAME_EDGE = 768
"""A video's frames travel with their job, so they are kept small."""
MAX_ASPECT_RATIO = 100
"""Some processors stretch the short side to their own size, so a thin strip would take gigabytes."""
MAX_AUDIO_SECONDS = 30
"""An audio encoder drops what comes after this, so longer audio is cut into equal pieces."""
_FULL_SCALE = 1 << 15
_PREPROCESSED_CACHE_BYTES = 32 << 20


class MultiModalEncoderRunner:
    """Runs `Preprocess` and `EncodeItem` tasks, and keeps the results of each kind in an LRU cache."""

    def __init__(self, mm_encoder: MultiModalEncoder, settings: MediaSettings, totals: Totals) -> None:
        self._encoder = mm_encoder
        self._settings = settings
        self._totals = totals
        self._lock = threading.Lock()
        """Guards the cache of preprocessed items, which two threads use."""
        self._preprocessed: LRUCache[tuple[object, ...], list[PreprocessedItem]] = LRUCache(
            _PREPROCESSED_CACHE_BYTES, _cached_bytes
        )
        self._embeddings: LRUCache[tuple[str, str], bytes] = LRUCache(settings.embedding_cache_mib << 20, len)

    def __call__(self, work: TaskInput, report: ReportProgress) -> TaskResult:
        if isinstance(work, EncodeItem):
            return TaskResult(files=[MediaFile(self._embed(work.mm_item))])
        assert isinstance(work, Preprocess)
        key = sha256(work.data).digest(), work.kind, work.is_low, work.fit, work.cache_scope
        with self._lock:
            items = self._preprocessed.get(key)
        if items is None:
            items = self._preprocess(work, report)
            with self._lock, suppress(ValueError):  # A value that is larger than the whole cache is not kept.
                self._preprocessed[key] = items
        return TaskResult(items=items)

    def _preprocess(self, work: Preprocess, report: ReportProgress) -> list[PreprocessedItem]:
        if work.kind in ("audio", "soundtrack"):
            return self._preprocess_audio(work)
        if work.kind == "image":
            image = read_image(work.data, self._settings.max_input_pixels)
            if (shown := self._shrunk(image, work.fit)) is image:
                return [self._preprocess_image(image, work, b"")]
            if len(data := write_image(shown)) < len(work.data):
                return [self._preprocess_image(shown, work, data)]
            item = self._preprocess_image(shown, work, b"")  # A large JPEG can be smaller than a small PNG.
            return [structs.replace(item, mm_item=structs.replace(item.mm_item, shrunk_size=shown.size))]
        video = sample_frames(work.data, self._settings, report)
        frames = [self._shrunk(frame, work.fit or (MAX_FRAME_EDGE, MAX_FRAME_EDGE)) for frame in video.frames]
        if work.kind == "video" and (video_format := self._encoder.processor.video_format):
            return self._preprocess_video(video._replace(frames=frames), video_format.frames_per_item, work)
        return [self._preprocess_image(frame, work, write_image(frame)) for frame in frames]

    def _shrunk(self, image: Image.Image, fit: tuple[int, int] | None) -> Image.Image:
        """Returns the image itself if it is within the request's `fit` and the model's limit, or a smaller copy."""
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise InvalidTask(f"The image is over {MAX_ASPECT_RATIO} times as long one way as the other; crop it.")
        height, width = fit or (image.height, image.width)
        if limit := self._encoder.processor.max_pixels:
            scale = math.sqrt(limit / (image.width * image.height))
            height, width = min(height, int(scale * image.height)), min(width, int(scale * image.width))
        if image.width > width or image.height > height:
            (image := image.copy()).thumbnail((width, height))
        return image

    def _preprocess_image(
        self, image: Image.Image, work: Preprocess, data: bytes, num_frames: int = 0
    ) -> PreprocessedItem:
        # The digest covers the pixels and not the file, so an image has the same one in any format. It is
        # cryptographic because users choose the pixels, and must not be able to make a collision.
        head = f"{image.size} {work.is_low} {num_frames} {self._encoder.processor.identity} {work.cache_scope} "
        digest = sha256(head.encode() + image.tobytes()).hexdigest()[:32]
        return self._encoder.processor.preprocess(image, work.is_low, digest, data, num_frames)

    def _preprocess_video(self, video: SampledVideo, group_size: int, work: Preprocess) -> list[PreprocessedItem]:
        """Makes an item of each group of frames. The last frame is repeated to fill its group."""
        count, items, times = len(video.frames), [], []
        for first in range(0, count, group_size):
            group = [min(index, count - 1) for index in range(first, first + group_size)]
            frames = [np.asarray(ImageOps.pad(video.frames[index], video.frames[0].size)) for index in group]
            image = Image.fromarray(np.vstack(frames))
            items.append(self._preprocess_image(image, work, write_image(image), group_size))
            times.append((video.times[group[0]] + video.times[group[-1]]) / 2)
        return self._encoder.processor.as_video(items, times, video.duration * group_size / count)

    def _preprocess_audio(self, work: Preprocess) -> list[PreprocessedItem]:
        processor, items = self._encoder.processor, []
        samples = read_audio(work.data, processor.sample_rate, self._settings, may_be_silent=work.kind == "soundtrack")
        count = -(-len(samples) // (MAX_AUDIO_SECONDS * processor.sample_rate))
        for piece in np.array_split(samples, count) if count else ():
            data = (piece * _FULL_SCALE).round().clip(max=_FULL_SCALE - 1).astype(np.int16).tobytes()
            digest = sha256(f"audio {processor.identity} {work.cache_scope} ".encode() + data).hexdigest()[:32]
            items.append(processor.preprocess(_samples(data), False, digest, data))
        return items

    def _embed(self, mm_item: MultiModalItem) -> bytes:
        weights = self._encoder.weights()
        key = weights.digest if weights else "", mm_item.digest
        if (embeddings := self._embeddings.get(key)) is None:
            content = _samples(mm_item.data) if mm_item.modality == "audio" else self._image_of(mm_item)
            embeddings = self._encoder.embed(content, mm_item)
            self._totals.images_encoded += 1
            with suppress(ValueError):  # A value that is larger than the whole cache is not kept.
                self._embeddings[key] = embeddings
        return embeddings

    def _image_of(self, mm_item: MultiModalItem) -> Image.Image:
        image = read_image(mm_item.data, self._settings.max_input_pixels * max(1, mm_item.num_frames))
        return image.resize(mm_item.shrunk_size, reducing_gap=2.0) if mm_item.shrunk_size else image  # as `thumbnail`


def _samples(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.int16).astype(np.float32) / _FULL_SCALE


def _cached_bytes(items: list[PreprocessedItem]) -> int:
    """Estimates the memory that a cache entry takes, with the overhead of Python's objects."""
    return sum(200 + 36 * len(item.tokens) + len(item.mm_item.data) for item in items)
