"""A model's chat template, and what it turns out to know when it is tried."""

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
_QUESTION: Message = {"role": "user", "content": "?"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}


class ChatTemplate:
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
        """Raises whatever the template does."""
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False, **self._assets.special_tokens}
        return self._compiled.render(defaults | arguments, messages=messages)

    @cached_property
    def needs_parts(self) -> bool:
        """Some vision models' templates drop a content that is a string."""
        with suppress(Exception):  # a template is a program, and may fail in any way
            if _PROBE in self.render([{"role": "user", "content": _PROBE}]):
                return False
        with suppress(Exception):
            return _PROBE in self.render([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        return False

    def _try(self, *messages: Message, **arguments: Any) -> str:
        if self.needs_parts:
            messages = tuple(each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages)
        try:
            return self.render(list(messages), **arguments)
        except Exception:  # a template is a program, and may fail in any way
            return ""

    def _try_call(self, form: ToolFormat, arguments: object) -> str:
        function = {"name": _PROBE, "arguments": arguments}
        call = {"id": form.new_id(_PROBE, 0), "type": "function", "function": function}
        return self._try(_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]})

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        return not self._try_call(FORMATS["mistral"], {"key": "?"}) and bool(self._try_call(FORMATS["mistral"], "{}"))

    @cached_property
    def _own_format(self) -> ToolFormat | None:
        """The one that reads what the template writes for a call."""
        for form in FORMATS.values():
            written = self._try_call(form, "{}" if self.takes_arguments_as_text else {"key": "?"})
            if form.trigger in written and any(head["name"] == _PROBE for head in form.head_pattern.finditer(written)):
                return form
        return None

    @cached_property
    def format(self) -> ToolFormat:
        chosen = self._assets.tool_call_parser
        return FORMATS[chosen] if chosen else self._own_format or FORMATS["hermes"]

    @cached_property
    def writes_calls(self) -> bool:
        """If it does so in a way that Baton cannot read, it is not asked to."""
        if self._assets.tool_call_parser:
            return _PROBE in self._try_call(self.format, "{}" if self.takes_arguments_as_text else {"key": "?"})
        return self._own_format is not None

    @cached_property
    def shows_tools(self) -> bool:
        tool = {"type": "function", "function": {"name": _PROBE, "description": "?", "parameters": _SCHEMA}}
        readable = self._assets.tool_call_parser or self._own_format
        return bool(readable) and _PROBE in self._try(_QUESTION, tools=[tool], add_generation_prompt=True)

    @cached_property
    def takes_system(self) -> bool:
        return _PROBE in self._try({"role": "system", "content": _PROBE}, _QUESTION)

    @cached_property
    def takes_two_systems(self) -> bool:
        return _PROBE in self._try({"role": "system", "content": "?"}, {"role": "system", "content": _PROBE}, _QUESTION)

    @cached_property
    def drops_late_system(self) -> bool:
        written = self._try(_QUESTION, {"role": "system", "content": _PROBE}, _QUESTION)
        return bool(written) and _PROBE not in written

    def takes_effort(self, effort: str) -> bool:
        return bool(self._try(_QUESTION, reasoning_effort=effort))

    @cached_property
    def thinking(self) -> Thinking | None:
        if chosen := self._assets.reasoning_parser:
            return THINKINGS.get(chosen)
        known = (each for each in THINKINGS.values() if each.opening in self.source or each.closing in self.source)
        return next((each for each in known if not each.bridge or each.opening in self.source), None)
