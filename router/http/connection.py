"""One client's HTTP connection: the limits on what it may hold, and direct writes to its socket.

Tokens are written directly because waking a request's task, and passing a message through each ASGI layer, would cost
more than everything else that a router does for a token.
"""

import asyncio
from typing import Any

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from baton.router.errors import ApiError

SCOPE_KEY = "baton.connection"
MAX_HEAD_BYTES = 64 << 10


class HttpConnection(HttpToolsProtocol):
    def __init__(self, client_timeout: float, **uvicorn_options: Any) -> None:
        super().__init__(**uvicorn_options)
        self._client_timeout = client_timeout
        self._unparsed = 0
        """The bytes that the parser holds: those since the last piece of a body, or since the end of the headers."""
        self._refusal: ApiError | None = None
        """Why one of the parser's callbacks has raised. httptools reports that as its own error."""
        self._sending_timer: asyncio.TimerHandle | None = None
        self._reading_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_next_request()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._sending_timer, self._reading_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def _await_next_request(self) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        self._unset_keepalive_if_required()
        self._parse(data)
        if self._unparsed > MAX_HEAD_BYTES:
            self._refuse(_head_too_large())
        elif self._is_idle and not (self._sending_timer or self.timeout_keep_alive_task):
            self._sending_timer = self.loop.call_later(self._client_timeout, self._refuse, too_slow("request"))

    def _parse(self, data: bytes) -> None:
        """Declines any offer to upgrade, such as the one to HTTP/2 that Java's client makes with every request.

        httptools stops after the headers of such a request, and would lose its body. So a new parser is given the
        request again, without the offer.
        """
        pieces = [memoryview(data)]
        while pieces:
            try:
                self.parser.feed_data(piece := pieces.pop())
            except httptools.HttpParserError:
                self._refuse(self._refusal or ApiError(400, "The request is not valid HTTP/1.1."))
                return
            except httptools.HttpParserUpgrade as upgrade:
                pieces += [piece[upgrade.args[0] :], memoryview(self._head_without_upgrade())]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def _head_without_upgrade(self) -> bytes:
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = (name + b": " + value for name, value in self.headers if name != b"upgrade")
        return b"\r\n".join([first, *headers, b"", b""])

    @property
    def _is_idle(self) -> bool:
        """Whether no request is being served. What arrives then is headers, or the body of a refused request."""
        return self.cycle is None or self.cycle.response_complete

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"][SCOPE_KEY] = self

    def on_headers_complete(self) -> None:
        if self._unparsed > MAX_HEAD_BYTES:  # the start of the body may have come with it
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > MAX_HEAD_BYTES:
                self._refusal = _head_too_large()
        if self.parser.get_method() == b"CONNECT":
            self._refusal = ApiError(405, "This server is not a proxy.")
        if self._refusal:
            raise self._refusal
        if self.parser.should_upgrade():
            return
        self._made_progress()
        self._unset_keepalive_if_required()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._made_progress()
        if self._is_idle:
            self._await_next_request()
        super().on_message_complete()

    def _made_progress(self) -> None:
        self._unparsed = 0
        if self._sending_timer:
            self._sending_timer.cancel()
            self._sending_timer = None

    def _refuse(self, error: ApiError) -> None:
        is_answered = self.cycle is not None and self.cycle.response_started and self.cycle.more_body
        if not (self.transport.is_closing() or is_answered):
            body = msgspec.json.encode(error.body())
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[error.status] + head + body)
        self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading_timer = self.loop.call_later(self._client_timeout, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reading_timer:
            self._reading_timer.cancel()

    @property
    def is_clear(self) -> bool:
        """Whether a reply is being streamed, and its client keeps up."""
        return bool(self.cycle.chunked_encoding) and not self.flow.write_paused and not self.transport.is_closing()

    def write_chunk(self, body: bytes) -> None:
        if body:  # an empty one would end the reply
            self.transport.write(b"%x\r\n%b\r\n" % (len(body), body))


def too_slow(what: str) -> ApiError:
    return ApiError(408, f"The {what} came too slowly; send it again.", code="request_timeout")


def _head_too_large() -> ApiError:
    message = f"The URL and headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB."
    return ApiError(431, message, code="headers_too_large")
