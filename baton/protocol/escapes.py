"""The two characters with which a rendered prompt tells a client's text from the template's markers.

`GUARD` stands for nothing. Inside a marker, such as a special token, it says that the marker is only text.
Both characters are printable and have no case, so `repr`, `trim` and `upper` in a template leave them as they are.
"""

import re

GUARD = "\u2e0e"
_QUOTE = "\u2e0f"
UNESCAPES = ((GUARD, ""), (f"{_QUOTE}0", GUARD), (f"{_QUOTE}1", _QUOTE))
"""The replacements, in order, that give the client's text back."""

_IN_ASCII_JSON = {r"\u2e0e": GUARD, r"\u2e0f0": r"\u2e0e", r"\u2e0f1": r"\u2e0f", "\\\\": "\\\\"}
_ASCII_JSON_ESCAPE = re.compile("|".join(map(re.escape, _IN_ASCII_JSON)))


def quoted(text: str) -> str:
    """Spells a client's own use of the two characters so that it is kept."""
    return text.replace(_QUOTE, f"{_QUOTE}1").replace(GUARD, f"{_QUOTE}0")


def is_escaped(text: str) -> bool:
    return GUARD in text or _QUOTE in text


def unescaped(text: str) -> str:
    for escape, meaning in UNESCAPES:
        text = text.replace(escape, meaning)
    return text


def with_guards_restored(ascii_json: str) -> str:
    """Undoes what `ensure_ascii` has done to the escapes, and leaves what it would have done to the client's text."""
    if r"\u2e0" not in ascii_json:
        return ascii_json
    return _ASCII_JSON_ESCAPE.sub(lambda found: _IN_ASCII_JSON[found[0]], ascii_json)
