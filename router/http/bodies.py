"""Reads a request's JSON body into a typed model, or says what is wrong with it."""

import asyncio
import codecs
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from baton.router.errors import ApiError
from baton.router.http.connection import too_slow
from baton.router.http.dialects import translate
from baton.router.http.tenant_memory import COPIES_OF_A_BODY, MemoryAccount, bytes_for_objects
from baton.runtime.isolation.threads import on_tenant_thread

MAX_BODY_BYTES = 32 << 20
MAX_JSON_PARTS = 500_000
"""Objects, arrays and keys. They are built while the GIL is held, so many more would stall every stream."""
MAX_JSON_ITEMS = 3_000_000
MAX_NESTING = 100
SLOWEST_BYTES_PER_SECOND = 16 << 10
INLINE_BYTES = 16 << 10
"""A larger body is parsed, templated and tokenised on a thread, so that it stalls no stream."""

Json = dict[str, Any]
T = TypeVar("T")


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        """Only the first error in a list is looked for: building one for each of a million items takes seconds."""
        pending: list[Any] = [schema := handler(source)]
        seen = set()
        for node in pending:
            if isinstance(node, dict | list | tuple) and id(node) not in seen:
                seen.add(id(node))
                if isinstance(node, dict) and node.get("type") in ("list", "dict"):
                    node["fail_fast"] = True
                pending += node.values() if isinstance(node, dict) else node
        return schema

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, fields: Any) -> Any:
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields


class RequestBody(Body):
    model: str | None = None
    """May be left out if only one is served."""
    _sources: dict[str, str] = {}
    _strings: frozenset[str] = frozenset()

    def sent_as(self, param: str) -> str:
        """The client's own name for a field."""
        return self._sources.get(param, param)

    def item_sent_as(self, param: str, index: int) -> str:
        """The same for an item of a list, which may have been sent as a lone string."""
        return self.sent_as(param) + ("" if param in self._strings else f"[{index}]")


B = TypeVar("B", bound=RequestBody)


def one_or_many(value: Any) -> Any:
    return (
        [item for item in ([value] if isinstance(value, str) else value) if item != ""]
        if isinstance(value, str | list)
        else value
    )


def decode_json(text: str | bytes) -> Any:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"not valid UTF-8 JSON ({error})") from None
    except RecursionError:
        raise ValueError(f"nested more than {MAX_NESTING} deep") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [each for each in level if type(each) in (dict, list)]):
            return value
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(f"nested more than {MAX_NESTING} deep")


def from_json_text(value: Any) -> Any:
    return decode_json(value) if isinstance(value, str) else value


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a whole number")
    return value


TokenId = Annotated[int, BeforeValidator(_not_a_switch)]


async def read_bytes(request: Request, patience: float | None = None, account: MemoryAccount | None = None) -> bytes:
    """The client may pause for `patience` seconds at a time, and must keep up a least rate overall."""
    pieces, size, loop, waited = list[bytes](), 0, asyncio.get_running_loop(), 0.0
    declared = int(request.headers.get("content-length", 0))
    if account and declared <= MAX_BODY_BYTES:  # at once, or half-read bodies would fill the room that any one needs
        await account.reserve(COPIES_OF_A_BODY * declared)
    while max(size, declared) <= MAX_BODY_BYTES:
        behind, began = max(0.0, waited - size / SLOWEST_BYTES_PER_SECOND), loop.time()
        try:
            async with asyncio.timeout(patience and patience - behind):
                message = await request.receive()
        except TimeoutError:
            raise too_slow("body") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        pieces.append(piece := message["body"])
        size, waited = size + len(piece), waited + loop.time() - began
        if account:
            await account.reserve(bytes_for_objects(piece) + (0 if declared else COPIES_OF_A_BODY * len(piece)))
        if not message["more_body"] and size <= MAX_BODY_BYTES:
            return b"".join(pieces)
    raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.", code="body_too_large")


async def off_loop_if(heavy: bool, work: Callable[..., T], *arguments: Any) -> T:
    return await on_tenant_thread(work, *arguments) if heavy else work(*arguments)


def parse(data: bytes, kind: type[B]) -> B:
    """The content type is not looked at, because `curl -d` sends the wrong one."""
    if data.count(b"{") + data.count(b"[") + data.count(b'":') > MAX_JSON_PARTS:
        raise ApiError(413, f"The body has over {MAX_JSON_PARTS} objects, arrays and keys.", code="body_too_large")
    if data.count(b",") > MAX_JSON_ITEMS:
        raise ApiError(413, f"The body has over {MAX_JSON_ITEMS} list items.", code="body_too_large")
    try:
        fields = decode_json(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ApiError(400, f"The body is {error}.", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return validate(fields, kind)


def validate(fields: Json, kind: type[B]) -> B:
    sources = translate(fields, kind.model_fields.keys())
    try:
        request = kind.model_validate(fields)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union's, the one that got furthest
        place = _place(fields, problem["loc"], problem["type"] == "missing")
        place = next((name + place[len(own) :] for own, name in sources.items() if place.startswith(own)), place)
        raise ApiError(400, f"{place}: {problem['msg'].removeprefix('Value error, ')}.", param=place) from None
    request._sources = sources
    request._strings = frozenset(name for name, value in fields.items() if isinstance(value, str))
    return request


def _place(value: Any, steps: tuple[int | str, ...], is_missing: bool) -> str:
    """A path in the body as it was sent. pydantic's own also has the names of a union's members in it."""
    place = ""
    for number, step in enumerate(steps, 1):
        if isinstance(step, int) and isinstance(value, list) and step < len(value):
            place, value = f"{place}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (is_missing and number == len(steps))):
            place, value = f"{place}.{str(step)[:100]}", value.get(step)
    return place[1:]
