"""Arguments that are written as in a Python call: `(city="Paris", exact=True)`."""

import re
from typing import Any

from baton.router.text.arguments.literals import LiteralReader
from baton.router.text.arguments.schema_grammar import BARE_KEY, SchemaGrammar
from baton.router.text.arguments.schemas import Parameters
from baton.router.text.arguments.syntax import ArgumentSyntax, dump
from baton.router.text.lark import quoted
from baton.router.text.reader import Emit, Parsing, Reader

_CONSTANTS = {"boolean": [True, False], "null": [None]}


class PythonArguments(ArgumentSyntax):
    start = r"(?=\()"

    def write(self, arguments: dict[str, Any]) -> str:
        values = {key: repr(each) if isinstance(each, bool | None) else dump(each) for key, each in arguments.items()}
        return "(" + ", ".join(f"{_key(key)}={value}" for key, value in values.items()) + ")"

    def read(self, reader: Reader, parameters: Parameters, emit: Emit) -> Parsing[bool]:
        return LiteralReader(reader, emit, "=").read()

    def grammar(self, schema: SchemaGrammar) -> str:
        """A value is JSON, which is also Python, or else one of Python's constants."""

        def argument(key: str, subschema: Any) -> str:
            values = [schema.json(subschema)]
            for each in schema.alternatives(subschema):
                if each.get("type") in _CONSTANTS:
                    values += [quoted(repr(value)) for value in each.get("enum", _CONSTANTS[each["type"]])]
            return f'{key} "=" {schema.lark.either(*values)}'

        return f'"(" {schema.members(schema.arguments, argument, ", ", lambda key: quoted(_key(key)))} ")"'


def _key(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) else dump(key)
