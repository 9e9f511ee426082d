"""Rewrites a regular expression to match its texts as JSON writes them in a string, where a line break is `\\n`."""

import json
from functools import lru_cache

import regex

from baton.protocol.grammars import GrammarError

_NEED_ESCAPING = '"\\' + "".join(map(chr, range(32)))
_UNESCAPED = r'[^"\\\x00-\x1f]'
_PART = regex.compile(
    r"""(?P<open>\((?:\?P?<\w+>|\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?(?P<scope>[:)]))?)
    |(?P<close>\))
    |(?P<operator>[|*+?^$]|\{[\d,\s]*+\}|\\[AbBz])
    |(?P<character>(?P<set>\[\^?+\]?+(?:\\.|(?&set)|[^\[\]])*+\])
        |\\[pPxuU]\{[^}]{1,100}\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\.|[^\[\\])""",
    regex.VERBOSE | regex.DOTALL,
)


def literal_pattern(text: str) -> str:
    """Returns a pattern for exactly this text, which also works inside a character class."""
    return regex.sub(r"[^\w\x80-\U0010ffff ]", lambda found: rf"\x{ord(found[0]):02x}", text)


def escaped_pattern(pattern: str) -> str:
    """Takes and returns a pattern in Rust's syntax, as llguidance does."""
    parts, position = [], 0
    dot_matches_newline = [False]  # for each open group
    while position < len(pattern):
        if not (part := _PART.match(pattern, position)) or not dot_matches_newline:
            raise GrammarError(f"the pattern {pattern[:100]!r} in its grammar is not valid")
        position = part.end()
        if part["open"]:
            is_on = "s" in (part["on"] or "") or (dot_matches_newline[-1] and "s" not in (part["off"] or ""))
            if part["scope"] == ")":  # as in (?s), which holds for the rest of the enclosing group
                dot_matches_newline.pop()
            dot_matches_newline.append(is_on)
        elif part["close"]:
            dot_matches_newline.pop()
        if part["character"] == ".":
            parts.append(_escaped_character(r"[\s\S]" if dot_matches_newline[-1] else r"[^\n]"))
        else:
            parts.append(_escaped_character(part[0]) if part["character"] else part[0])
    return "".join(parts)


@lru_cache(256)
def _escaped_character(pattern: str) -> str:
    """Rewrites a pattern that matches one character."""
    if len(pattern) == 1 and pattern not in _NEED_ESCAPING:
        return pattern
    in_python = regex.sub(r"\\[xuU]\{([0-9a-fA-F]{1,8})\}", lambda found: rf"\U{found[1]:0>8}", pattern)
    try:
        escaped = regex.compile(in_python, regex.VERSION1, cache_pattern=False).findall(_NEED_ESCAPING)
    except (regex.error, RecursionError):
        raise GrammarError(f"{pattern[:100]!r} in its grammar is not a valid pattern") from None
    if not escaped:
        return pattern
    escapes = "|".join(json.dumps(character)[1:-1].replace("\\", r"\\") for character in escaped)
    return f"(?:[{pattern}&&{_UNESCAPED}]|(?-i:{escapes}))"
