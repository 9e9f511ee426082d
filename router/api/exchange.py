"""A request that may last long: its key, its body, its reply, and its client's leaving."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace

import msgspec
from msgspec import structs
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from protocol.logs import REQUEST_ID
from router.answer import Answer, Plan
from router.api.bodies import INLINE_BYTES, B, RequestBody, off_loop_if, parse, read_bytes
from router.api.connection import SCOPE_KEY, HttpConnection
from router.api.planning import Context
from router.errors import ApiError
from router.state import Router
from router.telemetry import labels

CLIENT_LEFT = 499
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_TENANT_HEADERS = ("x-apc-tenant", "x-tenant-id")


def context_for(router: Router, request: RequestBody) -> Context:
    router.unknown_fields.note(request.model_extra or {})
    model, adapter = router.fleet.resolve(request.model)
    assert model.text
    return Context(model, model.text, router.settings.trust_request_chat_template, adapter)


class Exchange(Response, ABC):
    generates = True
    """If so, it counts against its key's limit and in the metrics."""

    def __init__(self, router: Router) -> None:
        super().__init__()
        self.router = router
        self.trail = router.recorder.begin(REQUEST_ID.get())
        self.status = 500
        self.held = ExitStack()

    @abstractmethod
    async def serve(self) -> None: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self.connection: HttpConnection = scope["state"][SCOPE_KEY]
        try:
            headers, trail = self.request.headers, self.trail
            self.caller = self.router.access.caller(headers)
            trail.key, trail.labels = self.caller.name, self.router.recorder.labels.values(headers.get(labels.HEADER))
            if "traceparent" in headers:
                trail.trace_headers = {name: headers.get(name, "") for name in ("traceparent", "tracestate")}
            with self.held:
                if self.generates:
                    self.held.enter_context(self.router.access.counted(self.caller))
                self.body = await read_bytes(self.request)
                await self._serve_while_wanted(receive)
        except ClientDisconnect:
            self.status = CLIENT_LEFT
        except ApiError as error:
            self.status = error.status
            raise
        finally:
            if self.generates:
                self._count()

    def _count(self) -> None:
        metrics, trail = self.router.metrics, self.trail
        trail.ended = time.monotonic()
        metrics.requests.labels(trail.model, *trail.labels, self.status).inc()
        if self.status < 300:
            metrics.duration.labels(trail.model, *trail.labels).observe(trail.ended - trail.arrival)
        else:
            trail.status = self.status
        trail.release()

    async def _serve_while_wanted(self, receive: Receive) -> None:
        """The one place where a client's leaving cancels its work: queued or running, streamed or not."""
        serving = asyncio.ensure_future(self.serve())
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([serving, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not serving.done():
                raise ClientDisconnect
            serving.result()
        finally:
            serving.cancel()
            leaving.cancel()

    @property
    def is_large(self) -> bool:
        return len(self.body) > INLINE_BYTES

    async def parse(self, kind: type[B]) -> B:
        return await off_loop_if(self.is_large or b"stop_regex" in self.body, parse, self.body, kind)

    def context(self, request: RequestBody) -> Context:
        context = context_for(self.router, request)
        self.trail.model = context.model.name
        return context

    def placed(self, plan: Plan) -> Plan:
        """With what the headers and the router's settings add."""
        headers = self.request.headers
        if any(tenants := [headers.get(name, "") for name in _TENANT_HEADERS]):
            salt = msgspec.json.encode([plan.jobs[0].cache_salt, *tenants]).decode()
            plan = replace(plan, jobs=[structs.replace(job, cache_salt=salt) for job in plan.jobs])
        if routing_key := headers.get("x-routing-key") or headers.get("x-smg-routing-key"):
            plan = replace(plan, affinity=routing_key)
        return replace(plan, priority=-plan.priority) if self.router.settings.higher_priority_first else plan

    @asynccontextmanager
    async def answering(self, plan: Plan) -> AsyncIterator[Answer]:
        """Entered once a worker has admitted the request."""
        router = self.router
        answer = Answer(plan, router.dispatcher, router.metrics, self.trail)
        router.answers.add(answer)
        try:
            await answer.wait_for_admission()
            yield answer
        finally:
            router.answers.remove(answer)
            answer.close()

    async def _start(self, headers: dict[str, str], status: int = 200) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def send_whole(self, body: bytes, headers: dict[str, str], status: int = 200) -> None:
        await self._start({"content-type": "application/json", "content-length": str(len(body))} | headers, status)
        await self.end_stream(body)

    async def start_stream(self, headers: dict[str, str]) -> None:
        await self._start(_STREAM_HEADERS | headers)

    async def send_part(self, body: bytes | None) -> None:
        """With None, a comment that keeps the connection alive."""
        if body != b"":
            await self._send({"type": "http.response.body", "body": body or b": keep-alive\n\n", "more_body": True})

    async def end_stream(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body})
