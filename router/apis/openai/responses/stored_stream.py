"""Streams a background response's events from the store, on whichever router is asked."""

import asyncio
import time

from baton.router.apis.openai.responses.records import LogEntry, StoredResponse, TenantResponses, not_found
from baton.router.errors import ApiError
from baton.router.http.bodies import off_loop_if
from baton.router.http.handler import RequestHandler
from baton.router.http.sse import named_events
from baton.router.http.state import AppState
from baton.router.jobs.stored_format import decode
from baton.router.store.interface import Store, StoreDown
from baton.router.validation import Json

POLL_SECONDS = (0.02, 0.25)
"""While nothing comes, the wait between two reads grows from the first value to the second."""
STORE_TIMEOUT_SECONDS = 30.0
"""A stream ends with an error once the store has been down for this long."""
_INLINE_ENTRIES = 100


def _unseen(entries: list[bytes], after: int) -> list[Json]:
    return [event for entry in entries for event in decode(entry, LogEntry).events if event["sequence_number"] > after]


async def stream_from_store(handler: RequestHandler, store: Store, id_: str, after: int) -> None:
    await handler.start_stream({})
    read, wait = 0, POLL_SECONDS[0]
    heard_at = sent_at = time.monotonic()
    while True:
        try:
            if handler.app_state.is_draining:  # the response goes on elsewhere, but this connection cannot
                message = f"This router is shutting down; stream the response again with starting_after={after}."
                raise ApiError(503, message, code="shutting_down")
            if not (written := await store.log(id_, read)):
                raise not_found(id_, "response_id")
            events = await off_loop_if(len(written.entries) > _INLINE_ENTRIES, _unseen, written.entries, after)
            has_skipped = events[0]["sequence_number"] > after + 1 if events else not written.is_open
            if has_skipped and read:  # the store lost the end of the log, which was then written anew in other pieces
                read = 0
                continue
            if not written.is_open:
                await handler.end_stream(named_events(events))
                return
            read, heard_at = read + len(written.entries), time.monotonic()
        except ApiError as error:
            if not isinstance(error, StoreDown) or time.monotonic() - heard_at > STORE_TIMEOUT_SECONDS:
                # It is not one of the response's own events, so it takes no number that a resumed stream would skip.
                event = {"type": "error", "code": error.code, "message": error.message, "param": error.param}
                await handler.end_stream(named_events([event | {"sequence_number": after}]))
                return
            events = []
        if events or time.monotonic() - sent_at > handler.app_state.settings.stream_keep_alive:
            sent_at, after = time.monotonic(), events[-1]["sequence_number"] if events else after
            await handler.send_part(named_events(events) or None)
        wait = POLL_SECONDS[0] if events else min(2 * wait, POLL_SECONDS[1])
        await asyncio.sleep(wait)


class StreamResponseHandler(RequestHandler):
    """GET /v1/responses/{id}?stream=true"""

    generates = is_limited = False

    def __init__(self, app_state: AppState, id_: str, after: int) -> None:
        super().__init__(app_state)
        self._id, self._after = id_, after

    async def serve(self) -> None:
        records = TenantResponses(self.app_state.store, self.caller)
        if not decode((await records.find(self._id)).data, StoredResponse).response["background"]:
            raise ApiError(400, f"{self._id} was not made with background: true, so it has no stream.", param="stream")
        await stream_from_store(self, records.store("stream"), self._id, self._after)
