"""The encoding of server-sent events."""

import msgspec

from baton.router.validation import Json

_encode = msgspec.json.Encoder().encode
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


def without_unicode_line_breaks(events: bytes) -> bytes:
    """Escapes the line breaks that JSON allows in a string. Clients such as httpx would cut an event at each."""
    if not events.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            events = events.replace(raw, escaped)
    return events


def named_events(events: list[Json]) -> bytes:
    """Encodes events under the names in their `type` fields, as Responses and Messages do."""
    each = (b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _encode(event)) for event in events)
    return without_unicode_line_breaks(b"".join(each))
