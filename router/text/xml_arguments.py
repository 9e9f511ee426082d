"""Converts between JSON and Qwen3-Coder's tool-call arguments, which are one `<parameter=KEY>` element each."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from baton.router.text.reader import Emit, Parsing, Reader

CLOSING = "</parameter>"
_MAX_REFERENCE_LENGTH = 1024
_MAX_TYPES = 7
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


def opening(key: str) -> str:
    return f"<parameter={key}>\n"


def resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Follows a schema's `$ref`s within `root`. A reference that cannot be followed gives the empty schema."""
    for _ in range(16):
        if not isinstance(schema, dict):
            break
        if not isinstance(reference := schema.get("$ref"), str) or not reference.startswith("#"):
            return schema
        schema = root if len(reference) <= _MAX_REFERENCE_LENGTH else None
        for step in reference.split("/")[1:] if schema else ():
            if not isinstance(schema := schema.get(step), dict):
                break
    return {}


def properties(root: dict[str, Any]) -> dict[str, Any]:
    return found if isinstance(found := resolved(root, root).get("properties"), dict) else {}


def alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Splits a schema into one schema for each type that its value may have."""
    schema = resolved(schema, root)
    options, kinds = schema.get("anyOf") or schema.get("oneOf"), schema.get("type")
    if isinstance(options, list):
        return [resolved(option, root) for option in options]
    if kinds is None and isinstance(values := schema.get("enum", [schema.get("const")]), list):
        kinds = "string" if all(isinstance(value, str) for value in values) else None
    return [schema | {"type": kind} for kind in (kinds[:_MAX_TYPES] if isinstance(kinds, list) else [kinds])]


class Parameters:
    """The types that a tool's parameters may have. Each is looked up once, because a schema can be large."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema
        self._properties = properties(schema)
        self._types: dict[str, set[str]] = {}

    def types(self, key: str) -> set[str]:
        if key not in self._types:
            kinds = (each.get("type") for each in alternatives(self._properties.get(key), self._schema))
            self._types[key] = {kind if isinstance(kind, str) else "" for kind in kinds}
        return self._types[key]


def write(arguments: dict[str, Any]) -> str:
    texts = {key: value if isinstance(value, str) else _dump(value) for key, value in arguments.items()}
    return "".join(f"{opening(key)}{text}\n{CLOSING}\n" for key, text in texts.items())


def read(reader: Reader, parameters: Parameters, emit: Emit) -> Parsing[bool]:
    """Parses the XML arguments and emits them as a JSON object. Returns False if the text ends inside them."""
    emit("{")
    separator = ""
    while True:
        yield from reader.spaces()
        if not (element := (yield from reader.match(r"<parameter=([^<>\n]*)>"))):
            break
        emit(f"{separator}{_dump(element[1])}: ")
        separator = ", "
        types = parameters.types(element[1])
        yield from reader.literal("\n")
        if types == {"string"}:
            emit('"')
            if not (yield from _value(reader, lambda text: emit(_dump(text)[1:-1]))):
                return False
            emit('"')
        else:
            pieces: list[str] = []
            if not (yield from _value(reader, pieces.append)):
                emit("".join(pieces))
                return False
            emit(_typed("".join(pieces), types))
    if closed := (yield from reader.literal("</function>")):
        emit("}")
    return closed


def _value(reader: Reader, emit: Emit) -> Parsing[bool]:
    yield from reader.until([CLOSING, "</function>"], emit)  # models sometimes leave the last parameter open
    emit((yield from reader.spaces()).removesuffix("\n"))
    return (yield from reader.literal(CLOSING)) or reader.text.startswith("</function>")


def _typed(text: str, types: set[str]) -> str:
    """Converts a parameter's text to JSON. It stays a string if the schema allows a string but not the parsed type."""
    with suppress(msgspec.DecodeError, RecursionError):
        value = msgspec.json.decode(_PYTHON_LITERALS.get(text.strip(), text))
        if "string" not in types or types & _TYPES.get(type(value), set()):
            return _dump(value)
    return _dump(text)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
