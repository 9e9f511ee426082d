"""Structured output: the grammar of a whole answer, with free reasoning and then tool calls or constrained text."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from baton.protocol.grammars import GrammarError
from baton.router.errors import ApiError
from baton.router.text.arguments.schema_grammar import SchemaGrammar
from baton.router.text.arguments.syntax import ArgumentSyntax
from baton.router.text.conversation import CUSTOM_INPUT, Tool, ToolUse
from baton.router.text.formats import ToolFormat
from baton.router.text.input_grammar import as_terminals
from baton.router.text.lark import Lark, quoted
from baton.router.text.model_text import ModelText
from baton.router.text.parser import OutputSyntax
from baton.runtime.isolation.sandbox import SandboxError, TimedOut


@dataclass(frozen=True)
class OutputConstraint:
    """A request's constraint on its text, such as a JSON Schema, a regular expression or a list of choices."""

    build: Callable[[Lark], str]
    param: str
    """The request field that gives the constraint, for error messages."""


class _CompileTimeout(ApiError):
    """A grammar took too long to compile. Its parts are not tried one by one, as each could take as long again."""


def text_grammar(text: ModelText, constraint: OutputConstraint) -> str:
    """Returns the grammar of a completion, which has no reasoning and no tool calls."""
    return _build_and_check(text, constraint.build, constraint.param)


def chat_grammar(
    text: ModelText, syntax: OutputSyntax, tool_use: ToolUse, constraint: OutputConstraint | None, untrained: bool
) -> str | None:
    """Returns the grammar of a chat answer, or None if the model may write freely.

    An `untrained` model knows the tool-call format only from instructions in the prompt, so its calls are always
    constrained.
    """
    is_limited = tool_use.required or not tool_use.parallel or len(tool_use.allowed) < len(tool_use.shown)
    constrains_calls = untrained or is_limited or any(tool.strict for tool in tool_use.allowed)
    if not constraint and not (tool_use.allowed and constrains_calls):
        return None

    def with_tools(tools: tuple[Tool, ...]) -> Callable[[Lark], str]:
        return lambda lark: (
            _thinking(lark, syntax) + _answer(lark, syntax.format, replace(tool_use, allowed=tools), constraint)
        )

    param = "tools" if tool_use.allowed or not constraint else constraint.param
    try:
        return _build_and_check(text, with_tools(tool_use.allowed), param)
    except _CompileTimeout:
        raise
    except ApiError:  # find out which part is at fault
        if constraint:
            text_grammar(text, constraint)
        tools = tuple(_enforceable_tool(text, tool, syntax.format) for tool in tool_use.allowed)
        return _build_and_check(text, with_tools(tools), param)


def _build_and_check(text: ModelText, build: Callable[[Lark], str], param: str) -> str:
    try:
        lark = Lark(text.grammar_tokens, text.sandbox.gbnf_to_lark)
        grammar = lark.grammar(build(lark))
        text.sandbox.check_grammar(grammar)
    except (GrammarError, SandboxError) as error:
        kind = _CompileTimeout if isinstance(error, TimedOut) else ApiError
        raise kind(400, f"{param} cannot be enforced: {error}", param=param, code="invalid_grammar") from None
    return grammar


def _enforceable_tool(text: ModelText, tool: Tool, tool_format: ToolFormat) -> Tool:
    """Returns the tool with a schema that compiles.

    Only a strict tool's schema must be enforced. Any other that cannot be compiled is replaced by "any object".
    """
    try:
        _build_and_check(text, lambda lark: _arguments(lark, tool, tool_format), tool.param)
    except ApiError as error:
        if tool.strict or isinstance(error, _CompileTimeout):
            raise
        return replace(tool, parameters={"type": "object"})
    return tool


def _thinking(lark: Lark, syntax: OutputSyntax) -> str:
    if not (thinking := syntax.thinking):
        return ""
    bridge = lark.literal(thinking.bridge) or lark.terminal(r"/\n{1,2}/") + "?"
    rest = f"{lark.through(thinking.closing)} {bridge} "
    if syntax.starts_thinking:
        return rest
    line_break = "" if thinking.bridge else quoted("\n") + "?"  # GLM-4.5 writes one before its opening marker
    return f"({line_break} {lark.literal(thinking.opening)} {rest})? "


def _answer(lark: Lark, tool_format: ToolFormat, tool_use: ToolUse, constraint: OutputConstraint | None) -> str:
    """Returns the expression for what follows the reasoning: tool calls, text, or either."""
    prefix = lark.literal(tool_format.text_prefix)
    if not tool_use.allowed:
        assert constraint
        return f"{prefix} {constraint.build(lark)}"
    if tool_format.leads:
        return _leading_call(lark, tool_format, tool_use, constraint)
    before_name, _, after_name = tool_format.head.partition("NAME")
    after_name = " /[0-9]{1,4}/ ".join(map(lark.literal, after_name.split("INDEX")))
    tools = (f"{quoted(tool.name)} {after_name} {_arguments(lark, tool, tool_format)}" for tool in tool_use.allowed)
    call = f"{lark.either(*tools)} {lark.literal(tool_format.tail)}"
    more = ""
    if tool_use.parallel and tool_format.between is not None:
        more = f"({lark.literal(tool_format.between + before_name)} {call})*"
    opening = tool_format.first + before_name
    rest = lark.rule(f"{call} {more} {lark.literal(tool_format.last)}")
    calls = f"{lark.literal(opening)} {rest}"
    if tool_use.required:
        return calls
    if constraint or prefix:
        return lark.either(calls, f"{prefix} {constraint.build(lark) if constraint else lark.without()}")
    after_trigger = lark.literal(opening.removeprefix(tool_format.trigger))
    return lark.either(f"{lark.through(tool_format.trigger)} {after_trigger} {rest}", lark.without(tool_format.trigger))


def _leading_call(lark: Lark, tool_format: ToolFormat, tool_use: ToolUse, constraint: OutputConstraint | None) -> str:
    """Returns the expression for an answer in a format whose call is bare JSON.

    The call is built from JSON's own lexemes, or the lexer would mistake the start of a JSON answer for a call.
    """

    def head(tool: Tool) -> str:
        return " ".join(map(quoted, re.findall(r'"[^"]*"|.', tool_format.head.replace("NAME", tool.name))))

    calls = (
        f"{head(tool)} {_arguments(lark, tool, tool_format)} {quoted(tool_format.tail)}" for tool in tool_use.allowed
    )
    others = [] if tool_use.required else [constraint.build(lark) if constraint else lark.regex(r"\s*[^\s{](?s:.*)")]
    return lark.either(*calls, *others)


def _arguments(lark: Lark, tool: Tool, tool_format: ToolFormat) -> str:
    if tool.input_grammar is not None:
        return _input_with_grammar(lark, tool.input_grammar, tool_format.arguments)
    schema = tool.schema
    if "properties" in schema:  # by default, JSON Schema would let the model invent further properties
        schema = {"additionalProperties": False} | schema
    return tool_format.arguments.grammar(SchemaGrammar(lark, schema, tool.strict))


def _input_with_grammar(lark: Lark, definition: str, syntax: ArgumentSyntax) -> str:
    """Returns the expression for a custom tool's one argument, whose text follows a Lark grammar."""
    before, _, after = syntax.write({CUSTOM_INPUT: "TEXT"}).partition("TEXT")
    text = lark.terminal(as_terminals(lark, definition, in_json_string=after.startswith('"')))
    if closing_tags := re.findall("<[^<>]*>", after):
        text += f" & {lark.without(*closing_tags)}"
    return f"{lark.literal(before)} {lark.ending(text, after)}"
