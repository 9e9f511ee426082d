"""The reasoning and tool-call formats of each model family, under the names of vLLM's parsers.

A format is only data. The output parser reads it, the grammar enforces it, and it is described in the prompt to a model
whose chat template has no support for tools.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal

import regex

from baton.protocol.workers import ReasoningParser, ToolParser
from baton.router.text.arguments.gemma import GemmaArguments
from baton.router.text.arguments.pythonic import PythonArguments
from baton.router.text.arguments.syntax import ArgumentSyntax, JsonArguments
from baton.router.text.arguments.tagged import TaggedArguments

NAME = r"[\w.:/-]{1,128}"
"""The pattern of a valid tool name."""
TOOL_RESPONSE = "<tool_response>\n{}\n</tool_response>"
"""The wrapper of a tool's result, for a model whose chat template has no support for tools."""
_JSON = JsonArguments()


@dataclass(frozen=True)
class Thinking:
    """The markers that enclose a model's reasoning."""

    opening: str
    closing: str
    bridge: str = ""
    """The markup between the reasoning and the answer, if that is more than white space. Only Harmony has any."""


@dataclass(frozen=True)
class ToolFormat:
    """A syntax of tool calls. They are written `first head arguments tail (between head arguments tail)* last`."""

    trigger: str
    """The start of the first call, by which the parser tells it from text."""
    head: str
    """The text before a call's arguments, where NAME stands for the tool's name and INDEX for the call's number."""
    tail: str = ""
    first: str = ""
    between: str | None = ""
    """The separator of two calls, or None if an answer can have only one call."""
    last: str = ""
    arguments: ArgumentSyntax = _JSON
    leads: bool = False
    """Whether a call can come only at the start of the answer, never after text."""
    text_prefix: str = ""
    """The markup before an answer that is text instead of a call. Only Harmony has any."""
    ids: Literal["random", "nine characters", "numbered"] = "random"
    clue: str = ""
    """Text by which the family's chat templates are known, if some of them render no calls."""
    # The fields below describe variants that models also write. All but `other_triggers` are regular expressions.
    # The parser streams, so each must be decided by its last character, with no need to see what follows.
    other_heads: str = ""
    other_triggers: tuple[str, ...] = ()
    closings: str = ""
    """Further markup that may follow a call's arguments."""
    framing: str = ""
    """Markup that may come anywhere, and that the parser drops."""
    envelope: str = ""
    """The markup before a JSON object that holds a whole call, with its keys in any order."""

    @cached_property
    def head_pattern(self) -> regex.Pattern[str]:
        heads = [
            f"(?:{_with_any_spacing(self.first)}\\s*)?{_with_any_spacing(self.head)}",
            *filter(None, [self.other_heads]),
        ]
        pattern = "|".join(heads).replace("NAME", f"(?P<name>{NAME})").replace("INDEX", r"\d+")
        return regex.compile(f"(?:{pattern}){self.arguments.start}")

    @cached_property
    def closing_pattern(self) -> regex.Pattern[str]:
        pieces = regex.findall(r"<[^>]*>|```|\S", self.tail + (self.between or "") + self.last)
        return regex.compile("|".join([*map(regex.escape, pieces), self.closings or "(?!)"]))

    @property
    def markup(self) -> str:
        """A string that contains every special token which the detokenizer must keep for the parser."""
        return (
            self.first
            + self.head
            + self.arguments.markup
            + self.tail
            + self.last
            + self.text_prefix
            + (self.framing + self.other_heads).replace("\\", "")
        )

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Returns calls, each a tool's name and its arguments, as the text that a model would generate."""
        written = (
            self.head.replace("INDEX", str(index)).replace("NAME", name) + self.arguments.write(arguments) + self.tail
            for index, (name, arguments) in enumerate(calls)
        )
        return self.first + ("\n" if self.between is None else self.between).join(written) + self.last

    def new_id(self, name: str, number: int) -> str:
        if self.ids == "numbered":
            return f"functions.{name}:{number}"
        return secrets.token_hex(5)[:9] if self.ids == "nine characters" else f"call_{secrets.token_hex(12)}"

    def own_id(self, id_: str, name: str, number: int) -> str:
        """Converts the id of an earlier call to the form that the model's chat template requires."""
        if self.ids == "nine characters" and not regex.fullmatch("[A-Za-z0-9]{9}", id_):
            return sha256(id_.encode()).hexdigest()[:9]
        return self.new_id(name, number) if self.ids == "numbered" else id_


def _with_any_spacing(text: str) -> str:
    """Returns a pattern that matches the text with any white space between its parts."""
    return r"\s*".join(map(regex.escape, regex.findall(r'"[^"]*"|<[^>]*>|\[[A-Z_]+]|```json|[\w.:]+|\S', text)))


_JSON_HEAD = '{"name": "NAME", "arguments": '
_DEEPSEEK_CALLS, _DEEPSEEK_CALL = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"
_HARMONY_TYPE = r"\s*+(?:<\|constrain\|>\s*+)?\w*+<\|message\|>"


def _dsml(calls: str, space: str = "") -> ToolFormat:
    """DeepSeek's markup language, whose versions differ in the outer tag's name and in a space before each name."""
    tag = f"｜DSML｜{space}"
    parameter = f'<{tag}parameter name="KEY" string="IS_STRING">'
    return ToolFormat(
        trigger=f"<{tag}{calls}>",
        first=f"<{tag}{calls}>\n",
        head=f'<{tag}invoke name="NAME">\n',
        arguments=TaggedArguments(parameter, f"</{tag}parameter>\n", end=f"</{tag}invoke>"),
        tail="\n",
        last=f"</{tag}{calls}>",
    )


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
        arguments=TaggedArguments("<parameter=KEY>\n", "\n</parameter>\n", end="</function>", may_stay_open=True),
        tail="\n</tool_call>",
        between="\n",
        other_heads="<function=NAME>",
        other_triggers=("<function=",),
    ),
    "seed_oss": ToolFormat(
        trigger="<seed:tool_call>",
        head="<seed:tool_call>\n<function=NAME>\n",
        arguments=TaggedArguments("<parameter=KEY>", "</parameter>\n", end="</function>"),
        tail="\n</seed:tool_call>",
        between="\n",
    ),
    "glm45": ToolFormat(
        trigger="<tool_call>",
        head="<tool_call>NAME\n",
        arguments=TaggedArguments("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>\n", end="</tool_call>"),
        between="\n",
    ),
    "glm47": ToolFormat(
        trigger="<tool_call>",
        head="<tool_call>NAME",
        arguments=TaggedArguments("<arg_key>KEY</arg_key><arg_value>", "</arg_value>", end="</tool_call>"),
    ),
    "minimax_m2": ToolFormat(
        trigger="<minimax:tool_call>",
        first="<minimax:tool_call>\n",
        head='<invoke name="NAME">\n',
        arguments=TaggedArguments('<parameter name="KEY">', "</parameter>\n", end="</invoke>"),
        tail="\n",
        last="</minimax:tool_call>",
    ),
    "gemma4": ToolFormat(
        trigger="<|tool_call>",
        head="<|tool_call>call:NAME",
        arguments=GemmaArguments(),
        tail="<tool_call|>",
    ),
    "lfm2": ToolFormat(
        trigger="<|tool_call_start|>",
        first="<|tool_call_start|>[",
        head="NAME",
        arguments=PythonArguments(),
        between=", ",
        last="]<|tool_call_end|>",
        clue="List of tools: ",
    ),
    "internlm": ToolFormat(
        trigger="<|action_start|>",
        head='<|action_start|><|plugin|>\n{"name": "NAME", "parameters": ',
        tail="}<|action_end|>",
        between="\n",
        envelope=r"<\|action_start\|>\s*<\|plugin\|>\s*(?=\{)",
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
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", space=" "),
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

_SHARED_NAMES: dict[ToolParser, tuple[ToolParser, ...]] = {
    "granite4": ("hermes",),
    "qwen3_xml": ("qwen3_coder",),
    "mimo": ("qwen3_coder",),
    "step3p5": ("qwen3_coder",),
    "llama4_json": ("llama3_json",),
    "mistral": ("mistral", "mistral_list"),
    "glm45": ("glm45", "glm47"),
    "glm47": ("glm47", "glm45"),
}
"""The parsers of vLLM that read another parser's format, or more than one format."""


def formats_named(parser: ToolParser) -> list[ToolFormat]:
    """Returns the formats that a value of --tool-call-parser may mean, the usual one first."""
    return [FORMATS[name] for name in _SHARED_NAMES.get(parser, (parser,))]


_THINK_TAG_PARSERS: tuple[ReasoningParser, ...] = (
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "holo2", "kimi_k2", "mimo", "minimax_m2"),
    *("nano_v3", "nemotron_v3", "olmo3", "qwen3", "step3", "step3p5"),
)
THINKINGS: dict[ReasoningParser, Thinking] = {
    "openai_gptoss": Thinking("<|channel|>analysis<|message|>", "<|end|>", bridge="<|start|>assistant"),
    **{name: Thinking("<think>", "</think>") for name in _THINK_TAG_PARSERS},
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "gemma4": Thinking("<|channel>thought", "<channel|>"),
    "seed_oss": Thinking("<seed:think>", "</seed:think>"),
    "cohere_command3": Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    "cohere_command4": Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
}
