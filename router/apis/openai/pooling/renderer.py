"""Collects the results of a request's pooling jobs. Such a reply is never streamed."""

import secrets
from collections.abc import Callable

import msgspec

from baton.router.errors import aborted
from baton.router.http.bodies import off_loop_if
from baton.router.http.stream import Collector
from baton.router.http.tenant_memory import SMALL_BYTES
from baton.router.serving.request import PreparedRequest
from baton.router.serving.request_state import RequestState
from baton.router.text.pipeline import Delta
from baton.router.validation import Json


class PoolingRenderer(Collector):
    """`render` makes the reply's own fields from each job's float32 values, in the order of the jobs."""

    def __init__(
        self, prepared: PreparedRequest, render: Callable[[list[bytes]], Json], prefix: str, request_id: str | None
    ) -> None:
        self.id = request_id or f"{prefix}-{secrets.token_hex(12)}"
        self.prepared = prepared
        self._render = render
        self._results = [b""] * len(prepared.jobs)

    def collect(self, delta: Delta) -> None:
        if delta.finish_reason == "abort":
            raise aborted()
        self._results[delta.index] = delta.pooled

    async def whole(self, state: RequestState) -> bytes:
        tokens = self.prepared.prompt_tokens
        head = {"id": self.id, "model": self.prepared.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        is_large = self.prepared.reply_bytes > 4 * SMALL_BYTES
        return await off_loop_if(is_large, lambda: msgspec.json.encode(head | self._render(self._results)))
