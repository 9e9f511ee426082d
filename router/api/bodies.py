"""Reads a request's JSON body into a typed model, or says what is wrong with it."""

import codecs
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import Request

from router.errors import ApiError

MAX_BODY_BYTES = 32 << 20
MAX_JSON_PARTS = 500_000
"""Objects, arrays and keys. They are built while the GIL is held, so many more would stall every stream."""


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, fields: Any) -> Any:
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields


B = TypeVar("B", bound=Body)


async def read_bytes(request: Request) -> bytes:
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.", code="body_too_large")
    return bytes(data)


def parse(data: bytes, kind: type[B]) -> B:
    """The content type is not looked at, because `curl -d` sends the wrong one."""
    if data.count(b"{") + data.count(b"[") + data.count(b'":') > MAX_JSON_PARTS:
        raise ApiError(413, f"The body has over {MAX_JSON_PARTS} objects, arrays and keys.", code="body_too_large")
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid UTF-8 JSON: {error}.", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])[1:]
        message = problem["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{place}: {message}.", param=place) from None
