"""The tool definitions that a chat template is given, and the instructions for a model whose template takes none.

Some templates write a schema in a notation of their own, which has no room for parts of it, or fails on them. Such a
tool gets its JSON Schema in its description as well.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from baton.protocol.escapes import unescaped
from baton.router.errors import ApiError
from baton.router.text.arguments.schemas import properties
from baton.router.text.arguments.syntax import dump
from baton.router.text.chat_template import QUESTION, ChatTemplate, Message
from baton.router.text.conversation import Tool
from baton.router.text.formats import ToolFormat
from baton.router.text.sentinels import Sentinels

_Form = Callable[[Tool], Tool]
_SCALAR_TYPES = ("string", "number", "integer", "boolean")
_KEYWORDS = {"type", "description", "title", "properties", "required", "nullable", "items", "enum", "default"}
"""A template can mistake a property with one of these names for a keyword."""
_CONSTRAINTS = {
    *("const", "default", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("multipleOf", "minLength", "maxLength", "minItems", "maxItems"),
}


def definition(tool: Tool) -> Message:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def instructions(tools: Sequence[Tool], tool_format: ToolFormat) -> str:
    listing = "\n".join(dump(definition(tool)["function"]) for tool in tools)
    example = tool_format.write([("function_name", {"parameter_name": "value"})])
    return (
        f"You can call these functions:\n{listing}\n\nTo call one, reply in exactly this form:\n{example}\n"
        "You will then be given its result. Once you have that, or if no function helps, answer directly."
    )


def fitted_definitions(tools: Sequence[Tool], template: ChatTemplate, arguments: dict[str, Any]) -> list[Message]:
    """Returns each tool in the first form from which the template shows every name, description and constraint."""

    def problem(form: _Form, tools: Sequence[Tool]) -> str | None:
        sentinels = Sentinels()
        definitions = [definition(form(_with_sentinels(tool, sentinels))) for tool in tools]
        try:
            prompt = template.render_turns([QUESTION], **arguments, tools=definitions)
        except Exception as error:  # a template is a program, and may fail in any way
            return unescaped(str(error))
        return "it leaves parts of it out" if sentinels.missing(prompt) else None

    def fitted(tool: Tool) -> Tool:
        for form in (_as_given, _completed, _with_schema_in_description, _simplified):
            if (cause := problem(form, [tool])) is None:
                return form(tool)
        raise ApiError(400, f"The chat template cannot show the tool {unescaped(tool.name)}: {cause}", param=tool.param)

    return list(map(definition, map(fitted, tools) if problem(_as_given, tools) is not None else tools))


def _as_given(tool: Tool) -> Tool:
    return tool


def _completed(tool: Tool) -> Tool:
    parameters = {"type": "object", "properties": {}, "required": []} | (tool.parameters or {})
    return replace(tool, description=tool.description or "", parameters=parameters)


def _with_schema_in_description(tool: Tool) -> Tool:
    description = f"{tool.description or ''} Its parameters, as a JSON Schema: {dump(tool.schema)}".lstrip()
    return replace(_completed(tool), description=description)


def _simplified(tool: Tool) -> Tool:
    """Leaves the template only the names of the parameters, and those types that need no further explanation."""
    plain = {}
    for name, schema in properties(tool.schema).items():
        kind = schema.get("type") if isinstance(schema, dict) else None
        plain[name] = {"description": ""} | ({"type": kind} if kind in _SCALAR_TYPES else {})
    required = names if isinstance(names := tool.schema.get("required"), list) else []
    parameters = {"type": "object", "properties": plain, "required": required}
    return replace(_with_schema_in_description(tool), parameters=parameters)


def _with_sentinels(tool: Tool, sentinels: Sentinels) -> Tool:
    """Returns the tool with a sentinel for each name, description, allowed value and constraint."""

    def value(given: Any) -> Any:
        return type(given)(sentinels.new()) if type(given) in (str, int, float) else given

    def member(name: str, schema: Any) -> tuple[str, Any]:
        """A property keeps its name where it can, and then the sentinel in its description stands for both."""
        if isinstance(schema, dict) and name in _KEYWORDS:
            schema = schema | {"description": "?"}
        return name if _is_described(schema) else sentinels.new(), walk(schema)

    def keyword(key: str, given: Any) -> Any:
        if key == "properties" and isinstance(given, dict):
            return dict(map(member, given, given.values()))
        if key == "enum" and isinstance(given, list):
            return list(map(value, given))
        if key in _CONSTRAINTS or (key == "description" and isinstance(given, str) and given):
            return value(given)
        return given if key == "examples" else walk(given)

    def walk(schema: Any) -> Any:
        if isinstance(schema, dict):
            return {key: keyword(key, given) for key, given in schema.items()}
        return list(map(walk, schema)) if isinstance(schema, list) else schema

    parameters = tool.parameters
    if parameters and _is_described(parameters) and parameters["description"] == tool.description:
        parameters = parameters | {"description": ""}  # pydantic gives a model's docstring in both places
    return replace(
        tool, name=sentinels.new(), description=keyword("description", tool.description), parameters=walk(parameters)
    )


def _is_described(schema: Any) -> bool:
    return isinstance(schema, dict) and isinstance(schema.get("description"), str) and bool(schema["description"])
