"""Turns images and videos into tokens and embeddings: on an encode worker, or beside a language model's steps."""

import threading
from contextlib import suppress
from hashlib import sha256

from cachetools import LRUCache
from PIL import Image

from baton.engine.multimodal.vision_encoder import VisionEncoder
from baton.media_worker.image_io import read_image, write_image
from baton.media_worker.settings import MediaSettings
from baton.media_worker.video_io import sample_frames
from baton.protocol.jobs import MultiModalItem
from baton.protocol.media import EncodeItem, InvalidTask, MediaFile, Preprocess, PreprocessedItem, TaskInput, TaskResult
from baton.protocol.workers import Totals
from baton.worker.task_runner import ReportProgress

FRAME_EDGE = 768
"""A video's frames travel with their job, so they are kept small."""
MOST_ELONGATED = 100
"""Some processors stretch the short side to their own size, so a thin strip would take gigabytes."""
_DESCRIPTION_BYTES = 32 << 20


class VisionEncoderRunner:
    def __init__(self, vision_encoder: VisionEncoder, settings: MediaSettings, totals: Totals) -> None:
        self._eyes = vision_encoder
        self._settings = settings
        self._totals = totals
        self._turn = threading.Lock()
        self._described: LRUCache[tuple[object, ...], list[PreprocessedItem]] = LRUCache(_DESCRIPTION_BYTES, _size)
        self._embedded: LRUCache[tuple[str, str], bytes] = LRUCache(settings.embedding_cache_mib << 20, len)

    def __call__(self, work: TaskInput, report: ReportProgress) -> TaskResult:
        if isinstance(work, EncodeItem):
            return TaskResult(files=[MediaFile(self._embed(work.mm_item))])
        assert isinstance(work, Preprocess)
        key = sha256(work.data).digest(), work.is_video, work.is_low, work.fit, work.cache_scope
        with self._turn:
            seen = self._described.get(key)
        if seen is None:
            seen = self._describe(work, report)
            with self._turn, suppress(ValueError):  # it is larger than the cache
                self._described[key] = seen
        return TaskResult(items=seen)

    def _describe(self, work: Preprocess, report: ReportProgress) -> list[PreprocessedItem]:
        if not work.is_video:
            return [self._see(read_image(work.data, self._settings.max_input_pixels), work, work.fit)]
        fit = work.fit or (FRAME_EDGE, FRAME_EDGE)
        return [self._see(frame, work, fit) for frame in sample_frames(work.data, self._settings, report)]

    def _see(self, image: Image.Image, work: Preprocess, fit: tuple[int, int] | None) -> PreprocessedItem:
        if max(image.size) > MOST_ELONGATED * min(image.size):
            raise InvalidTask(f"The image is over {MOST_ELONGATED} times as long one way as the other; crop it.")
        if fit:
            image.thumbnail(fit[::-1])
        # Of the pixels, so one picture is the same in any file. Users choose them, so no collision may be in reach.
        digest = sha256(f"{image.size} {work.is_low} {work.cache_scope} ".encode() + image.tobytes()).hexdigest()[:32]
        return PreprocessedItem(digest, self._eyes.tokens(image, work.is_low), write_image(image) if fit else None)

    def _embed(self, mm_item: MultiModalItem) -> bytes:
        weights = self._eyes.weights()
        if (rows := self._embedded.get(key := (weights.digest if weights else "", mm_item.digest))) is None:
            rows = self._eyes.embed(read_image(mm_item.data, self._settings.max_input_pixels), mm_item.is_low)
            self._totals.images_encoded += 1
            with suppress(ValueError):  # as above
                self._embedded[key] = rows
        return rows


def _size(seen: list[PreprocessedItem]) -> int:
    return sum(200 + 36 * len(each.tokens) + len(each.data or b"") for each in seen)
