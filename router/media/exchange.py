"""A request to a media pool."""

import time
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from pydantic import model_validator

from protocol.media import Outcome, Work
from protocol.workers import MediaRole
from router.api.bodies import B, Json, RequestBody, off_loop_if, validate
from router.api.dialects import Refusal
from router.api.exchange import Exchange
from router.cluster.fleet import MediaPool
from router.media.forms import read_form


class MediaRequest(RequestBody):
    refused: ClassVar[Mapping[str, Refusal]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, fields: Any) -> Any:
        for name, refusal in cls.refused.items() if isinstance(fields, dict) else ():
            refusal.check(name, fields.get(name))
        return fields


class MediaExchange(Exchange):
    async def read(self, kind: type[B]) -> B:
        """From a form, or from JSON."""
        headers = self.request.headers
        is_form = headers.get("content-type", "").lower().startswith("multipart/")
        request = validate(await read_form(bytes(self.body), headers), kind) if is_form else await self.parse(kind)
        self.router.unknown_fields.note(request.model_extra or {})
        return request


def pool_for(exchange: Exchange, role: MediaRole, name: str | None) -> MediaPool:
    pool = exchange.router.fleet.pool(role, name)
    exchange.trail.model = pool.name
    return pool


async def perform(exchange: Exchange, pool: MediaPool, work: Work, param: str | None = None) -> Outcome:
    exchange.trail.submitted = time.monotonic()
    return await exchange.router.errands.run(pool.queue, pool.workers, work, param, tried=exchange.trail.add_task)


async def send_json(exchange: Exchange, content: Json, is_large: bool = False, status: int = 200) -> None:
    body = await off_loop_if(is_large, msgspec.json.encode, content)
    exchange.status = status
    await exchange.send_whole(body, {}, status)


async def send_file(exchange: Exchange, data: bytes, kind: str) -> None:
    exchange.status = 200
    await exchange.send_whole(data, {"content-type": kind, "x-content-type-options": "nosniff"})
