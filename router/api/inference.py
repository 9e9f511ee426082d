"""Serves one generation request, from its body to its last byte."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar

import msgspec
from msgspec import structs
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from router.answer import Answer, Plan
from router.api.bodies import INLINE_BYTES, Json, RequestBody, off_loop_if, parse, read_bytes
from router.api.planning import Context
from router.api.rendering import Rendering
from router.api.sampling import GenerationRequest
from router.errors import ApiError
from router.state import Router
from router.text.pipeline import Delta

R = TypeVar("R", bound=GenerationRequest)

CLIENT_LEFT = 499
INLINE_TOKENS = 512
"""A reply with the logprobs of more tokens is rendered on a thread."""
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_TENANT_HEADERS = ("x-apc-tenant", "x-tenant-id")
_encode = msgspec.json.Encoder().encode


def context_for(router: Router, request: RequestBody) -> Context:
    router.unknown_fields.note(request.model_extra or {})
    model = router.fleet.find(request.model)
    assert model.text
    return Context(model, model.text, router.settings.trust_request_chat_template)


class Inference(Response, Generic[R]):
    def __init__(self, router: Router, kind: type[R], prepare: Callable[[R, Context], Rendering]) -> None:
        super().__init__()
        self._router = router
        self._kind = kind
        self._prepare = prepare
        self._arrival = time.monotonic()
        self._model_name = ""
        self._status = 500

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            request, access = Request(scope, receive), self._router.access
            with access.counted(access.caller(request.headers)):
                await self._serve_while_wanted(await read_bytes(request), scope, receive, send)
        except ClientDisconnect:
            self._status = CLIENT_LEFT
        except ApiError as error:
            self._status = error.status
            raise
        finally:
            metrics = self._router.metrics
            metrics.requests.labels(self._model_name, self._status).inc()
            if self._status == 200:
                metrics.duration.labels(self._model_name).observe(time.monotonic() - self._arrival)

    async def _serve_while_wanted(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """The one place where a client's leaving cancels its work: queued or running, streamed or not."""
        serving = asyncio.ensure_future(self._serve(data, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([serving, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not serving.done():
                raise ClientDisconnect
            serving.result()
        finally:
            serving.cancel()
            leaving.cancel()

    async def _serve(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        router = self._router
        large = len(data) > INLINE_BYTES
        request = await off_loop_if(large or b"stop_regex" in data, parse, data, self._kind)
        context = context_for(router, request)
        self._model_name = context.model.name
        rendering = await off_loop_if(large or request.needs_compiling, self._prepare, request, context)
        answer = Answer(
            self._placed(rendering.plan, Headers(scope=scope)), router.dispatcher, router.metrics, self._arrival
        )
        router.answers.add(answer)
        try:
            await answer.wait_for_admission()
            if request.stream:
                await self._stream(answer, rendering, send)
            else:
                choices = await answer.collect()
                body = await off_loop_if(_is_heavy(choices), lambda: _encode(rendering.whole(choices, answer)))
                self._status = 200
                await Response(body, 200, answer.headers, "application/json")(scope, receive, send)
        finally:
            router.answers.remove(answer)
            answer.close()

    def _placed(self, plan: Plan, headers: Headers) -> Plan:
        """With what the headers and the router's settings add."""
        if any(tenants := [headers.get(name, "") for name in _TENANT_HEADERS]):
            salt = _encode([plan.jobs[0].cache_salt, *tenants]).decode()
            plan = replace(plan, jobs=[structs.replace(job, cache_salt=salt) for job in plan.jobs])
        if routing_key := headers.get("x-routing-key") or headers.get("x-smg-routing-key"):
            plan = replace(plan, affinity=routing_key)
        return replace(plan, priority=-plan.priority) if self._router.settings.higher_priority_first else plan

    async def _stream(self, answer: Answer, rendering: Rendering, send: Send) -> None:
        def render(deltas: list[Delta]) -> bytes:
            return _events([chunk for delta in deltas for chunk in rendering.chunks(delta, answer)])

        headers = [(name.encode(), value.encode()) for name, value in (_STREAM_HEADERS | answer.headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for deltas in answer.deltas(self._router.settings.stream_keep_alive):
                body = await off_loop_if(_is_heavy(deltas), render, deltas) if deltas else b": keep-alive\n\n"
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            self._status, last = 200, rendering.last_chunks(answer)
        except ApiError as error:
            self._status, last = error.status, [error.body()]
        await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})


def _is_heavy(deltas: list[Delta]) -> bool:
    scored = (len(delta.samples) for delta in deltas if delta.samples and delta.samples[0].logprob is not None)
    return sum(scored) + sum(len(delta.prompt_scores or ()) for delta in deltas) > INLINE_TOKENS


def _events(chunks: list[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % _encode(chunk) for chunk in chunks)
