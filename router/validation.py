"""The pydantic base classes and validators from which the request bodies of every API are built."""

from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    model_validator,
)

MAX_NESTING = 100
MAX_SCHEMA_BYTES = 1 << 20
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}

Json = dict[str, Any]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class Body(BaseModel):
    """An object in a request. A field that is null counts as absent, and unknown fields are kept."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        """Stops at the first error in a list, because building one for each of a million items takes seconds."""
        pending: list[Any] = [schema := handler(source)]
        seen = set()
        for node in pending:
            if isinstance(node, dict | list | tuple) and id(node) not in seen:
                seen.add(id(node))
                if isinstance(node, dict) and node.get("type") in ("list", "dict"):
                    node["fail_fast"] = True
                pending += node.values() if isinstance(node, dict) else node
        return schema

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, fields: Any) -> Any:
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields


class RequestBody(Body):
    """A whole request. It remembers under which names its fields were sent, so that errors can use those."""

    model: str | None = None
    """It may be left out if only one model is served."""
    _sources: dict[str, str] = {}
    _strings: frozenset[str] = frozenset()

    def sent_as(self, param: str) -> str:
        """Returns the client's own name for a field."""
        return self._sources.get(param, param)

    def item_sent_as(self, param: str, index: int) -> str:
        """Returns the client's own name for an item of a list, which may have been sent as a lone string."""
        return self.sent_as(param) + ("" if param in self._strings else f"[{index}]")


B = TypeVar("B", bound=RequestBody)


def one_or_many(value: Any) -> Any:
    """Turns a lone string into a list, and leaves empty strings out."""
    items = [value] if isinstance(value, str) else value
    return [item for item in items if item != ""] if isinstance(items, list) else items


def decode_json(text: str | bytes) -> Any:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"not valid UTF-8 JSON ({error})") from None
    except RecursionError:
        raise ValueError(f"nested more than {MAX_NESTING} deep") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [each for each in level if type(each) in (dict, list)]):
            return value
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(f"nested more than {MAX_NESTING} deep")


def without_unicode_line_breaks(encoded: bytes) -> bytes:
    """Escapes the line breaks that JSON allows in a string. Clients such as httpx would cut a line at each."""
    if not encoded.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            encoded = encoded.replace(raw, escaped)
    return encoded


def from_json_text(value: Any) -> Any:
    return decode_json(value) if isinstance(value, str) else value


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a whole number")
    return value


TokenId = Annotated[int, BeforeValidator(_not_a_boolean)]


def _random_if_minus_one(seed: int | None) -> int | None:
    return None if seed == -1 else seed


MinusOneIsRandom = AfterValidator(_random_if_minus_one)
"""Clients of vLLM, llama.cpp and image servers send the seed -1 to ask for a random one."""


def within_schema_limit(value: Any) -> Any:
    if len(msgspec.json.encode(value)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it is over the limit of {MAX_SCHEMA_BYTES >> 20} MiB for a schema or grammar")
    return value
