"""The body of POST /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from baton.router.apis.openai.generation_request import GenerationRequest
from baton.router.apis.openai.messages import MAX_MESSAGES, TemplateArguments
from baton.router.apis.openai.responses.items import InputItem, Reference
from baton.router.apis.openai.structured import (
    NamedSchema,
    PlainFormat,
    SchemaFormat,
    constraint_of,
)
from baton.router.apis.openai.tools import MAX_TOOLS, Custom, Function, InputFormat, tool_use
from baton.router.errors import ApiError
from baton.router.serving.params import Alternatives
from baton.router.text.conversation import Conversation, Effort, ToolUse, Turn
from baton.router.text.output_grammar import OutputConstraint
from baton.router.validation import Body, Json, within_schema_limit

_NOT_HERE = {
    "conversation": "use previous_response_id",
    "prompt": "use instructions and input",
    "context_management": "use truncation",
    "response_format": "use text.format",
    "messages": "use input",
    **dict.fromkeys(["best_of", "prompt_logprobs", "return_token_ids", "request_id"], "use /v1/chat/completions"),
    **dict.fromkeys(["use_beam_search", "return_hidden_states", "return_routed_experts"], "use /v1/chat/completions"),
}


class FlatFunction(Function):
    type: Literal["function"]


def _nested(format_: Any) -> Any:
    is_flat = isinstance(format_, dict) and format_.get("type") == "grammar" and "grammar" not in format_
    return {"type": "grammar", "grammar": format_} if is_flat else format_


class FlatCustom(Custom):
    type: Literal["custom"]
    format: Annotated[InputFormat, BeforeValidator(_nested)] = InputFormat()


class HostedTool(Body):
    """Any other type of tool. It is left out of the prompt, and named in the response's `ignored_tools`."""

    type: str = Field(max_length=100)


def _kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return str(kind) if kind in ("function", "custom") else "hosted"


AnyTool = Annotated[
    Annotated[FlatFunction, Tag("function")]
    | Annotated[FlatCustom, Tag("custom")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind),
]


class Choice(Body):
    type: str = Field(max_length=100)
    name: str | None = Field(None, max_length=200)
    mode: Literal["auto", "required"] = "auto"
    tools: list["Choice"] = Field([], max_length=MAX_TOOLS)


class FlatSchema(NamedSchema):
    type: Literal["json_schema"]


class TextFormat(Body):
    format: Annotated[PlainFormat | FlatSchema, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None
    """It changes nothing."""


class Reasoning(Body):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    """It changes nothing: the reasoning is given whole."""


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesRequest(GenerationRequest):
    input: Annotated[
        list[InputItem],
        Field(max_length=MAX_MESSAGES),
        BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem]),
    ] = []
    instructions: str | None = None
    """A system message for this response only."""
    previous_response_id: str | None = None
    store: bool | None = None
    """It is true by default, if there is a store."""
    background: bool = False
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )
    max_output_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=1)
    truncation: Literal["auto", "disabled"] = "disabled"
    text: TextFormat = TextFormat()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field([], max_length=32)
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[AnyTool], Field(max_length=MAX_TOOLS), BeforeValidator(within_schema_limit)] = []
    tool_choice: Literal["none", "auto", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None
    """It changes nothing, because it limits only hosted tools."""
    chat_template_kwargs: TemplateArguments = {}

    @model_validator(mode="before")
    @classmethod
    def _only_its_own(cls, fields: Any) -> Any:
        for name in _NOT_HERE.keys() & {name for name, value in fields.items() if value}:
            raise ApiError(
                400, f"{name} is not supported here: {_NOT_HERE[name]}.", param=name, code="unsupported_parameter"
            )
        return fields

    @model_validator(mode="after")
    def _in_the_shared_fields(self) -> "ResponsesRequest":
        self.max_tokens = self.max_output_tokens or self.max_tokens
        return self

    def sent_as(self, param: str) -> str:
        return "max_output_tokens" if param == "max_tokens" and self.max_output_tokens else super().sent_as(param)

    @property
    def logprobs(self) -> int | None:
        return self.top_logprobs or 0 if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    @property
    def constraint(self) -> OutputConstraint | None:
        wanted = self.text.format
        nested = SchemaFormat(type="json_schema", json_schema=wanted) if isinstance(wanted, FlatSchema) else wanted
        return constraint_of(nested, self.structured_outputs, self.sent_as, "text.format")

    @property
    def needs_compiling(self) -> bool:
        refers = any(isinstance(item, Reference) for item in self.input)
        return (
            refers or super().needs_compiling or not {"text", "previous_response_id"}.isdisjoint(self.model_fields_set)
        )

    def conversation(self, turns: list[Turn]) -> Conversation:
        arguments, effort = self.chat_template_kwargs, self.reasoning.effort
        return Conversation(
            turns, self._tool_use(), template_arguments=arguments, reasoning_effort=effort, param="input"
        )

    def _tool_use(self) -> ToolUse:
        tools = [tool.as_tool(f"tools[{n}]") for n, tool in enumerate(self.tools) if not isinstance(tool, HostedTool)]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return tool_use(tools, [] if choice == "none" else None, choice == "required", parallel, "tool_choice")
        if choice.type == "allowed_tools":
            names = [each.name or "" for each in choice.tools if _kind(each) != "hosted"]
            return tool_use(tools, names, choice.mode == "required", parallel, "tool_choice")
        if _kind(choice) == "hosted":
            raise ApiError(400, f"Baton cannot run a {choice.type} tool; choose a function.", param="tool_choice")
        return tool_use(tools, [choice.name or "no tool"], True, False, "tool_choice")

    def echoed(self) -> Json:
        """Returns the request's fields that a response repeats."""
        as_sent = self.model_dump(
            include={"tools", "tool_choice", "text", "reasoning"}, exclude_unset=True, by_alias=True
        )
        tools = as_sent.pop("tools", [])
        for tool in tools:
            if tool["type"] == "custom" and "format" in tool:
                tool["format"] = tool["format"].get("grammar") or tool["format"]
            elif tool["type"] == "function":
                tool |= {"parameters": None, "strict": False} | tool
        plain = "instructions previous_response_id background metadata max_output_tokens truncation top_logprobs"
        plain += " parallel_tool_calls max_tool_calls prompt_cache_key"
        return {
            **{name: getattr(self, name) for name in plain.split()},
            "tool_choice": "auto",
            "reasoning": None,
            **as_sent,
            "text": {"format": {"type": "text"}} | as_sent.get("text", {}),
            "tools": [tool for tool in tools if _kind(tool) != "hosted"],
            "ignored_tools": [tool["type"] for tool in tools if _kind(tool) == "hosted"],
        }
