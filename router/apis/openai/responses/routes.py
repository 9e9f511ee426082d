"""The routes under /v1/responses."""

from typing import Annotated, Literal

import fastapi
from fastapi import APIRouter, Request
from fastapi.responses import Response

from baton.router.apis import replies
from baton.router.apis.openai.responses import background
from baton.router.apis.openai.responses.builder import ResponseBuilder
from baton.router.apis.openai.responses.create import CreateResponseHandler, gather_items
from baton.router.apis.openai.responses.items import attachments_of
from baton.router.apis.openai.responses.preparation import input_tokens
from baton.router.apis.openai.responses.records import LogEntry, StoredResponse, TenantResponses
from baton.router.apis.openai.responses.request import ResponsesRequest
from baton.router.apis.openai.responses.stored_stream import StreamResponseHandler
from baton.router.apis.openapi import OpenApiDocs
from baton.router.errors import ApiError
from baton.router.http.handler import QueryHandler, RequestHandler
from baton.router.http.state import AppState
from baton.router.jobs.runner import JobRunner
from baton.router.jobs.stored_format import decode, encode
from baton.router.serving.mm_preprocess import MultiModalInputs
from baton.router.validation import Json
from baton.runtime.isolation.threads import on_tenant_thread


async def _count_input_tokens(handler: RequestHandler) -> bytes:
    request, app_state = await handler.parse(ResponsesRequest), handler.app_state
    context = handler.resolve(request)
    whole = (await gather_items(handler, request, TenantResponses(app_state.store, handler.caller))).whole
    context = await app_state.core.mm_preprocess(context, MultiModalInputs(attachments_of(whole)), handler.caller)
    _, prompt = await on_tenant_thread(input_tokens, request, whole, context, only_counts=True)
    return encode({"object": "response.input_tokens", "input_tokens": len(prompt)})


def add_response_routes(routes: APIRouter, app_state: AppState, runner: JobRunner | None, docs: OpenApiDocs) -> None:
    def records_of(request: Request) -> TenantResponses:
        return TenantResponses(app_state.store, app_state.access.caller(request.headers))

    @routes.post("/responses", **docs.of(replies.Response, ResponsesRequest, streams=True))
    async def create_response() -> Response:
        """Create a response

        OpenAI's Responses API. A response is stored unless `store` is false, and `previous_response_id` continues it.
        With `background`, it goes on without its client.
        """
        return CreateResponseHandler(app_state, runner)

    @routes.post("/responses/input_tokens", **docs.of(replies.InputTokens, ResponsesRequest))
    async def count_input_tokens() -> Response:
        """Count a request's input tokens

        Takes the body of `POST /v1/responses`, and gives the length of its prompt without generating anything.
        """
        return QueryHandler(app_state, _count_input_tokens)

    @routes.get("/responses/{response_id}", **docs.of(replies.Response, streams=True))
    async def get_response(
        request: Request, response_id: str, stream: bool = False, starting_after: int = -1
    ) -> Response:
        """Get a response

        Gives a stored response, with the output so far if it still runs in the background. With `stream`, it gives the
        events of a background response after the number `starting_after`.
        """
        if stream:
            return StreamResponseHandler(app_state, response_id, starting_after)
        return replies.as_json(await _current(records_of(request), response_id))

    @routes.delete("/responses/{response_id}", **docs.of(replies.Deleted))
    async def delete_response(request: Request, response_id: str) -> Response:
        """Delete a response

        Deletes a stored response, and stops it if it is running.
        """
        records = records_of(request)
        await records.find(response_id)
        await records.store("response_id").delete(response_id)
        return replies.as_json({"id": response_id, "object": "response", "deleted": True})

    @routes.post("/responses/{response_id}/cancel", **docs.of(replies.Response))
    async def cancel_response(request: Request, response_id: str) -> Response:
        """Cancel a background response

        Ends a background response, and keeps its output so far. One that has already ended is returned as it is.
        """
        records = records_of(request)
        if not decode((await records.find(response_id)).data, StoredResponse).response["background"]:
            message = f"{response_id} was not made with background: true, so it cannot be cancelled."
            raise ApiError(400, message, param="response_id")
        await background.cancel(records.store("response_id"), response_id)
        return replies.as_json(await _current(records, response_id))

    @routes.get("/responses/{response_id}/input_items", **docs.of(replies.Items))
    async def list_input_items(
        request: Request,
        response_id: str,
        after: str | None = None,
        limit: Annotated[int, fastapi.Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """List a response's input items

        Gives a page of the response's own input, without that of the responses before it.
        """
        items = decode((await records_of(request).find(response_id)).data, StoredResponse).input
        return replies.as_json(replies.page_after(items, after, limit, order))


async def _current(records: TenantResponses, id_: str) -> Json:
    """Returns a response as it is now. One that is still running is rebuilt from its log."""
    response = decode((await records.find(id_)).data, StoredResponse).response
    if response["status"] != "queued" or not (written := await records.store("response_id").log(id_, 0)):
        return response
    events = (event for entry in written.entries for event in decode(entry, LogEntry).events)
    return await on_tenant_thread(lambda: ResponseBuilder(response, events).response)
