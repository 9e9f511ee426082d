"""Turns deltas into a response's events, and events into the response.

The response is only ever the sum of its events. So any router can rebuild it from a stored log, and go on writing.
"""

import time
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, NamedTuple

from baton.protocol.jobs import Sample
from baton.router.errors import ApiError
from baton.router.serving.request import Usage
from baton.router.text.parser import Part
from baton.router.text.pipeline import Delta
from baton.router.validation import Json


class _Kind(NamedTuple):
    id_prefix: str
    event: str
    """Its events are `response.<event>.delta` and `.done`."""
    field: str
    part: str | None = None
    """The type of the content part that holds its text, unless the item itself does."""


_KINDS = {
    "message": _Kind("msg", "output_text", "text", "output_text"),
    "reasoning": _Kind("rs", "reasoning_text", "text", "reasoning_text"),
    "function_call": _Kind("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": _Kind("ctc", "custom_tool_call_input", "input"),
}


def item_id(response_id: str, prefix: str, number: int) -> str:
    """An item's id contains that of its response, which is how a reference to the item is looked up."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{number}"


class ResponseBuilder:
    def __init__(self, response: Json, earlier: Iterable[Json] = ()) -> None:
        self._head = response
        self._items: list[Json] = []
        self._open: Json | None = None
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._pending: list[Sample] = []
        """The tokens that have given no text yet. Their logprobs go out with the next text."""
        self._count = 0
        self._events: list[Json] = []
        for event in earlier:
            self._apply(event)

    @property
    def response(self) -> Json:
        output = [*self._items, *([self._filled("in_progress")] if self._open else [])]
        texts = (part["text"] for item in output if item["type"] == "message" for part in item["content"])
        return self._head | {"output": output, "output_text": "".join(texts)}

    def take(self) -> list[Json]:
        """Returns the events since the last call."""
        events, self._events = self._events, []
        return events

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, "sequence_number": self._count, **fields})
        self._apply(self._events[-1])

    def _apply(self, event: Json) -> None:
        self._count = event["sequence_number"] + 1
        if "delta" in event:
            self._texts.append(event["delta"])
            self._logprobs += event.get("logprobs", ())
        elif event["type"] == "response.output_item.added":
            self._open, self._texts, self._logprobs = event["item"], [], []
        elif event["type"] == "response.output_item.done":
            self._open = None
            self._items.append(event["item"])
        elif "response" in event:
            self._head = event["response"]

    def announce(self, kind: str, status: str, **fields: Any) -> None:
        self._emit(f"response.{kind}", response=self.response | {"status": status, **fields})

    def write(self, delta: Delta, render_logprobs: Callable[[Sample], Json] | None) -> None:
        self._pending += delta.samples if render_logprobs else ()
        for part in delta.parts:
            if (kind := _type_of(part)) != (self._open or {}).get("type") or part.kind == "call":
                self._begin(kind, part)
            if part.text:
                scores = {"logprobs": [render_logprobs(each) for each in self._pending] if render_logprobs else []}
                self._emit_for_item(
                    f"{_KINDS[kind].event}.delta", delta=part.text, **scores if kind == "message" else {}
                )
            self._pending = []

    def _begin(self, kind: str, part: Part) -> None:
        self._close("completed")
        id_prefix, _, field, part_type = _KINDS[kind]
        item: Json = {
            "id": item_id(self._head["id"], id_prefix, len(self._items)),
            "type": kind,
            "status": "in_progress",
        }
        if part.call:
            item |= {"call_id": part.call.id, "name": part.call.name, field: ""}
        else:
            item |= {"content": [], "role": "assistant"} if kind == "message" else {"content": [], "summary": []}
        self._emit("response.output_item.added", output_index=len(self._items), item=item)
        if part_type:
            self._emit_for_item("content_part.added", part=self._filled("in_progress")["content"][0])

    def _emit_for_item(self, kind: str, **fields: Any) -> None:
        assert self._open
        place = {"content_index": 0} if "content" in self._open else {}
        self._emit(f"response.{kind}", item_id=self._open["id"], output_index=len(self._items), **place, **fields)

    def _filled(self, status: str) -> Json:
        assert self._open
        item, kind = deepcopy(self._open) | {"status": status}, _KINDS[self._open["type"]]
        written: Json = {kind.field: "".join(self._texts)}
        if item["type"] == "message":
            written |= {"annotations": [], "logprobs": list(self._logprobs)}
        return item | ({"content": [{"type": kind.part, **written}]} if kind.part else written)

    def _close(self, status: str) -> None:
        if not self._open:
            return
        item, kind = self._filled(status), _KINDS[self._open["type"]]
        holder = item["content"][0] if kind.part else item
        self._emit_for_item(
            f"{kind.event}.done", **{k: holder[k] for k in (kind.field, "logprobs", "name") if k in holder}
        )
        if kind.part:
            self._emit_for_item("content_part.done", part=holder)
        self._emit("response.output_item.done", output_index=len(self._items), item=item)

    def finish(self, finish_reason: str | None, usage: Usage, weight_version: str) -> Json:
        """Closes the last item, and returns the fields with which to `end`."""
        if not self._items and not self._open:
            self._begin("message", Part("text", ""))
        self._close(status := "incomplete" if finish_reason in ("length", "abort") else "completed")
        return {
            "status": status,
            "weight_version": weight_version,
            "incomplete_details": {"reason": "max_output_tokens"} if finish_reason == "length" else None,
            "completed_at": int(time.time()) if status == "completed" else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def end(self, status: str, **fields: Any) -> None:
        self._close("incomplete")
        self.announce(status, status, **fields)

    def fail(self, error: ApiError) -> None:
        self._close("incomplete")
        self._emit("error", code=error.code, message=error.message, param=error.param)
        if error.status >= 500:
            code = "server_error"
        else:
            code = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt"
        self.end("failed", error={"code": code, "message": error.message})


def _type_of(part: Part) -> str:
    if part.call:
        return "custom_tool_call" if part.call.custom else "function_call"
    return "message" if part.kind == "text" else "reasoning"
