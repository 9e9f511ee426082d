"""Rewrites of a conversation into forms that more chat templates accept. None of them loses any text.

Each keeps the user's and the tools' messages in their order, since images are matched to their places by that. A
prompt's prefix stays cached as the conversation grows, except at the turn that first needs a further rewrite.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, takewhile, zip_longest

from baton.router.text.conversation import Turn, merged
from baton.router.text.formats import TOOL_RESPONSE, ToolFormat

Rewrite = Callable[[list[Turn], ToolFormat], list[Turn]]

_ACKNOWLEDGEMENT = Turn("assistant", "OK.")
"""Some templates demand an answer between a tool's result and the next user message, and refuse an empty one."""


def _leading_system(turns: list[Turn]) -> list[Turn]:
    return list(takewhile(lambda turn: turn.role == "system", turns))


def has_speaker(turn: Turn) -> bool:
    """Whether the model must see the message's `name`. In its own earlier messages, it would imitate a name as text."""
    return bool(turn.name) and turn.role in ("system", "user")


def names_as_text(turns: list[Turn], _: ToolFormat) -> list[Turn]:
    return [replace(t, content=f"{t.name}: {t.content}", name=None) if has_speaker(t) else t for t in turns]


def one_leading_system(turns: list[Turn], _: ToolFormat) -> list[Turn]:
    leading = _leading_system(turns)
    return [merged(leading), *turns[len(leading) :]] if leading else turns


def late_system_as_user(turns: list[Turn], _: ToolFormat) -> list[Turn]:
    """Makes each later system message a user's, in its place. One between a call and its results follows those."""
    result = _leading_system(turns)
    waiting: list[Turn] = []
    for turn in turns[len(result) :]:
        if turn.role == "system":
            waiting.append(replace(turn, role="user"))
        elif turn.role == "tool":
            result.append(turn)
        else:
            result += [*waiting, turn]
            waiting = []
    return result + waiting


def leading_system_as_user(turns: list[Turn], _: ToolFormat) -> list[Turn]:
    """Puts the system prompt at the start of the first user message."""
    if not (end := len(_leading_system(turns))):
        return turns
    if end < len(turns) and turns[end].role == "user":
        end += 1
    return [replace(merged(turns[:end]), role="user"), *turns[end:]]


def _as_user_text(results: list[Turn]) -> Turn:
    return Turn("user", "\n".join(TOOL_RESPONSE.format(turn.content) for turn in results))


def _with_results_as_text(turns: list[Turn], keeps_those_after_calls: bool) -> list[Turn]:
    result: list[Turn] = []
    for are_results, (*run,) in groupby(turns, lambda turn: turn.role == "tool"):
        is_kept = not are_results or (keeps_those_after_calls and result and result[-1].calls)
        result += run if is_kept else [_as_user_text(run)]
    return result


def stray_results_as_text(turns: list[Turn], _: ToolFormat) -> list[Turn]:
    """Makes user text of the results that do not follow a message with calls."""
    return _with_results_as_text(turns, keeps_those_after_calls=True)


def results_as_text(turns: list[Turn], _: ToolFormat) -> list[Turn]:
    return _with_results_as_text(turns, keeps_those_after_calls=False)


def _with_calls_in_content(turn: Turn, tool_format: ToolFormat) -> Turn:
    calls = tool_format.write([(call.name, call.arguments) for call in turn.calls])
    return replace(turn, content=f"{turn.content}\n{calls}" if turn.content else calls, calls=())


def calls_as_text(turns: list[Turn], tool_format: ToolFormat) -> list[Turn]:
    """Writes each call into its message's content, as the model would have generated it."""
    return [_with_calls_in_content(turn, tool_format) if turn.calls else turn for turn in turns]


def no_content_beside_calls(turns: list[Turn], tool_format: ToolFormat) -> list[Turn]:
    """Makes text of a message with both content and calls, or two messages if the format has no text before a call."""
    result = []
    for turn in turns:
        if not (turn.calls and turn.content):
            result.append(turn)
        elif tool_format.leads or tool_format.text_prefix:
            result += [replace(turn, calls=(), reasoning=None), replace(turn, content="")]
        else:
            result.append(_with_calls_in_content(turn, tool_format))
    return result


def no_content_beside_earlier_calls(turns: list[Turn], tool_format: ToolFormat) -> list[Turn]:
    """Separates content from calls only before the last answer, where some templates drop it as old reasoning."""
    end = max((place for place, turn in enumerate(turns) if turn.role == "assistant" and not turn.calls), default=0)
    return no_content_beside_calls(turns[:end], tool_format) + turns[end:]


def one_call_each(turns: list[Turn], _: ToolFormat) -> list[Turn]:
    """Splits parallel calls into a message for each, which comes right before its result."""
    exchanges: list[list[Turn]] = []
    for turn in turns:
        if turn.role != "tool" or not exchanges:
            exchanges.append([])
        exchanges[-1].append(turn)
    return [turn for first, *results in exchanges for turn in _interleaved(first, results)]


def _interleaved(turn: Turn, results: list[Turn]) -> list[Turn]:
    if len(turn.calls) < 2:
        return [turn, *results]
    places = {result.call_id: place for place, result in enumerate(results)}
    first, *others = sorted(turn.calls, key=lambda call: places.get(call.id, len(results)))
    calls = [replace(turn, calls=(first,)), *(Turn("assistant", "", calls=(call,)) for call in others)]
    return [each for pair in zip_longest(calls, results) for each in pair if each]


def alternating_roles(turns: list[Turn], _: ToolFormat) -> list[Turn]:
    """Merges neighbours with the same role, and adds a message where the user's or the assistant's is missing."""
    result: list[Turn] = []
    said = (turn for turn in turns if turn.role != "assistant" or turn.content or turn.calls)
    for role, (*run,) in groupby(said, lambda turn: turn.role):
        if role == "assistant" and (not result or result[-1].role == "system"):
            result.append(Turn("user", ""))
        elif role == "user" and result and (result[-1].role == "tool" or result[-1].calls):
            result.append(_ACKNOWLEDGEMENT)
        result += run if role == "tool" else [merged(run)]
    return result


REWRITES: tuple[Rewrite, ...] = (
    names_as_text,
    one_leading_system,
    late_system_as_user,
    stray_results_as_text,
    no_content_beside_earlier_calls,
    no_content_beside_calls,
    one_call_each,
    alternating_roles,
    leading_system_as_user,
    calls_as_text,
    results_as_text,
    alternating_roles,
)
"""The mildest come first. Together they leave only text, from the user and the assistant in turn."""
