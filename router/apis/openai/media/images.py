"""POST /v1/images/generations and /v1/images/edits, and images through chat."""

import base64
import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from baton.protocol.media import GenerateImage, ImageFormat, MediaFile
from baton.router.apis.openai.chat import ChatRequest
from baton.router.apis.openai.media.diffusion_request import DiffusionRequest, Upload
from baton.router.apis.openai.media.handler import MediaHandler, pool_for, run_task, send_file, send_json
from baton.router.apis.openai.renderer import DONE, as_events
from baton.router.errors import ApiError
from baton.router.http.bodies import validate
from baton.router.http.dialects import Refusal
from baton.router.http.handler import RequestHandler
from baton.router.http.state import AppState
from baton.router.serving.attachments import Attachment, read_all
from baton.router.validation import Json


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class ImageRequest(DiffusionRequest):
    refused = {
        **DiffusionRequest.refused,
        "stream": Refusal("images come whole", (False, "false")),
        "partial_images": Refusal("images come whole", (0, "0")),
        "background": Refusal("these models make opaque images", ("auto", "opaque")),
        "quality": Refusal("use steps", ("auto", "standard")),
        **dict.fromkeys(["style", "input_fidelity"], Refusal("use the prompt, guidance and strength")),
        "num_frames": Refusal("use /v1/videos", (1, "1")),
    }
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Annotated[ImageFormat, BeforeValidator(lambda name: "jpeg" if name == "jpg" else name)] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    moderation: Literal["auto", "low"] = "auto"
    """It changes nothing. A pipeline's own safety checker always runs."""
    image: Annotated[list[Upload], BeforeValidator(_listed)] = Field(
        [], validation_alias=AliasChoices("image", "images")
    )
    """The images to edit."""
    mask: Upload | None = None


async def _generate(handler: RequestHandler, request: ImageRequest) -> list[tuple[MediaFile, int]]:
    """Returns each generated image with its seed."""
    pool = pool_for(handler, "image", request.model)
    if "images" in (request.model_extra or {}):
        raise ApiError(400, "Send image or images, not both.", param="images")
    if request.mask and not request.image:
        raise ApiError(400, "A mask needs an image; send one.", param="image")
    sent = [(each, "image") for each in request.image] + ([(request.mask, "mask")] if request.mask else [])
    files = await read_all(sent, handler.app_state.media)
    mask, params = files.pop() if request.mask else None, request.params(files)
    result = await run_task(
        handler, pool, GenerateImage(params, mask, request.output_format, request.output_compression)
    )
    return [(file, params.seed + number) for number, file in enumerate(result.files)]


class ImageHandler(MediaHandler):
    def __init__(self, app_state: AppState, edits: bool) -> None:
        super().__init__(app_state)
        self._edits = edits

    async def serve(self) -> None:
        request = await self.read(ImageRequest)
        if self._edits != bool(request.image):
            advice = "Send the image to edit." if self._edits else "Send an image to /v1/images/edits."
            raise ApiError(400, advice, param="image")
        if request.response_format == "url":
            await self.app_state.files.check()
        items = []
        for file, seed in await _generate(self, request):
            item: Json = {"width": file.width, "height": file.height, "seed": seed}
            if request.response_format == "url":
                name = await self.app_state.files.put(file.data, request.output_format)
                items.append(item | {"url": f"{self._origin}/v1/images/files/{name}"})
            else:
                items.append(item | {"b64_json": file.data})
        fields = {"output_format": request.output_format, "size": f"{items[0]['width']}x{items[0]['height']}"}
        await send_json(self, {"created": int(time.time()), "data": items, **fields}, is_large=True)

    @property
    def _origin(self) -> str:
        url = self.request.base_url
        is_secure = self.request.headers.get("x-forwarded-proto") == "https"
        return str(url.replace(scheme="https") if is_secure else url).rstrip("/")


async def generate_in_chat(handler: RequestHandler, chat: ChatRequest) -> None:
    """The last user message is the prompt, and its images make it an edit."""
    last_messages = [message for message in chat.messages if message.role == "user"][-1:]
    content = (last_messages[0].content if last_messages else None) or []
    parts = [content] if isinstance(content, str) else content
    attachments = [part for part in parts if isinstance(part, Attachment)]
    if any(each.kind != "image" for each in attachments) or "audio" in chat.modalities:
        raise ApiError(400, "An image model takes only text and images.", param="messages", code="invalid_media")
    for attachment, param in chat.attachments:
        if attachment not in attachments:
            message = "An image model is given only the last user message; put the image there."
            raise ApiError(400, message, param=param, code="invalid_media")
    if not (prompt := "\n".join(part for part in parts if isinstance(part, str))):
        raise ApiError(400, "The last user message must say what to draw.", param="messages")
    extra = dict(chat.model_extra or {})
    inner = extra.pop("extra_body", None)
    fields = chat.model_dump(include={"model", "n", "seed"}, exclude_unset=True) | extra
    fields |= (inner if isinstance(inner, dict) else {}) | {"prompt": prompt}
    if attachments:
        fields["image"] = [each.source for each in attachments] + _listed(fields.get("image") or [])
    request = validate(fields, ImageRequest)
    handler.app_state.unknown_fields.note(request.model_extra or {})
    images = []
    for file, seed in await _generate(handler, request):
        url = f"data:image/{request.output_format};base64,{base64.b64encode(file.data).decode()}"
        images.append(
            {"type": "image_url", "image_url": {"url": url}, "width": file.width, "height": file.height, "seed": seed}
        )
    answer = {"delta" if chat.stream else "message": {"role": "assistant", "content": images}}
    reply: Json = {
        "id": chat.request_id or f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion.chunk" if chat.stream else "chat.completion",
        "created": int(time.time()),
        "model": handler.trace.model,
        "choices": [{"index": 0, "logprobs": None, "finish_reason": "stop", **answer}],
    }
    if chat.stream:
        await send_file(handler, as_events([reply]) + DONE, "text/event-stream")
    else:
        await send_json(handler, reply, is_large=True)
