"""Puts the placeholder tokens of multimodal items into a prompt.

In a message's text, each image is first a mark that no client can guess. The mark becomes an image part for the chat
template, which renders one image token for it. That token is then expanded to the image's placeholder tokens.
"""

import re
import secrets
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import structs

from baton.protocol.jobs import MultiModalItem
from baton.router.errors import ApiError
from baton.router.text.conversation import Conversation

_SECRET = secrets.token_hex(12)
MARK_PATTERN = rf"<{_SECRET}:\d+>"
_MARK = re.compile(rf"<{_SECRET}:(\d+)>")


class Placeholder(NamedTuple):
    """A multimodal item, with the tokens that stand for it in a prompt."""

    mm_item: MultiModalItem
    """The item, with the positions that it would have at the start of a prompt. `locate` gives the real ones."""
    tokens: list[int]


def mark(number: int) -> str:
    """Returns the text that stands for a request's image of this number in a message."""
    return f"<{_SECRET}:{number}>"


def joined(pieces: list[str]) -> str:
    """Joins a message's content parts, with a newline between two texts and nothing beside an image."""
    texts = pieces[:1]
    for before, piece in pairwise(pieces):
        texts.append(piece if _MARK.match(piece) or _MARK.fullmatch(before[before.rfind("<") :]) else f"\n{piece}")
    return "".join(texts)


def has_placeholders(content: str) -> bool:
    return _SECRET in content


def as_parts(content: str) -> list[dict[str, Any]]:
    """Splits a message's text at its image marks, into the content parts that chat templates take."""
    pieces = enumerate(_MARK.split(content))
    parts = [{"type": "image"} if index % 2 else {"type": "text", "text": text} for index, text in pieces if text]
    return parts or [{"type": "text", "text": ""}]


def _in_prompt_order(conversation: Conversation, placeholders: tuple[Placeholder, ...]) -> list[Placeholder]:
    return [placeholders[int(number)] for turn in conversation.turns for number in _MARK.findall(turn.content)]


def expand(
    prompt: list[int], conversation: Conversation, placeholders: tuple[Placeholder, ...], image_token: int | None
) -> list[int]:
    """Replaces each image token that the chat template has rendered with that image's placeholder tokens."""
    shown = _in_prompt_order(conversation, placeholders) if placeholders else []
    if not shown:
        return prompt
    if (count := prompt.count(image_token or -1)) != len(shown):
        message = f"The chat template leaves places for {count} images, and the messages have {len(shown)}."
        raise ApiError(400, message, param=conversation.param, code="invalid_media")
    remaining = iter(shown)
    return [each for token in prompt for each in (next(remaining).tokens if token == image_token else (token,))]


def locate(
    prompt: list[int], conversation: Conversation, placeholders: tuple[Placeholder, ...], image_token: int | None
) -> tuple[MultiModalItem, ...]:
    """Returns the multimodal items with their positions in a prompt that `expand` has returned."""
    if image_token is None or not placeholders:
        return ()
    mm_items = []
    end = 0
    for mm_item, tokens in _in_prompt_order(conversation, placeholders):
        start = prompt.index(image_token, end) - tokens.index(image_token)
        end = start + len(tokens)
        mm_items.append(structs.replace(mm_item, start=start, end=end))
    return tuple(mm_items)
