"""Tells a model's thinking, text and tool calls apart while they stream. What is not understood is text."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from baton.router.text import xml_arguments
from baton.router.text.conversation import CUSTOM_INPUT, Tool
from baton.router.text.formats import Thinking, ToolFormat
from baton.router.text.reader import Reader, Reading

_PIECE = 512
"""A longer text is read in pieces, because each step copies what is left of its piece."""
_REREAD = 8192
"""How many characters of an answer's broken calls are read again, in case a whole call is among them."""


class CallStart(NamedTuple):
    number: int
    id: str
    name: str
    custom: bool


class Part(NamedTuple):
    kind: Literal["text", "reasoning", "call", "arguments"]
    text: str
    call: CallStart | None = None


@dataclass(frozen=True)
class OutputSyntax:
    """What may come in one answer."""

    format: ToolFormat
    thinking: Thinking | None = None
    starts_thinking: bool = False
    """The prompt has opened the thinking."""
    tools: dict[str, Tool] = field(default_factory=dict)
    is_document: bool = False
    """Text follows a grammar, so once it has begun, nothing in it is markup."""
    earlier_calls: int = 0

    @property
    def markup(self) -> str:
        thinking = self.thinking.opening + self.thinking.closing if self.thinking else ""
        return thinking + (self.format.markup if self.tools or self.format.text_prefix else "")


class OutputParser:
    def __init__(self, syntax: OutputSyntax) -> None:
        self.is_thinking = syntax.starts_thinking
        self.num_calls = 0
        self.call_is_open = False
        self._syntax = syntax
        self._reader = Reader()
        self._parts: list[Part] = []
        self._parameters: dict[str, xml_arguments.Parameters] = {}
        self._may_reread = _REREAD
        self._plain = 1
        """How many of the next characters are text, if no markup starts here."""
        self._steps = self._parse()

    def feed(self, text: str, ended: bool) -> list[Part]:
        for start in range(0, len(text) or 1, _PIECE):
            self._reader.text += text[start : start + _PIECE]
            self._reader.ended = ended and start + _PIECE >= len(text)
            next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def _emit(self, kind: Literal["text", "reasoning", "arguments"], text: str, call: CallStart | None = None) -> None:
        if text:
            self._parts.append(Part(kind, text, call))

    def _parse(self) -> Reading[None]:
        """A line break next to markup belongs to the markup, unless there is text on both sides."""
        reader, syntax, form = self._reader, self._syntax, self._syntax.format
        spoke = after_markup = after_call = False
        if self.is_thinking:
            after_markup = yield from self._think()
        while True:
            space = yield from reader.spaces()
            if not reader.text:
                self._emit("text", "" if after_markup else space)
                return
            may_call = syntax.tools and not (spoke and (form.leads or syntax.is_document))
            if (
                syntax.thinking
                and (not spoke or syntax.thinking.bridge)
                and (yield from reader.literal(syntax.thinking.opening))
            ):
                after_markup = yield from self._think()
            elif may_call and (yield from self._call(after_call)):
                after_markup = after_call = True
            elif (after_call and (yield from reader.match(form.closing_pattern))) or (
                form.framing and (yield from reader.match(form.framing))
            ):
                after_markup = True
            else:
                space = space if spoke or not after_markup else space.rpartition("\n")[2]
                self._emit("text", space + reader.cut(self._plain))
                self._plain = 1
                spoke, after_markup, after_call = True, False, False
                watches = form.text_prefix or (syntax.tools and not form.leads and not syntax.is_document)
                yield from reader.until(
                    [form.trigger, *form.other_triggers] if watches else [], lambda text: self._emit("text", text)
                )

    def _think(self) -> Reading[bool]:
        reader, thinking = self._reader, self._syntax.thinking
        assert thinking
        self.is_thinking = True
        yield from reader.spaces()
        yield from reader.until([thinking.closing], lambda text: self._emit("reasoning", text))
        yield from reader.spaces()
        self.is_thinking = not (yield from reader.literal(thinking.closing))
        return True

    def _call(self, after_call: bool) -> Reading[bool]:
        reader, form = self._reader, self._syntax.format
        if form.first and not after_call and not (yield from self._next_is(form.trigger)):
            return False
        if not (head := (yield from reader.match(form.head_pattern))):
            return bool(form.envelope) and (yield from self._enveloped_call())
        if form.leads and head["name"] not in self._syntax.tools:  # with no marker, it may be any JSON
            reader.text = head[0] + reader.text
            return False
        call, pieces = self._begin(head["name"]), list[str]()
        emit = pieces.append if call.custom else lambda text: self._emit("arguments", text, call)
        if form.xml_arguments:
            if call.name not in self._parameters:
                tool = self._syntax.tools.get(call.name)
                self._parameters[call.name] = xml_arguments.Parameters(tool.schema if tool else {})
            self.call_is_open = not (yield from xml_arguments.read(reader, self._parameters[call.name], emit))
        else:
            self.call_is_open = not (yield from reader.json_object(emit))
        self._emit("arguments", _custom_input("".join(pieces)), call)
        return True

    def _next_is(self, text: str) -> Reading[bool]:
        if found := (yield from self._reader.literal(text)):
            self._reader.text = text + self._reader.text
        return found

    def _enveloped_call(self) -> Reading[bool]:
        reader, pieces = self._reader, list[str]()
        if not (lead := (yield from reader.match(self._syntax.format.envelope))):
            return False
        yield from reader.json_object(pieces.append)
        name, text = _name_and_arguments("".join(pieces))
        if name not in self._syntax.tools:
            taken = lead[0] + "".join(pieces)
            reader.text = taken + reader.text
            if len(taken) <= self._may_reread:
                self._may_reread -= len(taken)
            else:
                self._plain = len(taken)
            return False
        call = self._begin(name)
        self._emit("arguments", _custom_input(text) if call.custom else text, call)
        self.call_is_open = False
        return True

    def _begin(self, name: str) -> CallStart:
        syntax = self._syntax
        id_ = syntax.format.new_id(name, syntax.earlier_calls + self.num_calls)
        call = CallStart(self.num_calls, id_, name, name in syntax.tools and syntax.tools[name].custom)
        self.num_calls += 1
        self.call_is_open = True
        self._parts.append(Part("call", "", call))
        return call


def _object(text: str) -> dict[str, Any]:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text, type=dict[str, Any])
    return {}


def _name_and_arguments(envelope: str) -> tuple[str, str]:
    """The name is empty if the object is not a call, or holds more than a call can carry."""
    fields = _object(envelope)
    key = "arguments" if "arguments" in fields else "parameters"
    name, arguments = fields.get("name"), fields.get(key, {})
    if isinstance(name, str) and fields.keys() <= {"name", key, "type", "id"}:
        with suppress(RecursionError):
            return name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return "", ""


def _custom_input(arguments: str) -> str:
    """A free-form tool is shown to the model as a function of one string."""
    fields = _object(arguments)
    return found if len(fields) == 1 and isinstance(found := fields.get(CUSTOM_INPUT), str) else arguments
