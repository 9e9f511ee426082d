"""POST /v1/files"""

from collections.abc import AsyncIterator
from typing import Literal

from pydantic import Field
from starlette.datastructures import FormData, UploadFile

from baton.router.errors import ApiError
from baton.router.http.bodies import body_pieces, validate
from baton.router.http.forms import as_fields, parse_form
from baton.router.http.handler import RequestHandler
from baton.router.http.state import AppState
from baton.router.jobs.files import PART_BYTES, Files, numbered_lines
from baton.router.jobs.stored_format import encode
from baton.router.validation import Body, RequestBody
from baton.runtime.files import refuse_nul_bytes

MAX_FILE_BYTES = 200 << 20
MAX_LINES = 50_000
_FORM_BYTES = 64 << 10


class ExpiresAfter(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1)
    """No file is kept for longer than --store-ttl."""


class UploadRequest(RequestBody):
    """A multipart form, with the JSON Lines file in `file`."""

    purpose: Literal["batch"]
    expires_after: ExpiresAfter | None = None


class UploadHandler(RequestHandler):
    """The form is spooled to a temporary file, so that a file which is refused leaves nothing in the store."""

    generates = False
    _form: FormData

    def __init__(self, app_state: AppState, files: Files) -> None:
        super().__init__(app_state)
        self._files = files

    async def read_body(self) -> bytes:
        headers, limit = self.request.headers, MAX_FILE_BYTES + _FORM_BYTES
        if not headers.get("content-type", "").lower().startswith("multipart/"):
            raise ApiError(400, "Send the file as a multipart form, with `file` and `purpose`.", code="invalid_form")
        if (declared := int(headers.get("content-length", limit))) <= limit:
            await self._files.store.check(self.caller.tenant)
            await self.memory.reserve(declared)  # This bounds a tenant's temporary files, which may be in memory.
        pieces = body_pieces(self.request, self.app_state.settings.client_timeout, limit)
        self._form = await parse_form(headers, pieces, max_files=1, max_field_bytes=1 << 10)
        for value in self._form.values():
            if isinstance(value, UploadFile):
                self.held.callback(value.file.close)
        return b""

    async def serve(self) -> None:
        file = self._form.get("file")
        if not isinstance(file, UploadFile):
            raise ApiError(400, "The form has no file in its field `file`.", param="file")
        request = validate(
            as_fields((name, each) for name, each in self._form.items() if each is not file), UploadRequest
        )
        if (file.size or 0) > MAX_FILE_BYTES:
            raise ApiError(413, f"The file is over the limit of {MAX_FILE_BYTES >> 20} MiB.", code="body_too_large")
        lifetime = self._files.store.lifetime
        seconds = min(lifetime, request.expires_after.seconds) if request.expires_after else lifetime
        name, num_lines = (file.filename or "upload.jsonl")[:255], await _count_lines(file)
        stored = await self._files.upload(self.caller.tenant, name, _pieces(file, PART_BYTES), num_lines, seconds)
        await self.send_whole(encode(stored), {})


async def _pieces(file: UploadFile, size: int) -> AsyncIterator[bytes]:
    await file.seek(0)
    while piece := await file.read(size):
        yield piece


async def _count_lines(file: UploadFile) -> int:
    """A bad line stops no other, so this refuses only a file in which no line could be good, or that has too many."""
    await file.seek(0)
    try:
        refuse_nul_bytes(await file.read(4))
    except UnicodeDecodeError as error:
        raise ApiError(400, f"The file {error.reason}; save it as JSON Lines in UTF-8.", param="file") from None
    count = 0
    async for _ in numbered_lines(_pieces(file, _FORM_BYTES)):
        if (count := count + 1) > MAX_LINES:
            raise ApiError(
                400, f"The file has over {MAX_LINES:,} lines; split it.", param="file", code="too_many_lines"
            )
    if not count:
        raise ApiError(400, "The file is empty; give it one request on each line.", param="file")
    return count
