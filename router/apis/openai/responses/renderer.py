"""Renders a response that its client waits for, and stores it at its end."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from baton.router.apis.openai.chat import logprob_renderer
from baton.router.apis.openai.responses.builder import OutputOptions, ResponseBuilder
from baton.router.apis.openai.responses.request import ResponsesRequest
from baton.router.errors import ApiError
from baton.router.http.sse import named_events
from baton.router.http.stream import Renderer
from baton.router.jobs.stored_format import encode
from baton.router.serving.request import PreparedRequest
from baton.router.serving.request_state import RequestState
from baton.router.store.interface import StoreDown
from baton.router.store.quota import StoreFull
from baton.router.text.pipeline import Delta
from baton.router.validation import Json


def output_options(request: ResponsesRequest, prepared: PreparedRequest) -> OutputOptions:
    render = None if request.logprobs is None else logprob_renderer(prepared.text, request.return_tokens_as_token_ids)
    return OutputOptions(render, prepared.options.syntax.tools if prepared.options.syntax else {})


class ResponseRenderer(Renderer):
    def __init__(
        self,
        request: ResponsesRequest,
        prepared: PreparedRequest,
        builder: ResponseBuilder,
        store: Callable[[Json], Awaitable[None]],
    ) -> None:
        self._builder = builder
        self._store = store
        self._options = output_options(request, prepared)
        self._finish_reason: str | None = None
        for kind in ("created", "in_progress"):
            builder.announce(kind, "in_progress")

    def _write(self, delta: Delta) -> list[Json]:
        self._builder.write(delta, self._options)
        self._finish_reason = delta.finish_reason
        return self._builder.take()

    async def _finish(self, state: RequestState) -> None:
        """The response is stored before its client hears that it is complete."""
        fields = self._builder.finish(self._finish_reason, state.usage(), state.version_pin.version)
        await self._store(self._builder.response | fields)
        self._builder.end(**fields)

    def first_events(self) -> bytes:
        return named_events(self._builder.take())

    def events(self, delta: Delta, state: RequestState) -> bytes:
        return named_events(self._write(delta))

    async def last_events(self, state: RequestState) -> bytes:
        await self._finish(state)
        return named_events(self._builder.take())

    async def error_events(self, error: ApiError) -> bytes:
        self._builder.fail(error)
        with suppress(StoreDown, StoreFull):
            await self._store(self._builder.response)
        return named_events(self._builder.take())

    def collect(self, delta: Delta) -> None:
        self._write(delta)

    async def whole(self, state: RequestState) -> bytes:
        await self._finish(state)
        return encode(self._builder.response)
