"""The one driver that sends a generated reply, as server-sent events or whole, for every API.

An API only supplies a `Renderer`. Admission, keep-alives, back-pressure, the tenant's memory and errors in the middle
of a stream are dealt with here.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from baton.router.errors import ApiError
from baton.router.http.bodies import off_loop_if
from baton.router.http.handler import RequestHandler
from baton.router.serving.request import PreparedRequest
from baton.router.serving.request_state import RequestState, num_entries
from baton.router.text.pipeline import Delta

INLINE_TOKENS = 512
"""Deltas with the logprobs of more tokens than this are rendered on a thread, so that they stall no other stream."""
ENTRY_BYTES = 200
"""Roughly the memory that one token or one top logprob takes until its reply is sent."""

Send = Callable[[bytes], Awaitable[None]]


class Collector(ABC):
    """Writes a reply that is not streamed: `collect` is given each delta, and `whole` returns the body."""

    @abstractmethod
    def collect(self, delta: Delta) -> None: ...

    @abstractmethod
    async def whole(self, state: RequestState) -> bytes: ...

    def side_task(self, send: Send | None) -> Coroutine[Any, Any, None] | None:
        """Returns work that runs beside the generation, such as speech. In a stream, `send` sends its own events."""
        return None


class Renderer(Collector):
    """Writes one request's deltas in one API's shape, whole or as a stream.

    A stream is `first_events`, then `events` for each delta, and then `last_events` or `error_events`.
    """

    def first_events(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, delta: Delta, state: RequestState) -> bytes: ...

    @abstractmethod
    async def last_events(self, state: RequestState) -> bytes: ...

    @abstractmethod
    async def error_events(self, error: ApiError) -> bytes: ...


async def send_reply(handler: RequestHandler, request: PreparedRequest, renderer: Renderer, is_streamed: bool) -> None:
    """Runs the request and sends its reply. No status goes out before a worker has admitted the request."""
    await _serve(handler, request, partial(_send_stream if is_streamed else _send_whole, handler, renderer))


async def send_collected(handler: RequestHandler, request: PreparedRequest, collector: Collector) -> None:
    await _serve(handler, request, partial(_send_whole, handler, collector))


async def _serve(
    handler: RequestHandler, request: PreparedRequest, send: Callable[[RequestState], Awaitable[None]]
) -> None:
    await handler.memory.reserve(request.reply_bytes)
    async with handler.app_state.core.serve(request, handler.caller, handler.routing_hints, handler.trace) as state:
        await send(state)


async def _send_whole(handler: RequestHandler, renderer: Collector, state: RequestState) -> None:
    async def collect() -> None:
        async for deltas in state.deltas():
            for delta in deltas:
                renderer.collect(delta)
            handler.memory.take(ENTRY_BYTES * sum(map(num_entries, deltas)))

    await _run_both(collect(), renderer.side_task(None))
    body = await renderer.whole(state)
    handler.status = 200
    await handler.send_whole(body, _worker_headers(state))


async def _send_stream(handler: RequestHandler, renderer: Renderer, state: RequestState) -> None:
    connection = handler.connection
    state.is_blocked = lambda: connection.flow.write_paused

    def render(deltas: list[Delta]) -> bytes:
        return b"".join([renderer.events(delta, state) for delta in deltas])

    def write_to_socket(delta: Delta) -> bool:
        if delta.prompt_scores is None and connection.is_clear:
            # This runs in the task that reads a worker. An error is raised again in the request's own task.
            try:
                connection.write_chunk(renderer.events(delta, state))
            except Exception:
                return False
            return True
        return False

    async def send_deltas(is_only_writer: bool) -> None:
        keep_alive = handler.app_state.settings.stream_keep_alive
        async for deltas in state.deltas(keep_alive, write_to_socket if is_only_writer else None):
            await handler.send_part(await off_loop_if(is_heavy(deltas), render, deltas) if deltas else None)

    await handler.start_stream(_worker_headers(state))
    if first := renderer.first_events():
        await handler.send_part(first)
    try:
        side_task = renderer.side_task(handler.send_part)
        await _run_both(send_deltas(is_only_writer=side_task is None), side_task)
        handler.status, last = 200, await renderer.last_events(state)
    except ApiError as error:
        handler.record_failure(error)
        last = await renderer.error_events(error)
    await handler.end_stream(last)


async def _run_both(main: Coroutine[Any, Any, None], side: Coroutine[Any, Any, None] | None) -> None:
    """Waits for both to end. If one fails, the other is cancelled."""
    if side is None:
        return await main
    tasks = [asyncio.create_task(main), asyncio.create_task(side)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _worker_headers(state: RequestState) -> dict[str, str]:
    workers = {"x-baton-decode-worker": state.decode_worker, "x-baton-prefill-worker": state.prefill_worker}
    return {name: worker for name, worker in workers.items() if worker}


def is_heavy(deltas: list[Delta]) -> bool:
    """Whether the deltas have too many logprobs to be rendered on the event loop."""
    scored = (len(delta.samples) for delta in deltas if delta.samples and delta.samples[0].logprob is not None)
    return sum(scored) + sum(len(delta.prompt_scores or ()) for delta in deltas) > INLINE_TOKENS
