"""The API-neutral form of a chat request, which Chat Completions and Responses both convert their input to."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from baton.router.text.formats import Thinking

CUSTOM_INPUT = "input"
"""The name of the single string argument under which a custom tool is shown to the model."""
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class Tool:
    """A tool definition: a function with a JSON Schema for its parameters, or a custom tool."""

    name: str
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool = False
    custom: bool = False
    """A custom tool takes free text, which the model writes as the argument `CUSTOM_INPUT`."""
    param: str = "tools"
    """The request field that defines this tool, for error messages."""
    input_grammar: str | None = None
    """A Lark grammar that a custom tool's text must follow."""

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object"} | (self.parameters or {"properties": {}, "additionalProperties": False})


@dataclass(frozen=True)
class Call:
    """A tool call that the assistant made earlier in the conversation."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    """In a tool message, the id of the call whose result it holds."""


def merged(turns: list[Turn], separator: str = "\n\n") -> Turn:
    """Returns one message, in the role of the first, with the content, reasoning and calls of them all."""
    return replace(
        turns[0],
        content=separator.join(turn.content for turn in turns if turn.content),
        reasoning=separator.join(turn.reasoning for turn in turns if turn.reasoning) or None,
        calls=tuple(call for turn in turns for call in turn.calls),
    )


@dataclass(frozen=True)
class ToolUse:
    """A request's `tools`, `tool_choice` and `parallel_tool_calls`."""

    shown: tuple[Tool, ...] = ()
    """The tools that are rendered into the prompt."""
    allowed: tuple[Tool, ...] = ()
    """The tools that the model may call, which `tool_choice` can narrow down."""
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    """Everything that is needed to render a chat prompt."""

    turns: list[Turn]
    tools: ToolUse = field(default_factory=ToolUse)
    ending: Literal["new turn", "continue", "none"] = "new turn"
    """Whether the prompt ends with a generation prompt, inside the final message, or with neither."""
    template: str | None = None
    """The source of a chat template that the request brings, in place of the model's."""
    template_arguments: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    thinking: Thinking | None = None
    """Reasoning markers that the request gives, in place of the model's."""
    thinking_budget: int | None = None
    """The most tokens of reasoning, after which the router closes it."""
    param: str = "messages"
    """The request field that holds the messages, for error messages."""
