"""Makes flags and variables out of settings classes.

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

_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclasses.dataclass(frozen=True)
class Setting:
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
        if self.is_list:
            # Brackets and quotes go too, because vLLM takes such lists as JSON.
            items = text.strip()[1:-1] if re.fullmatch(r'\s*\[\s*".*"\s*]\s*', text) else text
            if values := re.findall(r'[^\s,"]+', items):
                item = dataclasses.replace(self, kind=get_args(self.kind)[0])
                return tuple(item.parse(value, source) for value in values)
        if self.is_list or not text.strip():  # an unset shell variable must not switch a guard off
            raise StartupError(f"{source} is empty; give a value, or leave it out")
        if self.choices:
            if text not in self.choices:
                raise StartupError(f"{source} is {text!r}; use one of {', '.join(self.choices)}")
            return text
        kind = (get_args(self.kind) or [self.kind])[0]  # `int | None` reads as int
        if kind is str:
            return text
        if kind is bool:
            if text.lower() not in _SWITCH:
                raise StartupError(f"{source} is {text!r}; use true or false")
            return _SWITCH[text.lower()]
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not self.lowest <= value <= self.highest:
            bounds = f" from {self.lowest}" if self.lowest > -math.inf else ""
            bounds += f" to {self.highest}" if self.highest < math.inf else " up" if bounds else ""
            raise StartupError(f"{source} is {text!r}; use a {'whole ' if kind is int else ''}number{bounds}")
        return value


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
        else:
            metavar = "|".join(setting.choices) or setting.name.rpartition("_")[2].upper()
            metavar, action = (f"{metavar}[,...]", "append") if setting.is_list else (metavar, "store")
            section.add_argument(setting.flag, metavar=metavar, action=action, help=text.replace("%", "%%"))


def read(group: type[S], flags: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> S:
    return group(**given(group, flags, environ))


def given(group: type, flags: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """The settings that a flag or a variable has chosen."""
    values = {}
    for setting in settings_of(group):
        if (text := getattr(flags, setting.name, None)) is not None:
            values[setting.name] = setting.parse(",".join(text) if setting.is_list else text, setting.flag)
        elif (text := environ.get(setting.variable)) or (text is not None and setting.secret):
            values[setting.name] = setting.parse(text, setting.variable)
    return values


def as_variables(*groups: Any) -> dict[str, str]:
    """Settings reach child processes this way, so that none shows in a command line."""
    texts = {setting: _as_text(getattr(group, setting.name)) for group in groups for setting in settings_of(group)}
    return {setting.variable: text for setting, text in texts.items() if text or not setting.secret}


def _as_text(value: Any) -> str:
    return "" if value is None else ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
