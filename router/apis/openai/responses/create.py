"""POST /v1/responses"""

import secrets
import time
from collections import Counter
from contextlib import ExitStack, suppress

from baton.router.apis.openai.chat import scorer
from baton.router.apis.openai.responses.background import LEASE_SECONDS, BackgroundResponses, Run
from baton.router.apis.openai.responses.builder import ResponseBuilder, item_id
from baton.router.apis.openai.responses.items import STORED_ITEMS, Item, Reference, attachments_of
from baton.router.apis.openai.responses.preparation import input_tokens, prepare_response, within_media_limits
from baton.router.apis.openai.responses.records import (
    BackgroundWork,
    LogEntry,
    StoredResponse,
    TenantResponses,
    decode,
    encode,
)
from baton.router.apis.openai.responses.request import ResponsesRequest
from baton.router.apis.openai.responses.stream import as_events, stream_from_store
from baton.router.errors import ApiError
from baton.router.http.bodies import Json, decode_json, off_loop_if
from baton.router.http.handler import RequestHandler
from baton.router.http.state import AppState
from baton.router.http.tenant_memory import COPIES_OF_A_BODY
from baton.router.serving.mm_preprocess import mm_preprocess
from baton.router.serving.request_state import PreparedRequest, RequestState
from baton.router.store.interface import FIRST_FENCE, Record, StoreDown
from baton.router.store.quota import StoreFull


async def own_items(request: ResponsesRequest, records: TenantResponses) -> list[Item]:
    """Its input, with the items that it refers to."""
    items = []
    for place, item in enumerate(request.input):
        is_reference = isinstance(item, Reference)
        items += STORED_ITEMS.validate_python(
            [await records.item(item.id or "", f"input[{place}].id") if is_reference else item]
        )
    return items


def earlier_items(history: list[Record]) -> list[Item]:
    items = []
    for record in history:
        stored = decode(record.data, StoredResponse)
        if stored.response["status"] in ("queued", "in_progress"):
            raise ApiError(400, f"{record.id} has not ended; wait for it, or cancel it.", param="previous_response_id")
        items += [*stored.input, *stored.response["output"]]
    return STORED_ITEMS.validate_python(items)


async def gather_items(
    handler: RequestHandler, request: ResponsesRequest, records: TenantResponses
) -> tuple[list[Item], list[Item]]:
    """The request's own input, and the whole conversation."""
    previous, items = request.previous_response_id, await own_items(request, records)
    history = [] if previous is None else await records.history(previous)
    await handler.memory.reserve(COPIES_OF_A_BODY * sum(len(record.data) for record in history))
    return items, within_media_limits(request, await off_loop_if(bool(history), earlier_items, history) + items)


def _settings_of(body: bytes) -> str:
    """The request without its input, which the job has, and without hosted tools' options, which can be secrets."""
    fields = decode_json(body.decode("utf-8-sig")) | {"input": None, "instructions": None}
    tools = fields.get("tools") or ()
    fields["tools"] = [tool if tool["type"] in ("function", "custom") else {"type": tool["type"]} for tool in tools]
    return encode(fields).decode()


class CreateResponseHandler(RequestHandler):
    def __init__(self, app_state: AppState, background: BackgroundResponses | None) -> None:
        super().__init__(app_state)
        self._background = background

    async def serve(self) -> None:
        request, app_state = await self.parse(ResponsesRequest), self.app_state
        context, records = self.context(request), TenantResponses(app_state.store, self.caller)
        if request.background and request.store is False:
            raise ApiError(400, "A background response must be stored; leave out store: false.", param="store")
        stores = request.background or (app_state.store is not None if request.store is None else request.store)
        if stores:
            await records.store("background" if request.background else "store").check(records.owner)
        items, whole = await gather_items(self, request, records)
        id_ = self.trace.response_id = f"resp_{secrets.token_hex(16)}"
        context = await mm_preprocess(app_state, context, attachments_of(whole))

        def prepare() -> tuple[PreparedRequest, list[Json]]:
            conversation, prompt = input_tokens(request, whole, context)
            uses = Counter(item.id for item in items)  # pages are found by id, so no two may share one
            ids = (item.id if item.id and uses[item.id] == 1 else item_id(id_, "in", n) for n, item in enumerate(items))
            listed = [item.listed() | {"id": own} for item, own in zip(items, ids, strict=True)]
            return prepare_response(request, conversation, prompt, context), listed

        plan, listed = await off_loop_if(self.is_large or request.needs_compiling, prepare)
        plan, sampling = self.placed(plan), plan.jobs[0].sampling
        head = {"id": id_, "object": "response", "created_at": int(time.time()), "model": plan.name}
        head |= dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]) | request.echoed()
        writer = ResponseBuilder(head | {"store": stores, "temperature": sampling.temperature, "top_p": sampling.top_p})
        record = Record(id_, records.owner, request.previous_response_id or "", b"")
        if request.background:
            await self._in_background(request, plan, writer, record, listed)
        else:
            await self._in_foreground(request, plan, writer, record if stores else None, listed)

    async def _in_foreground(
        self,
        request: ResponsesRequest,
        plan: PreparedRequest,
        writer: ResponseBuilder,
        record: Record | None,
        listed: list[Json],
    ) -> None:
        async def keep(response: Json) -> None:
            if record and self.app_state.store:
                await self.app_state.store.put(record._replace(data=encode(StoredResponse(response, listed))))

        score = scorer(plan.text, request.return_tokens_as_token_ids) if request.logprobs is not None else None
        async with self.answering(plan) as request_state:
            for kind in ("created", "in_progress"):
                writer.announce(kind, "in_progress")
            if request.stream:
                await self.start_stream(request_state.headers)
                await self.send_part(as_events(writer.take()))
            try:
                async for deltas in request_state.deltas(self.app_state.settings.stream_keep_alive):
                    for delta in deltas:
                        writer.write(delta, score)
                        finish = delta.finish_reason
                    events = writer.take()
                    if request.stream:
                        await self.send_part(as_events(events) if deltas else None)
                ending = writer.finish(finish, request_state.usage(), request_state.version_pin.version)
                await keep(writer.response | ending)  # before the client hears that it is complete
                writer.end(**ending)
                self.status = 200
            except ApiError as error:
                if not request.stream:
                    raise
                self.status = error.status
                writer.fail(error)
                with suppress(StoreDown, StoreFull):
                    await keep(writer.response)
            if request.stream:
                await self.end_stream(as_events(writer.take()))
            else:
                await self.send_whole(encode(writer.response), request_state.headers)

    async def _in_background(
        self,
        request: ResponsesRequest,
        plan: PreparedRequest,
        writer: ResponseBuilder,
        record: Record,
        listed: list[Json],
    ) -> None:
        app_state, syntax = self.app_state, plan.options.syntax
        assert app_state.store and self._background
        for kind in ("created", "queued"):
            writer.announce(kind, "queued")
        stored, first = StoredResponse(writer.response, listed), LogEntry(writer.take())
        body = await off_loop_if(self.is_large, _settings_of, self.body)
        calls = syntax.earlier_calls if syntax else 0
        work = BackgroundWork(
            body,
            plan.jobs[0],
            plan.text.vocabulary,
            calls,
            plan.priority,
            plan.affinity,
            key=self.caller.name,
            model=plan.model.name,
            tenant_priority=plan.tenant_priority,
        )
        with ExitStack() as held:
            request_state = RequestState(plan, app_state.dispatcher, app_state.metrics, self.trace)
            held.callback(request_state.close)
            request_state.promise()
            await app_state.store.put(record._replace(data=encode(stored)), encode(work), encode(first), LEASE_SECONDS)
            held.enter_context(self.held.pop_all())  # it counts against its key for as long as it runs here
            self._background.start(
                Run(app_state.store, record.id, FIRST_FENCE, stored, [first]), request, request_state, held.pop_all()
            )
        self.status = 200
        if request.stream:
            await stream_from_store(self, app_state.store, record.id, after=-1)
        else:
            await self.send_whole(encode(stored.response), {})
