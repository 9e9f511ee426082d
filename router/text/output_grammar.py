"""The grammar of a whole answer: free thinking, and then tool calls or text in the shape asked for."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from baton.protocol.grammars import GrammarError
from baton.router.errors import ApiError
from baton.router.text import xml_arguments
from baton.router.text.conversation import Tool, ToolUse
from baton.router.text.formats import ToolFormat
from baton.router.text.lark import Lark, quoted
from baton.router.text.model_text import ModelText
from baton.router.text.parser import OutputSyntax
from baton.runtime.isolation.sandbox import SandboxError, TimedOut


@dataclass(frozen=True)
class OutputConstraint:
    """What a request wants its text to look like."""

    build: Callable[[Lark], str]
    param: str


class _TooSlow(ApiError):
    """Trying its parts would take as long again for each."""


def text_grammar(text: ModelText, shape: OutputConstraint) -> str:
    return _checked(text, shape.build, shape.param)


def chat_grammar(
    text: ModelText, syntax: OutputSyntax, use: ToolUse, shape: OutputConstraint | None, untrained: bool
) -> str | None:
    """None if the model may write what it likes. An `untrained` model has only been told how to call tools."""
    is_limited = use.required or not use.parallel or len(use.allowed) < len(use.shown)
    if not shape and not (use.allowed and (untrained or is_limited or any(tool.strict for tool in use.allowed))):
        return None

    def whole(tools: tuple[Tool, ...]) -> Callable[[Lark], str]:
        return lambda lark: (
            _thinking(lark, syntax) + _request_state(lark, syntax.format, replace(use, allowed=tools), shape)
        )

    param = "tools" if use.allowed or not shape else shape.param
    try:
        return _checked(text, whole(use.allowed), param)
    except _TooSlow:
        raise
    except ApiError:  # find out which part is at fault
        if shape:
            text_grammar(text, shape)
        return _checked(text, whole(tuple(_enforceable(text, tool, syntax.format) for tool in use.allowed)), param)


def _checked(text: ModelText, build: Callable[[Lark], str], param: str) -> str:
    try:
        lark = Lark(text.grammar_tokens, text.sandbox.gbnf_to_lark)
        grammar = lark.grammar(build(lark))
        text.sandbox.check_grammar(grammar)
    except (GrammarError, SandboxError) as error:
        kind = _TooSlow if isinstance(error, TimedOut) else ApiError
        raise kind(400, f"{param} cannot be enforced: {error}", param=param, code="invalid_grammar") from None
    return grammar


def _enforceable(text: ModelText, tool: Tool, form: ToolFormat) -> Tool:
    """Only a strict tool's schema is a promise. Another, if it cannot be compiled, gives way to any object."""
    try:
        _checked(text, lambda lark: _arguments(lark, tool, form) or quoted("."), tool.param)
    except ApiError as error:
        if tool.strict or isinstance(error, _TooSlow):
            raise
        return replace(tool, parameters={"type": "object"})
    return tool


def _thinking(lark: Lark, syntax: OutputSyntax) -> str:
    if not (thinking := syntax.thinking):
        return ""
    bridge = lark.literal(thinking.bridge) or lark.terminal(r"/\n{1,2}/") + "?"
    rest = f"{lark.through(thinking.closing)} {bridge} "
    return rest if syntax.starts_thinking else f"({lark.literal(thinking.opening)} {rest})? "


def _request_state(lark: Lark, form: ToolFormat, use: ToolUse, shape: OutputConstraint | None) -> str:
    prefix = lark.literal(form.text_prefix)
    if not use.allowed:
        assert shape
        return f"{prefix} {shape.build(lark)}"
    if form.leads:
        return _leading_call(lark, form, use, shape)
    before_name, _, after_name = form.head.partition("NAME")
    after_name = " /[0-9]{1,4}/ ".join(map(lark.literal, after_name.split("INDEX")))
    tools = (f"{quoted(tool.name)} {after_name} {_arguments(lark, tool, form)}" for tool in use.allowed)
    call = f"{lark.either(*tools)} {lark.literal(form.tail)}"
    more = f"({lark.literal(form.between + before_name)} {call})*" if use.parallel and form.between is not None else ""
    opening, rest = form.first + before_name, lark.rule(f"{call} {more} {lark.literal(form.last)}")
    calls = f"{lark.literal(opening)} {rest}"
    if use.required:
        return calls
    if shape or prefix:
        return lark.either(calls, f"{prefix} {shape.build(lark) if shape else lark.without()}")
    after_trigger = lark.literal(opening.removeprefix(form.trigger))
    return lark.either(f"{lark.through(form.trigger)} {after_trigger} {rest}", lark.without(form.trigger))


def _leading_call(lark: Lark, form: ToolFormat, use: ToolUse, shape: OutputConstraint | None) -> str:
    """A call that is bare JSON. Its lexemes are those of JSON, or the lexer would mistake a document's start for it."""

    def head(tool: Tool) -> str:
        return " ".join(map(quoted, re.findall(r'"[^"]*"|.', form.head.replace("NAME", tool.name))))

    calls = (f"{head(tool)} {_arguments(lark, tool, form)} {quoted(form.tail)}" for tool in use.allowed)
    others = [] if use.required else [shape.build(lark) if shape else lark.regex(r"\s*[^\s{](?s:.*)")]
    return lark.either(*calls, *others)


def _arguments(lark: Lark, tool: Tool, form: ToolFormat) -> str:
    schema = tool.schema
    if "properties" in schema:  # JSON Schema would let a model make more of them up
        schema = {"additionalProperties": False} | schema
    return (
        _xml_arguments(lark, schema, tool.strict) if form.xml_arguments else lark.json(schema, lenient=not tool.strict)
    )


def _xml_arguments(lark: Lark, root: dict[str, Any], strict: bool) -> str:
    schema, closing = xml_arguments.resolved(root, root), quoted(f"\n{xml_arguments.CLOSING}\n")
    if strict and schema.keys() & {"anyOf", "oneOf", "allOf", "patternProperties", "minProperties", "maxProperties"}:
        raise GrammarError("in this model's format, strict parameters must be a plain list of properties")
    any_text = lark.without(xml_arguments.CLOSING, "</function>")

    def text(wanted: dict[str, Any]) -> str:
        """Strings are written bare."""
        if isinstance(values := wanted.get("enum", [wanted["const"]] if "const" in wanted else None), list):
            return " | ".join(quoted(value) for value in values if isinstance(value, str))
        if strict and "format" in wanted:
            raise GrammarError("in this model's format, a strict string can have a pattern but no format")
        limits = [any_text]
        if wanted.keys() & {"minLength", "maxLength"}:
            limits.append(lark.regex(f"(?s:.{{{wanted.get('minLength', 0)},{wanted.get('maxLength', '')}}})"))
        if isinstance(pattern := wanted.get("pattern"), str):
            before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
            limits.append(lark.regex(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"))
        return " & ".join(limits)

    def value(wanted: dict[str, Any]) -> str:
        if wanted.get("type") == "string":
            return lark.terminal(f"({text(wanted)}) {closing}")
        own = {key: each for key, each in wanted.items() if (key, each) != ("type", None)}
        moved = json.dumps(own | {"$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
        return f"{lark.json(json.loads(moved), lenient=not strict)} {closing}"

    required = schema["required"] if isinstance(schema.get("required"), list) else []
    elements = [
        f"({quoted(xml_arguments.opening(key))} {lark.either(*map(value, xml_arguments.alternatives(wanted, root)))})"
        + ("" if key in required else "?")
        for key, wanted in xml_arguments.properties(root).items()
    ]
    if schema.get("additionalProperties", "properties" not in schema):
        elements.append(lark.terminal(rf'"<parameter=" /\w+/ ">\n" {any_text} {closing}') + "*")
    return " ".join(elements)
