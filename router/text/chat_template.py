"""A model's Jinja chat template, and the detection of what it supports by rendering probe messages."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import Template

from baton.protocol.chat_template import environment
from baton.protocol.workers import TextAssets
from baton.router.text.escaping import Escaper
from baton.router.text.formats import FORMATS, THINKINGS, Thinking, ToolFormat
from baton.router.text.markers import markers_of

Message = dict[str, Any]

_PROBE = "probe_of_the_template"
_USER_MESSAGE: Message = {"role": "user", "content": "?"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}


class ChatTemplate:
    """A chat template with its capabilities, such as its tool-call format and its reasoning markers.

    Templates declare none of these, so each is detected on first use from a probe conversation or from the source.
    """

    def __init__(self, source: str, assets: TextAssets) -> None:
        self.source = source
        self._assets = assets

    @cached_property
    def _compiled(self) -> Template:
        return environment().from_string(self.source)

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(markers_of(self._assets), self.source)

    def render(self, messages: list[Message], **arguments: Any) -> str:
        """Renders the messages to a prompt. Any exception that the template raises is passed on."""
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False, **self._assets.special_tokens}
        return self._compiled.render(defaults | arguments, messages=messages)

    @cached_property
    def needs_parts(self) -> bool:
        """Whether content must be a list of parts, because some vision models' templates drop a plain string."""
        with suppress(Exception):  # a template is a program, and may fail in any way
            if _PROBE in self.render([{"role": "user", "content": _PROBE}]):
                return False
        with suppress(Exception):
            return _PROBE in self.render([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        return False

    def _render_or_empty(self, *messages: Message, **arguments: Any) -> str:
        if self.needs_parts:
            messages = tuple(each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages)
        try:
            return self.render(list(messages), **arguments)
        except Exception:  # a template is a program, and may fail in any way
            return ""

    def _render_tool_call(self, tool_format: ToolFormat, arguments: object) -> str:
        function = {"name": _PROBE, "arguments": arguments}
        call = {"id": tool_format.new_id(_PROBE, 0), "type": "function", "function": function}
        return self._render_or_empty(_USER_MESSAGE, {"role": "assistant", "content": "", "tool_calls": [call]})

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Whether the template needs a tool call's arguments as a JSON string instead of an object."""
        mistral = FORMATS["mistral"]  # Mistral's templates refuse call ids of any other form
        return not self._render_tool_call(mistral, {"key": "?"}) and bool(self._render_tool_call(mistral, "{}"))

    @property
    def _probe_arguments(self) -> object:
        return "{}" if self.takes_arguments_as_text else {"key": "?"}

    @cached_property
    def _detected_format(self) -> ToolFormat | None:
        """The tool-call format that can parse what the template renders for a call, if there is one."""
        for tool_format in FORMATS.values():
            rendered = self._render_tool_call(tool_format, self._probe_arguments)
            names = (head["name"] for head in tool_format.head_pattern.finditer(rendered))
            if tool_format.trigger in rendered and _PROBE in names:
                return tool_format
        return None

    @cached_property
    def format(self) -> ToolFormat:
        """The tool-call format: that of --tool-call-parser, else the detected one, else Hermes."""
        chosen = self._assets.tool_call_parser
        return FORMATS[chosen] if chosen else self._detected_format or FORMATS["hermes"]

    @cached_property
    def writes_calls(self) -> bool:
        """Whether earlier tool calls are left to the template to render.

        They are not if it renders them in a format that Baton cannot parse, since the model would imitate that.
        """
        if self._assets.tool_call_parser:
            return _PROBE in self._render_tool_call(self.format, self._probe_arguments)
        return self._detected_format is not None

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template renders tool definitions into the prompt, and Baton can parse the model's calls."""
        tool = {"type": "function", "function": {"name": _PROBE, "description": "?", "parameters": _SCHEMA}}
        is_parsable = self._assets.tool_call_parser or self._detected_format
        return bool(is_parsable) and _PROBE in self._render_or_empty(
            _USER_MESSAGE, tools=[tool], add_generation_prompt=True
        )

    @cached_property
    def takes_system(self) -> bool:
        """Whether the template renders a system message at the start."""
        return _PROBE in self._render_or_empty({"role": "system", "content": _PROBE}, _USER_MESSAGE)

    @cached_property
    def takes_two_systems(self) -> bool:
        """Whether the template renders a second system message right after the first."""
        first, second = {"role": "system", "content": "?"}, {"role": "system", "content": _PROBE}
        return _PROBE in self._render_or_empty(first, second, _USER_MESSAGE)

    @cached_property
    def drops_late_system(self) -> bool:
        """Whether the template silently drops a system message that comes after a user message."""
        rendered = self._render_or_empty(_USER_MESSAGE, {"role": "system", "content": _PROBE}, _USER_MESSAGE)
        return bool(rendered) and _PROBE not in rendered

    def takes_effort(self, effort: str) -> bool:
        """Whether the template accepts this value of `reasoning_effort`."""
        return bool(self._render_or_empty(_USER_MESSAGE, reasoning_effort=effort))

    @cached_property
    def thinking(self) -> Thinking | None:
        """The reasoning markers: those of --reasoning-parser, else the first that appear in the template's source."""
        if chosen := self._assets.reasoning_parser:
            return THINKINGS.get(chosen)
        known = (each for each in THINKINGS.values() if each.opening in self.source or each.closing in self.source)
        return next((each for each in known if not each.bridge or each.opening in self.source), None)
