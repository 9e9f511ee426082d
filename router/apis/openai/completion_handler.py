"""Serves one completion or chat request."""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec

from baton.router.apis.openai.generation_request import GenerationRequest
from baton.router.apis.openai.renderer import ChoicesRenderer, as_events
from baton.router.errors import ApiError
from baton.router.http.bodies import Json, off_loop_if
from baton.router.http.handler import RequestHandler
from baton.router.http.state import AppState
from baton.router.http.tenant_memory import SMALL_BYTES
from baton.router.serving.preparation import ModelContext
from baton.router.serving.request_state import RequestState
from baton.router.text.pipeline import Delta

R = TypeVar("R", bound=GenerationRequest)

INLINE_TOKENS = 512
"""A reply with the logprobs of more tokens is rendered on a thread."""


class CompletionHandler(RequestHandler, Generic[R]):
    def __init__(
        self, app_state: AppState, kind: type[R], prepare: Callable[[R, ModelContext], ChoicesRenderer]
    ) -> None:
        super().__init__(app_state)
        self._kind = kind
        self._prepare = prepare

    async def serve(self) -> None:
        await self.respond(await self.parse(self._kind))

    async def prepared_context(self, request: R) -> ModelContext:
        return self.context(request)

    async def respond(self, request: R) -> None:
        context = await self.prepared_context(request)
        renderer = await off_loop_if(self.is_large or request.needs_compiling, self._prepare, request, context)
        self.trace.response_id = renderer.id
        async with self.answering(self.placed(renderer.plan)) as request_state:
            if not request.stream:
                body = await self.whole(request_state, renderer)
                self.status = 200
                await self.send_whole(body, request_state.headers)
                return
            await self.start_stream(request_state.headers)
            try:
                self.status, last = (
                    200,
                    [*await self.stream(request_state, renderer), *renderer.last_chunks(request_state)],
                )
            except ApiError as error:
                self.status, last = error.status, [error.body()]
            await self.end_stream(as_events(last) + b"data: [DONE]\n\n")

    async def whole(self, request_state: RequestState, renderer: ChoicesRenderer) -> bytes:
        choices = await request_state.collect(self.memory.take)
        is_heavy = _is_heavy(choices) or request_state.plan.reply_bytes > SMALL_BYTES
        return await off_loop_if(is_heavy, lambda: msgspec.json.encode(renderer.whole(choices, request_state)))

    async def stream(self, request_state: RequestState, renderer: ChoicesRenderer) -> list[Json]:
        """Gives any chunks that it has kept back."""

        def render(deltas: list[Delta]) -> bytes:
            return b"".join([renderer.events(delta, request_state) for delta in deltas])

        def send_at_once(delta: Delta) -> bool:
            if delta.prompt_scores is None and self.connection.is_clear:
                with suppress(Exception):  # it is raised again in this request's own task, and harms no other there
                    self.connection.write_chunk(renderer.events(delta, request_state))
                    return True
            return False

        async for deltas in request_state.deltas(self.app_state.settings.stream_keep_alive, send_at_once):
            await self.send_part(await off_loop_if(_is_heavy(deltas), render, deltas) if deltas else None)
        return []


def _is_heavy(deltas: list[Delta]) -> bool:
    scored = (len(delta.samples) for delta in deltas if delta.samples and delta.samples[0].logprob is not None)
    return sum(scored) + sum(len(delta.prompt_scores or ()) for delta in deltas) > INLINE_TOKENS
