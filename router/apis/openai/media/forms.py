"""Reads a multipart form into the fields that the same request would have as JSON."""

import re
from collections.abc import AsyncGenerator
from importlib.util import find_spec
from typing import Any

from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from baton.router.errors import ApiError
from baton.router.http.bodies import MAX_BODY_BYTES
from baton.router.validation import Json

_PIECE_BYTES = 1 << 18


async def read_form(body: bytes, headers: Headers) -> Json:
    """A file is bytes. `name[]` and a repeated name make a list, and `name[key]` an object."""
    if not find_spec("python_multipart"):
        raise ApiError(501, "This router cannot read forms; install Baton with its `media` extra.")

    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(body), _PIECE_BYTES):
            yield body[start : start + _PIECE_BYTES]

    try:
        form = await MultiPartParser(
            headers, pieces(), max_files=64, max_fields=200, max_part_size=MAX_BODY_BYTES
        ).parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise ApiError(400, f"The form cannot be read ({str(error)[:200]}).", code="invalid_form") from None
    values: dict[str, list[Any]] = {}
    try:
        for name, value in form.multi_items():
            if value != "":
                values.setdefault(name, []).append(value if isinstance(value, str) else await value.read())
    finally:
        await form.close()
    fields: Json = {}
    for name, given in values.items():
        if (inner := re.fullmatch(r"(\w+)\[([a-z_]+)]", name)) and isinstance(fields.setdefault(inner[1], {}), dict):
            fields[inner[1]][inner[2]] = given[-1]
        else:
            fields[name.removesuffix("[]")] = given if len(given) > 1 or name.endswith("[]") else given[0]
    return fields
