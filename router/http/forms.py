"""Reads a multipart form into the fields that the same request would have as JSON."""

import re
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from baton.router.errors import ApiError
from baton.router.http.bodies import MAX_BODY_BYTES
from baton.router.validation import Json

_PIECE_BYTES = 1 << 18


async def parse_form(
    headers: Headers, pieces: AsyncGenerator[bytes, None], max_files: int, max_field_bytes: int
) -> FormData:
    """A large file goes to a temporary one, which the caller must close."""
    try:
        parser = MultiPartParser(headers, pieces, max_files=max_files, max_fields=200, max_part_size=max_field_bytes)
        return await parser.parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise ApiError(400, f"The form cannot be read ({str(error)[:200]}).", code="invalid_form") from None
    except OSError as error:
        message = f"The router cannot write the upload to its temporary folder ({error.strerror})."
        raise ApiError(507, message, code="store_full") from None


async def read_form(body: bytes, headers: Headers) -> Json:
    """Reads a form that is in memory. A file becomes bytes."""

    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(body), _PIECE_BYTES):
            yield body[start : start + _PIECE_BYTES]

    form = await parse_form(headers, pieces(), 64, MAX_BODY_BYTES)
    try:
        items = form.multi_items()
        return as_fields([(name, value if isinstance(value, str) else await value.read()) for name, value in items])
    finally:
        await form.close()


def as_fields(items: Iterable[tuple[str, Any]]) -> Json:
    """`name[]` and a repeated name make a list, and `name[key]` an object."""
    values: dict[str, list[Any]] = {}
    for name, value in items:
        if value != "":
            values.setdefault(name, []).append(value)
    fields: Json = {}
    for name, given in values.items():
        if (inner := re.fullmatch(r"(\w+)\[([a-z_]+)]", name)) and isinstance(fields.setdefault(inner[1], {}), dict):
            fields[inner[1]][inner[2]] = given[-1]
        else:
            fields[name.removesuffix("[]")] = given if len(given) > 1 or name.endswith("[]") else given[0]
    return fields
