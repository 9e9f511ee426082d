"""What the replies of completions and chat have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from router.answer import Plan
from router.api.sampling import GenerationRequest
from router.text.pipeline import Delta

Json = dict[str, Any]


class Rendering(ABC):
    """Writes one request's deltas in one API's shape."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, plan: Plan) -> None:
        self.request = request
        self.plan = plan
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": plan.model.name,
        }
        self._begun: set[int] = set()

    @abstractmethod
    def content(self, delta: Delta, streamed: bool) -> Json:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def logprobs(self, delta: Delta) -> Json: ...

    def opening(self, index: int) -> Json | None:
        """The content of a chunk that comes before a choice's first text."""
        return None

    def whole(self, choices: list[Delta], usage: Json) -> Json:
        rendered = [self._choice(delta, streamed=False, first=True) for delta in choices]
        return {**self._head, "object": self.whole_object, "choices": rendered, "usage": usage}

    def chunks(self, delta: Delta) -> list[Json]:
        first = delta.index not in self._begun
        self._begun.add(delta.index)
        choices = []
        if first and (opening := self.opening(delta.index)):
            choices.append({"index": delta.index, **opening, "logprobs": None, "finish_reason": None})
        per_token = self.request.return_token_ids or delta.samples[0].logprob is not None
        if first or delta.text or delta.finish_reason or per_token:
            choices.append(self._choice(delta, streamed=True, first=first))
        return [self._chunk([choice], None) for choice in choices]

    def last_chunks(self, usage: Json) -> list[Json]:
        return [self._chunk([], usage)] if self.request.stream_options.include_usage else []

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return {**chunk, "usage": usage} if self.request.stream_options.include_usage else chunk

    def _choice(self, delta: Delta, streamed: bool, first: bool) -> Json:
        choice = {
            "index": delta.index,
            **self.content(delta, streamed),
            "logprobs": None if delta.samples[0].logprob is None else self.logprobs(delta),
            "finish_reason": delta.finish_reason,
        }
        if self.request.return_token_ids:
            choice["token_ids"] = [sample.token_id for sample in delta.samples]
            if first:
                choice["prompt_token_ids"] = self.plan.jobs[delta.index].prompt
        return choice
