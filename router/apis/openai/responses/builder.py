"""Turns deltas into a response's events, and events into the response.

The response is only ever the sum of its events. So any router can rebuild it from a stored log, and go on writing.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

from baton.protocol.jobs import Sample
from baton.router.apis.openai.responses.builtin_tools import BUILTIN_TOOLS
from baton.router.apis.openai.responses.tools import call_item
from baton.router.errors import ApiError
from baton.router.serving.request import Usage
from baton.router.text.conversation import Tool
from baton.router.text.pipeline import Delta
from baton.router.validation import Json, decode_json


class _Kind(NamedTuple):
    id_prefix: str
    event: str | None
    """Its events are `response.<event>.delta` and `.done`. A built-in tool's call has none, and is sent whole."""
    field: str
    part: str | None = None
    """The type of the content part that holds its text, unless the item itself does."""


_KINDS = {
    "message": _Kind("msg", "output_text", "text", "output_text"),
    "reasoning": _Kind("rs", "reasoning_text", "text", "reasoning_text"),
    "function_call": _Kind("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": _Kind("ctc", "custom_tool_call_input", "input"),
    **{f"{name}_call": _Kind("tc", None, builtin.field) for name, builtin in BUILTIN_TOOLS.items()},
}


class OutputOptions(NamedTuple):
    """What a request says about how its deltas are written."""

    render_logprobs: Callable[[Sample], Json] | None
    tools: Mapping[str, Tool]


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
        self._unsent: list[str] = []
        """The arguments so far of a call that is sent whole."""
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

    def write(self, delta: Delta, options: OutputOptions) -> None:
        self._pending += delta.samples
        for part in delta.parts:
            kind = "message" if part.kind == "text" else "reasoning"
            if part.call and part.kind == "call":
                self._begin({"call_id": part.call.id} | call_item(part.call.name, options.tools))
            elif not part.call and kind != (self._open or {}).get("type"):
                self._begin({"type": kind})
            if part.text:
                self._add_text(part.text, options.render_logprobs)
            self._pending = []

    def replay(self, delta: Delta) -> None:
        """Takes a delta whose events were among the earlier ones, to recover what those do not hold."""
        self._pending = [] if delta.parts else self._pending + delta.samples
        for part in delta.parts:
            if part.kind == "arguments":
                self._unsent.append(part.text)
            else:
                self._unsent = []

    def _add_text(self, text: str, render_logprobs: Callable[[Sample], Json] | None) -> None:
        assert self._open
        if not (event := _KINDS[self._open["type"]].event):
            self._unsent.append(text)
        elif self._open["type"] == "message":
            logprobs = list(map(render_logprobs, self._pending)) if render_logprobs else []
            self._emit_for_item(f"{event}.delta", delta=text, logprobs=logprobs)
        else:
            self._emit_for_item(f"{event}.delta", delta=text)

    def _begin(self, fields: Json) -> None:
        """Opens an item that has these fields, of which `type` is one."""
        self._close("completed")
        self._unsent = []
        id_prefix, _, field, part_type = _KINDS[kind := fields["type"]]
        item: Json = {"id": item_id(self._head["id"], id_prefix, len(self._items)), "status": "in_progress", **fields}
        if part_type:
            item |= {"content": [], "role": "assistant"} if kind == "message" else {"content": [], "summary": []}
        else:
            item.setdefault(field, "")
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
        if not kind.event:
            with suppress(ValueError, TypeError):  # the arguments may be unfinished
                item[kind.field] |= decode_json("".join(self._unsent))
            return item
        written: Json = {kind.field: "".join(self._texts)}
        if item["type"] == "message":
            written |= {"annotations": [], "logprobs": list(self._logprobs)}
        return item | ({"content": [{"type": kind.part, **written}]} if kind.part else written)

    def _close(self, status: str) -> None:
        if not self._open:
            return
        item, kind = self._filled(status), _KINDS[self._open["type"]]
        holder = item["content"][0] if kind.part else item
        if kind.event:
            fields = {name: holder[name] for name in (kind.field, "logprobs", "name") if name in holder}
            self._emit_for_item(f"{kind.event}.done", **fields)
        if kind.part:
            self._emit_for_item("content_part.done", part=holder)
        self._emit("response.output_item.done", output_index=len(self._items), item=item)

    def finish(self, finish_reason: str | None, usage: Usage, weight_version: str) -> Json:
        """Closes the last item, and returns the fields with which to `end`."""
        if not self._items and not self._open:
            self._begin({"type": "message"})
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
