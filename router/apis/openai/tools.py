"""The request fields for tool calling."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from baton.router.apis.openai.structured import MAX_REGEX_LENGTH, Schema
from baton.router.errors import ApiError
from baton.router.text.conversation import CUSTOM_INPUT, Tool, ToolUse
from baton.router.text.formats import NAME
from baton.router.validation import Body, Json

MAX_TOOLS = 512
Name = Annotated[str, Field(pattern=f"^{NAME}$")]


def _takes_an_object(schema: Json) -> Json:
    if schema.get("type", "object") != "object":
        raise ValueError('a function\'s parameters must have the type "object"')
    return schema


class Function(Body):
    name: Name
    description: str | None = None
    parameters: Annotated[Schema, AfterValidator(_takes_an_object)] | None = None
    strict: bool = False
    """If true, a call's arguments always fit the schema."""

    def as_tool(self, param: str) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict, param=param)


class InputGrammar(Body):
    syntax: Literal["regex"]
    definition: str = Field(max_length=MAX_REGEX_LENGTH)


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None


class Custom(Body):
    """A tool that takes free text."""

    name: Name
    description: str | None = None
    format: InputFormat = InputFormat()

    def as_tool(self, param: str) -> Tool:
        grammar = self.format.grammar
        text = {"type": "string"} | ({"pattern": f"^(?:{grammar.definition})$"} if grammar else {})
        schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return Tool(self.name, self.description, schema, strict=True, custom=True, param=param)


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


def inner(tool: FunctionTool | CustomTool) -> Function | Custom:
    return tool.function if isinstance(tool, FunctionTool) else tool.custom


def chosen(choice: ToolChoice) -> tuple[list[str] | None, bool]:
    """Returns the names that may be called (None for all), and whether a call is required."""
    if isinstance(choice, str):
        return [] if choice == "none" else None, choice in ("required", "any")
    if isinstance(choice, AllowedChoice):
        return [inner(tool).name for tool in choice.allowed_tools.tools], choice.allowed_tools.mode == "required"
    return [inner(choice).name], True


def tool_use(tools: list[Tool], names: list[str] | None, required: bool, parallel: bool, param: str) -> ToolUse:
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
