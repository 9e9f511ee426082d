"""Works out which tools a Responses request shows to the model, and which of them the model may call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from baton.router.apis.openai.responses.items import Item, Reference, ToolSearchOutputItem, ToolsItem
from baton.router.apis.openai.responses.tools import AnyTool, HostedTool, ResponseTool, qualified_name
from baton.router.apis.openai.tools import MAX_TOOLS, tool_use
from baton.router.errors import ApiError
from baton.router.text.conversation import ToolUse
from baton.router.validation import Body, within_schema_limit


class Choice(Body):
    type: str = Field(max_length=100)
    name: str | None = Field(None, max_length=200)
    namespace: str | None = Field(None, max_length=200)
    mode: Literal["auto", "required"] = "auto"
    tools: list["Choice"] = Field([], max_length=MAX_TOOLS)


ToolChoice = Literal["none", "auto", "required"] | Choice


def _for_model(definitions: list[AnyTool], param: str) -> Iterator[ResponseTool]:
    for index, definition in enumerate(definitions):
        if not isinstance(definition, HostedTool):
            yield from definition.for_model(param.format(index))


def _is_search(tool: ResponseTool) -> bool:
    return bool(tool.call_item["type"] == "tool_search_call")


def _with_paragraph(tool: ResponseTool, paragraph: str) -> ResponseTool:
    return replace(tool, description=f"{tool.description or ''}\n\n{paragraph}".lstrip())


def _with_deferred_tools_hidden(tools: list[ResponseTool], found: set[str]) -> list[ResponseTool]:
    """Leaves out the deferred tools that no search has found. The search's description says what it can find."""
    findable: dict[str, str] = {}
    for tool in (tool for tool in tools if tool.is_deferred):
        namespace = tool.call_item.get("namespace")
        findable[namespace or tool.name] = tool.about_namespace if namespace else tool.description or ""
    listing = "It can find:" + "".join(f"\n- {name}: {about}".removesuffix(": ") for name, about in findable.items())
    shown = (tool for tool in tools if not tool.is_deferred or tool.name in found)
    return [_with_paragraph(tool, listing) if findable and _is_search(tool) else tool for tool in shown]


def _with_namespaces_described(tools: list[ResponseTool]) -> Iterator[ResponseTool]:
    """Gives each namespace's description to its first tool. To repeat it for every tool would waste the context."""
    described: set[str] = set()
    for tool in tools:
        if tool.about_namespace and (namespace := tool.call_item["namespace"]) not in described:
            described.add(namespace)
            yield _with_paragraph(tool, f"About all {namespace} tools: {tool.about_namespace}")
        else:
            yield tool


def offered_tools(definitions: list[AnyTool], items: Sequence[Item | Reference]) -> list[ResponseTool]:
    """Returns the request's own tools, and then those that input items add. A later definition replaces an earlier."""
    tools = list(_for_model(definitions, "tools[{}]"))
    added: dict[str, ResponseTool] = {}
    found: set[str] = set()
    for item in items:
        if isinstance(item, ToolsItem):
            brought = {tool.name: tool for tool in _for_model(item.tools, "input")}
            added |= brought
            found.update(brought if isinstance(item, ToolSearchOutputItem) else ())
    tools = [tool for tool in tools if tool.name not in added] + list(added.values())
    if any(map(_is_search, tools)):
        tools = _with_deferred_tools_hidden(tools, found)
    tools = list(_with_namespaces_described(tools))
    if len(tools) > MAX_TOOLS:
        message = f"The model would see {len(tools):,} tools, and the limit is {MAX_TOOLS}; set defer_loading on some."
        raise ApiError(400, message, param="tools")
    if added:
        try:
            within_schema_limit([(tool.description, tool.parameters) for tool in tools])
        except ValueError as error:
            raise ApiError(400, f"The tools are too large: {error}.", param="input") from None
    return tools


def _names(choice: Choice, tools: list[ResponseTool]) -> list[str]:
    """Returns the model's names for the tools that a choice refers to, which are none for a hosted tool."""
    if choice.type == "namespace":
        members = [tool.name for tool in tools if tool.call_item.get("namespace", "") == choice.name]
        return members or [choice.name or "no namespace"]
    if choice.type not in ("function", "custom"):
        return [tool.name for tool in tools if tool.call_item["type"] == f"{choice.type}_call"]
    name = qualified_name(choice.namespace, choice.name or "no tool")
    if any(tool.name == name for tool in tools):
        return [name]
    return [tool.name for tool in tools if tool.call_item.get("name") == name] or [name]


def chosen_tools(tools: list[ResponseTool], choice: ToolChoice, parallel: bool) -> ToolUse:
    if isinstance(choice, str):
        return tool_use(tools, [] if choice == "none" else None, choice == "required", parallel, "tool_choice")
    if choice.type == "allowed_tools":
        names = [name for each in choice.tools for name in _names(each, tools)]
        return tool_use(tools, names, choice.mode == "required", parallel, "tool_choice")
    if not (names := _names(choice, tools)):
        message = f"tool_choice names a {choice.type} tool, but no such tool is run by the client; choose a function."
        raise ApiError(400, message, param="tool_choice")
    return tool_use(tools, names, True, False, "tool_choice")
