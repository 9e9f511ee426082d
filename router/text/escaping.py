"""Prevents special-token injection: client text never becomes a marker, whatever the chat template does to it.

A marker is a token that gives a prompt its structure, such as `<|im_start|>` (see `markers.py`). A guard character is
inserted after the first character of each marker in the text, and of each partial marker that the template could
complete. Guards are removed when the prompt is tokenized, so a needless one changes no token.
"""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from baton.protocol.escapes import GUARD, quoted
from baton.router.text.conversation import Call, Conversation, Tool, Turn
from baton.router.text.formats import THINKINGS
from baton.router.text.markers import Markers, any_of, shape_of, starts_of
from baton.router.text.placeholders import MARK_PATTERN, has_placeholders

_SLICE_CHARACTERS = 1 << 16
"""A regular expression search holds the GIL, so it is given only this many characters at a time."""
_MAX_CUTS = 64
_CLOSING_OF = {each.opening: each.closing for each in THINKINGS.values() if not each.bridge}
"""These markers may stay unescaped in an assistant message. Harmony's never do, because they also end a turn."""
_OPENING = re.compile("|".join(map(re.escape, _CLOSING_OF)))
_CLOSING = re.compile("|".join(map(re.escape, _CLOSING_OF.values())))
_KEPT_IMAGE_MARK = re.compile(f"({MARK_PATTERN})")
_LIGATURES = "(?-i:[ß\ufb00-\ufb06])"
"""A template's `upper` filter turns each of these characters into several ASCII letters."""

# These patterns find, in a template's source, where it splits client text and what it writes right beside that text.
_CUT = re.compile(r"""(?:split|replace|partition|remove\w{6})\(\s?(['"])((?:\\.|(?!\1)[^\\]){1,8})""")
_UNKNOWN_CUT = re.compile(r"(?:split|replace|partition)\(\s?[\w()]|splitlines")
_STRIPPED = re.compile(r"""(?:strip|trim)\(\s?['"]([^'"\\]{1,16})""")
_BEFORE_VALUE = re.compile(r"""([^\w\s'"{}][^\s'"{}]{0,40})(?:\{\{|['"]\s{0,8}(?:[+~]|-?\}\}))""")
_AFTER_VALUE = re.compile(r"""(?:\}\}|(?:[+~]|\{\{-?)\s{0,8}['"])([^\s'"{}]{1,40})""")


class Escaper:
    """Escapes the markers of one model in client text, for one chat template."""

    def __init__(self, markers: Markers, template_source: str) -> None:
        self._starts = re.compile(starts_of(markers.shapes, _cuts(template_source)))
        self._completion = re.compile(rf"\s*+(?=(?i:{_completions(markers.shapes, template_source)})).")

    def conversation(self, conversation: Conversation) -> Conversation:
        """Returns the conversation with every string escaped that the template can see."""
        return replace(
            conversation,
            turns=list(map(self._turn, conversation.turns)),
            tools=replace(conversation.tools, shown=tuple(map(self._tool, conversation.tools.shown))),
            template_arguments={name: self._value(value) for name, value in conversation.template_arguments.items()},
        )

    def _turn(self, turn: Turn) -> Turn:
        if turn.role == "assistant":
            content = self._text_except(_split_at_reasoning_markers(turn.content))
        elif has_placeholders(turn.content):
            content = self._text_except(_KEPT_IMAGE_MARK.split(turn.content))
        else:
            content = self._text(turn.content)
        calls = tuple(Call(self._text(c.id), self._text(c.name), self._value(c.arguments)) for c in turn.calls)
        name, reasoning, call_id = (each and self._text(each) for each in (turn.name, turn.reasoning, turn.call_id))
        return Turn(turn.role, content, name, reasoning, calls, call_id)

    def _tool(self, tool: Tool) -> Tool:
        name, description, parameters = map(self._value, (tool.name, tool.description, tool.parameters))
        return replace(tool, name=name, description=description, parameters=parameters)

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return {self._text(key): self._value(each) for key, each in value.items()}
        return list(map(self._value, value)) if isinstance(value, list) else value

    def _text_except(self, pieces: list[str]) -> str:
        """Joins the pieces, and escapes all but those at the odd indices."""
        return "".join([piece if index % 2 else self._text(piece) for index, piece in enumerate(pieces)])

    def _text(self, text: str) -> str:
        if len(text) > _SLICE_CHARACTERS:  # a marker that spans two slices is guarded as a partial marker
            starts = range(0, len(text), _SLICE_CHARACTERS)
            return "".join([self._text(text[start : start + _SLICE_CHARACTERS]) for start in starts])
        text = quoted(text)
        completion = self._completion.match(text)
        if self._starts.search(text):
            text = self._starts.sub(rf"\g<0>{GUARD}", text)
        return text[: completion.end()] + GUARD + text[completion.end() :] if completion else text


def _split_at_reasoning_markers(answer: str) -> list[str]:
    """Splits an answer so that the markers around the reasoning at its start are at the odd indices.

    Any other marker is only mentioned, and a template that took it for one would drop the text before it. If the
    template had opened the reasoning, the answer has only the closing marker, which no space or quote comes before.
    """
    opening, closing = _OPENING.search(answer), _CLOSING.search(answer)
    if opening and not answer[: opening.start()].strip():
        closing = re.search(re.escape(_CLOSING_OF[opening[0]]), answer)
        markers = [opening, closing] if closing else [opening]
    elif closing and not (opening and opening.start() < closing.start()):
        markers = [] if answer.endswith((" ", "`", "'", '"'), 0, closing.start()) else [closing]
    else:
        markers = []
    edges = [0, *(edge for marker in markers for edge in marker.span()), len(answer)]
    return [answer[start:end] for start, end in pairwise(edges)]


def _cuts(source: str) -> str:
    """Returns a pattern for the places at which the template may cut a text, and so join it to another."""
    if _UNKNOWN_CUT.search(source):
        return "(?:)"
    cuts = set("".join(_STRIPPED.findall(source)))
    for _, literal in _CUT.findall(source):
        with suppress(UnicodeError):
            cuts.add(literal.encode("ascii", "backslashreplace").decode("unicode-escape"))
    shapes = sorted(shape_of(cut) for cut in cuts if cut)[:_MAX_CUTS]
    return rf"{_LIGATURES}|\s*?(?:{any_of(shapes)}|{any_of(shapes, in_part=True)}\Z)"


def _completions(shapes: list[str], source: str) -> str:
    """Returns a pattern for text that completes a marker which the template begins, as in `'<' ~ key ~ '>'`."""
    befores = {text[start:] for text in set(_BEFORE_VALUE.findall(source)) for start in range(len(text))}
    afters = {text[: end + 1] for text in set(_AFTER_VALUE.findall(source)) for end in range(len(text))}
    rests = {shape[start:] for shape in shapes for start in range(1, len(shape)) if shape[:start] in befores}
    middles = {rest[:end] for rest in rests for end in range(1, len(rest)) if rest[end:] in afters}
    return "|".join([any_of(rests), *(rf"{any_of([middle])}\s*+\Z" for middle in sorted(middles))])
