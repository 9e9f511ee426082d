"""Splits a command line into flags with their values, in all the ways that people spell them.

`--max_model_len=8192`, `--api-key a b`, `--no-enforce-eager` and `--some-config.key value` are read as in vLLM.
"""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from enum import Enum, auto
from typing import Any, NamedTuple

from baton.runtime.flags import parse_boolean
from baton.runtime.startup import StartupError

_FLAG = re.compile(r"\s*(--?[A-Za-z][\w.+-]*)(?:=(.*))?", re.DOTALL)
"""A backslash that was left in a line which has been joined puts a space before the next flag."""
_LONGEST_SHORT_FLAG = 5
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


class Takes(Enum):
    """The values that follow a flag."""

    NOTHING = auto()
    ONE = auto()
    AT_MOST_ONE = auto()
    MANY = auto()
    JSON = auto()
    """One JSON object, whose keys may also be given one at a time, as `--flag.key value`."""


class Option(NamedTuple):
    """A flag as it was given, under its full name. A switch has the value "true" or "false"."""

    flag: str
    values: tuple[str, ...]
    place: str = ""
    """The file and line that it came from, as the start of a message. It is empty on the command line."""

    @property
    def source(self) -> str:
        return self.place + self.flag


@dataclass(frozen=True)
class Vocabulary:
    """The flags of one command."""

    flags: dict[str, Takes]
    lists: frozenset[str] = frozenset()
    """The flags whose values add up when they are repeated. Otherwise the last one wins."""
    aliases: dict[str, str] = field(default_factory=dict)
    abbreviated: frozenset[str] = frozenset()
    """The flags that may be cut short, as long as only one of them starts that way."""
    hints: dict[str, str] = field(default_factory=dict)
    """What to say about a flag that belongs to another command."""
    instead_of_model: frozenset[str] = frozenset()
    """The flags with which MODEL may be left out."""

    def including(self, other: "Vocabulary") -> "Vocabulary":
        flags, aliases = self.flags | other.flags, self.aliases | other.aliases
        return replace(self, flags=flags, aliases=aliases, abbreviated=self.abbreviated | other.abbreviated)

    def find(self, spelling: str) -> tuple[str | None, bool]:
        """Returns the flag's full name, or None if there is no such flag, and whether `--no-` came before it."""
        name = spelling.replace("_", "-")
        if (name := self.aliases.get(name, name)) in self.flags:
            return name, False
        if name.startswith("--no-") and self.flags.get(switch := "--" + name.removeprefix("--no-")) is Takes.NOTHING:
            return switch, True
        longer = [flag for flag in self.abbreviated if flag.startswith(name)]
        return (longer[0] if len(longer) == 1 else None), False

    def describe_unknown(self, spelling: str) -> str:
        if not spelling.startswith("--") and len(spelling) > _LONGEST_SHORT_FLAG:  # it may be a secret
            close = get_close_matches(f"-{spelling}", self.flags, n=1, cutoff=0.9)
            return f"{close[0]} with only one dash" if close else "a word that starts with a dash"
        name = spelling.replace("_", "-")
        if name in self.hints:
            return f"{spelling} ({self.hints[name]})"
        close = get_close_matches(name.lower(), self.flags, n=1, cutoff=0.75)
        return f"{spelling} (did you mean {close[0]}?)" if close else spelling


class Options:
    """The flags of one command line, or of one file."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.by_flag: dict[str, Option] = {}
        self._vocabulary = vocabulary
        self._added: list[tuple[str, tuple[str, ...], str]] = []
        self._given_whole: set[str] = set()

    def over(self, earlier: "Options") -> "Options":
        """Returns both sets of flags. A flag replaces the earlier one, but `--flag.key` changes only that key."""
        merged = Options(self._vocabulary)
        merged.by_flag = {flag: option for flag, option in earlier.by_flag.items() if flag not in self._given_whole}
        for added in self._added:
            merged.add(*added)
        return merged

    def add(self, spelling: str, values: Iterable[str], place: str = "") -> None:
        """Checks and records a flag that the vocabulary has."""
        name, _, keys = spelling.partition(".")
        flag, is_negated = self._vocabulary.find(name)
        assert flag
        option, takes = Option(flag, tuple(values), place), self._vocabulary.flags[flag]
        self._added.append((spelling, option.values, place))
        if not keys:
            self._given_whole.add(flag)
        earlier = self.by_flag[flag].values if flag in self.by_flag else ()
        if len(option.values) > 1 and takes is not Takes.MANY:
            raise StartupError(f"{option.source} takes one value, and has {len(option.values)}")
        if not option.values and takes not in (Takes.NOTHING, Takes.AT_MOST_ONE):
            raise StartupError(f"{option.source} needs a value")
        if keys and takes is not Takes.JSON:
            raise StartupError(f"{option.source} has no keys such as {keys!r}; give it a plain value")
        if takes is Takes.NOTHING:
            is_on = parse_boolean(option.values[0], option.source) if option.values else True
            option = option._replace(values=(str(is_on != is_negated).lower(),))
        elif keys:
            whole = _with_key(_json_or_text(earlier[-1]) if earlier else {}, keys.split("."), option.values[0])
            option = option._replace(values=(*earlier[:-1], json.dumps(whole)))
        elif flag in self._vocabulary.lists:
            option = option._replace(values=earlier + option.values)
        self.by_flag.pop(flag, None)  # the order is that of each flag's last use
        self.by_flag[flag] = option


def _json_or_text(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    return text


def _with_key(whole: Any, keys: list[str], text: str) -> dict[str, Any]:
    """Sets a nested key of a JSON object. A key that ends in `+` is a list, which the text's items are added to."""
    found: dict[str, Any] = whole if isinstance(whole, dict) else {}
    key, *inner = keys
    if inner:
        return found | {key: _with_key(found.get(key), inner, text)}
    if key.endswith("+"):
        earlier = found.get(key[:-1])
        return found | {key[:-1]: [*(earlier if isinstance(earlier, list) else []), *text.split(",")]}
    return found | {key: _json_or_text(text)}


@dataclass
class _Run:
    """A flag, with the words between it and the next flag."""

    spelling: str
    attached: list[str]
    """The value after its `=`, if it has one."""
    words: list[str]


def split_words(words: list[str], vocabulary: Vocabulary, num_arguments: int) -> tuple[list[str], Options]:
    """Returns the positional arguments, of which the command takes `num_arguments`, and the flags."""
    arguments, runs = _runs(words)
    flags = [vocabulary.find(run.spelling.partition(".")[0])[0] for run in runs]
    if unknown := [run.spelling for run, flag in zip(runs, flags, strict=True) if not flag]:
        # The message repeats only the flags, because the value of a mistyped flag may be a secret.
        raise StartupError(f"unrecognized arguments: {' '.join(map(vocabulary.describe_unknown, unknown))}")
    kinds = [vocabulary.flags[flag] for flag in flags if flag]
    counts = [0 if run.attached or takes is Takes.NOTHING else 1 for run, takes in zip(runs, kinds, strict=True)]
    # In `--api-key KEY MODEL`, a list has one value, because the words that are left over are just the missing ones.
    spare = [word for run, count in zip(runs, counts, strict=True) for word in run.words[count:]]
    lists_are_single = len(arguments) + len(spare) + ("--model" in flags) == num_arguments
    if not vocabulary.instead_of_model.isdisjoint(flags):  # no word need be missing, so only its looks can tell
        is_unclear = lists_are_single and not all(map(_looks_like_a_model, spare))
        has_two_keys = any(flag == "--api-key" and len(run.words) > 1 for run, flag in zip(runs, flags, strict=True))
        if is_unclear and has_two_keys and "--config" not in flags:
            raise StartupError("the last word of --api-key may be a key or MODEL; put MODEL first, or write a,b")
        lists_are_single = lists_are_single and not is_unclear
    options = Options(vocabulary)
    for run, takes, count in zip(runs, kinds, counts, strict=True):
        taken = len(run.words) if takes is Takes.MANY and count and not lists_are_single else count
        options.add(run.spelling, run.attached + run.words[:taken])
        arguments += run.words[taken:]
    return arguments, options


def _looks_like_a_model(word: str) -> bool:
    return bool(_HUB_NAME.fullmatch(word)) or os.path.isdir(word)  # noqa: PTH112 (pathlib's raises for a long key)


def _runs(words: list[str]) -> tuple[list[str], list[_Run]]:
    """Returns the words that are before the first flag or after `--`, and each flag with the words that follow it."""
    end = words.index("--") if "--" in words else len(words)
    leading: list[str] = []
    runs: list[_Run] = []
    for word in words[:end]:
        if match := _FLAG.fullmatch(re.sub(r"^-O(?=\d)", "-O=", word)):
            runs.append(_Run(match[1], [] if match[2] is None else [match[2]], []))
        else:
            (runs[-1].words if runs else leading).append(word)
    return leading + words[end + 1 :], runs
