"""How stored records are encoded. What one release has stored must open in every later one."""

from typing import TypeVar

import msgspec

from baton.router.errors import ApiError

FORMAT = 1
"""The version of every stored structure. Add only optional fields; for any other change, raise it and migrate here."""


class _AnyFormat(msgspec.Struct):
    format: int


S = TypeVar("S", bound=msgspec.Struct)
encode = msgspec.json.Encoder().encode


def decode(data: bytes, kind: type[S]) -> S:
    try:
        if (found := msgspec.json.decode(data, type=_AnyFormat).format) == FORMAT:
            return msgspec.json.decode(data, type=kind)
        message = f"The record is stored in format {found}, and this router reads {FORMAT}; upgrade it."
    except msgspec.DecodeError as error:
        message = f"A stored record is damaged ({error}); delete it."
    raise ApiError(503, message, code="store_unavailable")
