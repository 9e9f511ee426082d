"""Renders a conversation to a prompt, and works out which markup the answer may have.

Where a chat template cannot render part of a conversation, such as tools or a second system message, the conversation
is first rewritten into messages that it can.
"""

import json
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from baton.protocol.escapes import unescaped
from baton.router.errors import ApiError
from baton.router.text import xml_arguments
from baton.router.text.chat_template import ChatTemplate, Message
from baton.router.text.conversation import Call, Conversation, Tool, Turn
from baton.router.text.formats import TOOL_RESPONSE, ToolFormat
from baton.router.text.parser import OutputSyntax
from baton.router.text.placeholders import as_parts, has_placeholders

_CUT_HERE = "CUT_THE_PROMPT_HERE_7f3a"
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def render_prompt(conversation: Conversation, template: ChatTemplate) -> str:
    """Applies the chat template. Client text is escaped in the result, so only `encode_prompt` may tokenize it."""
    try:
        conversation = template.escaper.conversation(conversation)
    except RecursionError:
        raise ApiError(400, "The request is nested too deeply; flatten it.", param=conversation.param) from None
    tool_format = template.format
    tools = conversation.tools.shown
    turns = _with_own_ids(_with_one_system(conversation.turns, template), tool_format)
    if not template.writes_calls:
        turns = _calls_as_text(turns, tool_format)
    elif tool_format.between is None:
        turns = _one_call_each(turns)
    if tools and not template.shows_tools:
        turns = _with_instructions(turns, _tool_instructions(tools, tool_format), template.takes_system)
    if conversation.ending == "continue":
        turns = [*turns[:-1], replace(turns[-1], content=turns[-1].content + _CUT_HERE)]
    arguments = _effort_arguments(conversation.reasoning_effort, template) | conversation.template_arguments
    arguments["add_generation_prompt"] = conversation.ending == "new turn"
    if tools and template.shows_tools:
        arguments["tools"] = [_definition(tool, tool_format) for tool in tools]
    try:
        prompt = template.render([_message(turn, template) for turn in turns], **arguments)
    except Exception as error:  # a template is a program, and may fail in any way
        message = f"The chat template refused the messages: {unescaped(str(error))}"
        raise ApiError(400, message, param=conversation.param) from None
    if conversation.ending != "continue":
        return prompt
    if _CUT_HERE not in prompt:
        raise ApiError(400, "The chat template does not show the last message.", param="continue_final_message")
    return prompt.rpartition(_CUT_HERE)[0]


def output_syntax(
    conversation: Conversation, template: ChatTemplate, prompt_end: str, is_document: bool
) -> OutputSyntax:
    """Returns the markup to parse in the answer. `prompt_end` shows whether the template has opened the reasoning."""
    tool_format = template.format
    thinking = conversation.thinking or template.thinking
    prompt_end = prompt_end.rstrip()
    is_open = thinking is not None and prompt_end.endswith(thinking.opening)
    if conversation.ending == "continue":
        # Harmony's markers are escaped even in an assistant message, so there they open nothing.
        final_text = "" if thinking and thinking.bridge else conversation.turns[-1].content
        is_open = thinking is not None and final_text.rfind(thinking.opening) > final_text.rfind(thinking.closing)
        tool_format = replace(tool_format, text_prefix="")
        if not is_open:
            thinking = None
    elif thinking and not thinking.bridge and prompt_end.endswith(thinking.closing):
        thinking = None
    tools = {tool.name: tool for tool in conversation.tools.allowed}
    earlier_calls = sum(len(turn.calls) for turn in conversation.turns)
    return OutputSyntax(tool_format, thinking, is_open, tools, is_document, earlier_calls)


def _effort_arguments(effort: str | None, template: ChatTemplate) -> dict[str, Any]:
    """Returns the reasoning effort as template arguments, under each name that templates know it by."""
    if effort is None:
        return {}
    level = _HARMONY_EFFORTS.get(effort, effort) if template.format.text_prefix else effort
    if not template.takes_effort(level):
        level = "high"  # some templates accept only "high" and "none"
    return {"reasoning_effort": level, "enable_thinking": effort != "none", "thinking": effort != "none"}


def _message(turn: Turn, template: ChatTemplate) -> Message:
    message: Message = {"role": turn.role, "content": turn.content}
    if template.needs_parts or has_placeholders(turn.content):
        message["content"] = as_parts(turn.content)
    message |= {key: value for key, value in (("name", turn.name), ("tool_call_id", turn.call_id)) if value}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
        # Harmony's template calls it `thinking`, and refuses a message that has it beside both calls and content.
        if not (turn.calls and turn.content):
            message["thinking"] = turn.reasoning
    if turn.calls:
        encode = _dump if template.takes_arguments_as_text else dict
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": encode(call.arguments)}}
            for call in turn.calls
        ]
    return message


def _definition(tool: Tool, tool_format: ToolFormat) -> Message:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    if tool_format.text_prefix:  # Harmony's template needs a description
        function["description"] = tool.description or ""
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _with_one_system(turns: list[Turn], template: ChatTemplate) -> list[Turn]:
    """Moves and merges system messages, if the template would drop a late one or refuse a second one at the start."""
    if not any(turn.role == "system" for turn in turns[1:]):
        return turns
    if template.drops_late_system:
        turns = sorted(turns, key=lambda turn: turn.role != "system")
    leading = list(takewhile(lambda turn: turn.role == "system", turns))
    if len(leading) < 2 or template.takes_two_systems:
        return turns
    return [Turn("system", "\n\n".join(turn.content for turn in leading)), *turns[len(leading) :]]


def _with_own_ids(turns: list[Turn], tool_format: ToolFormat) -> list[Turn]:
    """Converts the ids of earlier tool calls, and of their results, to the form that the template requires."""
    ids: dict[str | None, str] = {}
    renamed = []
    number = 0
    for turn in turns:
        calls = tuple(replace(c, id=tool_format.own_id(c.id, c.name, n)) for n, c in enumerate(turn.calls, number))
        ids |= {old.id: new.id for old, new in zip(turn.calls, calls, strict=True)}
        number += len(calls)
        renamed.append(replace(turn, calls=calls, call_id=ids.get(turn.call_id, turn.call_id)) if ids else turn)
    return renamed


def _one_call_each(turns: list[Turn]) -> list[Turn]:
    """Splits parallel calls for a template that takes one per message. Each later call moves to before its result."""
    later: dict[str | None, Call] = {}
    result = []
    for turn in turns:
        if call := later.pop(turn.call_id, None):
            result.append(Turn("assistant", "", calls=(call,)))
        elif turn.role != "tool":
            result += [Turn("assistant", "", calls=(call,)) for call in later.values()]
            later = {call.id: call for call in turn.calls[1:]}
        result.append(replace(turn, calls=turn.calls[:1]))
    return result + [Turn("assistant", "", calls=(call,)) for call in later.values()]


def write_calls(calls: tuple[Call, ...], tool_format: ToolFormat) -> str:
    """Returns tool calls as the text that a model would generate in this format."""
    encode = xml_arguments.write if tool_format.xml_arguments else _dump
    written = (
        tool_format.head.replace("INDEX", str(index)).replace("NAME", call.name)
        + encode(call.arguments)
        + tool_format.tail
        for index, call in enumerate(calls)
    )
    return (
        tool_format.first
        + ("\n" if tool_format.between is None else tool_format.between).join(written)
        + tool_format.last
    )


def _calls_as_text(turns: list[Turn], tool_format: ToolFormat) -> list[Turn]:
    """Rewrites tool calls as assistant text and their results as user text, for a template with no tool support."""
    result = []
    for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
        if are_results:
            result.append(Turn("user", "\n".join(TOOL_RESPONSE.format(turn.content) for turn in run)))
            continue
        for turn in run:
            texts = filter(None, [turn.content, write_calls(turn.calls, tool_format) if turn.calls else ""])
            result.append(replace(turn, content="\n".join(texts), calls=()))
    return result


def _tool_instructions(tools: tuple[Tool, ...], tool_format: ToolFormat) -> str:
    listing = "\n".join(_dump(_definition(tool, tool_format)["function"]) for tool in tools)
    example = write_calls((Call("", "function_name", {"parameter_name": "value"}),), tool_format)
    return (
        f"You can call these functions:\n{listing}\n\nTo call one, reply in exactly this form:\n{example}\n"
        "You will then be given its result. Once you have that, or if no function helps, answer directly."
    )


def _with_instructions(turns: list[Turn], instructions: str, takes_system: bool) -> list[Turn]:
    first, *rest = turns
    if first.role == "system":
        return [replace(first, content=f"{first.content}\n\n{instructions}"), *rest]
    if takes_system:
        return [Turn("system", instructions), *turns]
    return [replace(first, content=f"{instructions}\n\n{first.content}"), *rest]


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
