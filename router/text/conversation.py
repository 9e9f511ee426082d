"""A conversation, as every API that has one hands it on."""

from dataclasses import dataclass, field
from typing import Any, Literal

from baton.router.text.formats import Thinking

CUSTOM_INPUT = "input"
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool = False
    custom: bool = False
    """It takes free text, which the model writes as the argument `CUSTOM_INPUT`."""
    param: str = "tools"
    """Where in the request it is."""

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object"} | (self.parameters or {"properties": {}, "additionalProperties": False})


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    """The call that a tool's turn answers."""


@dataclass(frozen=True)
class ToolUse:
    shown: tuple[Tool, ...] = ()
    allowed: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: ToolUse = field(default_factory=ToolUse)
    ending: Literal["new turn", "continue", "none"] = "new turn"
    template: str | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    thinking: Thinking | None = None
    """Markers to use in place of the model's."""
    param: str = "messages"
