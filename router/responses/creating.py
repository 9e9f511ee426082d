"""POST /v1/responses"""

import secrets
import time
from collections import Counter
from contextlib import ExitStack, suppress

from router.answer import Answer, Plan
from router.api.bodies import Json, decode_json, off_loop_if
from router.api.chat import scorer
from router.api.exchange import Exchange
from router.api.memory import COPIES_OF_A_BODY
from router.errors import ApiError
from router.media.perceiving import perceive
from router.responses.background import LEASE_SECONDS, Background, Run
from router.responses.following import as_events, follow
from router.responses.items import STORED_ITEMS, Item, Reference, attachments_of
from router.responses.planning import input_tokens, plan_response, within_media_limits
from router.responses.records import Entry, Records, Stored, Work, decode, encode
from router.responses.request import ResponsesRequest
from router.responses.writer import Writer, item_id
from router.state import Router
from router.store.interface import FIRST_FENCE, Record, StoreDown
from router.store.quota import StoreFull


async def own_items(request: ResponsesRequest, records: Records) -> list[Item]:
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
        stored = decode(record.data, Stored)
        if stored.response["status"] in ("queued", "in_progress"):
            raise ApiError(400, f"{record.id} has not ended; wait for it, or cancel it.", param="previous_response_id")
        items += [*stored.input, *stored.response["output"]]
    return STORED_ITEMS.validate_python(items)


async def gather_items(
    exchange: Exchange, request: ResponsesRequest, records: Records
) -> tuple[list[Item], list[Item]]:
    """The request's own input, and the whole conversation."""
    previous, items = request.previous_response_id, await own_items(request, records)
    history = [] if previous is None else await records.history(previous)
    await exchange.memory.reserve(COPIES_OF_A_BODY * sum(len(record.data) for record in history))
    return items, within_media_limits(request, await off_loop_if(bool(history), earlier_items, history) + items)


def _settings_of(body: bytes) -> str:
    """The request without its input, which the job has, and without hosted tools' options, which can be secrets."""
    fields = decode_json(body.decode("utf-8-sig")) | {"input": None, "instructions": None}
    tools = fields.get("tools") or ()
    fields["tools"] = [tool if tool["type"] in ("function", "custom") else {"type": tool["type"]} for tool in tools]
    return encode(fields).decode()


class Creation(Exchange):
    def __init__(self, router: Router, background: Background | None) -> None:
        super().__init__(router)
        self._background = background

    async def serve(self) -> None:
        request, router = await self.parse(ResponsesRequest), self.router
        context, records = self.context(request), Records(router.store, self.caller)
        if request.background and request.store is False:
            raise ApiError(400, "A background response must be stored; leave out store: false.", param="store")
        stores = request.background or (router.store is not None if request.store is None else request.store)
        if stores:
            await records.store("background" if request.background else "store").check(records.owner)
        items, whole = await gather_items(self, request, records)
        id_ = self.trail.response_id = f"resp_{secrets.token_hex(16)}"
        context = await perceive(router, context, attachments_of(whole))

        def prepare() -> tuple[Plan, list[Json]]:
            conversation, prompt = input_tokens(request, whole, context)
            uses = Counter(item.id for item in items)  # pages are found by id, so no two may share one
            ids = (item.id if item.id and uses[item.id] == 1 else item_id(id_, "in", n) for n, item in enumerate(items))
            listed = [item.listed() | {"id": own} for item, own in zip(items, ids, strict=True)]
            return plan_response(request, conversation, prompt, context), listed

        plan, listed = await off_loop_if(self.is_large or request.needs_compiling, prepare)
        plan, sampling = self.placed(plan), plan.jobs[0].sampling
        head = {"id": id_, "object": "response", "created_at": int(time.time()), "model": plan.name}
        head |= dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]) | request.echoed()
        writer = Writer(head | {"store": stores, "temperature": sampling.temperature, "top_p": sampling.top_p})
        record = Record(id_, records.owner, request.previous_response_id or "", b"")
        if request.background:
            await self._in_background(request, plan, writer, record, listed)
        else:
            await self._in_foreground(request, plan, writer, record if stores else None, listed)

    async def _in_foreground(
        self, request: ResponsesRequest, plan: Plan, writer: Writer, record: Record | None, listed: list[Json]
    ) -> None:
        async def keep(response: Json) -> None:
            if record and self.router.store:
                await self.router.store.put(record._replace(data=encode(Stored(response, listed))))

        score = scorer(plan.text, request.return_tokens_as_token_ids) if request.logprobs is not None else None
        async with self.answering(plan) as answer:
            for kind in ("created", "in_progress"):
                writer.announce(kind, "in_progress")
            if request.stream:
                await self.start_stream(answer.headers)
                await self.send_part(as_events(writer.take()))
            try:
                async for deltas in answer.deltas(self.router.settings.stream_keep_alive):
                    for delta in deltas:
                        writer.write(delta, score)
                        finish = delta.finish_reason
                    events = writer.take()
                    if request.stream:
                        await self.send_part(as_events(events) if deltas else None)
                ending = writer.finish(finish, answer.usage(), answer.edition.version)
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
                await self.send_whole(encode(writer.response), answer.headers)

    async def _in_background(
        self, request: ResponsesRequest, plan: Plan, writer: Writer, record: Record, listed: list[Json]
    ) -> None:
        router, syntax = self.router, plan.options.syntax
        assert router.store and self._background
        for kind in ("created", "queued"):
            writer.announce(kind, "queued")
        stored, first = Stored(writer.response, listed), Entry(writer.take())
        body = await off_loop_if(self.is_large, _settings_of, self.body)
        calls = syntax.earlier_calls if syntax else 0
        work = Work(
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
            answer = Answer(plan, router.dispatcher, router.metrics, self.trail)
            held.callback(answer.close)
            answer.promise()
            await router.store.put(record._replace(data=encode(stored)), encode(work), encode(first), LEASE_SECONDS)
            held.enter_context(self.held.pop_all())  # it counts against its key for as long as it runs here
            self._background.start(
                Run(router.store, record.id, FIRST_FENCE, stored, [first]), request, answer, held.pop_all()
            )
        self.status = 200
        if request.stream:
            await follow(self, router.store, record.id, after=-1)
        else:
            await self.send_whole(encode(stored.response), {})
