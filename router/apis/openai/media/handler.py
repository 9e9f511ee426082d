"""What the handlers of requests to media workers share."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from pydantic import model_validator

from baton.protocol.media import TaskInput, TaskResult
from baton.protocol.workers import MediaRole
from baton.router.cluster.worker_registry import MediaPool
from baton.router.http.bodies import off_loop_if, validate
from baton.router.http.dialects import Refusal
from baton.router.http.forms import read_form
from baton.router.http.handler import RequestHandler
from baton.router.tenancy import hidden_from
from baton.router.validation import B, Json, RequestBody


class MediaRequest(RequestBody):
    refused: ClassVar[Mapping[str, Refusal]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, fields: Any) -> Any:
        for name, refusal in cls.refused.items() if isinstance(fields, dict) else ():
            refusal.check(name, fields.get(name))
        return fields


class MediaHandler(RequestHandler):
    async def read(self, kind: type[B]) -> B:
        """Parses the body, which may be a multipart form or JSON."""
        headers = self.request.headers
        is_form = headers.get("content-type", "").lower().startswith("multipart/")
        request = validate(await read_form(bytes(self.body), headers), kind) if is_form else await self.parse(kind)
        self.app_state.unknown_fields.note(request.model_extra or {})
        return request


def pool_for(handler: RequestHandler, role: MediaRole, name: str | None) -> MediaPool:
    with hidden_from(handler.caller, name):
        pool = handler.app_state.worker_registry.pool(role, name)
    handler.caller.require_model(pool.name)
    handler.trace.model = pool.name
    return pool


async def run_task(handler: RequestHandler, pool: MediaPool, work: TaskInput, param: str | None = None) -> TaskResult:
    handler.trace.queued()
    result = await handler.app_state.dispatcher.run_task(pool.queue, pool.members, work, param, observer=handler.trace)
    handler.trace.generated()
    return result


async def send_json(handler: RequestHandler, content: Json, is_large: bool = False, status: int = 200) -> None:
    body = await off_loop_if(is_large, msgspec.json.encode, content)
    handler.status = status
    await handler.send_whole(body, {}, status)


async def send_file(handler: RequestHandler, data: bytes, kind: str) -> None:
    handler.status = 200
    await handler.send_whole(data, {"content-type": kind, "x-content-type-options": "nosniff"})
