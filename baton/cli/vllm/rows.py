"""The kinds of row in the table of vLLM's flags."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from baton.cli.options import Takes

_SUFFIXES = {"": Takes.NOTHING, "=": Takes.ONE, "=?": Takes.AT_MOST_ONE, "=...": Takes.MANY, "={}": Takes.JSON}


class Refusal(Exception):
    """Baton cannot do what a flag asks for. The message says what it lacks, and what to do instead."""


class Use(NamedTuple):
    """One flag on a command line."""

    flag: str
    values: tuple[str, ...]
    line: Mapping[str, str]
    """The last value of every flag on the line."""

    @property
    def value(self) -> str:
        return self.values[-1]

    @property
    def is_on(self) -> bool:
        return self.values == ("true",)


Translation = dict[str, str]
"""Values for Baton's own flags, which start with a dash, and for environment variables."""
Translate = Callable[[Use], Translation]


class Row(NamedTuple):
    """Some flags that are treated alike."""

    verdict: Literal["honoured", "accepted", "refused"]
    spellings: str
    """The flags, each with one of `_SUFFIXES` for the values that it takes."""
    text: str
    """What Baton does, or why it does not. The docs and the messages both have it."""
    translate: Translate
    exceptions: tuple[str, ...] = ()
    """The values with which a refused flag asks for what Baton does anyway."""

    @property
    def flags(self) -> dict[str, Takes]:
        parts = (spelling.partition("=") for spelling in self.spellings.split())
        return {flag: _SUFFIXES[sign + suffix] for flag, sign, suffix in parts}


def honoured(spellings: str, text: str, translate: Translate) -> Row:
    return Row("honoured", spellings, text, translate)


def accepted(spellings: str, text: str, only: str = "") -> Row:
    """Flags that ask for what Baton does anyway, or that tune a part of vLLM and change no answer.

    If `only` lists some values, any other would change answers, and is refused.
    """

    def translate(use: Use) -> Translation:
        if only and use.value.lower() not in only.split():
            raise Refusal(f"{text} It cannot do otherwise, so leave the flag out.")
        return {}

    return Row("accepted", spellings, text, translate)


def refused(spellings: str, text: str, unless: str = "") -> Row:
    """Flags for a feature that Baton lacks. One that is switched off or empty asks for nothing, and is accepted."""

    def translate(use: Use) -> Translation:
        if re.sub(r"\s|(?<=\d)\.0$", "", use.value).lower() in ("", "false", "none", "{}", *unless.split()):
            return {}
        raise Refusal(text)

    return Row("refused", spellings, text, translate, tuple(unless.split()))


def json_object(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise Refusal(f"Its value is not JSON ({error}). Correct it, and put it in single quotes.") from None
    if not isinstance(content, dict):
        raise Refusal("Its value is not a JSON object. Correct it.")
    return content
