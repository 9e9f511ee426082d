"""Reads a response's events, and holds them to the `openai` package's types and to their order."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)


def read_events(reply):
    assert reply.status_code == 200, reply.read()
    buffer = b""
    for data in reply.iter_bytes():
        *whole, buffer = (buffer + data).split(b"\n\n")
        for name, body in (event.split(b"\n") for event in whole if not event.startswith(b":")):
            event = json.loads(body.removeprefix(b"data: "))
            assert name == f"event: {event['type']}".encode()
            yield event


def final_response(events):
    """Each item and part must be added before its deltas, be closed after them, and end up at its index."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    final, items, item, text = events[-1]["response"], [], None, None
    assert events[-1]["type"] == f"response.{final['status']}"
    for event in events:
        kind = event["type"].removeprefix("response.")
        if kind != "cancelled":  # OpenAI has no such event
            _EVENT.validate_python(event)
        assert event.get("output_index", len(items)) == len(items)
        assert "item_id" not in event or event["item_id"] == item["id"]
        if kind == "output_item.added":
            assert item is None
            item, text = event["item"], None if "content" in event["item"] else ""
        elif kind == "content_part.added":
            text = event["part"]["text"]
        elif kind.endswith(".delta"):
            text += event["delta"]
        elif kind == "content_part.done":
            assert event["part"]["text"] == text
        elif kind == "output_item.done":
            assert said(event["item"]) == text or (isinstance(said(event["item"]), dict) and not text)
            items, item = [*items, event["item"]], None
    assert (item, final["output"]) == (None, items)
    Response.model_validate(final)
    return final


def said(item):
    """An item's text. For a built-in tool's call, which has no deltas, it is the object with the arguments."""
    if "content" in item:
        return item["content"][0]["text"]
    return next(item[field] for field in ("arguments", "input", "action", "operation") if field in item)


def gist(response):
    return response["status"], [(item["type"], item.get("name"), said(item)) for item in response["output"]]
