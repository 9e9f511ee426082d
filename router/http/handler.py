"""The base of every route that may take long. It authenticates, reads the body, and cancels on a disconnect."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from baton.protocol.workers import ModelTask
from baton.router.errors import ApiError, router_failed
from baton.router.http.bodies import INLINE_BYTES, off_loop_if, parse, read_bytes
from baton.router.http.connection import SCOPE_KEY, HttpConnection
from baton.router.http.state import AppState
from baton.router.serving.preparation import ModelContext
from baton.router.serving.request import RoutingHints
from baton.router.telemetry import labels
from baton.router.telemetry.request_trace import RequestTrace
from baton.router.tenancy import Caller
from baton.router.validation import B, RequestBody
from baton.runtime.isolation.sandbox import Unavailable
from baton.runtime.logs import REQUEST_ID

CLIENT_LEFT = 499
"""The status in metrics and logs of a request whose client disconnected, as in nginx."""
MAX_PIECE_BYTES = 1 << 20
"""A large reply goes in pieces, so that one which is not read stays charged to its tenant."""
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_SALT_HEADERS = ("x-apc-tenant", "x-tenant-id")


class RequestHandler(Response, ABC):
    generates = True
    """Whether the request counts in the metrics, and has a timeline."""
    is_limited = True
    """Whether the request counts against its tenant's limit."""

    def __init__(self, app_state: AppState) -> None:
        super().__init__()
        self.app_state = app_state
        self.trace = app_state.recorder.begin(REQUEST_ID.get(), is_listed=self.generates)
        self.status = 500
        self._default_model: str | None = None
        self.held = ExitStack()
        """What the request holds of its tenant's limits. A durable job takes this over."""
        self._sending = asyncio.Lock()

    @abstractmethod
    async def serve(self) -> None: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self.connection: HttpConnection = scope["state"][SCOPE_KEY]
        with self._recording_outcome():
            headers, trace = self.request.headers, self.trace
            self.caller = self.app_state.access.caller(headers)
            trace.key = self.caller.name
            trace.labels = self.app_state.recorder.labels.values(headers.get(labels.HEADER))
            if "traceparent" in headers:
                trace.trace_headers = {name: headers.get(name, "") for name in ("traceparent", "tracestate")}
            with self.held:
                limit = self.app_state.access.limit_of(self.caller)
                if self.is_limited and (limit or self.caller.is_counted):
                    self.held.enter_context(await self.app_state.rate_limits.wait_for_turn(self.caller, limit))
                self.memory = self.held.enter_context(self.app_state.memory.account(self.caller.tenant))
                self.body = await self.read_body()
                await self._serve_until_disconnect(receive)

    async def read_body(self) -> bytes:
        return await read_bytes(self.request, self.app_state.settings.client_timeout, self.memory)

    async def answer(self, caller: Caller, body: bytes, default_model: str | None) -> bytes:
        """Serves a line of a batch, which comes over no connection, and returns the reply's body.

        It leaves no timeline, since a batch would push out all others.
        """
        pieces: list[bytes] = []

        async def keep(message: Message) -> None:
            pieces.append(message.get("body", b""))

        self.request, self._send = Request({"type": "http", "headers": []}), keep
        self.caller, self.body, self._default_model = caller, body, default_model
        self.trace = RequestTrace("", self.trace.labels, lambda _trace: None)
        self.trace.key = caller.name
        with self._recording_outcome(), self.app_state.memory.account(f"batches of {caller.tenant}") as self.memory:
            try:
                await self.serve()
            except asyncio.CancelledError:
                self.status = CLIENT_LEFT
                raise
        return b"".join(pieces)

    @contextmanager
    def _recording_outcome(self) -> Iterator[None]:
        try:
            yield
        except ClientDisconnect:
            self.record_failure(ApiError(CLIENT_LEFT, "The client disconnected before its reply was complete."))
        except Unavailable as error:
            refusal = ApiError(503, f"The router cannot prepare the request: {error}.", code="router_overloaded")
            self.record_failure(refusal)
            raise refusal from None
        except ApiError as error:
            self.record_failure(error)
            raise
        except Exception:
            self.record_failure(router_failed())
            raise
        finally:
            if self.generates:
                self._record_metrics()

    def record_failure(self, error: ApiError) -> None:
        self.status = error.status
        self.trace.failed(error)

    def _record_metrics(self) -> None:
        metrics, trace = self.app_state.metrics, self.trace
        trace.ended = time.monotonic()
        metrics.requests.labels(trace.model, *trace.labels, self.status).inc()
        if self.status >= 300:
            trace.status = self.status
        elif not self.caller.is_batch:
            metrics.duration.labels(trace.model, *trace.labels).observe(trace.ended - trace.arrival)
        trace.release()

    async def _serve_until_disconnect(self, receive: Receive) -> None:
        """This is the one place where a disconnect cancels a request's work: queued or running, streamed or not."""
        serving = asyncio.ensure_future(self.serve())
        disconnect = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([serving, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not serving.done():
                serving.cancel()
                await asyncio.gather(serving, return_exceptions=True)  # the tenant is charged until its work has ended
                raise ClientDisconnect
            serving.result()
        finally:
            serving.cancel()
            disconnect.cancel()

    @property
    def is_large(self) -> bool:
        return len(self.body) > INLINE_BYTES

    async def parse(self, kind: type[B]) -> B:
        return await off_loop_if(self.is_large, parse, self.body, kind)

    def resolve(self, request: RequestBody, tasks: tuple[ModelTask, ...] = ("generate",)) -> ModelContext:
        """Finds the model that the request names."""
        self.app_state.unknown_fields.note(request.model_extra or {})
        context = self.app_state.core.resolve(request.model or self._default_model, self.caller, tasks)
        self.trace.model = context.model.name
        return context

    @property
    def routing_hints(self) -> RoutingHints:
        headers = self.request.headers
        affinity = headers.get("x-routing-key") or headers.get("x-smg-routing-key")
        return RoutingHints(affinity, tuple(headers.get(name, "") for name in _SALT_HEADERS))

    async def _start(self, headers: dict[str, str], status: int = 200) -> None:
        if (limit := self.app_state.access.limit_of(self.caller)) or self.caller.tokens_per_minute:
            headers = headers | self.app_state.rate_limits.headers(self.caller, limit)
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def send_whole(self, body: bytes, headers: dict[str, str], status: int = 200) -> None:
        await self._start({"content-type": "application/json", "content-length": str(len(body))} | headers, status)
        await self.end_stream(body)

    async def start_stream(self, headers: dict[str, str]) -> None:
        await self._start(_STREAM_HEADERS | headers)

    async def send_part(self, body: bytes | None) -> None:
        """Sends part of a stream. For None, it sends an SSE comment that keeps the connection alive."""
        body = b": keep-alive\n\n" if body is None else body
        async with self._sending:
            for start in range(0, len(body), MAX_PIECE_BYTES):
                piece = body[start : start + MAX_PIECE_BYTES]
                await self._send({"type": "http.response.body", "body": piece, "more_body": True})

    async def end_stream(self, body: bytes) -> None:
        if len(body) > MAX_PIECE_BYTES:
            await self.send_part(body)
            body = b""
        await self._send({"type": "http.response.body", "body": body})


class QueryHandler(RequestHandler):
    """A request that generates nothing, but whose JSON reply may take long to compute."""

    generates = False

    def __init__(self, app_state: AppState, compute: Callable[[RequestHandler], Awaitable[bytes]]) -> None:
        super().__init__(app_state)
        self._compute = compute

    async def serve(self) -> None:
        await self.send_whole(await self._compute(self), {})
