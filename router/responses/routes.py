"""The routes under /v1/responses."""

from typing import Annotated, Literal

import fastapi
from fastapi import APIRouter, Request
from fastapi.responses import Response

from protocol.isolation.threads import on_tenant_thread
from router.api import replies
from router.api.bodies import Json
from router.api.exchange import Exchange, Query, context_for
from router.api.openapi import Documentation
from router.errors import ApiError
from router.media.perceiving import perceive
from router.responses import background
from router.responses.creating import Creation, gather_items
from router.responses.following import Following
from router.responses.items import attachments_of
from router.responses.planning import input_tokens
from router.responses.records import Entry, Records, Stored, decode, encode
from router.responses.request import ResponsesRequest
from router.responses.writer import Writer
from router.state import Router


def _json(content: Json) -> Response:
    return Response(encode(content), media_type="application/json")


async def _count_input_tokens(exchange: Exchange) -> bytes:
    request, router = await exchange.parse(ResponsesRequest), exchange.router
    context = context_for(router, request)
    _, whole = await gather_items(exchange, request, Records(router.store, exchange.caller))
    context = await perceive(router, context, attachments_of(whole))
    _, prompt = await on_tenant_thread(input_tokens, request, whole, context, only_counts=True)
    return encode({"object": "response.input_tokens", "input_tokens": len(prompt)})


def add_routes(routes: APIRouter, router: Router, runner: background.Background | None, docs: Documentation) -> None:
    def records_of(request: Request) -> Records:
        return Records(router.store, router.access.caller(request.headers))

    @routes.post("/responses", **docs.of(replies.Response, ResponsesRequest, streams=True))
    async def create_response() -> Response:
        return Creation(router, runner)

    @routes.post("/responses/input_tokens", **docs.of(replies.InputTokens, ResponsesRequest))
    async def count_input_tokens() -> Response:
        return Query(router, _count_input_tokens)

    @routes.get("/responses/{response_id}", **docs.of(replies.Response, streams=True))
    async def get_response(
        request: Request, response_id: str, stream: bool = False, starting_after: int = -1
    ) -> Response:
        if stream:
            return Following(router, response_id, starting_after)
        return _json(await _current(records_of(request), response_id))

    @routes.delete("/responses/{response_id}", **docs.of(replies.Deleted))
    async def delete_response(request: Request, response_id: str) -> Response:
        records = records_of(request)
        await records.find(response_id)
        await records.store("response_id").delete(response_id)
        return _json({"id": response_id, "object": "response", "deleted": True})

    @routes.post("/responses/{response_id}/cancel", **docs.of(replies.Response))
    async def cancel_response(request: Request, response_id: str) -> Response:
        """One that has already ended is returned as it is."""
        records = records_of(request)
        if not decode((await records.find(response_id)).data, Stored).response["background"]:
            message = f"{response_id} was not made with background: true, so it cannot be cancelled."
            raise ApiError(400, message, param="response_id")
        await background.cancel(records.store("response_id"), response_id)
        return _json(await _current(records, response_id))

    @routes.get("/responses/{response_id}/input_items", **docs.of(replies.Items))
    async def list_input_items(
        request: Request,
        response_id: str,
        after: str | None = None,
        limit: Annotated[int, fastapi.Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        items = decode((await records_of(request).find(response_id)).data, Stored).input[:: 1 if order == "asc" else -1]
        places = {item["id"]: place for place, item in enumerate(items, 1)}
        if after is not None and after not in places:
            raise ApiError(400, f"{response_id} has no input item {after[:100]!r}.", param="after")
        rest = items[places.get(after, 0) :]
        return _json(replies.page_of(rest[:limit], has_more=len(rest) > limit))


async def _current(records: Records, id_: str) -> Json:
    """One that is still running is the sum of its log."""
    response = decode((await records.find(id_)).data, Stored).response
    if response["status"] != "queued" or not (written := await records.store("response_id").log(id_, 0)):
        return response
    events = (event for entry in written.entries for event in decode(entry, Entry).events)
    return await on_tenant_thread(lambda: Writer(response, events).response)
