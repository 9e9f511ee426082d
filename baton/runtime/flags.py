"""Derives command-line flags and environment variables from the settings classes.

A setting is a dataclass field annotated `Annotated[type, help, lowest, highest]`; the bounds are
optional, and `repr=False` marks a secret. `max_model_len` becomes `--max-model-len` and
`BATON_MAX_MODEL_LEN`, and the flag wins.
"""

import argparse
import dataclasses
import math
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from baton.runtime.startup import StartupError

S = TypeVar("S")

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_SERVICE_LINK = re.compile(r"BATON_(\w+_)?PORT=(tcp|udp|sctp)://.*")
"""Kubernetes and Docker set such a variable for a service named `baton` or `baton-kv`. It is not meant as a setting."""


@dataclasses.dataclass(frozen=True)
class Setting:
    """One field of a settings class, with its flag, its variable and its parser."""

    name: str
    default: Any
    kind: Any
    help: str
    lowest: float = -math.inf
    highest: float = math.inf
    secret: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "BATON_" + self.name.upper()

    @property
    def choices(self) -> tuple[str, ...]:
        kind = get_args(self.kind)[0] if self.is_list else self.kind
        return get_args(kind) if get_origin(kind) is Literal else ()

    @property
    def is_list(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def shown_default(self) -> str:
        return "" if self.default in (None, ()) or self.kind is bool else _as_text(self.default)

    def parse(self, text: str, source: str) -> Any:
        """Parses and checks a value. `source` is the flag or variable that it came from, for the error message."""
        if self.is_list:
            # Brackets and quotes are dropped, because vLLM takes such lists as JSON.
            items = text.strip()[1:-1] if re.fullmatch(r'\s*\[\s*".*"\s*]\s*', text) else text
            if values := re.findall(r'[^\s,"]+', items):
                item = dataclasses.replace(self, kind=get_args(self.kind)[0])
                return tuple(item.parse(value, source) for value in values)
        if self.is_list or not text.strip():  # an unset shell variable must not switch a guard off
            raise StartupError(f"{source} is empty; give a value, or leave it out")
        if self.choices:
            if text.lower() not in self.choices:
                raise StartupError(f"{source} is {text!r}; use one of {', '.join(self.choices)}")
            return text.lower()
        kind = (get_args(self.kind) or [self.kind])[0]  # `int | None` reads as int
        if kind is str:
            return text
        if kind is bool:
            return parse_boolean(text, source)
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not self.lowest <= value <= self.highest:
            raise StartupError(f"{source} is {text!r}; use a {'whole ' if kind is int else ''}number{self._bounds}")
        return value

    @property
    def _bounds(self) -> str:
        lower = f" from {self.lowest}" if self.lowest > -math.inf else ""
        if self.highest < math.inf:
            return f"{lower} to {self.highest}"
        return f"{lower} up" if lower else ""


def parse_boolean(text: str, source: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise StartupError(f"{source} is {text!r}; use true or false")
    return _BOOLEANS[text.lower()]


def settings_of(group: Any) -> list[Setting]:
    return [
        dataclasses.replace(Setting(field.name, field.default, *get_args(field.type)), secret=not field.repr)
        for field in dataclasses.fields(group)
    ]


def add_flags(parser: argparse.ArgumentParser, title: str, group: type, hidden: frozenset[str]) -> None:
    section = parser.add_argument_group(title)
    for setting in settings_of(group):
        if setting.name in hidden:
            continue
        text = setting.help + (f" ({setting.shown_default})" if setting.shown_default else "")
        if setting.kind is bool:
            section.add_argument(setting.flag, action="store_const", const="true", help=text.replace("%", "%%"))
            negation = f"--no-{setting.flag.removeprefix('--')}"
            section.add_argument(
                negation, dest=setting.name, action="store_const", const="false", help=argparse.SUPPRESS
            )
        else:
            metavar = "|".join(setting.choices) or setting.name.rpartition("_")[2].upper()
            action = "store"
            if setting.is_list:
                metavar, action = f"{metavar}[,...]", "append"
            section.add_argument(setting.flag, metavar=metavar, action=action, help=text.replace("%", "%%"))


def read(group: type[S], flags: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> S:
    """Builds a settings object from the flags, the environment variables and the defaults, in that order."""
    return group(**given(group, flags, environ))


def given(group: type, flags: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Returns the values, by name, of the settings that a flag or a variable sets."""
    values = {}
    for setting in settings_of(group):
        flag, variable = getattr(flags, setting.name, None), environ.get(setting.variable)
        if flag is not None:
            values[setting.name] = setting.parse(",".join(flag) if setting.is_list else flag, setting.flag)
        elif _SERVICE_LINK.fullmatch(f"{setting.variable}={variable}"):
            continue
        elif variable or (variable is not None and setting.secret):  # an empty secret is refused, and not ignored
            values[setting.name] = setting.parse(variable, setting.variable)
    return values


def as_variables(*groups: Any) -> dict[str, str]:
    """Returns settings as environment variables for a child process, so that no secret shows in its command line."""
    texts = {setting: _as_text(getattr(group, setting.name)) for group in groups for setting in settings_of(group)}
    return {setting.variable: text for setting, text in texts.items() if text or not setting.secret}


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "" if value is None else str(value)
