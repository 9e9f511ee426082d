"""The items of a response's input, and the conversation that they make."""

import base64
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from baton.router.apis.openai.responses.builtin_tools import BUILTIN_TOOLS
from baton.router.apis.openai.responses.tools import HostedTool, Tools, listed_tools, qualified_name
from baton.router.apis.openai.tools import earlier_arguments
from baton.router.errors import ApiError
from baton.router.serving.attachments import Attachment
from baton.router.text.conversation import CUSTOM_INPUT, Call, Turn, merged
from baton.router.text.placeholders import joined
from baton.router.validation import Body, Json

TextKind = Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
_RESULT_FIELDS = ("output", "outputs", "results", "tools", "error")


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

    def as_turns(self) -> list[Turn]:
        return [Turn("system" if self.role == "developer" else self.role, _text(self.content))]

    def listed(self) -> Json:
        kind: Json = {"type": "input_text"}
        if self.role == "assistant":
            kind = {"type": "output_text", "annotations": [], "logprobs": []}
        return super().listed() | {"content": _listed(self.content, kind)}


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[Part] = []
    summary: list[Part] = []

    def as_turns(self) -> list[Turn]:
        return [Turn("assistant", "", reasoning=_text(self.content or self.summary))]

    def listed(self) -> Json:
        parts = {"content": ("reasoning_text", self.content), "summary": ("summary_text", self.summary)}
        return super().listed() | {
            key: [{"type": kind, "text": p.text} for p in each] for key, (kind, each) in parts.items()
        }


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""

    def as_turns(self) -> list[Turn]:
        call = Call(self.call_id, qualified_name(self.namespace, self.name), earlier_arguments(self.arguments))
        return [Turn("assistant", "", calls=(call,))]


class CustomCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str = ""

    def as_turns(self) -> list[Turn]:
        call = Call(self.call_id, qualified_name(self.namespace, self.name), {CUSTOM_INPUT: self.input})
        return [Turn("assistant", "", calls=(call,))]


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output", "local_shell_call_output"]
    call_id: str
    output: Content

    @model_validator(mode="before")
    @classmethod
    def _with_call_id(cls, item: Any) -> Any:
        """The output of `local_shell` is the one item that names its call in `id`."""
        if isinstance(item, dict) and item.get("type") == "local_shell_call_output" and not item.get("call_id"):
            return item | {"call_id": item.get("id"), "id": None}
        return item

    def as_turns(self) -> list[Turn]:
        return [Turn("tool", _text(self.output), call_id=self.call_id)]

    def listed(self) -> Json:
        has_images = any(isinstance(part, ImagePart) for part in self.output)
        output = _listed(self.output, {"type": "input_text"}) if has_images else _text(self.output)
        return super().listed() | {"output": output}


_NO_CALL_ID = "tool_search"
"""Stands for the id that a tool search lacks if another server has run it."""


class BuiltinCallItem(_Item):
    type: Literal["tool_search_call", "shell_call", "local_shell_call", "apply_patch_call"]
    call_id: str = _NO_CALL_ID
    arguments: Json | None = None
    action: Json | None = None
    operation: Json | None = None

    def as_turns(self) -> list[Turn]:
        builtin = BUILTIN_TOOLS[name := self.type.removesuffix("_call")]
        given = getattr(self, builtin.field) or {}
        # The model is shown the call as it wrote it, without the defaults that were added.
        added = {key: value for key, value in builtin.defaults.items() if key not in builtin.required}
        arguments = {key: value for key, value in given.items() if (key, value) not in added.items()}
        return [Turn("assistant", "", calls=(Call(self.call_id, name, arguments),))]


class BuiltinOutputItem(_Item):
    type: Literal["shell_call_output", "apply_patch_call_output"]
    call_id: str
    status: str = "completed"
    output: str | list[Json] = ""

    def as_turns(self) -> list[Turn]:
        text = _as_text(self.output)
        if self.status != "completed" or not text:
            text = f"{self.status}\n{text}".rstrip()
        return [Turn("tool", text, call_id=self.call_id)]


class HostedCallItem(_Item):
    """A call that another server has run itself. The one item has both the call and its result."""

    type: Literal["web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools"]
    status: str = "completed"

    def as_turns(self) -> list[Turn]:
        arguments, call_id = dict(self.model_extra or {}), self.id or self.type
        results = {key: arguments.pop(key) for key in _RESULT_FIELDS if key in arguments}
        call = Call(call_id, self.type.removesuffix("_call"), arguments)
        return [Turn("assistant", "", calls=(call,)), Turn("tool", _as_text(results or self.status), call_id=call_id)]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class ToolsItem(_Item):
    """An item that adds tools to those of the request."""

    tools: Tools

    def listed(self) -> Json:
        return super().listed() | {"tools": listed_tools(self.tools)}


class AdditionalToolsItem(ToolsItem):
    type: Literal["additional_tools"]
    role: str = "developer"

    def as_turns(self) -> list[Turn]:
        return []


class ToolSearchOutputItem(ToolsItem):
    type: Literal["tool_search_output"]
    call_id: str = _NO_CALL_ID
    execution: Literal["client", "server"] = "client"

    def as_turns(self) -> list[Turn]:
        usable = (definition for definition in self.tools if not isinstance(definition, HostedTool))
        names = ", ".join(tool.name for definition in usable for tool in definition.for_model("input"))
        return [Turn("tool", f"You can now call: {names}" if names else "No tools were found.", call_id=self.call_id)]


class Reference(Body):
    """A reference to an item of a stored response."""

    type: Literal["item_reference"]
    id: str = Field(max_length=200)


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and not item.get("type"):
        return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


Item = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | BuiltinCallItem
    | BuiltinOutputItem
    | HostedCallItem
    | AdditionalToolsItem
    | ToolSearchOutputItem
)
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
    for turn in (turn for item in items for turn in item.as_turns()):
        called.update(call.id for call in turn.calls)
        if turn.call_id not in called:
            message = f"No call has the id {str(turn.call_id)[:100]!r}; its call must come before it."
            raise ApiError(400, message, param="input")
        follows_assistant = messages and messages[-1][0].role == turn.role == "assistant"
        if not (follows_assistant and (turn.calls or has_calls or not has_content)):
            messages.append([])
            has_calls = has_content = False
        messages[-1].append(turn)
        has_calls, has_content = has_calls or bool(turn.calls), has_content or bool(turn.content)
    turns = [merged(parts, separator="\n") for parts in messages]
    return [Turn("system", instructions), *turns] if instructions else turns
