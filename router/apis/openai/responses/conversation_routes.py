"""The routes under /v1/conversations."""

import secrets
from collections.abc import Container
from functools import partial
from typing import Annotated, Literal

import fastapi
from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import Field

from baton.router.apis import replies
from baton.router.apis.openai.responses.conversations import TenantConversations, item_not_found
from baton.router.apis.openai.responses.create import listed_input, own_items
from baton.router.apis.openai.responses.items import InputItem, attachments_of
from baton.router.apis.openai.responses.records import TenantResponses
from baton.router.apis.openapi import OpenApiDocs
from baton.router.http.handler import QueryHandler, RequestHandler
from baton.router.http.state import AppState
from baton.router.jobs.stored_format import encode
from baton.router.serving.attachments import read_all
from baton.router.validation import Json, Metadata, RequestBody

MAX_NEW_ITEMS = 1000


class ConversationUpdate(RequestBody):
    metadata: Metadata = {}


class ConversationRequest(ConversationUpdate):
    items: list[InputItem] = Field([], max_length=MAX_NEW_ITEMS)


class ConversationItemsRequest(RequestBody):
    items: list[InputItem] = Field(min_length=1, max_length=MAX_NEW_ITEMS)


def _conversations_of(handler: RequestHandler) -> TenantConversations:
    return TenantConversations(handler.app_state.store, handler.caller)


async def _as_stored(handler: RequestHandler, given: list[InputItem], taken: Container[str] = ()) -> list[Json]:
    """Images are fetched now, since their URLs may not last as long as the conversation."""
    items = await own_items(given, TenantResponses(handler.app_state.store, handler.caller), "items")
    await read_all(attachments_of(items), handler.app_state.media)
    return listed_input(secrets.token_hex(16), items, taken)


async def _create(handler: RequestHandler) -> bytes:
    handler.body = handler.body or b"{}"
    request, conversations = await handler.parse(ConversationRequest), _conversations_of(handler)
    return encode(await conversations.create(request.metadata, await _as_stored(handler, request.items)))


async def _update(id_: str, handler: RequestHandler) -> bytes:
    return encode(await _conversations_of(handler).update(id_, (await handler.parse(ConversationUpdate)).metadata))


async def _add_items(id_: str, handler: RequestHandler) -> bytes:
    request, conversations = await handler.parse(ConversationItemsRequest), _conversations_of(handler)
    earlier = await conversations.items(id_)
    earlier.check_room(items := await _as_stored(handler, request.items, earlier.by_id), "items")
    await conversations.add(id_, items)
    return encode(replies.page_of(items, has_more=False))


def add_conversation_routes(routes: APIRouter, app_state: AppState, docs: OpenApiDocs) -> None:
    def conversations_of(request: Request) -> TenantConversations:
        return TenantConversations(app_state.store, app_state.access.caller(request.headers))

    @routes.post("/conversations", **docs.of(replies.Conversation, ConversationRequest))
    async def create_conversation() -> Response:
        """Create a conversation

        A response that names it in `conversation` sees its items, and adds its own input and output to them.
        """
        return QueryHandler(app_state, _create)

    @routes.get("/conversations/{conversation_id}", **docs.of(replies.Conversation))
    async def get_conversation(request: Request, conversation_id: str) -> Json:
        """Get a conversation

        Gives its metadata, without its items.
        """
        return await conversations_of(request).find(conversation_id)

    @routes.post("/conversations/{conversation_id}", **docs.of(replies.Conversation, ConversationUpdate))
    async def update_conversation(conversation_id: str) -> Response:
        """Update a conversation

        Replaces its metadata.
        """
        return QueryHandler(app_state, partial(_update, conversation_id))

    @routes.delete("/conversations/{conversation_id}", **docs.of(replies.Deleted))
    async def delete_conversation(request: Request, conversation_id: str) -> Json:
        """Delete a conversation

        Deletes it with its items. Responses that were stored stay.
        """
        await conversations_of(request).delete(conversation_id)
        return {"id": conversation_id, "object": "conversation.deleted", "deleted": True}

    @routes.post("/conversations/{conversation_id}/items", **docs.of(replies.Items, ConversationItemsRequest))
    async def add_conversation_items(conversation_id: str) -> Response:
        """Add items to a conversation

        Takes the items that a response's `input` takes.
        """
        return QueryHandler(app_state, partial(_add_items, conversation_id))

    @routes.get("/conversations/{conversation_id}/items", **docs.of(replies.Items))
    async def list_conversation_items(
        request: Request,
        conversation_id: str,
        after: str | None = None,
        limit: Annotated[int, fastapi.Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """List a conversation's items

        Gives a page of them, by default the newest first.
        """
        items = list((await conversations_of(request).items(conversation_id)).by_id.values())
        return replies.as_json(replies.page_after(items, after, limit, order))

    @routes.get("/conversations/{conversation_id}/items/{item_id}", **docs.of("application/json"))
    async def get_conversation_item(request: Request, conversation_id: str, item_id: str) -> Response:
        """Get an item of a conversation

        Gives one entry of the list of its items.
        """
        if not (item := (await conversations_of(request).items(conversation_id)).by_id.get(item_id)):
            raise item_not_found(item_id)
        return replies.as_json(item)

    @routes.delete("/conversations/{conversation_id}/items/{item_id}", **docs.of(replies.Conversation))
    async def delete_conversation_item(request: Request, conversation_id: str, item_id: str) -> Json:
        """Delete an item of a conversation

        Later responses no longer see it.
        """
        await (conversations := conversations_of(request)).delete_item(conversation_id, item_id)
        return await conversations.find(conversation_id)
