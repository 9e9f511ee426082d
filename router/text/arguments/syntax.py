"""The interface of a syntax of arguments, and the commonest one: a JSON object."""

import json
from abc import ABC, abstractmethod
from typing import Any

from baton.router.text.arguments.schema_grammar import SchemaGrammar
from baton.router.text.arguments.schemas import Parameters
from baton.router.text.reader import Emit, Parsing, Reader


class ArgumentSyntax(ABC):
    """Writes, parses and constrains the arguments of one call, including whatever encloses them."""

    @property
    @abstractmethod
    def start(self) -> str:
        """A pattern for what follows a call's head. It consumes white space at most."""

    @property
    def markup(self) -> str:
        """A string that contains every marker of the syntax."""
        return ""

    @abstractmethod
    def write(self, arguments: dict[str, Any]) -> str:
        """Returns the arguments as the model would write them."""

    @abstractmethod
    def read(self, reader: Reader, parameters: Parameters, emit: Emit) -> Parsing[bool]:
        """Parses the arguments and emits them as a JSON object. Returns False if they are not complete."""

    @abstractmethod
    def grammar(self, schema: SchemaGrammar) -> str:
        """Returns the expression for arguments that fit the schema."""


class JsonArguments(ArgumentSyntax):
    start = r"\s*(?=\{)"

    def write(self, arguments: dict[str, Any]) -> str:
        return dump(arguments)

    def read(self, reader: Reader, parameters: Parameters, emit: Emit) -> Parsing[bool]:
        return reader.json_object(emit)

    def grammar(self, schema: SchemaGrammar) -> str:
        return schema.lark.json(schema.root, lenient=not schema.strict)


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def inside_string(emit: Emit) -> Emit:
    """Returns a function that emits text as a piece of a JSON string."""
    return lambda text: emit(dump(text)[1:-1])
