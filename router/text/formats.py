"""How each family of models writes its thinking and its tool calls.

A format is only data. The parser reads it, the grammar enforces it, and a model whose template
knows no tools is shown it.
"""

import secrets
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Literal

import regex

from baton.protocol.workers import ReasoningParser, ToolParser

NAME = r"[\w.:/-]{1,128}"
TOOL_RESPONSE = "<tool_response>\n{}\n</tool_response>"
"""How a result is shown to a model whose template knows no tools."""


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    bridge: str = ""
    """What comes between the thinking and the answer, if that is more than white space."""


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written `first head arguments tail (between head arguments tail)* last`."""

    trigger: str
    """The start of the first call, by which it is told from text."""
    head: str
    """With NAME, and perhaps INDEX, in it."""
    tail: str = ""
    first: str = ""
    between: str | None = ""
    """None if an answer has only one call."""
    last: str = ""
    xml_arguments: bool = False
    leads: bool = False
    """Calls never follow text."""
    text_prefix: str = ""
    ids: Literal["random", "nine characters", "numbered"] = "random"
    # What models write besides, as regular expressions. Each must be decided by its last character.
    other_heads: str = ""
    other_triggers: tuple[str, ...] = ()
    closings: str = ""
    """Pieces that may follow a call's arguments."""
    framing: str = ""
    """Pieces that may come anywhere, and say nothing."""
    envelope: str = ""
    """What leads up to a JSON object that holds a whole call, with its keys in any order."""

    @cached_property
    def head_pattern(self) -> regex.Pattern[str]:
        heads = [f"(?:{_loosely(self.first)}\\s*)?{_loosely(self.head)}", *filter(None, [self.other_heads])]
        pattern = "|".join(heads).replace("NAME", f"(?P<name>{NAME})").replace("INDEX", r"\d+")
        return regex.compile(f"(?:{pattern})" + ("" if self.xml_arguments else r"\s*(?=\{)"))

    @cached_property
    def closing_pattern(self) -> regex.Pattern[str]:
        pieces = regex.findall(r"<[^>]*>|```|\S", self.tail + (self.between or "") + self.last)
        return regex.compile("|".join([*map(regex.escape, pieces), self.closings or "(?!)"]))

    @property
    def markup(self) -> str:
        """Every special token that the parser must be shown is in this."""
        return (
            self.first
            + self.head
            + self.tail
            + self.last
            + self.text_prefix
            + (self.framing + self.other_heads).replace("\\", "")
        )

    def new_id(self, name: str, number: int) -> str:
        if self.ids == "numbered":
            return f"functions.{name}:{number}"
        return secrets.token_hex(5)[:9] if self.ids == "nine characters" else f"call_{secrets.token_hex(12)}"

    def own_id(self, id_: str, name: str, number: int) -> str:
        """An earlier call's id, as the model's template needs it."""
        if self.ids == "nine characters" and not regex.fullmatch("[A-Za-z0-9]{9}", id_):
            return sha256(id_.encode()).hexdigest()[:9]
        return self.new_id(name, number) if self.ids == "numbered" else id_


def _loosely(text: str) -> str:
    """A pattern for the text, with any white space between its parts."""
    return r"\s*".join(map(regex.escape, regex.findall(r'"[^"]*"|<[^>]*>|\[[A-Z_]+]|```json|[\w.:]+|\S', text)))


_JSON_HEAD = '{"name": "NAME", "arguments": '
_DEEPSEEK_CALLS, _DEEPSEEK_CALL = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"
_HARMONY_TYPE = r"\s*+(?:<\|constrain\|>\s*+)?\w*+<\|message\|>"

FORMATS: dict[ToolParser, ToolFormat] = {
    "hermes": ToolFormat(
        trigger="<tool_call>",
        head="<tool_call>\n" + _JSON_HEAD,
        tail="}\n</tool_call>",
        between="\n",
        envelope=r"<tool_call>\s*(?=\{)",
    ),
    "qwen3_coder": ToolFormat(
        trigger="<tool_call>",
        head="<tool_call>\n<function=NAME>\n",
        tail="</function>\n</tool_call>",
        between="\n",
        xml_arguments=True,
        other_heads="<function=NAME>",
        other_triggers=("<function=",),
    ),
    "llama3_json": ToolFormat(
        trigger="{",
        head='{"name": "NAME", "parameters": ',
        tail="}",
        between=None,
        leads=True,
        closings=";",
        framing=r"<\|python_tag\|>",
        envelope=r'(?=\{\s*"(?:type|name|parameters)")',
    ),
    "mistral": ToolFormat(
        trigger="[TOOL_CALLS]",
        head="[TOOL_CALLS]NAME[ARGS]",
        ids="nine characters",
        other_heads=r"\[TOOL_CALLS\]NAME\[CALL_ID\]\w+\[ARGS\]",
    ),
    "mistral_list": ToolFormat(
        trigger="[TOOL_CALLS]",
        first="[TOOL_CALLS] [",
        head=_JSON_HEAD,
        tail="}",
        between=", ",
        last="]",
        ids="nine characters",
        closings=r'"id"\s*:\s*"\w*"',
        envelope=r"(?:\[TOOL_CALLS\]\s*\[\s*)?(?=\{)",
    ),
    "deepseek_v3": ToolFormat(
        trigger=_DEEPSEEK_CALLS,
        first=_DEEPSEEK_CALLS,
        head=_DEEPSEEK_CALL + "function<｜tool▁sep｜>NAME\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        between="\n",
        last="<｜tool▁calls▁end｜>",
    ),
    "deepseek_v31": ToolFormat(
        trigger=_DEEPSEEK_CALLS,
        first=_DEEPSEEK_CALLS,
        head=_DEEPSEEK_CALL + "NAME<｜tool▁sep｜>",
        tail="<｜tool▁call▁end｜>",
        last="<｜tool▁calls▁end｜>",
    ),
    "kimi_k2": ToolFormat(
        trigger="<|tool_calls_section_begin|>",
        first="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        last="<|tool_calls_section_end|>",
        ids="numbered",
    ),
    "openai": ToolFormat(  # gpt-oss's Harmony. A call ends with the end token <|call|>.
        trigger="<|",
        head="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
        between=None,
        text_prefix="<|channel|>final<|message|>",
        other_heads=rf"(?:<\|channel\|>\w+\s+to=functions\.NAME|to=functions\.NAME\s*<\|channel\|>\w++){_HARMONY_TYPE}",
        framing=rf"<\|start\|>assistant|<\|end\|>|<\|channel\|>(?:final|commentary){_HARMONY_TYPE}",
    ),
}

THINKINGS: dict[ReasoningParser, Thinking] = {
    "openai_gptoss": Thinking("<|channel|>analysis<|message|>", "<|end|>", bridge="<|start|>assistant"),
    "deepseek_r1": Thinking("<think>", "</think>"),
    "qwen3": Thinking("<think>", "</think>"),
    "mistral": Thinking("[THINK]", "[/THINK]"),
}
