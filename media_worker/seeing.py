"""Turns images and videos into tokens and embeddings: on an encode worker, or beside a language model's steps."""

import threading
from contextlib import suppress
from hashlib import sha256

from cachetools import LRUCache
from PIL import Image

from engine.models.vision import Eyes
from media_worker.clips import sample_frames
from media_worker.images import read_image, write_image
from media_worker.settings import MediaSettings
from protocol.jobs import Picture
from protocol.media import Describe, Encode, File, Outcome, Refused, Seen, Work
from protocol.workers import Totals
from worker.tasks import Report

FRAME_EDGE = 768
"""A video's frames travel with their job, so they are kept small."""
MOST_ELONGATED = 100
"""Some processors stretch the short side to their own size, so a thin strip would take gigabytes."""
_DESCRIPTION_BYTES = 32 << 20


class Seeing:
    def __init__(self, eyes: Eyes, settings: MediaSettings, totals: Totals) -> None:
        self._eyes = eyes
        self._settings = settings
        self._totals = totals
        self._turn = threading.Lock()
        self._described: LRUCache[tuple[object, ...], list[Seen]] = LRUCache(_DESCRIPTION_BYTES, _size)
        self._embedded: LRUCache[tuple[str, str], bytes] = LRUCache(settings.embedding_cache_mib << 20, len)

    def __call__(self, work: Work, report: Report) -> Outcome:
        if isinstance(work, Encode):
            return Outcome(files=[File(self._embed(work.picture))])
        assert isinstance(work, Describe)
        key = sha256(work.data).digest(), work.is_video, work.is_low, work.fit, work.cache_scope
        with self._turn:
            seen = self._described.get(key)
        if seen is None:
            seen = self._describe(work, report)
            with self._turn, suppress(ValueError):  # it is larger than the cache
                self._described[key] = seen
        return Outcome(seen=seen)

    def _describe(self, work: Describe, report: Report) -> list[Seen]:
        if not work.is_video:
            return [self._see(read_image(work.data, self._settings.max_input_pixels), work, work.fit)]
        fit = work.fit or (FRAME_EDGE, FRAME_EDGE)
        return [self._see(frame, work, fit) for frame in sample_frames(work.data, self._settings, report)]

    def _see(self, image: Image.Image, work: Describe, fit: tuple[int, int] | None) -> Seen:
        if max(image.size) > MOST_ELONGATED * min(image.size):
            raise Refused(f"The image is over {MOST_ELONGATED} times as long one way as the other; crop it.")
        if fit:
            image.thumbnail(fit[::-1])
        # Of the pixels, so one picture is the same in any file. Users choose them, so no collision may be in reach.
        digest = sha256(f"{image.size} {work.is_low} {work.cache_scope} ".encode() + image.tobytes()).hexdigest()[:32]
        return Seen(digest, self._eyes.tokens(image, work.is_low), write_image(image) if fit else None)

    def _embed(self, picture: Picture) -> bytes:
        weights = self._eyes.weights()
        if (rows := self._embedded.get(key := (weights.digest if weights else "", picture.digest))) is None:
            rows = self._eyes.embed(read_image(picture.data, self._settings.max_input_pixels), picture.is_low)
            self._totals.images_encoded += 1
            with suppress(ValueError):  # as above
                self._embedded[key] = rows
        return rows


def _size(seen: list[Seen]) -> int:
    return sum(200 + 36 * len(each.tokens) + len(each.data or b"") for each in seen)
