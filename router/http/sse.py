"""The encoding of server-sent events."""

import msgspec

from baton.router.validation import Json, without_unicode_line_breaks

_encode = msgspec.json.Encoder().encode


def named_events(events: list[Json]) -> bytes:
    """Encodes events under the names in their `type` fields, as Responses and Messages do."""
    each = (b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _encode(event)) for event in events)
    return without_unicode_line_breaks(b"".join(each))
