"""The tool definitions of a Responses request, and the function as which the model sees each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from baton.router.apis.openai.responses.builtin_tools import BUILTIN_TOOLS
from baton.router.apis.openai.tools import MAX_TOOLS, Custom, Function, InputFormat, Name, Parameters
from baton.router.text.conversation import Tool
from baton.router.validation import Body, Json, within_schema_limit

_MAX_NAME_LENGTH = 128


@dataclass(frozen=True)
class ResponseTool(Tool):
    call_item: Json = field(default_factory=dict)
    """The fields that identify this tool in the item of a call, such as `type`, `name` and `namespace`."""
    is_deferred: bool = False
    """Whether it should stay out of the prompt until a tool search has found it."""
    about_namespace: str = ""
    """The description of its namespace, which the model is shown once for all of that namespace's tools."""


def qualified_name(namespace: str | None, name: str) -> str:
    """Returns a tool's name for the model, which knows no namespaces. `functions` is OpenAI's default one."""
    if not namespace or namespace == "functions":
        return name
    whole = f"{namespace.removesuffix('__')}__{name}"
    if len(whole) <= _MAX_NAME_LENGTH:
        return whole
    return f"{sha256(whole.encode()).hexdigest()[:8]}_{whole[9 - _MAX_NAME_LENGTH :]}"


def call_item(name: str, tools: Mapping[str, Tool]) -> Json:
    """Returns the fields that identify the tool which the model has called by this name."""
    if isinstance(tool := tools.get(name), ResponseTool):
        return tool.call_item
    # A model that writes freely may leave out the namespace.
    unknown = {"type": "function_call", "name": name}
    items = (tool.call_item for tool in tools.values() if isinstance(tool, ResponseTool))
    namesakes = [item for item in items if item.items() >= unknown.items()]
    return namesakes[0] if len(namesakes) == 1 else unknown


class _Definition(Body):
    def listed(self) -> Json:
        """Returns the definition as a response repeats it."""
        return self.model_dump(exclude_unset=True, by_alias=True)


class FlatFunction(Function, _Definition):
    type: Literal["function"]
    defer_loading: bool = False

    def for_model(self, param: str) -> Iterator[ResponseTool]:
        item = {"type": "function_call", "name": self.name}
        yield ResponseTool(**vars(self.as_tool(param)), call_item=item, is_deferred=self.defer_loading)

    def listed(self) -> Json:
        return {"parameters": None, "strict": False} | super().listed()


def _nested(format_: Any) -> Any:
    is_flat = isinstance(format_, dict) and format_.get("type") == "grammar" and "grammar" not in format_
    return {"type": "grammar", "grammar": format_} if is_flat else format_


class FlatCustom(Custom, _Definition):
    type: Literal["custom"]
    format: Annotated[InputFormat, BeforeValidator(_nested)] = InputFormat()
    defer_loading: bool = False

    def for_model(self, param: str) -> Iterator[ResponseTool]:
        item = {"type": "custom_tool_call", "name": self.name}
        yield ResponseTool(**vars(self.as_tool(param)), call_item=item, is_deferred=self.defer_loading)

    def listed(self) -> Json:
        fields = super().listed()
        if grammar := fields.get("format", {}).get("grammar"):
            fields["format"] = {"type": "grammar"} | grammar
        return fields


class Namespace(_Definition):
    """A group of tools, such as those of one MCP server."""

    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: list[Annotated[FlatFunction | FlatCustom, Field(discriminator="type")]] = Field(max_length=MAX_TOOLS)

    def for_model(self, param: str) -> Iterator[ResponseTool]:
        for index, member in enumerate(self.tools):
            (tool,) = member.for_model(f"{param}.tools[{index}]")
            name, item = qualified_name(self.name, tool.name), tool.call_item | {"namespace": self.name}
            yield replace(tool, name=name, call_item=item, about_namespace=self.description)

    def listed(self) -> Json:
        return super().listed() | {"description": self.description, "tools": [tool.listed() for tool in self.tools]}


class Skill(Body):
    name: str
    description: str = ""
    path: str


class ShellEnvironment(Body):
    skills: list[Skill] = []


class Builtin(_Definition):
    """A tool that the API defines, and that the client runs."""

    type: Literal["tool_search", "shell", "local_shell", "apply_patch"]
    description: str | None = None
    parameters: Parameters | None = None
    environment: ShellEnvironment | None = None

    def for_model(self, param: str) -> Iterator[ResponseTool]:
        builtin = BUILTIN_TOOLS[self.type]
        description, parameters = self.description or builtin.description, self.parameters or builtin.parameters
        if self.environment and (skills := self.environment.skills):
            description += "\n\nTo use one of these skills, read SKILL.md in its folder:"
            description += "".join(f"\n- {skill.name} ({skill.path}): {skill.description}" for skill in skills)
        item = {"type": f"{self.type}_call", builtin.field: builtin.defaults, **builtin.item}
        yield ResponseTool(self.type, description, parameters, strict=not self.parameters, param=param, call_item=item)


class HostedTool(Body):
    """A tool that the server would have to run. It is left out of the prompt, and named in `ignored_tools`."""

    type: str = Field(max_length=100)


def kind_of(tool: Any) -> str:
    """Returns which class a definition has. It may be given as a model, or as it was sent."""
    fields = tool if isinstance(tool, dict) else dict(tool) if isinstance(tool, Body) else {}
    match fields:
        case {"type": "function" | "custom" as kind} | {"type": "namespace" as kind, "name": _}:
            return str(kind)
        case {"type": "shell", "environment": {"type": environment}} if environment != "local":
            return "hosted"
        case {"type": "tool_search", "execution": "client"} | {"type": "shell" | "local_shell" | "apply_patch"}:
            return "builtin"
    return "hosted"


AnyTool = Annotated[
    Annotated[FlatFunction, Tag("function")]
    | Annotated[FlatCustom, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[Builtin, Tag("builtin")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(kind_of),
]
Tools = Annotated[list[AnyTool], Field(max_length=MAX_TOOLS), BeforeValidator(within_schema_limit)]


def listed_tools(tools: list[AnyTool]) -> list[Json]:
    """Returns the definitions as they are stored and repeated. Hosted tools are left out, as they may hold secrets."""
    return [tool.listed() for tool in tools if not isinstance(tool, HostedTool)]
