"""Fits a conversation to a chat template, so that all of its text reaches the model.

One rule serves every template. The conversation is rendered with a sentinel for each text. While the template refuses
it or leaves a sentinel out, the next of `REWRITES` is applied. Then each rewrite that proves needless is taken back.
"""

from itertools import dropwhile
from typing import Any

from baton.protocol.escapes import unescaped
from baton.router.errors import ApiError
from baton.router.text.chat_template import PROBE_SCHEMA, ChatTemplate
from baton.router.text.conversation import Call, Tool, Turn
from baton.router.text.rewrites import REWRITES, Rewrite, has_speaker
from baton.router.text.sentinels import Sentinels
from baton.router.text.tool_definitions import definition

_QUOTED_CHARACTERS = 40


def fitted(turns: list[Turn], template: ChatTemplate, arguments: dict[str, Any], param: str) -> list[Turn]:
    """Returns the turns in a form that the template renders whole, when it is given these `arguments`."""
    trial = _Trial(turns, template, arguments)
    if (left_out := trial.left_out(trial.turns)) == []:
        return turns
    rewrites: list[Rewrite] = []
    tried = trial.turns
    for rewrite in REWRITES:
        if (rewritten := rewrite(tried, template.format)) == tried:
            continue
        tried = rewritten
        rewrites.append(rewrite)
        if (still_left_out := trial.left_out(tried)) == []:
            return _applied(_needed(rewrites, trial, template), turns, template)
        left_out = still_left_out or left_out
    if left_out:
        message = f"The chat template leaves out {left_out[0]}; send the request without it, or use another template."
        raise ApiError(400, message, param=param)
    return turns  # the template has refused every form, and will give its reason for this one


def _applied(rewrites: list[Rewrite], turns: list[Turn], template: ChatTemplate) -> list[Turn]:
    for rewrite in rewrites:
        turns = rewrite(turns, template.format)
    return turns


def _needed(rewrites: list[Rewrite], trial: "_Trial", template: ChatTemplate) -> list[Rewrite]:
    for place in reversed(range(len(rewrites) - 1)):
        fewer = rewrites[:place] + rewrites[place + 1 :]
        if trial.left_out(_applied(fewer, trial.turns, template)) == []:
            rewrites = fewer
    return rewrites


class _Trial:
    """A conversation with a sentinel in place of each of its texts, calls and tools."""

    def __init__(self, turns: list[Turn], template: ChatTemplate, arguments: dict[str, Any]) -> None:
        self._template = template
        self._sentinels = Sentinels()
        self.turns = list(map(self._turn, turns))
        self._arguments = dict(arguments)
        if "tools" in arguments:
            self._arguments["tools"] = [definition(Tool(self._sentinels.new("the tools"), "?", PROBE_SCHEMA))]
        later = [turn for turn in dropwhile(lambda turn: turn.role == "system", self.turns) if turn.content.strip()]
        self._first_text = later[0].content if later else ""
        self._late_system = [turn.content for turn in later if turn.role == "system"][:1]

    def _turn(self, turn: Turn) -> Turn:
        new = self._sentinels.new
        content = turn.content[:1]
        if turn.content and not turn.content.isspace():
            content = new(f"the {turn.role} message that begins {unescaped(turn.content[:_QUOTED_CHARACTERS])!r}")
        calls = []
        for call in turn.calls:
            subject = f"the call of {unescaped(call.name[:_QUOTED_CHARACTERS])!r}"
            calls.append(Call(call.id, new(subject), {"key": new(subject)}))
        name = new(f"the name of a {turn.role} message") if has_speaker(turn) else turn.name
        return Turn(turn.role, content, name, turn.reasoning and "?", tuple(calls), turn.call_id)

    def left_out(self, turns: list[Turn]) -> list[str] | None:
        """Returns what is missing from the prompt for this form of `self.turns`, or None if the template refuses it.

        A late system message also counts as missing if it is moved to the start, where it would void the prefix cache.
        """
        try:
            prompt = self._template.render_turns(turns, **self._arguments)
        except Exception:  # a template is a program, and may fail in any way
            return None
        is_moved = any(prompt.find(text) < prompt.find(self._first_text) for text in self._late_system)
        return self._sentinels.missing(prompt) or (["a later system message"] if is_moved else [])
