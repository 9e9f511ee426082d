"""Turns a conversation's media into what a language model can be given: pictures' tokens, and transcripts."""

from dataclasses import replace

from baton.protocol.jobs import MultiModalItem
from baton.protocol.media import Preprocess, PreprocessedItem, Transcribe
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.errors import ApiError
from baton.router.http.state import AppState
from baton.router.serving.attachments import Attachment, check_total, read_all
from baton.router.serving.preparation import ModelContext
from baton.router.text.placeholders import Placeholder, mark

MAX_MM_ITEMS = 256


async def mm_preprocess(
    app_state: AppState,
    context: ModelContext,
    attachments: list[tuple[Attachment, str]],
    fit: tuple[int, int] | None = None,
    transcribes_videos: bool = False,
) -> ModelContext:
    """Says in each attachment what stands for it."""
    if not attachments:
        return context
    model, assets = context.model, context.text.assets
    for attachment, param in attachments:
        if attachment.kind != "audio" and assets.image_token is None:
            why = assets.vision_refusal or "it takes only text"
            raise ApiError(
                400, f"{model.name} cannot be sent an image or a video: {why}.", param=param, code="invalid_media"
            )
        if (
            attachment.kind == "audio" or (attachment.kind == "video" and transcribes_videos)
        ) and not app_state.worker_registry.pools("transcribe"):
            message = "Sound reaches a model as a transcript, and this cluster has no transcribe worker."
            raise ApiError(400, message, param=param, code="invalid_media")

    def lookers() -> list[WorkerHandle]:
        """Whoever would encode a picture also looks at it first."""
        able = [worker for worker in (*model.encoders, *model.workers) if worker.takes_jobs]
        best = next(
            (role for role in ("encode", "prefill") if any(worker.info.role == role for worker in able)), "decode"
        )
        return [worker for worker in able if worker.info.role == best]

    placeholders: list[Placeholder] = []
    for (attachment, param), data in zip(attachments, await read_all(attachments, app_state.media), strict=True):
        is_video, pieces = attachment.kind == "video", []
        if attachment.kind != "audio":
            is_low = attachment.detail == "low" or (is_video and attachment.detail != "high")
            outcome = await app_state.dispatcher.run_task(
                "", lookers, Preprocess(data, is_video, is_low, fit, app_state.cache_scope()), param
            )
            for seen in outcome.items:
                pieces.append(mark(len(placeholders)))
                placeholders.append(_sight(seen, data, is_low, assets.image_token))
            check_total(sum(len(sight.mm_item.data) for sight in placeholders), param)
            if len(placeholders) > MAX_MM_ITEMS:
                raise ApiError(400, f"A request may have {MAX_MM_ITEMS} images and frames.", param=param)
        if attachment.kind == "audio" or (is_video and transcribes_videos):
            pool = app_state.worker_registry.pools("transcribe")[0]
            outcome = await app_state.dispatcher.run_task(
                pool.queue, pool.members, Transcribe(data, may_be_silent=is_video), param
            )
            assert outcome.transcript
            pieces.append(outcome.transcript.text)
        attachment.shown = "".join(pieces)
    return replace(context, placeholders=tuple(placeholders))


def _sight(seen: PreprocessedItem, sent: bytes, is_low: bool, image_token: int | None) -> Placeholder:
    rows = sum(token == image_token for token in seen.tokens)
    return Placeholder(MultiModalItem(seen.digest, seen.data or sent, is_low, rows, 0, len(seen.tokens)), seen.tokens)
