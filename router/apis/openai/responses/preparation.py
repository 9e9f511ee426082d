"""Prepares a Responses request and its history in the same way as a chat request."""

from bisect import bisect_left
from dataclasses import replace

from baton.router.apis.openai.responses.items import AdditionalToolsItem, Item, MessageItem, attachments_of, turns_of
from baton.router.apis.openai.responses.request import ResponsesRequest
from baton.router.serving.attachments import MAX_ATTACHMENTS, MAX_REQUEST_BYTES
from baton.router.serving.chat_prompt import chat_inputs, chat_tokens
from baton.router.serving.preparation import ModelContext, prepare_request
from baton.router.serving.request import PreparedRequest
from baton.router.text.conversation import Conversation

ROOM_FOR_AN_ANSWER = 4096
"""The tokens that truncation leaves free when `max_output_tokens` is not given, up to a quarter of the context."""


def within_media_limits(request: ResponsesRequest, items: list[Item]) -> list[Item]:
    """With `truncation: auto`, the oldest exchanges also go if the images are too many or too large."""
    if request.truncation == "disabled" or not attachments_of(items):
        return items
    roles = [item.role if isinstance(item, MessageItem) else None for item in items]
    starts = [place for place, role in enumerate(roles) if role == "user"] or [0]

    def fits(start: int) -> bool:
        sizes = [len(each.source) for each, _ in attachments_of(items[start:])]
        return len(sizes) <= MAX_ATTACHMENTS and sum(sizes) <= MAX_REQUEST_BYTES

    if fits(0):
        return items
    kept = [item for item, role in zip(items[: starts[0]], roles, strict=False) if role in ("system", "developer")]
    first = starts[bisect_left(starts[:-1], True, key=fits)]
    return [*kept, *(item for item in items[:first] if isinstance(item, AdditionalToolsItem)), *items[first:]]


def input_tokens(
    request: ResponsesRequest, items: list[Item], context: ModelContext, only_counts: bool = False
) -> tuple[Conversation, list[int]]:
    """With `truncation: auto`, the oldest exchanges go until the rest fits. The system message stays."""
    whole = request.conversation(turns_of(request.instructions, items), items)
    turns, length = whole.turns, context.model.max_model_len
    room = length - (request.max_tokens or min(ROOM_FOR_AN_ANSWER, length // 4))

    def tokens(conversation: Conversation) -> list[int]:
        return chat_tokens(
            conversation,
            context,
            add_special_tokens=False,
            may_be_truncated=only_counts or request.truncation == "auto",
        )

    prompt = tokens(whole)
    starts = [place for place, turn in enumerate(turns) if turn.role == "user"]
    if request.truncation == "disabled" or len(prompt) <= room or not starts:
        return whole, prompt

    def since(start: int) -> Conversation:
        return replace(whole, turns=[turn for turn in turns[: starts[0]] if turn.role == "system"] + turns[start:])

    first = bisect_left(starts[:-1], True, key=lambda start: len(tokens(since(start))) <= room)
    return (kept := since(starts[first])), tokens(kept)


def prepare_response(
    request: ResponsesRequest, conversation: Conversation, prompt: list[int], context: ModelContext
) -> PreparedRequest:
    has_tools = bool(request.tools or conversation.tools.shown)
    inputs = chat_inputs(conversation, context, prompt, request.constraint, has_tools)
    return prepare_request(request, context, inputs._replace(logprobs=request.logprobs))
