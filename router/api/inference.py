"""Serves one completion or chat request."""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec

from router.answer import Answer
from router.api.bodies import Json, off_loop_if
from router.api.exchange import Exchange
from router.api.memory import SMALL_BYTES
from router.api.planning import Context
from router.api.rendering import Rendering, as_events
from router.api.sampling import GenerationRequest
from router.errors import ApiError
from router.state import Router
from router.text.pipeline import Delta

R = TypeVar("R", bound=GenerationRequest)

INLINE_TOKENS = 512
"""A reply with the logprobs of more tokens is rendered on a thread."""


class Inference(Exchange, Generic[R]):
    def __init__(self, router: Router, kind: type[R], prepare: Callable[[R, Context], Rendering]) -> None:
        super().__init__(router)
        self._kind = kind
        self._prepare = prepare

    async def serve(self) -> None:
        await self.respond(await self.parse(self._kind))

    async def prepared_context(self, request: R) -> Context:
        return self.context(request)

    async def respond(self, request: R) -> None:
        context = await self.prepared_context(request)
        rendering = await off_loop_if(self.is_large or request.needs_compiling, self._prepare, request, context)
        self.trail.response_id = rendering.id
        async with self.answering(self.placed(rendering.plan)) as answer:
            if not request.stream:
                body = await self.whole(answer, rendering)
                self.status = 200
                await self.send_whole(body, answer.headers)
                return
            await self.start_stream(answer.headers)
            try:
                self.status, last = 200, [*await self.stream(answer, rendering), *rendering.last_chunks(answer)]
            except ApiError as error:
                self.status, last = error.status, [error.body()]
            await self.end_stream(as_events(last) + b"data: [DONE]\n\n")

    async def whole(self, answer: Answer, rendering: Rendering) -> bytes:
        choices = await answer.collect(self.memory.take)
        is_heavy = _is_heavy(choices) or answer.plan.reply_bytes > SMALL_BYTES
        return await off_loop_if(is_heavy, lambda: msgspec.json.encode(rendering.whole(choices, answer)))

    async def stream(self, answer: Answer, rendering: Rendering) -> list[Json]:
        """Gives any chunks that it has kept back."""

        def render(deltas: list[Delta]) -> bytes:
            return b"".join([rendering.events(delta, answer) for delta in deltas])

        def send_at_once(delta: Delta) -> bool:
            if delta.prompt_scores is None and self.connection.is_clear:
                with suppress(Exception):  # it is raised again in this request's own task, and harms no other there
                    self.connection.write_chunk(rendering.events(delta, answer))
                    return True
            return False

        async for deltas in answer.deltas(self.router.settings.stream_keep_alive, send_at_once):
            await self.send_part(await off_loop_if(_is_heavy(deltas), render, deltas) if deltas else None)
        return []


def _is_heavy(deltas: list[Delta]) -> bool:
    scored = (len(delta.samples) for delta in deltas if delta.samples and delta.samples[0].logprob is not None)
    return sum(scored) + sum(len(delta.prompt_scores or ()) for delta in deltas) > INLINE_TOKENS
