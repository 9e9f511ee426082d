"""Multimodal preprocessing: media become placeholder tokens. For a model that cannot hear, sound becomes a transcript.

The router decodes no media itself. It sends each file to a worker as a task.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from baton.protocol.media import Preprocess, PreprocessedItem, Transcribe
from baton.router.cluster.dispatcher import Dispatcher
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.cluster.worker_registry import ServedModel, WorkerRegistry
from baton.router.errors import ApiError
from baton.router.serving.attachments import Attachment, check_total, read_all
from baton.router.serving.preparation import ModelContext
from baton.router.settings import RouterMediaSettings
from baton.router.text.placeholders import mark

MAX_MM_ITEMS = 256


@dataclass(frozen=True)
class MultiModalInputs:
    attachments: list[tuple[Attachment, str]]
    """Each attachment, with the name of the field that it is in."""
    fit: tuple[int, int] | None = None
    """The height and width into which larger images are shrunk."""
    uses_audio_in_video: bool = False

    def has_sound(self, attachment: Attachment) -> bool:
        return attachment.kind == "audio" or (attachment.kind == "video" and self.uses_audio_in_video)


class MultiModalPreprocessor:
    def __init__(self, worker_registry: WorkerRegistry, dispatcher: Dispatcher, settings: RouterMediaSettings) -> None:
        self._worker_registry = worker_registry
        self._dispatcher = dispatcher
        self._settings = settings

    async def run(self, context: ModelContext, inputs: MultiModalInputs, cache_scope: str) -> ModelContext:
        """Sets each attachment's `shown` text, and returns the context with the placeholders that this refers to."""
        self._check_supported(context, inputs)
        files = await read_all(inputs.attachments, self._settings)
        placeholders: list[list[PreprocessedItem]] = []
        queue, workers = f"preprocess {context.model.name}", partial(_encoding_workers, context.model)
        hears = "audio" in context.text.assets.media_tokens
        for (attachment, param), data in zip(inputs.attachments, files, strict=True):
            is_video, pieces, tasks = attachment.kind == "video", [], []
            if attachment.kind != "audio":
                is_low = attachment.detail == "low" or (is_video and attachment.detail != "high")
                as_frames = is_video and not _has_video_format(context)
                tasks.append(
                    Preprocess(data, "frames" if as_frames else attachment.kind, is_low, inputs.fit, cache_scope)
                )
            if inputs.has_sound(attachment) and hears:
                tasks.append(Preprocess(data, "soundtrack" if is_video else "audio", False, None, cache_scope))
            for task in tasks:
                result = await self._dispatcher.run_task(queue, workers, task, param)
                items = [_with_data(item, data) for item in result.items]
                is_in_video_format = any(item.text for item in items)
                for group in [items] if is_in_video_format else [[item] for item in items]:
                    pieces.append(mark("video" if is_in_video_format else group[0].mm_item.modality, len(placeholders)))
                    placeholders.append(group)
                _check_limits([item for group in placeholders for item in group], param)
            if inputs.has_sound(attachment) and not hears:
                pieces.append(await self._transcribe(Transcribe(data, may_be_silent=is_video), param))
            attachment.shown = "".join(pieces)
        return replace(context, placeholders=tuple(placeholders))

    def _check_supported(self, context: ModelContext, inputs: MultiModalInputs) -> None:
        assets, limits, counts = context.text.assets, self._settings.attachment_limits, Counter[str]()
        for attachment, param in inputs.attachments:
            counts[attachment.kind] += 1
            if (limit := limits.get(attachment.kind)) is not None and counts[attachment.kind] > limit:
                message = f"This server takes at most {limit} {attachment.kind} files in a request; send fewer."
                raise ApiError(400, message, param=param, code="invalid_media")
            if attachment.kind != "audio" and "image" not in assets.media_tokens:
                why = assets.vision_refusal or "it takes only text"
                message = f"{context.model.name} cannot be sent an image or a video: {why}."
                raise ApiError(400, message, param=param, code="invalid_media")
            needs_transcript = inputs.has_sound(attachment) and "audio" not in assets.media_tokens
            if needs_transcript and not self._worker_registry.pools("transcribe"):
                message = "Sound reaches this model as a transcript, and this cluster has no transcribe worker."
                raise ApiError(400, message, param=param, code="invalid_media")

    async def _transcribe(self, task: Transcribe, param: str) -> str:
        pool = self._worker_registry.pools("transcribe")[0]
        result = await self._dispatcher.run_task(pool.queue, pool.members, task, param)
        assert result.transcript
        return result.transcript.text


def _has_video_format(context: ModelContext) -> bool:
    """A fine-tune's template may lack a place for videos, and a marker that is no token could be forged by a client."""
    text = context.text
    marker = text.assets.media_tokens["image"].video_marker
    are_tokens = all(text.token_id(each) is not None for each in re.findall("<[^>]*>", marker))
    return bool(marker) and are_tokens and marker in text.template.source


def _with_data(item: PreprocessedItem, file: bytes) -> PreprocessedItem:
    return structs.replace(item, mm_item=structs.replace(item.mm_item, data=item.mm_item.data or file))


def _check_limits(items: list[PreprocessedItem], param: str) -> None:
    check_total(sum(len(item.mm_item.data) for item in items), param)
    if len(items) > MAX_MM_ITEMS:
        message = f"A request may have {MAX_MM_ITEMS} images and frames (for Qwen, pairs of them), or pieces of audio."
        raise ApiError(400, message, param=param)


def _encoding_workers(model: ServedModel) -> list[WorkerHandle]:
    """Returns the workers that would encode an item, since those also preprocess it."""
    available = [worker for worker in (*model.encoders, *model.workers) if worker.takes_jobs]
    for role in ("encode", "prefill", "decode"):
        if workers := [worker for worker in available if worker.info.role == role]:
            return workers
    return []
