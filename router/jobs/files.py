"""The input and output files of batches. A file is kept in the store in parts, so no router ever holds all of it.

A file's own record names its parts, and is written last. Parts that no file came to name simply expire.
"""

import codecs
import re
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from functools import partial

import msgspec

from baton.router.errors import ApiError
from baton.router.jobs.lease import until_stored
from baton.router.jobs.stored_format import FORMAT, decode, encode
from baton.router.store.interface import Record, Store
from baton.router.tenancy import Caller
from baton.router.validation import Json

PART_BYTES = 1 << 20
MAX_LINE_BYTES = 32 << 20
ANY_ROOM = 1e6
"""A `grace` for a record so small, and of so much worth, that it is stored however full the store is."""
_ID = re.compile(r"file-[0-9a-f]{32}")


class Parts(msgspec.Struct, frozen=True):
    """Some consecutive parts of a file, which one router has written. Their ids are the prefix and a number."""

    prefix: str
    count: int = 0
    num_bytes: int = 0

    @classmethod
    def new(cls) -> "Parts":
        return cls(f"part_{secrets.token_hex(16)}")

    @property
    def ids(self) -> list[str]:
        return [f"{self.prefix}_{number}" for number in range(self.count)]

    async def extended(self, store: Store, owner: str, data: bytes, lifetime: float, grace: float = 1) -> "Parts":
        """Stores more data, and returns the parts with it. Repeating this after a failure does no harm."""
        count = self.count
        for start in range(0, len(data), PART_BYTES):
            part = Record(f"{self.prefix}_{count}", owner, self.prefix, data[start : start + PART_BYTES])
            await store.put(part, lifetime=lifetime, grace=grace)
            count += 1
        return Parts(self.prefix, count, self.num_bytes + len(data))


class StoredFile(msgspec.Struct):
    file: Json
    parts: list[Parts]
    num_lines: int = 0
    """The number of lines of an input file that are not blank."""
    format: int = FORMAT

    @property
    def seconds_left(self) -> float:
        return float(max(0.001, self.file["expires_at"] + 1 - time.time()))


def _ids_of(all_parts: list[Parts]) -> list[str]:
    return [id_ for parts in all_parts for id_ in parts.ids]


def sortable_id(prefix: str) -> str:
    """The time comes first, so that ids sort by age."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def file_object(id_: str, filename: str, purpose: str, num_bytes: int, expires_at: float) -> Json:
    head = {"id": id_, "object": "file", "filename": filename, "purpose": purpose, "bytes": num_bytes}
    return head | {"created_at": int(time.time()), "expires_at": int(expires_at), "status": "processed"}


class Files:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def add(self, owner: str, stored: StoredFile) -> None:
        """Makes a file of parts that have been stored."""
        record = Record(stored.file["id"], owner, "", encode(stored))
        await self.store.put(record, lifetime=stored.seconds_left, grace=ANY_ROOM)

    async def expire_parts_with(self, stored: StoredFile) -> None:
        for id_ in _ids_of(stored.parts):
            await self.store.expire_within(id_, stored.seconds_left)

    async def upload(self, owner: str, name: str, pieces: AsyncIterable[bytes], num_lines: int, seconds: float) -> Json:
        parts, expires_at = Parts.new(), time.time() + seconds
        try:
            async for piece in pieces:
                parts = await parts.extended(self.store, owner, piece, seconds + 1)
            file = file_object(sortable_id("file-"), name, "batch", parts.num_bytes, expires_at)
            await self.add(owner, StoredFile(file, [parts], num_lines))
        except BaseException:
            with suppress(ApiError):
                await self._delete_parts([Parts(parts.prefix, parts.count + 1)])
            raise
        return file

    async def find(self, caller: Caller, id_: str, param: str = "file_id") -> StoredFile:
        records = await self.store.chain(id_, 1) if _ID.fullmatch(id_) else []
        if not records or records[0].owner != caller.tenant:
            raise _not_found(id_, param)
        return decode(records[0].data, StoredFile)

    async def page(self, caller: Caller, after: str | None, limit: int, newest_first: bool) -> list[Json]:
        records = await self.store.owned(caller.tenant, after, limit, newest_first, prefix="file-")
        return [decode(record.data, StoredFile).file for record in records]

    async def content(self, stored: StoredFile, outwaits_store: bool = False) -> AsyncIterator[bytes]:
        for id_ in _ids_of(stored.parts):
            read = partial(self.store.chain, id_, 1)
            if not (records := await (until_stored(read) if outwaits_store else read())):
                raise _not_found(stored.file["id"], "file_id")
            yield records[0].data

    async def delete(self, caller: Caller, id_: str) -> None:
        """The file's own record goes last, so that a deletion that fails halfway can be repeated."""
        await self._delete_parts((await self.find(caller, id_)).parts)
        await self.store.delete(id_)

    async def _delete_parts(self, all_parts: list[Parts]) -> None:
        for id_ in _ids_of(all_parts):
            await self.store.delete(id_)


async def numbered_lines(pieces: AsyncIterable[bytes]) -> AsyncIterator[tuple[int, bytes]]:
    """Yields the lines that are not blank, with their numbers. One over `MAX_LINE_BYTES` is cut a little after that."""
    number, begun, size, after_return = 1, list[bytes](), 0, False
    async for piece in pieces:
        for part in (piece.removeprefix(b"\n") if after_return else piece).splitlines(keepends=True):
            if size <= MAX_LINE_BYTES:
                begun.append(part)
                size += len(part)
            if part.endswith((b"\n", b"\r")):
                if line := _stripped(begun):
                    yield number, line
                number, begun, size = number + 1, [], 0
        after_return = piece.endswith(b"\r")
    if line := _stripped(begun):
        yield number, line


def _stripped(parts: list[bytes]) -> bytes:
    """Files that were joined have a byte-order mark in the middle too."""
    line = b"".join(parts).removeprefix(codecs.BOM_UTF8)
    return b"" if line.isspace() else line


def _not_found(id_: str, param: str) -> ApiError:
    message = f"There is no file {id_[:100]!r}: it was deleted, or has expired."
    return ApiError(404, message, param=param, code="file_not_found")
