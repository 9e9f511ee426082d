"""Renders a conversation to a prompt, and works out which markup the answer may have."""

from dataclasses import replace
from typing import Any

from baton.protocol.escapes import unescaped
from baton.router.errors import ApiError
from baton.router.text.chat_template import ChatTemplate
from baton.router.text.conversation import Conversation, Turn
from baton.router.text.fitting import fitted
from baton.router.text.formats import Thinking, ToolFormat
from baton.router.text.parser import OutputSyntax
from baton.router.text.rewrites import calls_as_text, results_as_text
from baton.router.text.tool_definitions import fitted_definitions, instructions

_CUT_HERE = "CUT_THE_PROMPT_HERE_7f3a"
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def render_prompt(conversation: Conversation, template: ChatTemplate) -> str:
    """Applies the chat template. Client text is escaped in the result, so only `encode_prompt` may tokenize it."""
    try:
        conversation = template.escaper.conversation(conversation)
    except RecursionError:
        raise ApiError(400, "The request is nested too deeply; flatten it.", param=conversation.param) from None
    arguments = _effort_arguments(conversation.reasoning_effort, template) | conversation.template_arguments
    arguments["add_generation_prompt"] = conversation.ending == "new turn"
    turns = _with_tool_use(_with_cut(conversation), template)
    if tools := conversation.tools.shown:
        if template.shows_tools:
            arguments["tools"] = fitted_definitions(tools, template, arguments)
        else:
            turns = _with_instructions(turns, instructions(tools, template.format))
    turns = fitted(turns, template, arguments, conversation.param)
    try:
        prompt = template.render_turns(turns, **arguments)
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
        is_open = thinking is not None and _is_unclosed(final_text, thinking)
        tool_format = replace(tool_format, text_prefix="")
        if not is_open:
            thinking = None
    elif thinking and not thinking.bridge and prompt_end.endswith(thinking.closing):
        thinking = None
    tools = {tool.name: tool for tool in conversation.tools.allowed}
    earlier_calls = sum(len(turn.calls) for turn in conversation.turns)
    return OutputSyntax(tool_format, thinking, is_open, tools, is_document, earlier_calls, conversation.thinking_budget)


def _is_unclosed(answer: str, thinking: Thinking) -> bool:
    return answer.lstrip().startswith(thinking.opening) and thinking.closing not in answer


def _effort_arguments(effort: str | None, template: ChatTemplate) -> dict[str, Any]:
    """Returns the reasoning effort as template arguments, under each name that templates know it by."""
    if effort is None:
        return {}
    level = _HARMONY_EFFORTS.get(effort, effort) if template.format.text_prefix else effort
    if not template.takes_effort(level):
        level = "high"  # some templates accept only "high" and "none"
    return {"reasoning_effort": level, "enable_thinking": effort != "none", "thinking": effort != "none"}


def _with_cut(conversation: Conversation) -> list[Turn]:
    """Returns the turns, with a mark at the end of the last if the model is to continue it."""
    if conversation.ending != "continue":
        return conversation.turns
    *earlier, last = conversation.turns
    if last.calls:
        message = "A message with tool calls cannot be continued; send their results."
        raise ApiError(400, message, param="continue_final_message")
    return [*earlier, replace(last, content=last.content + _CUT_HERE)]


def _with_tool_use(turns: list[Turn], template: ChatTemplate) -> list[Turn]:
    """Returns the turns with their calls and results in the format that the model is to use."""
    if not any(turn.calls or turn.role == "tool" for turn in turns):
        return turns
    turns = _with_own_ids(turns, template.format)
    if template.writes_calls:
        return turns
    turns = calls_as_text(turns, template.format)
    return turns if template.shows_tools else results_as_text(turns, template.format)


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


def _with_instructions(turns: list[Turn], instructions: str) -> list[Turn]:
    first, *rest = turns
    if first.role == "system":
        return [replace(first, content=f"{first.content}\n\n{instructions}"), *rest]
    return [Turn("system", instructions), *turns]
