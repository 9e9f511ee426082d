"""Serves one generation request, from its body to its last byte."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from router.answer import Answer
from router.api.bodies import parse, read_bytes
from router.api.rendering import Json, Rendering
from router.api.sampling import GenerationRequest
from router.cluster.fleet import ServedModel
from router.errors import ApiError
from router.state import Router
from router.text.model_text import ModelText

R = TypeVar("R", bound=GenerationRequest)

INLINE_BYTES = 16 << 10
"""A larger body is templated and tokenised on a thread, so that it stalls no stream."""
CLIENT_LEFT = 499
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_encode = msgspec.json.Encoder().encode


class Inference(Response, Generic[R]):
    def __init__(
        self, router: Router, kind: type[R], prepare: Callable[[R, ServedModel, ModelText], Rendering]
    ) -> None:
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
        small = len(data) <= INLINE_BYTES
        request = parse(data, self._kind) if small else await asyncio.to_thread(parse, data, self._kind)
        router.extra_fields.check(request.model_extra or {})
        model = router.fleet.find(request.model)
        self._model_name = model.name
        assert model.text
        arguments = request, model, model.text
        rendering = self._prepare(*arguments) if small else await asyncio.to_thread(self._prepare, *arguments)
        plan, headers = rendering.plan, Headers(scope=scope)
        if routing_key := headers.get("x-routing-key") or headers.get("x-smg-routing-key"):
            plan = replace(plan, affinity=routing_key)
        answer = Answer(plan, router.dispatcher, router.metrics, self._arrival)
        router.answers.add(answer)
        try:
            await answer.wait_for_admission()
            if request.stream:
                await self._stream(answer, rendering, send)
            else:
                whole = rendering.whole(await answer.collect(), answer.usage())
                self._status = 200
                await Response(_encode(whole), 200, answer.headers, "application/json")(scope, receive, send)
        finally:
            router.answers.remove(answer)
            answer.close()

    async def _stream(self, answer: Answer, rendering: Rendering, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in (_STREAM_HEADERS | answer.headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for deltas in answer.deltas():
                if chunks := [chunk for delta in deltas for chunk in rendering.chunks(delta)]:
                    await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})
            self._status, last = 200, rendering.last_chunks(answer.usage())
        except ApiError as error:
            self._status, last = error.status, [error.body()]
        await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})


def _events(chunks: list[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % _encode(chunk) for chunk in chunks)
