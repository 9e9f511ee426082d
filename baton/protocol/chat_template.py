"""The sandboxed Jinja environment for chat templates, with the filters and functions that `transformers` gives them."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, Undefined, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.protocol.escapes import with_guards_restored


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training, and has no effect on rendering."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _BlankUndefined(Undefined):
    """A missing value is empty text also where it is joined with `+`, as a tool's missing description often is."""

    __slots__ = ()

    def __add__(self, other: Any) -> Any:
        return other if isinstance(other, str) else self._fail_with_undefined_error()

    __radd__ = __add__


class _OwnList(list[Any]):
    """A list that a template has made itself."""


class _CodeGenerator(CodeGenerator):
    def visit_List(self, node: nodes.List, frame: Frame) -> None:
        self.write("environment.own_list(")
        super().visit_List(node, frame)
        self.write(")")


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template cannot change what it is given. It may change its own lists, as Kimi K2's does."""

    code_generator_class = _CodeGenerator
    own_list = _OwnList

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own_change = isinstance(obj, _OwnList) and attr in ("append", "extend", "pop")
        return is_own_change or super().is_safe_attribute(obj, attr, value)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys, unlike the text that models were trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return with_guards_restored(text) if ensure_ascii else text


def environment() -> ImmutableSandboxedEnvironment:
    sandbox = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
        undefined=_BlankUndefined,
        optimized=False,  # the optimizer would turn a template's own lists into constants
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox
