"""The two escape characters that keep special tokens in a client's text from being read as the template's own.

`GUARD` is removed before tokenizing. Inside a marker, such as a special token, it says that the marker is only text.
`_QUOTE` escapes a client's own use of either character. Both characters are printable and have no case, so `repr`,
`trim` and `upper` in a template leave them as they are.
"""

import re

GUARD = "\u2e0e"
_QUOTE = "\u2e0f"
UNESCAPES = ((GUARD, ""), (f"{_QUOTE}0", GUARD), (f"{_QUOTE}1", _QUOTE))
"""The replacements, in order, that give the client's text back."""

_IN_ASCII_JSON = {r"\u2e0e": GUARD, r"\u2e0f0": r"\u2e0e", r"\u2e0f1": r"\u2e0f", "\\\\": "\\\\"}
_ASCII_JSON_ESCAPE = re.compile("|".join(map(re.escape, _IN_ASCII_JSON)))


def quoted(text: str) -> str:
    """Escapes a client's own use of the two characters, so that `unescaped` gives it back."""
    return text.replace(_QUOTE, f"{_QUOTE}1").replace(GUARD, f"{_QUOTE}0")


def is_escaped(text: str) -> bool:
    return GUARD in text or _QUOTE in text


def unescaped(text: str) -> str:
    for escape, meaning in UNESCAPES:
        text = text.replace(escape, meaning)
    return text


def with_guards_restored(ascii_json: str) -> str:
    """Restores the escape characters in JSON that was written with `ensure_ascii`.

    A client's own use of them stays in the ASCII form that `ensure_ascii` would have given it.
    """
    if r"\u2e0" not in ascii_json:
        return ascii_json
    return _ASCII_JSON_ESCAPE.sub(lambda found: _IN_ASCII_JSON[found[0]], ascii_json)
