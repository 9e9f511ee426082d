"""A model's Jinja chat template, and the detection of what it supports by rendering probe messages."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import Template

from baton.protocol.chat_template import environment
from baton.protocol.workers import TextAssets
from baton.router.text.arguments.syntax import dump
from baton.router.text.conversation import Call, Tool, Turn
from baton.router.text.escaping import Escaper
from baton.router.text.formats import FORMATS, THINKINGS, Thinking, ToolFormat, formats_named
from baton.router.text.markers import markers_of
from baton.router.text.parser import OutputParser, OutputSyntax
from baton.router.text.placeholders import as_parts, has_placeholders
from baton.router.text.reader import LONGEST_MATCH

Message = dict[str, Any]

QUESTION = Turn("user", "?")
PROBE_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}
_PROBE = "probe_of_the_template"
_PROBE_ARGUMENTS = {"key": "value"}


class ChatTemplate:
    """A chat template with its capabilities, such as its tool-call format and its reasoning markers.

    Templates declare none of these, so each is detected on first use from a probe conversation or from the source.
    """

    def __init__(self, source: str, assets: TextAssets) -> None:
        self.source = source
        self._assets = assets
        self._rendered_calls: dict[tuple[str, bool], str] = {}

    @cached_property
    def _compiled(self) -> Template:
        return environment().from_string(self.source)

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(markers_of(self._assets), self.source)

    def render(self, messages: list[Message], /, **arguments: Any) -> str:
        """Renders the messages to a prompt. Any exception that the template raises is passed on."""
        defaults = {"add_generation_prompt": False, **self._assets.special_tokens, **self._assets.template_defaults}
        given = defaults | arguments | {"messages": messages}
        try:
            return self._compiled.render({"tools": None, "documents": None} | given)
        except TypeError:  # a template that is meant for tools or documents may loop over them without a check
            return self._compiled.render({"tools": [], "documents": []} | given)

    def render_turns(self, turns: Iterable[Turn], /, **arguments: Any) -> str:
        """Renders the turns as messages of the shape that this template takes."""
        messages = [self._message(turn, bool(turn.calls) and self._takes_arguments_as_text) for turn in turns]
        return self.render(messages, **arguments)

    def _message(self, turn: Turn, arguments_as_text: bool = False) -> Message:
        message: Message = {"role": turn.role, "content": turn.content}
        if self._needs_parts or has_placeholders(turn.content):
            message["content"] = as_parts(turn.content)
        message |= {key: value for key, value in (("name", turn.name), ("tool_call_id", turn.call_id)) if value}
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
            # Harmony's template calls it `thinking`, and refuses a message that has it beside both calls and content.
            if not (turn.calls and turn.content):
                message["thinking"] = turn.reasoning
        for call in turn.calls:
            function = {"name": call.name, "arguments": dump(call.arguments) if arguments_as_text else call.arguments}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of parts, because some vision models' templates drop a plain string."""
        with suppress(Exception):  # a template is a program, and may fail in any way
            if _PROBE in self.render([{"role": "user", "content": _PROBE}]):
                return False
        with suppress(Exception):
            return _PROBE in self.render([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        return False

    def _probe(self, *messages: Message, **arguments: Any) -> str:
        """Renders a question and then the messages. Returns an empty string if the template refuses them."""
        try:
            return self.render([self._message(QUESTION), *messages], **arguments)
        except Exception:  # a template is a program, and may fail in any way
            return ""

    def _probe_call(self, tool_format: ToolFormat, as_text: bool) -> str:
        """Renders a call whose id is in the format's style, with its arguments as an object or as JSON text."""
        if (key := (tool_format.ids, as_text)) not in self._rendered_calls:
            call = Call(tool_format.new_id(_PROBE, 0), _PROBE, _PROBE_ARGUMENTS)
            self._rendered_calls[key] = self._probe(self._message(Turn("assistant", "", calls=(call,)), as_text))
        return self._rendered_calls[key]

    @cached_property
    def _known_format(self) -> ToolFormat | None:
        """The format that reads back the template's own calls, among those that --tool-call-parser leaves open."""
        chosen = self._assets.tool_call_parser
        candidates = formats_named(chosen) if chosen else list(FORMATS.values())
        for as_text in (False, True):
            if readers := [each for each in candidates if _reads_back(each, self._probe_call(each, as_text))]:
                return _closest(readers, self._probe_call(readers[0], as_text))
        return candidates[0] if chosen else next((e for e in candidates if e.clue and e.clue in self.source), None)

    @property
    def has_known_format(self) -> bool:
        return self._known_format is not None

    @property
    def format(self) -> ToolFormat:
        """The tool-call format. A model whose own format is unknown is taught that of Hermes."""
        return self._known_format or FORMATS["hermes"]

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Whether the template needs a tool call's arguments as a JSON string instead of an object."""
        rendered = (self._probe_call(self.format, as_text) for as_text in (False, True))
        as_object, as_text = ((_reads_back(self.format, each), _PROBE in each) for each in rendered)
        return as_text > as_object

    @cached_property
    def writes_calls(self) -> bool:
        """Whether earlier tool calls are left to the template to render.

        They are not if it renders them in a format that Baton cannot parse, since the model would imitate that.
        """
        return self.has_known_format and _PROBE in self._probe_call(self.format, self._takes_arguments_as_text)

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template renders tool definitions into the prompt, and Baton can parse the model's calls."""
        tool = {"type": "function", "function": {"name": _PROBE, "description": "?", "parameters": PROBE_SCHEMA}}
        return self.has_known_format and _PROBE in self._probe(tools=[tool], add_generation_prompt=True)

    def takes_effort(self, effort: str) -> bool:
        """Whether the template accepts this value of `reasoning_effort`."""
        return bool(self._probe(reasoning_effort=effort))

    @cached_property
    def thinking(self) -> Thinking | None:
        """The reasoning markers: those of --reasoning-parser, else the first that appear in the template's source."""
        if chosen := self._assets.reasoning_parser:
            return THINKINGS.get(chosen)
        known = (each for each in THINKINGS.values() if each.opening in self.source or each.closing in self.source)
        return next((each for each in known if not each.bridge or each.opening in self.source), None)


def _reads_back(tool_format: ToolFormat, rendered: str) -> bool:
    """Whether the format's parser finds the probe's call, with its arguments, in what a template has rendered."""
    if tool_format.trigger not in rendered:
        return False
    head = next((each for each in tool_format.head_pattern.finditer(rendered) if each["name"] == _PROBE), None)
    if head is None:
        return False
    parser = OutputParser(OutputSyntax(tool_format, tools={_PROBE: Tool(_PROBE, None, PROBE_SCHEMA)}))
    parts = parser.feed(rendered[head.start() : head.end() + LONGEST_MATCH], ended=True)
    arguments = "".join(part.text for part in parts if part.call and part.call.number == 0)
    return "".join(arguments.split()) == "".join(dump(_PROBE_ARGUMENTS).split())


def _closest(formats: list[ToolFormat], rendered: str) -> ToolFormat:
    """Chooses among formats that all read the probe's call, by how much of it they write as the template does."""

    def closeness(tool_format: ToolFormat) -> tuple[bool, int]:
        written = tool_format.write([(_PROBE, _PROBE_ARGUMENTS)])
        return written in rendered, len(written)

    return max(formats, key=closeness)
