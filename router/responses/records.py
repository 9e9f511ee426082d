"""What is stored of a response, and how it is found again.

A record holds only its own input and output, and names the one before it. So a chain takes room in
proportion to its length.
"""

import re
from typing import TypeVar

import msgspec

from protocol.jobs import Job, Sample
from router.api.bodies import Json
from router.errors import ApiError
from router.store.interface import Record, Store

FORMAT = 1
"""Of everything here. Add only optional fields; for any other change, raise it and migrate in `decode`."""
MAX_CHAIN = 10_000
_ID = re.compile(r"resp_[0-9a-f]{32}")


class Stored(msgspec.Struct):
    response: Json
    input: list[Json]
    format: int = FORMAT


class Work(msgspec.Struct):
    """All that another router needs to go on with a background response."""

    body: str
    job: Job
    vocabulary: str
    earlier_calls: int
    priority: int
    affinity: str | None
    format: int = FORMAT


class Entry(msgspec.Struct):
    """Of a background response's log: some tokens, and the events that came of them."""

    events: list[Json]
    samples: list[Sample] = []
    cached_tokens: int = 0
    format: int = FORMAT


class _AnyFormat(msgspec.Struct):
    format: int


S = TypeVar("S", Stored, Work, Entry)
encode = msgspec.json.Encoder().encode


def decode(data: bytes, kind: type[S]) -> S:
    if (found := msgspec.json.decode(data, type=_AnyFormat).format) != FORMAT:
        message = f"The response is stored in format {found}, and this router reads {FORMAT}; upgrade it."
        raise ApiError(503, message, code="store_unavailable")
    return msgspec.json.decode(data, type=kind)


def not_found(id_: str, param: str) -> ApiError:
    message = f"There is no response {id_[:100]!r}: it was never stored, was deleted, or has expired."
    return ApiError(404, message, param=param, code="response_not_found")


class Records:
    """One API key's view of the store."""

    def __init__(self, store: Store | None, owner: str) -> None:
        self._store = store
        self.owner = owner

    def store(self, param: str) -> Store:
        if self._store is None:
            raise ApiError(400, f"{param} needs a store, and this router has --store none.", param=param)
        return self._store

    async def _chain(self, id_: str, most: int, param: str) -> list[Record]:
        if not _ID.fullmatch(id_):
            raise ApiError(400, f"{id_[:100]!r} is not the id of a response.", param=param, code="invalid_response_id")
        records = await self.store(param).chain(id_, most)
        if not records or records[0].owner != self.owner:
            raise not_found(id_, param)
        return records

    async def find(self, id_: str, param: str = "response_id") -> Record:
        return (await self._chain(id_, 1, param))[0]

    async def history(self, id_: str) -> list[Record]:
        """The whole chain, oldest first."""
        param = "previous_response_id"
        records = await self._chain(id_, MAX_CHAIN, param)
        if missing := records[-1].previous:
            why = "was deleted or has expired" if len(records) < MAX_CHAIN else f"is over {MAX_CHAIN} responses back"
            message = f"{id_} continues {missing}, which {why}; send the conversation as input."
            raise ApiError(400, message, param=param, code="history_missing")
        return records[::-1]

    async def item(self, id_: str, param: str) -> Json:
        if named := re.fullmatch(r"[a-z]+_([0-9a-f]{32})_\d+", id_):
            stored = decode((await self.find(f"resp_{named[1]}", param)).data, Stored)
            if found := [item for item in (*stored.input, *stored.response["output"]) if item["id"] == id_]:
                return found[0]
        raise ApiError(404, f"There is no stored item {id_!r}; send the item itself.", param=param)
