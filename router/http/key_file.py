"""Parses the file of API keys: one key on each line, optionally followed by options such as `name=`."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from baton.router.tenancy import Caller
from baton.runtime.files import decode_utf8, refuse_nul_bytes

KEY = re.compile(r"[A-Za-z0-9._~+/:@!$%^&*?|-]+=*")
_QUOTED = r"""(?:"[^"]*"|'[^']*'|“[^”]*”)(?!\S)"""
_MODEL = r"""[^"'“,;*\[\s][^"'“,;*]*"""
_WORD = re.compile(rf"#.*|(?:\w+=)?{_QUOTED}|\S+")


class _Option(NamedTuple):
    pattern: str
    fault: str
    """What a value is that does not match."""
    parse: Callable[[str], Any]


def _names(value: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in value.split(","))


_OPTIONS = {
    "name": _Option(r"""[^"'“\s].*""", "empty, or its quotes do not match", str),
    "limit": _Option(r"[1-9][0-9]{0,8}", "not a whole number from 1 up", int),
    "priority": _Option(r"[+-]?[0-9]{1,9}", "not a whole number", int),
    "weight": _Option(r"(?=.*[1-9])[0-9]{0,6}(\.[0-9]{1,6})?", "not a number above 0, such as 2 or 0.5", float),
    "tokens_per_minute": _Option(r"[1-9][0-9]{0,11}", "not a whole number from 1 up", int),
    "models": _Option(rf"{_MODEL}(, *{_MODEL})*", "not like models=one,other", _names),
}
_RULE = re.compile(r"[\W_]+")
_LONGEST_HEADING = 16
_HEADING = re.compile(
    r"(?i:(?:\w+[-_]|api)?(?:api|key|token|secret|password)s?)(?<=[sS])"  # plurals, such as `team_keys`
    r"|(?i:(?:baton[-_]?)?(?:api|access|secret)?[-_]?(?:key|token|secret|password)|name|user|value)"
    r"|[A-Z][a-z]{1,15}|[A-Z]{2,16}|.*:"
)
"""Matches a word that is more likely a heading than a key. As a key, anyone could guess it."""


class KeyFile(NamedTuple):
    """The contents of a key file."""

    callers: list[Caller]
    problems: list[str]
    """A message for each line that was left out. It gives the line's number and never its text, which may be a key."""


def parse_keys(data: bytes) -> KeyFile:
    """Each line is decoded by itself, so that a line in another encoding does not lock out the other keys."""
    try:
        # In UTF-16, even the ends of the lines cannot be trusted. A NUL further down costs only its own line.
        refuse_nul_bytes(data if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else data[:2])
    except UnicodeDecodeError as error:
        return KeyFile([], [f"every line is left out, because the file {error.reason}; save it as UTF-8"])
    callers: dict[bytes, Caller] = {}
    problems = []
    for number, (line, next_line) in enumerate(pairwise([*data.splitlines(), b""]), 1):
        try:
            words = _words(decode_utf8(line))
            if not words or _is_rule(words):
                continue
            caller = _caller(words, is_underlined=_is_rule(_words(next_line.decode(errors="replace"))))
            if callers.setdefault(caller.digest, caller) != caller:
                raise ValueError("it repeats an earlier key with other options")
        except UnicodeDecodeError as error:
            problems.append(f"line {number} is left out, because it {error.reason}; save the file as UTF-8")
        except ValueError as error:
            problems.append(f"line {number} is left out, because {error}")
    return KeyFile(_counted_for_each_other(list(callers.values())), problems)


def _counted_for_each_other(callers: list[Caller]) -> list[Caller]:
    sizes = Counter(each.tenant for each in callers)
    limited = {each.tenant for each in callers if (each.limit or each.tokens_per_minute) and sizes[each.tenant] > 1}
    return [replace(each, is_counted=each.tenant in limited) for each in callers]


def _words(line: str) -> list[str]:
    return [word for word in _WORD.findall(line) if not word.startswith("#")]


def _is_rule(words: list[str]) -> bool:
    """Whether the line is a horizontal rule, such as `---` or `=====`."""
    return bool(_RULE.fullmatch("".join(words)))


def _unquoted(word: str) -> str:
    return word[1:-1] if re.fullmatch(_QUOTED, word) else word


def _caller(words: list[str], is_underlined: bool) -> Caller:
    """Parses the words of one line. A `ValueError` says what is wrong with the line, without quoting it."""
    key = _unquoted(words[0])
    options = {name.lower(): _unquoted(value) for name, _, value in (word.partition("=") for word in words[1:])}
    is_wellformed = KEY.fullmatch(key) and not _is_rule([key]) and len(options) == len(words) - 1
    if not is_wellformed or options.keys() - _OPTIONS.keys() or not all("=" in word for word in words[1:]):
        raise ValueError('it is not like `KEY name="Blue Team" limit=4 models=one,other`')
    is_word = len(key) <= _LONGEST_HEADING and not key.startswith("sk-")
    if not options and (_HEADING.fullmatch(key.strip("*_-|=")) or (is_underlined and is_word)):
        raise ValueError("it looks like a heading; start it with #, or choose a key that is harder to guess")
    for name, value in options.items():
        if not re.fullmatch(_OPTIONS[name].pattern, value):
            raise ValueError(f"its {name} is {_OPTIONS[name].fault}")
    return Caller.of(key, **{name: _OPTIONS[name].parse(value) for name, value in options.items()})
