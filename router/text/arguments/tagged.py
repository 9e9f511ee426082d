"""Arguments that are one XML-like element each, such as Qwen3-Coder's `<parameter=KEY>`. Strings have no quotes."""

import ast
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import msgspec
import regex

from baton.router.text.arguments.schema_grammar import JSON_ONLY_KEYWORDS, SchemaGrammar
from baton.router.text.arguments.schemas import Parameters, types_of
from baton.router.text.arguments.syntax import ArgumentSyntax, dump, inside_string
from baton.router.text.reader import Emit, Parsing, Reader

_MAX_PYTHON_LITERAL = 1 << 14
"""A longer value is not tried as a Python literal, because compiling it would hold up the event loop."""


@dataclass(frozen=True)
class TaggedArguments(ArgumentSyntax):
    """Arguments that are written `(opening value closing)* end`."""

    opening: str
    """The text before a value, where KEY stands for its name, and IS_STRING for `true` or `false`."""
    closing: str
    end: str
    may_stay_open: bool = False
    """Whether models sometimes leave out the last `closing`, so that `end` also ends a value."""

    @property
    def start(self) -> str:
        return rf"\s*(?={regex.escape(self.opening.partition('KEY')[0])}|{regex.escape(self.end)})"

    @property
    def markup(self) -> str:
        return self.opening + self.closing + self.end

    @cached_property
    def _opening_pattern(self) -> regex.Pattern[str]:
        tags = r"\s*".join(map(regex.escape, regex.split(r"(?<=>)\s*(?=<)", self.opening.strip())))
        return regex.compile(tags.replace("KEY", r"(?P<key>[^<>\n]*?)").replace("IS_STRING", "(?P<string>true|false)"))

    @property
    def _value_ends(self) -> tuple[str, ...]:
        return (self.closing.strip(), self.end) if self.may_stay_open else (self.closing.strip(),)

    def _opening_of(self, is_string: bool) -> str:
        return self.opening.replace("IS_STRING", dump(is_string))

    def write(self, arguments: dict[str, Any]) -> str:
        elements = (
            self._opening_of(isinstance(value, str)).replace("KEY", key)
            + (value if isinstance(value, str) else dump(value))
            + self.closing
            for key, value in arguments.items()
        )
        return "".join(elements) + self.end

    def read(self, reader: Reader, parameters: Parameters, emit: Emit) -> Parsing[bool]:
        emit("{")
        separator = ""
        while True:
            yield from reader.spaces()
            if not (element := (yield from self._element(reader, parameters))):
                break
            emit(f"{separator}{dump(element['key'])}: ")
            separator = ", "
            if is_string := element.get("string"):
                types = {"string"} if is_string == "true" else set()
            else:
                types = parameters.types(element["key"])
            if types == {"string"}:
                emit('"')
                if not (yield from self._value(reader, inside_string(emit))):
                    return False
                emit('"')
            else:
                pieces: list[str] = []
                if not (yield from self._value(reader, pieces.append)):
                    emit("".join(pieces))
                    return False
                emit(_typed("".join(pieces), types))
        if closed := (yield from reader.literal(self.end)):
            emit("}")
        return closed

    def _element(self, reader: Reader, parameters: Parameters) -> Parsing[dict[str, str] | None]:
        """Consumes the text before a value, and returns its `key`, and its `string` if the format has that."""
        for key, is_string in product(parameters.odd_keys, (True, False)):
            if (yield from reader.literal(self._opening_of(is_string).strip().replace("KEY", key))):
                return {"key": key, "string": dump(is_string) if "IS_STRING" in self.opening else ""}
        found = yield from reader.match(self._opening_pattern)
        return found.groupdict() if found else None

    def _value(self, reader: Reader, emit: Emit) -> Parsing[bool]:
        if self.opening.endswith("\n"):
            yield from reader.literal("\n")
        found = yield from reader.until(self._value_ends, emit)
        space = yield from reader.spaces()
        emit(space.removesuffix("\n") if self.closing.startswith("\n") else space)
        yield from reader.literal(self.closing.strip())
        return found

    def grammar(self, schema: SchemaGrammar) -> str:
        lark = schema.lark
        before_key, closing = lark.literal(self.opening.partition("KEY")[0]), lark.literal(self.closing)
        before_string, before_json = (
            lark.literal(self._opening_of(each).partition("KEY")[2]) for each in (True, False)
        )

        def element(key: str, subschema: Any) -> str:
            values = []
            for each in schema.alternatives(subschema):
                if each.get("type") == "string" or not each.keys() & (JSON_ONLY_KEYWORDS | {"type"}):
                    values.append(f"{before_string} {schema.raw_string(each, self.closing, self._value_ends)}")
                if each.get("type") != "string":
                    values.append(f"{before_json} {schema.json(each)} {closing}")
            return f"{before_key} {key} {lark.either(*values)}"

        return f"{schema.members(schema.arguments, element)} {lark.literal(self.end)}"


def _typed(text: str, types: set[str]) -> str:
    """Converts a value's text to JSON. It stays a string if the schema allows a string but not the parsed type."""
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        value = _parsed(text)
        if "string" not in types or (not isinstance(value, str) and types.intersection(types_of(value))):
            return dump(value)
    return dump(text)


def _parsed(text: str) -> Any:
    """Parses JSON, or else one of Python's constants or containers, which is how some templates show such values."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        if len(text) > _MAX_PYTHON_LITERAL or not text.strip().startswith(("True", "False", "None", "[", "{")):
            raise
    return msgspec.json.decode(dump(ast.literal_eval(text.strip())))
