"""Renders chat templates whose cost a client can choose in a sandbox."""

from typing import Any

from baton.router.text.chat_template import ChatTemplate, Message
from baton.router.text.model_text import ModelText
from baton.runtime.isolation.sandbox import Crashed, SandboxError, TimedOut

UNSANDBOXED_TURNS = 1000
"""A conversation with more turns and calls is rendered in a sandbox, because some templates take quadratic time."""


class SandboxedTemplate(ChatTemplate):
    """A chat template that is rendered in a sandbox: a client's own, or the model's for a very long conversation."""

    def __init__(self, source: str, text: ModelText) -> None:
        super().__init__(source, text.assets)
        self._render = text.sandbox.renderer(source)
        self._failure: SandboxError | None = None

    def render(self, messages: list[Message], /, **arguments: Any) -> str:
        """Renders the messages. Probing renders many times, so a template that has crashed or hung is not run again."""
        if self._failure:
            raise self._failure
        try:
            return self._render(messages, arguments)
        except (Crashed, TimedOut) as error:
            self._failure = error
            raise
