"""Multimodal preprocessing: images and video frames become placeholder tokens, and sound becomes a transcript.

The router decodes no media itself. It sends each file to a worker as a task.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from baton.protocol.jobs import MultiModalItem
from baton.protocol.media import Preprocess, PreprocessedItem, Transcribe
from baton.router.cluster.dispatcher import Dispatcher
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.cluster.worker_registry import ServedModel, WorkerRegistry
from baton.router.errors import ApiError
from baton.router.serving.attachments import Attachment, check_total, read_all
from baton.router.serving.preparation import ModelContext
from baton.router.settings import RouterMediaSettings
from baton.router.text.placeholders import Placeholder, mark

MAX_MM_ITEMS = 256


@dataclass(frozen=True)
class MultiModalInputs:
    attachments: list[tuple[Attachment, str]]
    """Each attachment, with the name of the field that it is in."""
    fit: tuple[int, int] | None = None
    """The height and width into which larger images are shrunk."""
    transcribes_videos: bool = False

    def needs_transcript(self, attachment: Attachment) -> bool:
        return attachment.kind == "audio" or (attachment.kind == "video" and self.transcribes_videos)


class MultiModalPreprocessor:
    def __init__(self, worker_registry: WorkerRegistry, dispatcher: Dispatcher, settings: RouterMediaSettings) -> None:
        self._worker_registry = worker_registry
        self._dispatcher = dispatcher
        self._settings = settings

    async def run(self, context: ModelContext, inputs: MultiModalInputs, cache_scope: str) -> ModelContext:
        """Sets each attachment's `shown` text, and returns the context with the placeholders that this refers to."""
        self._check_supported(context, inputs)
        files = await read_all(inputs.attachments, self._settings)
        placeholders: list[Placeholder] = []
        for (attachment, param), data in zip(inputs.attachments, files, strict=True):
            is_video, pieces = attachment.kind == "video", []
            if attachment.kind != "audio":
                is_low = attachment.detail == "low" or (is_video and attachment.detail != "high")
                task = Preprocess(data, is_video, is_low, inputs.fit, cache_scope)
                queue, workers = f"preprocess {context.model.name}", partial(_vision_workers, context.model)
                result = await self._dispatcher.run_task(queue, workers, task, param)
                for item in result.items:
                    pieces.append(mark(len(placeholders)))
                    placeholders.append(_placeholder(item, data, is_low, context.text.assets.image_token))
                check_total(sum(len(each.mm_item.data) for each in placeholders), param)
                if len(placeholders) > MAX_MM_ITEMS:
                    raise ApiError(400, f"A request may have {MAX_MM_ITEMS} images and frames.", param=param)
            if inputs.needs_transcript(attachment):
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
            if attachment.kind != "audio" and assets.image_token is None:
                why = assets.vision_refusal or "it takes only text"
                message = f"{context.model.name} cannot be sent an image or a video: {why}."
                raise ApiError(400, message, param=param, code="invalid_media")
            if inputs.needs_transcript(attachment) and not self._worker_registry.pools("transcribe"):
                message = "Sound reaches a model as a transcript, and this cluster has no transcribe worker."
                raise ApiError(400, message, param=param, code="invalid_media")

    async def _transcribe(self, task: Transcribe, param: str) -> str:
        pool = self._worker_registry.pools("transcribe")[0]
        result = await self._dispatcher.run_task(pool.queue, pool.members, task, param)
        assert result.transcript
        return result.transcript.text


def _vision_workers(model: ServedModel) -> list[WorkerHandle]:
    """Returns the workers that would run the vision encoder on an image, since those also preprocess it."""
    available = [worker for worker in (*model.encoders, *model.workers) if worker.takes_jobs]
    for role in ("encode", "prefill", "decode"):
        if workers := [worker for worker in available if worker.info.role == role]:
            return workers
    return []


def _placeholder(item: PreprocessedItem, sent: bytes, is_low: bool, image_token: int | None) -> Placeholder:
    rows = sum(token == image_token for token in item.tokens)
    return Placeholder(MultiModalItem(item.digest, item.data or sent, is_low, rows, 0, len(item.tokens)), item.tokens)
