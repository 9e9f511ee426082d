"""What is stored of a conversation: one record with its metadata, and a log with an entry for each item.

Adding to the log is atomic, so responses on several routers can add to one conversation at once.
"""

import re
import secrets
import time
from typing import NamedTuple

import msgspec

from baton.router.errors import ApiError
from baton.router.http.bodies import MAX_BODY_BYTES
from baton.router.jobs.stored_format import FORMAT, decode, encode
from baton.router.store.interface import Record, Store
from baton.router.tenancy import Caller
from baton.router.validation import Json
from baton.runtime.isolation.threads import on_tenant_thread

MAX_ITEMS = 10_000
_ID = re.compile(r"conv_[0-9a-f]{32}")


class StoredConversation(msgspec.Struct):
    conversation: Json
    format: int = FORMAT


class StoredItem(msgspec.Struct):
    item: Json
    format: int = FORMAT


class ConversationItems(NamedTuple):
    by_id: dict[str, Json]
    """The items, oldest first."""
    numbers: dict[str, list[int]]
    """Each item's entries in the log. It has more than one if a write was repeated."""
    num_bytes: int

    def check_room(self, new: list[Json], param: str) -> None:
        if len(self.by_id) + len(new) > MAX_ITEMS or self.num_bytes + len(encode(new)) > MAX_BODY_BYTES:
            limits = f"{MAX_ITEMS:,} items and {MAX_BODY_BYTES >> 20} MiB"
            raise ApiError(400, f"A conversation may have {limits}; delete some items, or start another.", param=param)


def _read_items(entries: list[bytes]) -> ConversationItems:
    items = ConversationItems({}, {}, sum(map(len, entries)))
    for number, entry in enumerate(entries):
        if entry:  # A deleted item leaves an empty entry.
            item = decode(entry, StoredItem).item
            items.by_id.setdefault(item["id"], item)
            items.numbers.setdefault(item["id"], []).append(number)
    return items


async def add_items(store: Store, conversation_id: str, items: list[Json]) -> bool:
    return await store.edit(conversation_id, added=[encode(StoredItem(item)) for item in items])


async def add_exchange(store: Store, response: Json, own_input: list[Json]) -> None:
    """Adds a response's input and output to its conversation, if it has one and has not failed."""
    if response.get("conversation") and response["status"] in ("completed", "incomplete"):
        await add_items(store, response["conversation"]["id"], [*own_input, *response["output"]])


class TenantConversations:
    """One tenant's view of the conversations in a store. `param` is the field or path segment that has the id."""

    def __init__(self, store: Store | None, caller: Caller, param: str = "conversation_id") -> None:
        if store is None:
            raise ApiError(400, "Conversations need a store, and this router has --store none.", param=param)
        self._store = store
        self._caller = caller
        self._param = param

    async def create(self, metadata: dict[str, str], items: list[Json]) -> Json:
        id_ = f"conv_{secrets.token_hex(16)}"
        conversation = {"id": id_, "object": "conversation", "created_at": int(time.time()), "metadata": metadata}
        await self._store.put(Record(id_, self._caller.tenant, "", encode(StoredConversation(conversation))))
        if items:
            await self.add(id_, items)
        return conversation

    async def find(self, id_: str) -> Json:
        records = await self._store.chain(id_, 1) if _ID.fullmatch(id_) else []
        if not records or not self._caller.owns(records[0].owner):
            raise self._not_found(id_)
        return decode(records[0].data, StoredConversation).conversation

    async def update(self, id_: str, metadata: dict[str, str]) -> Json:
        conversation = await self.find(id_) | {"metadata": metadata}
        if not await self._store.edit(id_, data=encode(StoredConversation(conversation))):
            raise self._not_found(id_)
        return conversation

    async def delete(self, id_: str) -> None:
        await self.find(id_)
        await self._store.delete(id_)

    async def items(self, id_: str) -> ConversationItems:
        await self.find(id_)
        if (log := await self._store.log(id_, 0)) is None:
            raise self._not_found(id_)
        return await on_tenant_thread(_read_items, log.entries)

    async def add(self, id_: str, items: list[Json]) -> None:
        """Call this only with an id that `find` or `items` has accepted."""
        if not await add_items(self._store, id_, items):
            raise self._not_found(id_)

    async def delete_item(self, id_: str, item_id: str) -> None:
        if not (numbers := (await self.items(id_)).numbers.get(item_id)):
            raise item_not_found(item_id)
        await self._store.edit(id_, erased=numbers)

    def _not_found(self, id_: str) -> ApiError:
        message = f"There is no conversation {id_[:100]!r}: it was deleted, or has expired."
        return ApiError(404, message, param=self._param, code="conversation_not_found")


def item_not_found(item_id: str) -> ApiError:
    return ApiError(404, f"The conversation has no item {item_id[:100]!r}.", param="item_id", code="item_not_found")
