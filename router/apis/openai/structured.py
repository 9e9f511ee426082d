"""The request fields for structured outputs (guided decoding), and the constraint that they describe."""

import re
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from baton.protocol.grammars import GrammarError
from baton.router.errors import ApiError
from baton.router.text.lark import BOUNDED_SPACE, Lark, quoted
from baton.router.text.output_grammar import OutputConstraint
from baton.router.validation import MAX_SCHEMA_BYTES, Body, Json, from_json_text, within_schema_limit
from baton.runtime.isolation.sandbox import Raised

MAX_REGEX_LENGTH = 20_000


Schema = Annotated[Json, BeforeValidator(from_json_text), AfterValidator(within_schema_limit)]


class Structure(Body):
    begin: str = Field(min_length=1, max_length=1000)
    schema_: Schema = Field({}, alias="schema")
    end: str = Field("", max_length=1000)


class StructuralTag(Body):
    """Free text, in which each trigger must lead into one of the structures that begin with it."""

    type: Literal["structural_tag"] = "structural_tag"
    structures: list[Structure] = Field(min_length=1, max_length=512)
    triggers: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field(min_length=1, max_length=16)

    def build(self, lark: Lark) -> str:
        options = []
        for trigger in self.triggers:
            bodies = [
                f"{lark.literal(each.begin.removeprefix(trigger))} {lark.json(each.schema_)} {lark.literal(each.end)}"
                for each in self.structures
                if each.begin.startswith(trigger)
            ]
            if not bodies:
                raise GrammarError(f"no structure begins with the trigger {trigger!r}")
            others = (other for other in self.triggers if other not in trigger)
            options.append(f"{lark.through(trigger, *others)} {lark.either(*bodies)}")
        return f"{lark.either(*options)}* {lark.without(*self.triggers)}"


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: Schema = Field({"type": "object"}, alias="schema")
    strict: bool = True
    """It changes nothing, because a schema is always enforced."""

    @model_validator(mode="after")
    def _not_the_schema_itself(self) -> "NamedSchema":
        if "schema_" not in self.model_fields_set and self.model_extra:
            raise ValueError('put the schema under "schema"')
        return self


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class PlainFormat(Body):
    type: Literal["text", "json_object"]
    schema_: Schema = Field({"type": "object"}, alias="schema")


class TagFormat(StructuralTag):
    type: Literal["structural_tag"]


ResponseFormat = Annotated[PlainFormat | SchemaFormat | TagFormat, Field(discriminator="type")]


class StructuredOutputs(Body):
    """Give one of `json`, `json_object`, `regex`, `choice`, `grammar` and `structural_tag`."""

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = Field(None, max_length=MAX_REGEX_LENGTH)
    choice: Annotated[list[str], Field(min_length=1), AfterValidator(within_schema_limit)] | None = None
    grammar: str | None = Field(None, max_length=MAX_SCHEMA_BYTES)
    """A grammar in GBNF, or in llguidance's Lark."""
    structural_tag: Annotated[StructuralTag, BeforeValidator(from_json_text)] | None = None
    whitespace_pattern: str = Field(BOUNDED_SPACE, max_length=1000)
    disable_any_whitespace: bool = False

    @model_validator(mode="after")
    def _nothing_unknown(self) -> "StructuredOutputs":
        if unknown := [name for name, value in (self.model_extra or {}).items() if value]:
            raise ValueError(f"{unknown[0][:100]} is not supported; leave it out")
        return self


def constraint_of(
    response_format: ResponseFormat | None,
    options: StructuredOutputs,
    sent_as: Callable[[str], str],
    param: str = "response_format",
) -> OutputConstraint | None:
    space = " " if options.disable_any_whitespace else options.whitespace_pattern

    def schema(json_schema: Json) -> Callable[[Lark], str]:
        return lambda lark: lark.json(json_schema, space)

    builders: dict[str, Callable[[Lark], str] | None] = {
        "json": None if options.json_ is None else schema(options.json_),
        "json_object": schema({"type": "object"}) if options.json_object else None,
        "regex": (lambda lark: lark.regex(options.regex or "")) if options.regex else None,
        "choice": None if options.choice is None else lambda lark: _choice(lark, options.choice or []),
        "grammar": (lambda lark: _grammar(lark, options.grammar or "")) if options.grammar else None,
        "structural_tag": options.structural_tag.build if options.structural_tag else None,
    }
    constraints = [
        OutputConstraint(build, sent_as(f"structured_outputs.{name}")) for name, build in builders.items() if build
    ]
    if isinstance(response_format, TagFormat):
        constraints.append(OutputConstraint(response_format.build, param))
    elif isinstance(response_format, SchemaFormat):
        constraints.append(OutputConstraint(schema(response_format.json_schema.schema_), param))
    elif response_format and response_format.type == "json_object":
        constraints.append(OutputConstraint(schema(response_format.schema_), param))
    if len(constraints) > 1:
        raise ApiError(
            400, f"Send only one of {constraints[0].param} and {constraints[1].param}.", param=constraints[0].param
        )
    return constraints[0] if constraints else None


def _choice(lark: Lark, choices: list[str]) -> str:
    return lark.terminal(" | ".join(map(quoted, choices)))


def _grammar(lark: Lark, text: str) -> str:
    try:
        return lark.include(text if re.search(r"(?m)^\??start\s*:", text) else lark.gbnf_to_lark(text))
    except Raised as error:
        raise GrammarError(f"it is neither GBNF nor Lark ({str(error)[:300]})") from None
