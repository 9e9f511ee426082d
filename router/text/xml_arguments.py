"""Arguments as Qwen3-Coder writes them, a `<parameter=KEY>` element each, and as JSON."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from router.text.reader import Emit, Reader, Reading

CLOSING = "</parameter>"
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_TYPES = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}


def opening(key: str) -> str:
    return f"<parameter={key}>\n"


def properties(schema: dict[str, Any]) -> dict[str, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def is_plain_text(schema: Any) -> bool:
    """Whether any text, written as it is, fits."""
    notes = {"type", "description", "title", "default", "examples"}
    return isinstance(schema, dict) and schema.get("type") == "string" and schema.keys() <= notes


def write(arguments: dict[str, Any]) -> str:
    texts = {key: value if isinstance(value, str) else _dump(value) for key, value in arguments.items()}
    return "".join(f"{opening(key)}{text}\n{CLOSING}\n" for key, text in texts.items())


def read(reader: Reader, schema: dict[str, Any], emit: Emit) -> Reading[bool]:
    """Emits a JSON object. False if the text ends inside it."""
    emit("{")
    separator = ""
    while True:
        yield from reader.spaces()
        if not (element := (yield from reader.match(r"<parameter=([^<>\n]*)>"))):
            break
        emit(f"{separator}{_dump(element[1])}: ")
        separator, wanted = ", ", properties(schema).get(element[1])
        yield from reader.literal("\n")
        if is_plain_text(wanted):
            emit('"')
            if not (yield from _value(reader, lambda text: emit(_dump(text)[1:-1]))):
                return False
            emit('"')
        else:
            pieces: list[str] = []
            if not (yield from _value(reader, pieces.append)):
                emit("".join(pieces))
                return False
            emit(_typed("".join(pieces), wanted))
    if closed := (yield from reader.literal("</function>")):
        emit("}")
    return closed


def _value(reader: Reader, emit: Emit) -> Reading[bool]:
    yield from reader.until(CLOSING, emit)
    emit((yield from reader.spaces()).removesuffix("\n"))
    return (yield from reader.literal(CLOSING))


def _typed(text: str, schema: Any) -> str:
    """The text as a JSON value. It is a string if the schema allows one and not what the text would otherwise be."""
    types = _types(schema)
    with suppress(msgspec.DecodeError, RecursionError):
        value = msgspec.json.decode(_PYTHON.get(text.strip(), text))
        if "string" not in types or isinstance(value, str) or types & _TYPES.get(type(value), {"null"}):
            return _dump(value)
    return _dump(text)


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    kinds, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    own = {kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if isinstance(kind, str)}
    return own.union(*map(_types, options if isinstance(options, list) else []))


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
