"""How pictures get into a prompt. In a turn's text each is a mark, which becomes a part, and then tokens."""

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
    mm_item: MultiModalItem
    """At the start of a prompt."""
    tokens: list[int]


def mark(number: int) -> str:
    return f"<{_SECRET}:{number}>"


def joined(pieces: list[str]) -> str:
    """A newline goes between two texts, and nothing beside a picture."""
    texts = pieces[:1]
    for before, piece in pairwise(pieces):
        texts.append(piece if _MARK.match(piece) or _MARK.fullmatch(before[before.rfind("<") :]) else f"\n{piece}")
    return "".join(texts)


def has_placeholders(content: str) -> bool:
    return _SECRET in content


def as_parts(content: str) -> list[dict[str, Any]]:
    pieces = enumerate(_MARK.split(content))
    parts = [{"type": "image"} if place % 2 else {"type": "text", "text": text} for place, text in pieces if text]
    return parts or [{"type": "text", "text": ""}]


def _shown(conversation: Conversation, placeholders: tuple[Placeholder, ...]) -> list[Placeholder]:
    return [placeholders[int(number)] for turn in conversation.turns for number in _MARK.findall(turn.content)]


def expand(
    prompt: list[int], conversation: Conversation, placeholders: tuple[Placeholder, ...], image_token: int | None
) -> list[int]:
    """The template has written one token for each picture."""
    if not (shown := _shown(conversation, placeholders) if placeholders else []):
        return prompt
    if (count := prompt.count(image_token or -1)) != len(shown):
        message = f"The chat template leaves places for {count} images, and the messages have {len(shown)}."
        raise ApiError(400, message, param=conversation.param, code="invalid_media")
    left = iter(shown)
    return [each for token in prompt for each in (next(left).tokens if token == image_token else (token,))]


def locate(
    prompt: list[int], conversation: Conversation, placeholders: tuple[Placeholder, ...], image_token: int | None
) -> tuple[MultiModalItem, ...]:
    """In a prompt that has been expanded."""
    mm_items, end = [], 0
    for mm_item, tokens in _shown(conversation, placeholders) if image_token is not None and placeholders else ():
        assert image_token is not None
        start = prompt.index(image_token, end) - tokens.index(image_token)
        mm_items.append(structs.replace(mm_item, start=start, end=(end := start + len(tokens))))
    return tuple(mm_items)
