"""The streaming reasoning parser and tool-call parser. Whatever they do not recognize is passed on as text."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from baton.router.text.arguments.schemas import Parameters
from baton.router.text.conversation import CUSTOM_INPUT, Tool
from baton.router.text.formats import Thinking, ToolFormat
from baton.router.text.reader import Parsing, Reader

_CHUNK_CHARACTERS = 512
"""Longer text is parsed in chunks of this size, because each parsing step copies the rest of its chunk."""
_MAX_REPARSED_CHARACTERS = 8192
"""How many characters of an answer's malformed calls are parsed again, in case a valid call is among them."""


class CallStart(NamedTuple):
    """Identifies a tool call. `number` is its index among the answer's calls."""

    number: int
    id: str
    name: str
    custom: bool


class Part(msgspec.Struct, frozen=True, gc=False):
    """A parsed piece of output: text, reasoning, the start of a tool call, or a piece of a call's arguments."""

    kind: Literal["text", "reasoning", "call", "arguments"]
    text: str
    call: CallStart | None = None


@dataclass(frozen=True)
class OutputSyntax:
    """The markup that the parser looks for in one answer."""

    format: ToolFormat
    thinking: Thinking | None = None
    starts_thinking: bool = False
    """Whether the prompt ends inside the reasoning, so that the answer has no opening marker."""
    tools: dict[str, Tool] = field(default_factory=dict)
    is_document: bool = False
    """Whether the text follows a grammar, in which case nothing is markup once the text has begun."""
    earlier_calls: int = 0
    """The number of tool calls in the conversation so far, for formats whose call ids are numbered."""
    thinking_budget: int | None = None

    def end_of_thinking(self, may_call: bool = True) -> str:
        """The text that ends the reasoning by force.

        Harmony is also led to its answer, or it would think again. That leaves it no way to call a tool.
        """
        assert self.thinking
        return self.thinking.closing + (
            "" if self.tools and may_call else self.thinking.bridge + self.format.text_prefix
        )

    @property
    def markup(self) -> str:
        """A string that contains every special token which the detokenizer must keep for the parser."""
        thinking = self.thinking.opening + self.thinking.closing if self.thinking else ""
        return thinking + (self.format.markup if self.tools or self.format.text_prefix else "")


class OutputParser:
    """Splits one choice's streamed text into reasoning, text and tool calls, however it is cut into pieces."""

    def __init__(self, syntax: OutputSyntax, holds_space: bool = True) -> None:
        """With `holds_space`, white space in the text waits for what follows, and is dropped if that is a call."""
        self._holds_space = holds_space
        self.is_thinking = syntax.starts_thinking
        self.num_calls = 0
        self.call_is_open = False
        self._syntax = syntax
        self._reader = Reader()
        self._parts: list[Part] = []
        self._parameters: dict[str, Parameters] = {}
        self._reparse_budget = _MAX_REPARSED_CHARACTERS
        self._num_plain = 1
        """How many of the next characters are known to be text, if no markup starts here."""
        self._coroutine = self._parse()

    def feed(self, text: str, ended: bool) -> list[Part]:
        """Parses more text, and returns the parts that are now certain. `ended` says that no more will come."""
        for start in range(0, len(text) or 1, _CHUNK_CHARACTERS):
            self._reader.text += text[start : start + _CHUNK_CHARACTERS]
            self._reader.ended = ended and start + _CHUNK_CHARACTERS >= len(text)
            next(self._coroutine, None)
        parts, self._parts = self._parts, []
        return parts

    def _emit(self, kind: Literal["text", "reasoning", "arguments"], text: str, call: CallStart | None = None) -> None:
        if text:
            self._parts.append(Part(kind, text, call))

    def _parse(self) -> Parsing[None]:
        """Parses the whole answer. A line break beside markup belongs to the markup, unless text is on both sides."""
        reader, syntax = self._reader, self._syntax
        tool_format = syntax.format
        has_text = after_markup = after_call = False
        if self.is_thinking:
            yield from self._reasoning()
            after_markup = True
        while True:
            space = yield from reader.spaces()
            if not reader.text:
                self._emit("text", "" if after_markup else space)
                return
            may_call = syntax.tools and not (has_text and (tool_format.leads or syntax.is_document))
            if (
                syntax.thinking
                and (not has_text or syntax.thinking.bridge)
                and (yield from reader.literal(syntax.thinking.opening))
            ):
                yield from self._reasoning()
                after_markup = True
            elif may_call and (yield from self._call(after_call)):
                after_markup = after_call = True
            elif after_call and (closing := (yield from reader.match(tool_format.closing_pattern))):
                after_call = not tool_format.last.endswith(closing[0])
            elif tool_format.framing and (yield from reader.match(tool_format.framing)):
                after_markup = True
            else:
                space = space if has_text or not after_markup else space.rpartition("\n")[2]
                self._emit("text", space + reader.cut(self._num_plain))
                self._num_plain = 1
                has_text = True
                after_markup = after_call = False
                triggers = []
                if tool_format.text_prefix or (syntax.tools and not tool_format.leads and not syntax.is_document):
                    triggers = [tool_format.trigger, *tool_format.other_triggers]
                yield from reader.until(triggers, lambda text: self._emit("text", text), self._holds_space)

    def _reasoning(self) -> Parsing[None]:
        reader, thinking = self._reader, self._syntax.thinking
        assert thinking
        self.is_thinking = True
        yield from reader.spaces()
        yield from reader.until([thinking.closing], lambda text: self._emit("reasoning", text))
        yield from reader.spaces()
        self.is_thinking = not (yield from reader.literal(thinking.closing))

    def _call(self, after_call: bool) -> Parsing[bool]:
        """Parses a tool call if one starts here, and returns whether one did."""
        reader, tool_format = self._reader, self._syntax.format
        if tool_format.first and not after_call and not (yield from self._next_is(tool_format.trigger)):
            return False
        if not (head := (yield from reader.match(tool_format.head_pattern))):
            return bool(tool_format.envelope) and (yield from self._enveloped_call())
        if tool_format.leads and head["name"] not in self._syntax.tools:
            # This format has no marker, so JSON that names no known tool is text.
            reader.text = head[0] + reader.text
            return False
        call = self._begin_call(head["name"])
        pieces: list[str] = []
        emit = pieces.append if call.custom else lambda text: self._emit("arguments", text, call)
        if call.name not in self._parameters:
            tool = self._syntax.tools.get(call.name)
            self._parameters[call.name] = Parameters(tool.schema if tool else {})
        self.call_is_open = not (yield from tool_format.arguments.read(reader, self._parameters[call.name], emit))
        self._emit("arguments", _custom_input("".join(pieces)), call)
        return True

    def _next_is(self, text: str) -> Parsing[bool]:
        if found := (yield from self._reader.literal(text)):
            self._reader.text = text + self._reader.text
        return found

    def _enveloped_call(self) -> Parsing[bool]:
        """Parses a call that is one JSON object with its keys in any order, which cannot be streamed."""
        reader = self._reader
        pieces: list[str] = []
        if not (lead := (yield from reader.match(self._syntax.format.envelope))):
            return False
        yield from reader.json_object(pieces.append)
        name, text = _name_and_arguments("".join(pieces))
        if name not in self._syntax.tools:
            taken = lead[0] + "".join(pieces)
            reader.text = taken + reader.text
            if len(taken) <= self._reparse_budget:
                self._reparse_budget -= len(taken)
            else:
                self._num_plain = len(taken)
            return False
        call = self._begin_call(name)
        self._emit("arguments", _custom_input(text) if call.custom else text, call)
        self.call_is_open = False
        return True

    def _begin_call(self, name: str) -> CallStart:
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
    """Returns a call's name and arguments. The name is empty if the object is not a call, or has unknown keys."""
    fields = _object(envelope)
    key = "arguments" if "arguments" in fields else "parameters"
    name, arguments = fields.get("name"), fields.get(key, {})
    if isinstance(name, str) and fields.keys() <= {"name", key, "type", "id"}:
        with suppress(RecursionError):
            return name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return "", ""


def _custom_input(arguments: str) -> str:
    """Unwraps the input of a custom tool, which is shown to the model as a function of one string."""
    fields = _object(arguments)
    return found if len(fields) == 1 and isinstance(found := fields.get(CUSTOM_INPUT), str) else arguments
