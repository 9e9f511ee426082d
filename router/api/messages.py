"""Chat's messages, and the fields that say how they become a prompt."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from router.api.bodies import Body, Json, RequestBody, from_json_text
from router.api.structured import within_schema_limit
from router.api.tools import MAX_TOOLS, AnyTool, CustomTool, Function, FunctionTool, ToolChoice, chosen, inner, tool_use
from router.errors import ApiError
from router.text.conversation import CUSTOM_INPUT, Call, Conversation, Effort, ToolUse, Turn
from router.text.formats import Thinking

MAX_MESSAGES = 10_000
_PART_TEXTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


def _unreserved(arguments: Json) -> Json:
    if reserved := [name for name in _RESERVED if name in arguments]:
        raise ValueError(f"send {reserved[0]} as a field of its own")
    return arguments


TemplateArguments = Annotated[Json, AfterValidator(_unreserved)]


class TextPart(Body):
    type: Literal["text"]
    text: str


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [
        part.get(_PART_TEXTS.get(str(part.get("type")), "")) if isinstance(part, dict) else part for part in content
    ]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('this model takes only parts like {"type": "text", "text": "..."}')
    return "\n".join(map(str, texts))


class CalledFunction(Body):
    name: str
    arguments: Annotated[
        Json, BeforeValidator(lambda text: from_json_text(text or {}), json_schema_input_type=str | Json)
    ] = {}


class CalledCustom(Body):
    name: str
    input: str = ""


class EarlierCall(Body):
    id: str = ""
    custom: CalledCustom | None = None
    function: CalledFunction | None = Field(None, validate_default=True)

    @field_validator("function")
    @classmethod
    def _has_one(cls, function: CalledFunction | None, info: ValidationInfo) -> CalledFunction | None:
        if function is None and not info.data.get("custom"):
            raise ValueError("a call needs its function")
        return function

    def as_call(self) -> Call:
        if self.custom:
            return Call(self.id, self.custom.name, {CUSTOM_INPUT: self.custom.input})
        assert self.function
        return Call(self.id, self.function.name, self.function.arguments)


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | None, BeforeValidator(_joined, json_schema_input_type=str | list[TextPart] | None)] = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierCall] = []
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None

    def as_turn(self, place: int) -> Turn:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise ApiError(400, f"A {self.role} message needs content.", param=f"messages[{place}].content")
        calls = [call.as_call() for call in self.tool_calls]
        if function := self.function_call:
            calls.append(Call(function.name, function.name, function.arguments))
        role = "system" if self.role == "developer" else "tool" if self.role == "function" else self.role
        call_id = self.name if self.role == "function" else self.tool_call_id
        content, reasoning = self.content or self.refusal or "", self.reasoning or self.reasoning_content
        return Turn(role, content, self.name, reasoning, tuple(calls), call_id)


class ConversationFields(RequestBody):
    messages: list[Message] = Field([], max_length=MAX_MESSAGES)
    tools: Annotated[list[AnyTool], Field(max_length=MAX_TOOLS), BeforeValidator(within_schema_limit)] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Function], Field(max_length=MAX_TOOLS), BeforeValidator(within_schema_limit)] = []
    """The older form of `tools`. A call then comes back as `function_call`."""
    function_call: Literal["none", "auto"] | Function = "auto"
    documents: list[Json] | None = None
    """For templates that take them."""
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = Field(None, max_length=1 << 20)
    """Needs --trust-request-chat-template."""
    chat_template_kwargs: TemplateArguments = {}
    reasoning_effort: Effort | None = None
    thinking_start_token: str | None = Field(None, min_length=1, max_length=100, pattern=r"^\S(.*\S)?$")
    thinking_end_token: str | None = Field(None, min_length=1, max_length=100, pattern=r"^\S(.*\S)?$")

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise ApiError(400, message, param="continue_final_message")
        if self.continue_final_message and not self.messages:
            raise ApiError(400, "There is no message to continue; send one.", param="messages")
        start, end = self.thinking_start_token, self.thinking_end_token
        return Conversation(
            turns=[message.as_turn(place) for place, message in enumerate(self.messages)],
            tools=self._tool_use(),
            ending="continue"
            if self.continue_final_message
            else "none"
            if self.add_generation_prompt is False
            else "new turn",
            template=self.chat_template,
            template_arguments=({"documents": self.documents} if self.documents else {}) | self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            thinking=Thinking(start or "<think>", end or "</think>") if start or end else None,
        )

    def _tool_use(self) -> ToolUse:
        if not self.functions:
            tools = [inner(tool).as_tool(f"tools[{n}]") for n, tool in enumerate(self.tools)]
            parallel = self.parallel_tool_calls and not isinstance(self.tool_choice, FunctionTool | CustomTool)
            return tool_use(tools, *chosen(self.tool_choice), parallel, "tool_choice")
        if self.tools:
            raise ApiError(400, "Send tools or functions, not both.", param="functions")
        tools, choice = [each.as_tool(f"functions[{n}]") for n, each in enumerate(self.functions)], self.function_call
        names, required = chosen(choice) if isinstance(choice, str) else ([choice.name], True)
        return tool_use(tools, names, required, False, "function_call")
