"""A chat template that is rendered in a sandbox: a client's own, or the model's for a very long conversation."""

from typing import Any

from baton.router.text.chat_template import ChatTemplate, Message
from baton.router.text.model_text import ModelText
from baton.runtime.isolation.sandbox import Crashed, SandboxError, TimedOut

UNSANDBOXED_TURNS = 1000
"""Some templates take time with the square of a conversation's length."""


class SandboxedTemplate(ChatTemplate):
    def __init__(self, source: str, text: ModelText) -> None:
        super().__init__(source, text.assets)
        self._render = text.sandbox.renderer(source)
        self._failure: SandboxError | None = None

    def render(self, messages: list[Message], **arguments: Any) -> str:
        """A template is tried out many times, and one that has crashed or hung is given no second try."""
        if self._failure:
            raise self._failure
        try:
            return self._render(messages, arguments)
        except (Crashed, TimedOut) as error:
            self._failure = error
            raise
