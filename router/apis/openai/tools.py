"""The request fields for tool calling."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from baton.router.apis.openai.structured import MAX_REGEX_LENGTH, Schema
from baton.router.errors import ApiError
from baton.router.text.conversation import CUSTOM_INPUT, Tool, ToolUse
from baton.router.text.formats import NAME
from baton.router.validation import Body, Json, from_json_text

MAX_TOOLS = 512
MAX_LARK_LENGTH = 100_000
Name = Annotated[str, Field(pattern=f"^{NAME}$")]


def _takes_an_object(schema: Json) -> Json:
    if schema.get("type", "object") != "object":
        raise ValueError('a function\'s parameters must have the type "object"')
    return schema


Parameters = Annotated[Schema, AfterValidator(_takes_an_object)]


class Function(Body):
    name: Name
    description: str | None = None
    parameters: Parameters | None = None
    strict: bool = False
    """If true, a call's arguments always fit the schema."""

    def as_tool(self, param: str) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict, param=param)


class InputGrammar(Body):
    syntax: Literal["regex", "lark"]
    definition: str = Field(max_length=MAX_LARK_LENGTH)

    @model_validator(mode="after")
    def _within_the_limit_of_a_pattern(self) -> "InputGrammar":
        if self.syntax == "regex" and len(self.definition) > MAX_REGEX_LENGTH:
            raise ValueError(f"a regular expression may have at most {MAX_REGEX_LENGTH:,} characters")
        return self


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None


class Custom(Body):
    """A tool that takes free text."""

    name: Name
    description: str | None = None
    format: InputFormat = InputFormat()

    def as_tool(self, param: str) -> Tool:
        grammar, description, lark = self.format.grammar, self.description, None
        text = {"type": "string"}
        if grammar and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar:
            lark = grammar.definition
            description = f"{description or ''}\n\n`{CUSTOM_INPUT}` must follow this Lark grammar:\n{lark}".lstrip()
        schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return Tool(self.name, description, schema, strict=True, custom=True, param=param, input_grammar=lark)


class FunctionTool(Body):
    type: Literal["function"]
    function: Function


class CustomTool(Body):
    type: Literal["custom"]
    custom: Custom


def _function_by_default(tool: Any) -> Any:
    return tool | {"type": tool.get("type") or "function"} if isinstance(tool, dict) else tool


AnyTool = Annotated[FunctionTool | CustomTool, Field(discriminator="type"), BeforeValidator(_function_by_default)]


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[AnyTool] = Field(max_length=MAX_TOOLS)


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


_ObjectChoice = Annotated[FunctionTool | CustomTool | AllowedChoice, Field(discriminator="type")]
ToolChoice = (
    Literal["none", "auto", "required", "any"] | Annotated[_ObjectChoice, BeforeValidator(_function_by_default)]
)


def earlier_arguments(given: Any) -> Json:
    """Reads the arguments of a call in the history.

    The model may have written something other than an object, or `max_tokens` may have cut it short. That must not end
    the conversation, so the model is shown the text as it is.
    """
    with suppress(ValueError):
        if (arguments := from_json_text(given or {})) is None or isinstance(arguments, dict):
            return arguments or {}
    return {"unfinished": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}


def inner(tool: FunctionTool | CustomTool) -> Function | Custom:
    return tool.function if isinstance(tool, FunctionTool) else tool.custom


def chosen(choice: ToolChoice) -> tuple[list[str] | None, bool]:
    """Returns the names that may be called (None for all), and whether a call is required."""
    if isinstance(choice, str):
        return [] if choice == "none" else None, choice in ("required", "any")
    if isinstance(choice, AllowedChoice):
        return [inner(tool).name for tool in choice.allowed_tools.tools], choice.allowed_tools.mode == "required"
    return [inner(choice).name], True


def tool_use(tools: Sequence[Tool], names: list[str] | None, required: bool, parallel: bool, param: str) -> ToolUse:
    by_name = {tool.name: tool for tool in tools}
    if repeated := next((tool for tool in tools if by_name[tool.name] is not tool), None):
        raise ApiError(400, f"Two tools are named {repeated.name}; rename one.", param=repeated.param)
    if unknown := [name for name in names or () if name not in by_name]:
        raise ApiError(400, f"{param} names {unknown[0]}, which is not among the tools; add it.", param=param)
    wanted = set(by_name if names is None else names)
    allowed = tuple(tool for tool in tools if tool.name in wanted)
    if required and not allowed:
        raise ApiError(400, f"{param} requires a call, but there is no tool to call; add one.", param=param)
    return ToolUse(tuple(tools) if allowed else (), allowed, required, parallel)
