"""Chat's messages, and the fields that say how they become a prompt."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationInfo, field_validator

from baton.router.apis.openai.tools import (
    MAX_TOOLS,
    AnyTool,
    CustomTool,
    Function,
    FunctionTool,
    ToolChoice,
    chosen,
    earlier_arguments,
    inner,
    tool_use,
)
from baton.router.errors import ApiError
from baton.router.serving.attachments import Attachment
from baton.router.serving.mm_preprocess import MultiModalInputs
from baton.router.serving.params import ThinkingBudget
from baton.router.text.conversation import CUSTOM_INPUT, Call, Conversation, Effort, ToolUse, Turn
from baton.router.text.formats import Thinking
from baton.router.text.placeholders import joined
from baton.router.validation import Body, Json, RequestBody, within_schema_limit

MAX_MESSAGES = 10_000
_PART_TEXTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


def _unreserved(arguments: Json) -> Json:
    if reserved := [name for name in _RESERVED if name in arguments]:
        raise ValueError(f"send {reserved[0]} as a field of its own")
    return arguments


TemplateArguments = Annotated[Json, AfterValidator(_unreserved)]


class ContentPart(Body):
    """A part of a message's content. Its data is in the field that its type names."""

    type: Literal["text", "image_url", "input_image", "video_url", "input_audio", "audio_url"]


def _parts(content: Any) -> str | list[str | Attachment] | None:
    """Parses a message's content. It stays a list of parts only if there are media in it."""
    if content is None or isinstance(content, str):
        return content
    parts: list[str | Attachment] = []
    for part in content if isinstance(content, list) else [None]:
        text = part.get(_PART_TEXTS.get(str(part.get("type")), "")) if isinstance(part, dict) else part
        if (piece := text if isinstance(text, str) else Attachment.of_part(part)) is None:
            raise ValueError("give a string, or parts of type text, image_url, video_url or input_audio")
        parts.append(piece)
    return "\n".join(map(str, parts)) if all(isinstance(part, str) for part in parts) else parts


def voice_name(value: Any) -> Any:
    return value.get("id", value) if isinstance(value, dict) else value


class AudioOptions(Body):
    voice: Annotated[str | None, BeforeValidator(voice_name), Field(max_length=256)] = None
    format: Literal["wav", "mp3", "aac", "flac", "opus", "pcm16"] = "wav"


class ProcessorOptions(Body, extra="allow"):
    use_audio_in_video: bool = False


class CalledFunction(Body):
    name: str
    arguments: Annotated[Json, BeforeValidator(earlier_arguments, json_schema_input_type=str | Json)] = {}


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
    content: Annotated[
        str | list[str | Attachment] | None,
        PlainValidator(_parts, json_schema_input_type=str | list[ContentPart] | None),
    ] = None
    audio: Json | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierCall] = []
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return joined([part if isinstance(part, str) else part.shown for part in self.content])
        return self.content or self.refusal or str((self.audio or {}).get("transcript") or "")

    def as_turn(self, place: int) -> Turn:
        if self.audio and not self.text and "transcript" not in self.audio:
            raise ApiError(
                400, "Earlier speech is not kept; send its text as content.", param=f"messages[{place}].audio"
            )
        if self.content is None and self.role in ("system", "developer", "user"):
            raise ApiError(400, f"A {self.role} message needs content.", param=f"messages[{place}].content")
        calls = [call.as_call() for call in self.tool_calls]
        if function := self.function_call:
            calls.append(Call(function.name, function.name, function.arguments))
        role = "system" if self.role == "developer" else "tool" if self.role == "function" else self.role
        call_id = self.name if self.role == "function" else self.tool_call_id
        content, reasoning = self.text, self.reasoning or self.reasoning_content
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
    """These are passed to a chat template that takes documents."""
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = Field(None, max_length=1 << 20)
    """It needs --trust-request-chat-template."""
    chat_template_kwargs: TemplateArguments = {}
    reasoning_effort: Effort | None = None
    thinking_token_budget: ThinkingBudget = None
    """The most tokens of reasoning. When they are used up, the reasoning is closed and the answer begins."""
    thinking_start_token: str | None = Field(None, min_length=1, max_length=100, pattern=r"^\S(.*\S)?$")
    thinking_end_token: str | None = Field(None, min_length=1, max_length=100, pattern=r"^\S(.*\S)?$")
    resize_shape: list[Annotated[int, Field(ge=1, le=16384)]] | None = Field(None, min_length=1, max_length=2)
    """The height and width, or one length for both, that larger images are shrunk into."""
    use_audio_in_video: bool = False
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()

    @property
    def mm_inputs(self) -> MultiModalInputs:
        fit = (self.resize_shape[0], self.resize_shape[-1]) if self.resize_shape else None
        uses_audio = self.use_audio_in_video or self.mm_processor_kwargs.use_audio_in_video
        return MultiModalInputs(self.attachments, fit, uses_audio)

    @property
    def attachments(self) -> list[tuple[Attachment, str]]:
        """The media in the messages, each with the name of the field that it is in."""
        found = []
        for place, message in enumerate(self.messages):
            for number, part in enumerate(message.content) if isinstance(message.content, list) else ():
                if isinstance(part, Attachment):
                    found.append((part, param := f"messages[{place}].content[{number}]"))
                    if message.role not in ("user", "tool"):
                        raise ApiError(400, "Media belong in a user or tool message.", param=param)
        for name in self.mm_processor_kwargs.model_extra or () if found else ():
            advice = f"mm_processor_kwargs.{name[:100]} is not supported; use detail, or resize_shape."
            raise ApiError(400, advice, param="mm_processor_kwargs", code="unsupported_parameter")
        return found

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
            ending=self._ending(),
            template=self.chat_template,
            template_arguments=({"documents": self.documents} if self.documents else {}) | self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            thinking=Thinking(start or "<think>", end or "</think>") if start or end else None,
            thinking_budget=self.thinking_token_budget,
        )

    def _ending(self) -> Literal["continue", "none", "new turn"]:
        if self.continue_final_message:
            return "continue"
        return "none" if self.add_generation_prompt is False else "new turn"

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
