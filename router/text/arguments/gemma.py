"""Gemma 4's arguments: `{city:<|"|>Paris<|"|>,days:3}`. Keys are bare and sorted, and strings have no escapes."""

import re
from collections.abc import Iterable
from typing import Any

from baton.protocol.grammars import GrammarError
from baton.router.text.arguments.literals import LiteralReader
from baton.router.text.arguments.schema_grammar import BARE_KEY, SchemaGrammar, count
from baton.router.text.arguments.schemas import Parameters, Schema
from baton.router.text.arguments.syntax import ArgumentSyntax, dump
from baton.router.text.lark import quoted
from baton.router.text.reader import Emit, Parsing, Reader

_QUOTE = '<|"|>'
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}


class GemmaArguments(ArgumentSyntax):
    start = r"\s*(?=\{)"
    markup = _QUOTE

    def write(self, arguments: dict[str, Any]) -> str:
        return _written(arguments)

    def read(self, reader: Reader, parameters: Parameters, emit: Emit) -> Parsing[bool]:
        return LiteralReader(reader, emit, ":", _QUOTE).read()

    def grammar(self, schema: SchemaGrammar) -> str:
        return _Compiler(schema).compile()


def _in_order(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=str.lower)


def _written_key(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) else _written(key)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_written_key(key)}:{_written(value[key])}" for key in _in_order(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else dump(value)


class _Compiler:
    """Compiles a schema to rules, one for each subschema. It uses a work list, because schemas can be recursive."""

    def __init__(self, schema: SchemaGrammar) -> None:
        self._schema = schema
        self._lark = schema.lark
        self._quote = self._lark.literal(_QUOTE)
        self._rules: dict[int, str] = {}
        self._pending: list[tuple[str, Schema]] = []

    def compile(self) -> str:
        arguments = self._object(self._schema.arguments)
        for name, subschema in self._pending:
            self._lark.define(name, " | ".join(map(self._of_one_type, self._schema.alternatives(subschema))))
        return arguments

    def _value(self, subschema: Any) -> str:
        subschema = subschema if isinstance(subschema, dict) else _ANY_VALUE
        if id(subschema) not in self._rules:
            self._rules[id(subschema)] = self._lark.declare()
            self._pending.append((self._rules[id(subschema)], subschema))
        return self._rules[id(subschema)]

    def _of_one_type(self, schema: Schema) -> str:
        kind = schema.get("type")
        if kind == "string":
            return f"{self._quote} {self._schema.raw_string(schema, _QUOTE, (_QUOTE,))}"
        if kind not in ("object", "array", None):
            return self._schema.json(schema)
        if "enum" in schema and kind:
            return " | ".join(self._lark.literal(_written(value)) for value in schema["enum"])
        self._schema.check(schema)
        if kind is None:
            return self._value(_ANY_VALUE)
        return self._object(schema) if kind == "object" else self._array(schema)

    def _key(self, key: str) -> str:
        return quoted(key) if _written_key(key) == key else self._lark.literal(_written(key))

    def _object(self, schema: Schema) -> str:
        members = self._schema.members(
            schema, lambda key, subschema: f'{key} ":" {self._value(subschema)}', ",", self._key, _in_order
        )
        return f'"{{" {members} "}}"'

    def _array(self, schema: Schema) -> str:
        fewest, most = count(schema, "minItems") or 0, count(schema, "maxItems")
        if not self._schema.alternatives(schema.get("items")):
            most = 0
        if most is not None and most < fewest:
            raise GrammarError("an array cannot have as many items as its minItems")
        if most == 0:
            return '"[" "]"'
        items = item = self._value(schema.get("items"))
        if most != 1:
            items += f' ("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({items}){"" if fewest else "?"} "]"'
