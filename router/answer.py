"""A request in flight: its choices' generations on one side, deltas of text on the other."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from protocol.jobs import Job, Token
from router.cluster.dispatcher import Dispatcher
from router.cluster.fleet import ServedModel
from router.cluster.generation import Generation
from router.errors import ApiError
from router.metrics import Metrics
from router.text.model_text import ModelText
from router.text.pipeline import ChoicePipeline, Delta


@dataclass(frozen=True)
class Plan:
    """What any API's request comes down to."""

    model: ServedModel
    text: ModelText
    jobs: list[Job]
    stops: list[str]
    continues_prompt: bool
    """A completion carries on the prompt's text; a chat answer starts a new one."""
    priority: int
    affinity: str | None


class _Choice:
    generation: Generation

    def __init__(self, answer: "Answer", index: int, job: Job) -> None:
        plan = answer.plan
        self._answer = answer
        self._pipeline = ChoicePipeline(index, plan.text, plan.stops, plan.continues_prompt)
        self.job = job
        self.num_tokens = 0
        self.cached_tokens = 0
        self.admitted = answer.admitted
        self.failed = answer.failed

    @property
    def has_begun(self) -> bool:
        return bool(self._answer.headers)

    def token(self, token: Token) -> None:
        if self.num_tokens == 0:
            self.cached_tokens = token.cached_tokens
        self.num_tokens += 1
        delta = self._pipeline.push(token)
        if delta.finish_reason:
            self.generation.cancel()
        self._answer.add(delta)


class Answer:
    def __init__(self, plan: Plan, dispatcher: Dispatcher, metrics: Metrics, arrival: float) -> None:
        self.plan = plan
        self.headers: dict[str, str] = {}
        self._metrics = metrics
        self._arrival: float | None = arrival
        self._deltas: list[Delta] = []
        self._error: ApiError | None = None
        self._news = asyncio.Event()
        self._choices = [_Choice(self, index, job) for index, job in enumerate(plan.jobs)]
        generations = dispatcher.submit(plan.model, [(c.job, c) for c in self._choices], plan.priority, plan.affinity)
        for choice, generation in zip(self._choices, generations, strict=True):
            choice.generation = generation

    def admitted(self, decode_worker: str, prefill_worker: str | None) -> None:
        self.headers = {"x-baton-decode-worker": decode_worker}
        if prefill_worker:
            self.headers["x-baton-prefill-worker"] = prefill_worker
        self._news.set()

    def add(self, delta: Delta) -> None:
        if self._arrival is not None:
            self._metrics.time_to_first_token.labels(self.plan.model.name).observe(time.monotonic() - self._arrival)
            self._arrival = None
        self._deltas.append(delta)
        self._news.set()

    def failed(self, error: ApiError) -> None:
        self._error = error
        self._news.set()

    async def wait_for_admission(self) -> None:
        await self._news.wait()
        if self._error and not self.headers:
            raise self._error

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Whatever has come since the last time, until every choice has finished."""
        unfinished = len(self._choices)
        while unfinished:
            await self._news.wait()
            self._news.clear()
            if self._deltas:
                deltas, self._deltas = self._deltas, []
                unfinished -= sum(delta.finish_reason is not None for delta in deltas)
                yield deltas
            if self._error and not self._deltas:
                raise self._error

    async def collect(self) -> list[Delta]:
        wholes = [Delta(index, "", [], []) for index in range(len(self._choices))]
        async for deltas in self.deltas():
            for delta in deltas:
                wholes[delta.index].extend(delta)
        return wholes

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = [choice for choice in self._choices if choice.job.sampling.choice == 0]
        prompt = sum(len(choice.job.prompt) for choice in firsts)
        completion = sum(choice.num_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }

    def close(self) -> None:
        """Stops whatever is still running."""
        for choice in self._choices:
            choice.generation.cancel()
        if self.headers:
            usage, name = self.usage(), self.plan.model.name
            self._metrics.prompt_tokens.labels(name).inc(usage["prompt_tokens"])
            self._metrics.cached_tokens.labels(name).inc(usage["prompt_tokens_details"]["cached_tokens"])
            self._metrics.completion_tokens.labels(name).inc(usage["completion_tokens"])
