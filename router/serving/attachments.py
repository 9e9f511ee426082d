"""The media that a request brings: uploaded, as data in the body, or at a URL that the operator allows."""

import asyncio
import base64
import binascii
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

from baton.router.errors import ApiError
from baton.router.settings import RouterMediaSettings
from baton.runtime.isolation.threads import on_tenant_thread

MAX_FILE_BYTES = 25 << 20
MAX_REQUEST_BYTES = 64 << 20
MAX_ATTACHMENTS = 32
MAX_REDIRECTS = 3
_KINDS: dict[str, Literal["image", "video", "audio"]] = {
    **dict.fromkeys(["image_url", "input_image"], "image"),
    **dict.fromkeys(["video_url", "input_video"], "video"),
    **dict.fromkeys(["audio_url", "input_audio"], "audio"),
}


@dataclass(eq=False)
class Attachment:
    kind: Literal["image", "video", "audio"]
    source: str | bytes
    """A URL at first, and the file's bytes once they have been read."""
    detail: str | None = None
    shown: str = ""
    """The text that stands for it in the conversation after preprocessing: placeholders, a transcript or both."""

    @classmethod
    def of_part(cls, part: Any) -> "Attachment | None":
        """Returns the attachment in a message's content part, or None if the part holds no media."""
        if not isinstance(part, dict) or (kind := _KINDS.get(str(part.get("type")))) is None:
            return None
        given, detail = part.get(f"{kind}_url") or part.get(part["type"]), part.get("detail")
        if isinstance(given, dict):
            data, detail = given.get("data"), given.get("detail") or detail
            is_bare = isinstance(data, str) and ":" not in data[:10]
            given = f"data:;base64,{data}" if is_bare else data or given.get("url")
        if not isinstance(given, str) or detail not in (None, "auto", "low", "high", "original"):
            raise ValueError(f"a part of type {part['type']} needs a URL or data, and no detail but auto, low or high")
        return cls(kind, given, detail)


def as_upload(value: Any) -> Attachment:
    """Returns the attachment for a file in a form, or for the URL that a JSON body has in its place."""
    if isinstance(value, dict):
        value = value.get("image_url") or value.get("url")
        value = value.get("url") if isinstance(value, dict) else value
    if not isinstance(value, str | bytes):
        raise ValueError("give a file, or a data URL")
    return Attachment("image", value)


async def read_all(attachments: list[tuple[Attachment, str]], settings: RouterMediaSettings) -> list[bytes]:
    """Reads the attachments' bytes. Each attachment comes with the name of its field, for error messages."""
    if len(attachments) > MAX_ATTACHMENTS:
        raise _refusal(
            f"A request may have {MAX_ATTACHMENTS} files, those of earlier turns included; send fewer.",
            attachments[-1][1],
        )
    files: list[bytes] = []
    for attachment, param in attachments:
        attachment.source = await _read(attachment.source, param, settings)
        files.append(attachment.source)
        check_total(sum(map(len, files)), param)
    return files


def check_total(size: int, param: str) -> None:
    if size > MAX_REQUEST_BYTES:
        raise _refusal(f"The request's media are over {MAX_REQUEST_BYTES >> 20} MiB in all; send less.", param)


async def _read(source: str | bytes, param: str, settings: RouterMediaSettings) -> bytes:
    if isinstance(source, bytes):
        data = source
    elif source[:5].lower() == "data:":
        data = await on_tenant_thread(_decode, source, param)
    elif source[:8].lower().startswith(("http://", "https://")):
        data = await _fetch(source, param, settings)
    else:
        raise _refusal("Send the file itself, a data URL or an http(s) URL. A request cannot name a path.", param)
    _check_size(len(data), param)
    return data


def _decode(url: str, param: str) -> bytes:
    head, _, content = url.partition(",")
    if not head.lower().endswith(";base64"):
        return unquote_to_bytes(content)
    try:
        digits = "".join(content.split()).rstrip("=")
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise _refusal("The data is not valid base64.", param) from None


async def _fetch(address: str, param: str, settings: RouterMediaSettings) -> bytes:
    import httpx  # a router that fetches nothing need not spend the memory

    try:
        url = httpx.URL(address)
        _check_allowed(url, param, settings)
        # No proxy is used, and nothing is decompressed, because that could exceed the size limit.
        options: dict[str, Any] = {"trust_env": False, "timeout": None, "headers": {"accept-encoding": "identity"}}
        client = await on_tenant_thread(httpx.AsyncClient, **options)
        async with asyncio.timeout(settings.media_fetch_timeout), client:
            for _ in range(1 + MAX_REDIRECTS):
                async with client.stream("GET", url) as reply:
                    if reply.next_request:
                        _check_allowed(url := reply.next_request.url, param, settings)
                        continue
                    if reply.status_code != 200:
                        raise _refusal(f"{url.host} answered with status {reply.status_code}; check the URL.", param)
                    data = bytearray()
                    async for piece in reply.aiter_raw():
                        data += piece
                        _check_size(len(data), param)
                    return bytes(data)
    except TimeoutError:
        raise _refusal(f"The URL took over {settings.media_fetch_timeout:g} s to fetch.", param) from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
        raise _refusal(f"The URL could not be fetched ({type(error).__name__}); check it.", param) from None
    raise _refusal(f"The URL redirects more than {MAX_REDIRECTS} times.", param)


def _check_allowed(url: Any, param: str, settings: RouterMediaSettings) -> None:
    host = f"[{url.host}]" if ":" in url.host else url.raw_host.decode()
    usual_port = {"http": 80, "https": 443}.get(url.scheme)
    names = [f"{host}:{url.port or usual_port}"]
    if url.port is None:
        names.append(host)
    for allowed in map(str.lower, settings.allowed_media_domains if usual_port else ()):
        if any(name == allowed or (allowed.startswith("*.") and name.endswith(allowed[1:])) for name in names):
            return
    raise _refusal(f"{names[-1][:100]} is not in --allowed-media-domains; send the file as a data URL.", param)


def _check_size(size: int, param: str) -> None:
    if size > MAX_FILE_BYTES:
        raise _refusal(f"A file is over the limit of {MAX_FILE_BYTES >> 20} MiB; send a smaller one.", param)


def _refusal(message: str, param: str) -> ApiError:
    return ApiError(400, message, param=param, code="invalid_media")
