"""Reads from a tool's JSON Schema which types its parameters have. A schema is a client's, and may be malformed."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

Schema = dict[str, Any]

_MAX_REFERENCE_LENGTH = 1024
_MAX_REFERENCES = 16
_MAX_TYPES = 7
_MAX_WORK = 10_000
"""A union is not split if that would visit more keywords and values than this."""
_MAX_TYPE_LOOKUPS = 256
"""The parser looks types up on the event loop, so it visits no more subschemas than this for one parameter."""
_MAX_ODD_KEYS = 16
_ANNOTATIONS = {"description", "title", "default", "examples", "deprecated", "$comment"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "pattern": "string"}
_TYPES = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}


def types_of(value: Any) -> tuple[str, ...]:
    """Returns the JSON Schema types of a value, the narrowest first."""
    return _TYPES.get(type(value), ())


def _target(schema: Schema, root: Schema) -> Schema | None:
    """Returns what the schema's `$ref` points to, or None if it has none that can be followed within `root`."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#") or len(reference) > _MAX_REFERENCE_LENGTH:
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        if not isinstance(target := target.get(step), dict):
            return None
    return cast(Schema, target)


def resolved(schema: Any, root: Schema) -> Schema:
    """Follows a schema's `$ref`s within `root`. A reference that cannot be followed is left in the result."""
    result: Schema = schema if isinstance(schema, dict) else {}
    for _ in range(_MAX_REFERENCES):
        if (target := _target(result, root)) is None:
            break
        result = _both(_without(result, "$ref"), target)
    return result


def _without(schema: Schema, keyword: str) -> Schema:
    return {key: value for key, value in schema.items() if key != keyword}


def _both(first: Schema, second: Schema) -> Schema:
    """Returns a schema for the values that fit both."""
    if any(first[key] != second[key] for key in (first.keys() & second.keys()) - _ANNOTATIONS):
        return {"allOf": [first, second]}
    return first | second


def properties(schema: Schema) -> dict[str, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def alternatives(schema: Any, root: Schema, charge: Callable[[int], None]) -> list[Schema]:
    """Splits a schema into one for each type that its value may have. One with no `type` could not be split.

    `charge` is told how many keywords and values were visited.
    """
    result: list[Schema] = []
    pending = [schema]
    work = 0
    while pending:
        if work > _MAX_WORK:
            result = [{"allOf": [schema]}]
            break
        if (each := pending.pop()) is False:
            continue
        each = resolved(each, root)
        if keyword := _union_keyword(each):
            siblings = _without(each, keyword)
            work += len(each[keyword]) * len(each)
            options = (option for option in reversed(each[keyword]) if option is not False and work <= _MAX_WORK)
            pending += [_both(siblings, option if isinstance(option, dict) else {}) for option in options] or [False]
        else:
            work += len(each) + len(_listed_values(each) or ())
            result += _by_type(each)
    charge(min(work, _MAX_WORK))
    return result


def _union_keyword(schema: Schema) -> str | None:
    if isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
        return "allOf"
    return next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None)


def _listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _by_type(schema: Schema) -> list[Schema]:
    """Splits a schema that is no union. In the results, `const` has become `enum`."""
    kinds, values = _declared_types(schema), _listed_values(schema)
    if values is None:
        kinds = kinds or _implied_types(schema)
        return [schema | {"type": kind} for kind in kinds] or [_without(schema, "type")]
    kinds = kinds or list(dict.fromkeys(kind for value in values for kind in types_of(value)[:1]))
    by_kind = {kind: [value for value in values if kind in types_of(value)] for kind in kinds}
    return [_without(schema, "const") | {"type": kind, "enum": own} for kind, own in by_kind.items() if own]


def _declared_types(schema: Schema) -> list[str]:
    kinds = declared[:_MAX_TYPES] if isinstance(declared := schema.get("type"), list) else [declared]
    return [str(kind) for kind in kinds if any(kind in names for names in _TYPES.values())]


def _implied_types(schema: Schema) -> list[str]:
    return [kind for keyword, kind in _IMPLIED_TYPES.items() if keyword in schema]


def _own_types(schema: Schema) -> set[str]:
    """Returns the types that a schema's `type`, `enum` and `const` leave, which are none if it has none of them."""
    declared = set(_declared_types(schema))
    of_values = {kind for each in set(map(type, _listed_values(schema) or ())) for kind in _TYPES.get(each, ())}
    return declared & of_values or declared or of_values


def _possible_types(schema: Any, root: Schema) -> set[str]:
    """Visits each subschema once, however the references branch or loop."""
    found: set[str] = set()
    pending, seen = [schema], set()
    for each in pending:
        if len(pending) > _MAX_TYPE_LOOKUPS:
            return {""}
        if each is False or id(each) in seen:
            continue
        seen.add(id(each))
        if not isinstance(each, dict):
            found.add("")
        elif own := _own_types(each):
            found |= own
        elif keyword := _union_keyword(each):
            pending += each[keyword][: _MAX_TYPE_LOOKUPS + 1]
        elif (target := _target(each, root)) is not None:
            pending.append(target)
        else:
            found.update(_implied_types(each) or [""])
    return found


class Parameters:
    """The types that a tool's parameters may have. Each is looked up once, because a schema can be large."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        self._schema = resolved(schema, schema)
        self._types: dict[str | None, set[str]] = {}

    def types(self, key: str) -> set[str]:
        """Returns the names of the types, with an empty name where the schema does not say."""
        listed = key if key in properties(self._schema) else None
        if listed not in self._types:
            schema = properties(self._schema).get(key, self._schema.get("additionalProperties"))
            self._types[listed] = _possible_types(schema, self._root)
        return self._types[listed]

    @cached_property
    def odd_keys(self) -> list[str]:
        """The names that have angle brackets, so that only the schema can tell where they end in a tag."""
        return [key for key in properties(self._schema) if "<" in key or ">" in key][:_MAX_ODD_KEYS]
