"""A request in flight: its choices' generations on one side, deltas of text on the other."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from baton.protocol.jobs import Job, Sample, Token
from baton.router.cluster.dispatcher import Dispatcher
from baton.router.cluster.generation import Consumer, Generation
from baton.router.cluster.version_pin import WeightVersionPin
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError
from baton.router.telemetry.metrics import Metrics
from baton.router.telemetry.request_trace import RequestTrace
from baton.router.text.model_text import ModelText
from baton.router.text.pipeline import ChoicePipeline, Delta, TextOptions

MAX_UNREAD = 100_000
"""The tokens and alternatives by which a client may fall behind its stream."""
ENTRY_BYTES = 200
"""About what one of those takes."""

Shortcut = Callable[[Delta], bool]
"""Is offered a delta at once, if all before it have been dealt with, and says whether it has dealt with this one."""


@dataclass(frozen=True)
class PreparedRequest:
    """What any API's request comes down to."""

    model: ServedModel
    text: ModelText
    jobs: list[Job]
    options: TextOptions
    priority: int
    affinity: str | None
    adapter: str | None = None
    """Its name."""
    tenant_priority: int = 0
    reply_bytes: int = 0
    """What the reply is known to take in the router, beyond its new tokens."""

    @property
    def name(self) -> str:
        return self.adapter or self.model.name


class _Choice:
    generation: Generation

    def __init__(self, request_state: "RequestState", index: int, job: Job) -> None:
        plan = request_state.plan
        self._request_state = request_state
        self.pipeline = ChoicePipeline(index, plan.text, plan.options)
        self.job = job
        self.num_tokens = 0
        self.last_token_at = 0.0
        self.cached_tokens = 0
        self.prompt_scores: list[Sample] | None = None
        self.request_id = request_state.trace.request_id
        self.accepted = request_state.trace.follow
        self.admitted = request_state.admitted
        self.failed = request_state.failed
        self._index = index
        self._first_of_prompt = index - job.sampling.choice
        self.has_ended = False

    @property
    def has_begun(self) -> bool:
        return bool(self._request_state.headers) or self._request_state.is_promised

    def scored(self, prompt_scores: list[Sample]) -> None:
        self.prompt_scores = prompt_scores

    def searched(self, answers: list[list[Sample]], cached_tokens: int) -> None:
        """The first choice of a prompt runs the search for all. Where too few answers exist, the last is repeated."""
        sampling = self.job.sampling
        for choice in self._request_state.choices[self._index :]:
            if choice.generation is not self.generation:
                return
            for position, sample in enumerate(answers[min(choice.job.sampling.choice, len(answers) - 1)]):
                if not choice.has_ended:
                    shown = structs.replace(
                        sample, alternatives=sample.alternatives[: self._request_state.plan.options.alternatives]
                    )
                    choice.token(Token("", position, shown, sampling.finish(position, sample), cached_tokens))

    def abort(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.generation.cancel()
            self._request_state.add(self.pipeline.abort())

    def token(self, token: Token) -> None:
        try:
            delta = self.pipeline.push(token)
        except ApiError as error:
            self.generation.fail(error)
            return
        if self.num_tokens == 0:
            self.cached_tokens = token.cached_tokens
            delta.prompt_scores = self._request_state.choices[self._first_of_prompt].prompt_scores
        self.num_tokens += len(delta.samples)
        trace, now = self._request_state.trace, time.monotonic()
        if self.last_token_at and now - self.last_token_at > trace.longest_gap:
            trace.longest_gap = now - self.last_token_at
        trace.last_token = self.last_token_at = now
        if delta.finish_reason:
            self.has_ended = True
            self.generation.cancel()
        self._request_state.add(delta)


def _entries(delta: Delta) -> int:
    return sum(1 + len(sample.alternatives) for sample in delta.samples)


class RequestState:
    def __init__(
        self,
        plan: PreparedRequest,
        dispatcher: Dispatcher,
        metrics: Metrics,
        trace: RequestTrace,
        is_promised: bool = False,
    ) -> None:
        self.plan = plan
        self.headers: dict[str, str] = {}
        self.is_promised = is_promised
        self._metrics = metrics
        self._labels = (plan.model.name, *trace.labels)
        self.trace = trace
        trace.model, trace.submitted = plan.model.name, time.monotonic()
        self._deltas: list[Delta] = []
        self._shortcut: Shortcut | None = None
        self._unread = 0
        self.is_blocked: Callable[[], bool] = lambda: False
        """Whether the client's socket takes nothing more."""
        self._error: ApiError | None = None
        self._news = asyncio.Event()
        self._nudge: asyncio.TimerHandle | None = None
        self.choices = [_Choice(self, index, job) for index, job in enumerate(plan.jobs)]
        self.version_pin = WeightVersionPin(plan.model, plan.adapter, plan.jobs[0])
        running = {c: c.job for c in self.choices if not (c.job.sampling.beams and c.job.sampling.choice)}
        jobs: list[tuple[Job, Consumer]] = [(job, choice) for choice, job in running.items()]
        generations = iter(
            dispatcher.submit(plan.model, self.version_pin, jobs, (plan.tenant_priority, plan.priority), plan.affinity)
        )
        for index, choice in enumerate(self.choices):
            choice.generation = next(generations) if choice in running else self.choices[index - 1].generation
        trace.hold()

    def admitted(self, decode_worker: str, prefill_worker: str | None) -> None:
        self.trace.admitted = self.trace.admitted or time.monotonic()
        self.headers = {"x-baton-decode-worker": decode_worker}
        if prefill_worker:
            self.headers["x-baton-prefill-worker"] = prefill_worker
        self._news.set()

    def add(self, delta: Delta) -> None:
        if not (self._shortcut and not self._deltas and not delta.finish_reason and self._shortcut(delta)):
            self._deltas.append(delta)
            self._news.set()
            if self.is_blocked():
                self._fall_behind(delta)
        if not (trace := self.trace).first_token:
            trace.first_token = trace.last_token
            self._metrics.time_to_first_token.labels(*self._labels).observe(trace.first_token - trace.arrival)

    def _fall_behind(self, delta: Delta) -> None:
        self._unread += _entries(delta)
        if self._unread > MAX_UNREAD:
            for choice in self.choices:
                choice.has_ended = True
                choice.generation.cancel()
            self._deltas = []
            message = f"The client fell {MAX_UNREAD:,} tokens and alternatives behind the stream; read it as it comes."
            self.failed(ApiError(408, message, code="request_timeout"))

    def failed(self, error: ApiError) -> None:
        self._error, self.trace.status = error, error.status
        self._news.set()

    def abort(self) -> None:
        """Each choice that has not ended ends here."""
        trace, now = self.trace, time.monotonic()
        trace.admitted, trace.last_token = trace.admitted or now, trace.last_token or now
        for choice in self.choices if not self._error else ():
            choice.abort()

    def promise(self) -> None:
        """Unless the queue has refused it already, it now waits for busy workers however long that takes."""
        if self._error:
            raise self._error
        self.is_promised = True

    def replay(self, samples: list[Sample], cached_tokens: int) -> None:
        """What the only job had generated before it came here."""
        for position, sample in enumerate(samples):
            self.choices[0].token(Token("", position, sample, None, cached_tokens))

    async def wait_for_admission(self) -> None:
        await self._news.wait()
        if self._error and not self.headers:
            raise self._error

    async def deltas(
        self, keep_alive: float | None = None, shortcut: Shortcut | None = None
    ) -> AsyncIterator[list[Delta]]:
        """Whatever has come since the last time, until the end. Every `keep_alive` seconds, that may be nothing."""
        unfinished, loop = len(self.choices), asyncio.get_running_loop()

        def nudge() -> None:
            self._nudge = None
            self._news.set()

        while unfinished:
            if keep_alive and self._nudge is None:
                self._nudge = loop.call_later(keep_alive, nudge)
            self._shortcut = shortcut
            await self._news.wait()
            self._shortcut = None
            self._news.clear()
            if self._deltas:
                deltas, self._deltas, self._unread = self._deltas, [], 0
                unfinished -= sum(delta.finish_reason is not None for delta in deltas)
                yield deltas
            elif keep_alive and self._nudge is None:
                yield []
            if self._error and not self._deltas:
                raise self._error

    async def collect(self, hold: Callable[[int], None] = lambda _: None) -> list[Delta]:
        """`hold` hears how many more bytes are held, and may refuse that."""
        wholes = [Delta(index) for index in range(len(self.choices))]
        async for deltas in self.deltas():
            for delta in deltas:
                wholes[delta.index].extend(delta)
            hold(ENTRY_BYTES * sum(map(_entries, deltas)))
        return wholes

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = [choice for choice in self.choices if choice.job.sampling.choice == 0]
        prompt = sum(len(choice.job.prompt) for choice in firsts)
        completion = sum(choice.num_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(c.pipeline.reasoning_tokens for c in self.choices)},
        }

    def timings(self) -> dict[str, Any]:
        """By llama.cpp's names, where it has them."""
        usage, trace = self.usage(), self.trace
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        timings = {
            "queue_ms": 1000 * (trace.admitted - trace.arrival),
            "transfer_ms": 1000 * self._transfer_seconds,
            "cache_n": cached,
        }
        phases = {
            "prompt": (usage["prompt_tokens"] - cached, 0, trace.first_token - trace.admitted),
            "predicted": (usage["completion_tokens"], 1, trace.last_token - trace.first_token),
        }
        for name, (count, untimed, seconds) in phases.items():  # the first token's time is the prompt's
            timed = max(0, count - untimed)
            timings |= {f"{name}_n": count, f"{name}_ms": 1000 * seconds}
            timings[f"{name}_per_second"] = timed / seconds if seconds else 0.0
            timings[f"{name}_per_token_ms"] = 1000 * seconds / timed if timed else 0.0
        return {name: round(value, 3) for name, value in timings.items()}

    @property
    def _transfer_seconds(self) -> float:
        return max(choice.generation.transfer_seconds for choice in self.choices)

    def close(self) -> None:
        """Stops whatever is still running."""
        self._shortcut = None
        if self._nudge:
            self._nudge.cancel()
        for choice in self.choices:
            choice.generation.cancel()
        if self.headers:
            self._count()
        self.trace.ended = time.monotonic()
        self.trace.release()

    def _count(self) -> None:
        metrics, trace, usage, labels = self._metrics, self.trace, self.usage(), self._labels
        trace.prompt_tokens, trace.completion_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        trace.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        for kind, counter, tokens in (
            ("prompt", metrics.prompt_tokens, trace.prompt_tokens),
            ("cached", metrics.cached_tokens, trace.cached_tokens),
            ("completion", metrics.completion_tokens, trace.completion_tokens),
        ):
            counter.labels(*labels).inc(tokens)
            metrics.key_tokens.labels(trace.model, trace.key, kind).inc(tokens)
        metrics.queue_time.labels(*labels).observe(trace.admitted - trace.arrival)
        if (gaps := max(choice.num_tokens for choice in self.choices) - 1) > 0:
            metrics.time_per_token.labels(*labels).observe((trace.last_token - trace.first_token) / gaps)
            metrics.longest_gap.labels(*labels).observe(trace.longest_gap)
        if seconds := self._transfer_seconds:
            metrics.transfer_wait.labels(*labels).observe(seconds)
