"""The pieces from which a grammar is built for arguments that are not JSON, since llguidance compiles only JSON."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from llguidance import regex_to_lark

from baton.protocol.grammars import GrammarError
from baton.router.text.arguments.schemas import Schema, alternatives, properties, resolved
from baton.router.text.lark import Lark, quoted

BARE_KEY = r"""[^\s<>:=,"'()\[\]{}]+"""
"""The pattern of a key that every syntax can write without quotes."""
JSON_ONLY_KEYWORDS = frozenset(
    """$ref allOf anyOf oneOf not if patternProperties propertyNames minProperties maxProperties dependentRequired
    dependentSchemas unevaluatedProperties prefixItems contains uniqueItems unevaluatedItems""".split()  # noqa: SIM905
)
"""Outside JSON, these keywords are not enforced where they are left after a schema has been split by type."""
_ANY_TEXT = "(?s:.*)"
_NO_TEXT = r"[^\s\S]"
_PATTERN_PIECE = re.compile(r"\\.|\[\^?]?(?:\\.|[^\]\\])*+]?|[$^]", re.DOTALL)
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z")


class SchemaGrammar:
    """Builds expressions for the parts of one tool's schema. Unless `strict`, it leaves out what it cannot enforce."""

    def __init__(self, lark: Lark, root: Schema, strict: bool) -> None:
        self.lark = lark
        self.root = root
        self.strict = strict
        self._free_texts: dict[tuple[str, ...], str] = {}

    @property
    def arguments(self) -> Schema:
        """The schema of the arguments. By default, JSON Schema would let the model invent further properties."""
        schema = resolved(self.root, self.root)
        self.check(schema)
        return {"additionalProperties": "properties" not in schema} | schema

    def alternatives(self, schema: Any) -> list[Schema]:
        return alternatives(schema, self.root, self.lark.charge)

    def check(self, schema: Schema) -> None:
        """Refuses a strict schema that would be enforced only in part."""
        keywords = JSON_ONLY_KEYWORDS | {"format"} if schema.get("type") == "string" else JSON_ONLY_KEYWORDS
        if self.strict and (found := sorted(key for key in keywords & schema.keys() if schema[key] is not False)):
            raise GrammarError(f"in this model's format, a strict schema cannot have this {found[0]}")

    def json(self, schema: Any) -> str:
        """Returns the expression for a value that is written as JSON."""
        if isinstance(schema, dict) and '"$ref"' in json.dumps(schema):
            text = json.dumps(schema | {"$defs": {"root": self.root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self.lark.json(schema, lenient=not self.strict)

    def raw_string(self, schema: Schema, closing: str, excluded: tuple[str, ...]) -> str:
        """Returns the expression for a string with no escapes and with none of `excluded` in it, and its `closing`."""
        lark = self.lark
        if "enum" in schema:
            return lark.ending(" | ".join(map(quoted, schema["enum"])), closing)
        self.check(schema)
        limits = []
        if schema.keys() & {"minLength", "maxLength"}:
            shortest, longest = count(schema, "minLength") or 0, count(schema, "maxLength")
            limits.append(f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            limits.append(f"/{_whole_text_pattern(pattern)}/")
        if (key := (closing, *excluded, *limits)) not in self._free_texts:
            self._free_texts[key] = lark.ending(" & ".join([lark.without(*excluded), *limits]), closing)
        return self._free_texts[key]

    def members(
        self,
        schema: Schema,
        member: Callable[[str, Any], str],
        separator: str = "",
        key: Callable[[str], str] = quoted,
        order: Callable[[Iterable[str]], Iterable[str]] = list,
    ) -> str:
        """Returns the expression for an object's members: those that the schema lists, and then any others.

        `member` returns the expression for one of them, from the expression of its key and the schema of its value.
        """
        lark = self.lark
        separator = lark.literal(separator)
        others = schema.get("additionalProperties", True)
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        required = dict.fromkeys(name for name in required if isinstance(name, str))
        listed = properties(schema) | {name: others for name in required if name not in properties(schema)}
        # From the last member backwards, `first` matches the members from here on if none has come yet, else `rest`.
        first = rest = ""
        if self.alternatives(others):
            unlisted = f" & ~({' | '.join(map(quoted, listed))})" if listed else ""
            other = lark.rule(member(lark.terminal(f"/{BARE_KEY}/{unlisted}"), others))
            rest = lark.rule(f"({separator} {other})*")
            first = f"{other} {rest}"
        for name in reversed(list(order(listed))):
            if self.alternatives(listed[name]):
                own, is_optional = lark.rule(member(key(name), listed[name])), name not in required
                first = lark.rule(f"{own} {rest} | {first}" if is_optional and first else f"{own} {rest}")
                rest = lark.rule(f"({separator} {own}){'?' if is_optional else ''} {rest}")
            elif name in required:
                raise GrammarError(f"no value fits the required property {name[:100]!r}")
        return first if required or not first else f"({first})?"


def count(schema: Schema, keyword: str) -> int | None:
    """Returns the value of a keyword such as `maxItems`."""
    if (value := schema.get(keyword)) is None:
        return None
    if type(value) not in (int, float) or value < 0 or value % 1:
        raise GrammarError(f"{keyword} must be a whole number")
    return int(value)


def _whole_text_pattern(pattern: str) -> str:
    """Converts a JSON Schema pattern, which may match anywhere in a text, to one for the whole text.

    Its `\\d` and `\\w` are ASCII, as in JavaScript. An anchor may be in any branch, so the pattern is repeated for a
    match that starts or ends with the text and for one that does not, with each anchor always or never holding.
    """

    def variant(at_start: bool, at_end: bool) -> str:
        anchors = dict.fromkeys(_STARTS, "(?:)" if at_start else _NO_TEXT)
        anchors |= dict.fromkeys(_ENDS, "(?:)" if at_end else _NO_TEXT)
        body = _PATTERN_PIECE.sub(lambda piece: anchors.get(piece[0], piece[0]), pattern)
        return f"{'' if at_start else _ANY_TEXT}(?:{body}){'' if at_end else _ANY_TEXT}"

    pieces = set(_PATTERN_PIECE.findall(pattern))
    starts, ends = ({False, not pieces.isdisjoint(anchors)} for anchors in (_STARTS, _ENDS))
    return regex_to_lark("|".join(variant(start, end) for start in sorted(starts) for end in sorted(ends)), "dw")
