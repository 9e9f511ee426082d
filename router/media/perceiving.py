"""Turns a conversation's media into what a language model can be given: pictures' tokens, and transcripts."""

from dataclasses import replace

from protocol.jobs import Picture
from protocol.media import Describe, Seen, Transcribe
from router.api.planning import Context
from router.cluster.link import Link
from router.errors import ApiError
from router.media.attachments import Attachment, check_total, read_all
from router.state import Router
from router.text.pictures import Sight, mark

MAX_PICTURES = 256


async def perceive(
    router: Router,
    context: Context,
    attachments: list[tuple[Attachment, str]],
    fit: tuple[int, int] | None = None,
    hears_videos: bool = False,
) -> Context:
    """Says in each attachment what stands for it."""
    if not attachments:
        return context
    model, assets = context.model, context.text.assets
    for attachment, param in attachments:
        if attachment.kind != "audio" and assets.image_token is None:
            why = assets.blindness or "it takes only text"
            raise ApiError(
                400, f"{model.name} cannot be sent an image or a video: {why}.", param=param, code="invalid_media"
            )
        if (attachment.kind == "audio" or (attachment.kind == "video" and hears_videos)) and not router.fleet.pools(
            "transcribe"
        ):
            message = "Sound reaches a model as a transcript, and this cluster has no transcribe worker."
            raise ApiError(400, message, param=param, code="invalid_media")

    def lookers() -> list[Link]:
        """Whoever would encode a picture also looks at it first."""
        able = [link for link in (*model.encoders, *model.links) if link.takes_jobs]
        best = next((role for role in ("encode", "prefill") if any(link.info.role == role for link in able)), "decode")
        return [link for link in able if link.info.role == best]

    sights: list[Sight] = []
    for (attachment, param), data in zip(attachments, await read_all(attachments, router.media), strict=True):
        is_video, pieces = attachment.kind == "video", []
        if attachment.kind != "audio":
            is_low = attachment.detail == "low" or (is_video and attachment.detail != "high")
            outcome = await router.errands.run(
                "", lookers, Describe(data, is_video, is_low, fit, router.cache_scope()), param
            )
            for seen in outcome.seen:
                pieces.append(mark(len(sights)))
                sights.append(_sight(seen, data, is_low, assets.image_token))
            check_total(sum(len(sight.picture.data) for sight in sights), param)
            if len(sights) > MAX_PICTURES:
                raise ApiError(400, f"A request may have {MAX_PICTURES} images and frames.", param=param)
        if attachment.kind == "audio" or (is_video and hears_videos):
            pool = router.fleet.pools("transcribe")[0]
            outcome = await router.errands.run(
                pool.queue, pool.workers, Transcribe(data, may_be_silent=is_video), param
            )
            assert outcome.transcript
            pieces.append(outcome.transcript.text)
        attachment.shown = "".join(pieces)
    return replace(context, sights=tuple(sights))


def _sight(seen: Seen, sent: bytes, is_low: bool, image_token: int | None) -> Sight:
    rows = sum(token == image_token for token in seen.tokens)
    return Sight(Picture(seen.digest, seen.data or sent, is_low, rows, 0, len(seen.tokens)), seen.tokens)
