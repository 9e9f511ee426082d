"""The items of a response's input, and the conversation that they make."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from baton.router.errors import ApiError
from baton.router.serving.attachments import Attachment
from baton.router.text.conversation import CUSTOM_INPUT, Call, Turn
from baton.router.text.placeholders import joined
from baton.router.validation import Body, Json, decode_json

TextKind = Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]


class Part(Body):
    type: TextKind
    text: str = ""
    refusal: str = ""

    @property
    def shown(self) -> str:
        return self.text or self.refusal


class ImagePart(Body):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @cached_property
    def attachment(self) -> Attachment:
        return Attachment("image", self.image_url, self.detail)

    @property
    def shown(self) -> str:
        return self.attachment.shown

    def listed(self) -> Json:
        """The image itself is stored, since its URL may not last as long as the chain."""
        url, data = self.image_url, self.attachment.source
        if isinstance(data, bytes) and url[:5].lower() != "data:":
            url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
        return {"type": self.type, "image_url": url, "detail": self.detail}


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Kind(Body):
    type: Literal[TextKind, "input_image"]


def _of_a_known_kind(part: Any) -> Any:
    """Checks the type first, because the union's error would name the whole part and not its `type`."""
    if isinstance(part, dict):
        _Kind.model_validate({"type": part.get("type")})
    return part


AnyPart = Annotated[Part | ImagePart, Field(discriminator="type"), BeforeValidator(_of_a_known_kind)]
Content = Annotated[list[AnyPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[AnyPart])]


def _text(parts: Sequence[Part | ImagePart]) -> str:
    return joined([part.shown for part in parts])


def _listed(parts: list[Part | ImagePart], kind: Json) -> list[Json]:
    return [part.listed() if isinstance(part, ImagePart) else kind | {"text": part.shown} for part in parts]


class _Item(Body):
    id: str | None = None

    def listed(self) -> Json:
        """Returns the item as it is stored, and as /input_items shows it."""
        return {"status": "completed"} | self.model_dump(exclude_none=True)


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = []

    def as_turn(self) -> Turn:
        return Turn("system" if self.role == "developer" else self.role, _text(self.content))

    def listed(self) -> Json:
        kind = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
        return super().listed() | {"content": _listed(self.content, kind)}


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[Part] = []
    summary: list[Part] = []

    def as_turn(self) -> Turn:
        return Turn("assistant", "", reasoning=_text(self.content or self.summary))

    def listed(self) -> Json:
        parts = {"content": ("reasoning_text", self.content), "summary": ("summary_text", self.summary)}
        return super().listed() | {
            key: [{"type": kind, "text": p.text} for p in each] for key, (kind, each) in parts.items()
        }


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""

    def as_turn(self) -> Turn:
        """A call that was cut short must not end its chain, so the model is shown the text as it is."""
        arguments: Any = None
        with suppress(ValueError):
            arguments = decode_json(self.arguments or "{}")
        arguments = arguments if isinstance(arguments, dict) else {"unfinished": self.arguments}
        return Turn("assistant", "", calls=(Call(self.call_id, self.name, arguments),))


class CustomCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str = ""

    def as_turn(self) -> Turn:
        return Turn("assistant", "", calls=(Call(self.call_id, self.name, {CUSTOM_INPUT: self.input}),))


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content

    def as_turn(self) -> Turn:
        return Turn("tool", _text(self.output), call_id=self.call_id)

    def listed(self) -> Json:
        has_images = any(isinstance(part, ImagePart) for part in self.output)
        output = _listed(self.output, {"type": "input_text"}) if has_images else _text(self.output)
        return super().listed() | {"output": output}


class Reference(Body):
    """A reference to an item of a stored response."""

    type: Literal["item_reference"]
    id: str = Field(max_length=200)


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and not item.get("type"):
        return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem
InputItem = Annotated[Item | Reference, Field(discriminator="type"), BeforeValidator(_with_type)]
STORED_ITEMS: TypeAdapter[list[Item]] = TypeAdapter(list[Annotated[Item, Field(discriminator="type")]])


def attachments_of(items: list[Item]) -> list[tuple[Attachment, str]]:
    found = []
    for item in items:
        parts = (
            item.content if isinstance(item, MessageItem) else item.output if isinstance(item, CallOutputItem) else []
        )
        images = [(part.attachment, "input") for part in parts if isinstance(part, ImagePart)]
        if images and isinstance(item, MessageItem) and item.role != "user":
            raise ApiError(400, "Images belong in a user message or a call's output.", param="input")
        found += images
    return found


def turns_of(instructions: str | None, items: list[Item]) -> list[Turn]:
    """An assistant's reasoning, text and calls are items of their own here, and one message in a template."""
    messages: list[list[Turn]] = []
    has_calls = has_content = False  # of the last message
    called: set[str | None] = {None}
    for turn in (item.as_turn() for item in items):
        called.update(call.id for call in turn.calls)
        if turn.call_id not in called:
            message = f"No call has the id {str(turn.call_id)[:100]!r}; send the call too, or previous_response_id."
            raise ApiError(400, message, param="input")
        follows_assistant = messages and messages[-1][0].role == turn.role == "assistant"
        if not (follows_assistant and (turn.calls or has_calls or not has_content)):
            messages.append([])
            has_calls = has_content = False
        messages[-1].append(turn)
        has_calls, has_content = has_calls or bool(turn.calls), has_content or bool(turn.content)
    turns = list(map(_merged, messages))
    return [Turn("system", instructions), *turns] if instructions else turns


def _merged(turns: list[Turn]) -> Turn:
    return replace(
        turns[0],
        content="\n".join(turn.content for turn in turns if turn.content),
        reasoning="\n".join(turn.reasoning for turn in turns if turn.reasoning) or None,
        calls=tuple(call for turn in turns for call in turn.calls),
    )
