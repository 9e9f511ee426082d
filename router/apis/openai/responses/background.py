"""Responses that no connection waits for.

The router that holds one's lease writes its tokens and events to the store, and every client reads
them from there. So nobody has seen what the store lacks, and a router that takes over goes on
from the last stored token with no gap and no repeat.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count, takewhile
from typing import Any, NoReturn

from msgspec import structs

from baton.protocol.jobs import Sample
from baton.router.apis.openai.chat import scorer
from baton.router.apis.openai.responses.builder import ResponseBuilder
from baton.router.apis.openai.responses.preparation import prepare_response
from baton.router.apis.openai.responses.records import BackgroundWork, LogEntry, StoredResponse, decode, encode
from baton.router.apis.openai.responses.request import ResponsesRequest
from baton.router.errors import ApiError
from baton.router.http.bodies import parse
from baton.router.http.state import AppState
from baton.router.serving.preparation import ModelContext
from baton.router.serving.request_state import RequestState
from baton.router.store.interface import Claim, Store, StoreDown
from baton.runtime.isolation.tenants import TENANT
from baton.runtime.isolation.threads import on_tenant_thread

log = logging.getLogger(__name__)

LEASE_SECONDS = 6.0
BEAT_SECONDS = 1.0
"""Between renewals, and between looks for a lease that has run out."""
WRITE_SECONDS = 0.04
"""Tokens are gathered for this long, so that a step does not cost a write for each response."""
PURGE_BEATS = 60


class _Fenced(Exception):
    """The response was cancelled or deleted, or is another router's now."""


class Run:
    """One router's turn at one response."""

    def __init__(self, store: Store, id_: str, fence: int, stored: StoredResponse, entries: list[LogEntry]) -> None:
        self.id = id_
        self.writer = ResponseBuilder(stored.response, (event for entry in entries for event in entry.events))
        self.entries = entries
        self._store = store
        self._fence = fence
        self._input = stored.input
        self._numbers = count(len(entries))

    @classmethod
    async def claimed(cls, store: Store, claim: Claim) -> "Run | None":
        records, written = await store.chain(claim.id, 1), await store.log(claim.id, 0)
        if not (records and written):
            return None
        entries = await asyncio.to_thread(lambda: [decode(entry, LogEntry) for entry in written.entries])
        return cls(store, claim.id, claim.fence, decode(records[0].data, StoredResponse), entries)

    def next_write(
        self, samples: list[Sample], request_state: RequestState | None, is_last: bool
    ) -> Callable[[], Awaitable[bool]]:
        """Takes the writer's new events. The call that writes them may be repeated."""
        news = LogEntry(self.writer.take(), samples)
        if request_state:
            news.cached_tokens = request_state.choices[0].cached_tokens
            news.weights, news.adapter = request_state.version_pin.weights, request_state.version_pin.adapter
        number, entry = next(self._numbers), encode(news)
        data = encode(StoredResponse(self.writer.response, self._input)) if is_last else None
        return lambda: self._store.append(self.id, self._fence, number, entry, LEASE_SECONDS, data)

    async def renew(self, seconds: float = LEASE_SECONDS) -> bool:
        return await self._store.renew(self.id, self._fence, seconds)


async def _insist(write: Callable[[], Awaitable[bool]]) -> None:
    while True:
        try:
            if await write():
                return
            raise _Fenced
        except StoreDown:
            await asyncio.sleep(BEAT_SECONDS)


class BackgroundResponses:
    def __init__(self, app_state: AppState, store: Store) -> None:
        self._app_state = app_state
        self._store = store
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, run: Run, request: ResponsesRequest, request_state: RequestState, held: ExitStack) -> None:
        """`held` is closed when this router is done with the response."""
        self._spawn(run, self._generate(run, request, request_state, 0)).add_done_callback(lambda _: held.close())

    def _spawn(self, run: Run, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        async def guarded() -> None:
            try:
                try:
                    await work
                except _Fenced:
                    raise
                except Exception as error:  # left as it is, it would be taken over and fail again without end
                    if not isinstance(error, ApiError):
                        log.exception("response %s failed", run.id)
                    run.writer.fail(error if isinstance(error, ApiError) else ApiError(500, "The router failed."))
                    await _insist(run.next_write([], None, is_last=True))
            except _Fenced:
                log.info("response %s is no longer this router's", run.id)
            except asyncio.CancelledError:  # the router is ending, and another need not wait out the lease
                with suppress(StoreDown):
                    await run.renew(0)
                raise

        self._tasks.add(task := asyncio.create_task(guarded()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _generate(self, run: Run, request: ResponsesRequest, request_state: RequestState, replayed: int) -> None:
        self._app_state.detached.add(request_state)
        try:
            await self._write(run, request, request_state, replayed)
        finally:
            self._app_state.detached.remove(request_state)

    async def _write(self, run: Run, request: ResponsesRequest, request_state: RequestState, replayed: int) -> None:
        writer, plan = run.writer, request_state.plan
        score = (
            scorer(plan.text, request.return_tokens_as_token_ids)
            if plan.jobs[0].sampling.logprobs is not None
            else None
        )
        has_begun = writer.response["status"] == "in_progress"
        async for deltas in request_state.deltas(BEAT_SECONDS):
            for delta in reversed(list(takewhile(lambda each: not each.parts, reversed(deltas[:replayed])))):
                writer.write(delta, score)  # tokens that have had no event yet, and whose logprobs are still to come
            deltas, replayed = deltas[replayed:], max(0, replayed - len(deltas))
            if not deltas:
                await _insist(run.renew)
                continue
            if not has_begun:
                has_begun = True
                writer.announce("in_progress", "in_progress")
            for delta in deltas:
                writer.write(delta, score)
            if finish := deltas[-1].finish_reason:
                writer.end(**writer.finish(finish, request_state.usage(), request_state.version_pin.version))
            samples = [sample for delta in deltas for sample in delta.samples]
            await _insist(run.next_write(samples, request_state, is_last=finish is not None))
            await asyncio.sleep(0 if finish else WRITE_SECONDS)

    async def _take_over(self, run: Run, work: BackgroundWork) -> None:
        app_state, shown = self._app_state, run.writer.response["model"]
        name = work.model or shown
        TENANT.set(work.job.tenant)
        samples = [sample for entry in run.entries for sample in entry.samples]
        log.info("taking over response %s at token %d", run.id, len(samples))
        deadline = time.monotonic() + app_state.settings.recovery_timeout
        while not (model := app_state.worker_registry.exactly(name, work.vocabulary)):
            if time.monotonic() > deadline:
                raise ApiError(503, f"No worker serves {name} any more; send the request again.", code="no_workers")
            await asyncio.sleep(BEAT_SECONDS)
            await _insist(run.renew)
        assert model.text
        request = await on_tenant_thread(parse, work.body.encode(), ResponsesRequest)
        context = ModelContext(model, model.text, trusts_templates=False, adapter=None if shown == name else shown)
        plan = await on_tenant_thread(prepare_response, request, request.conversation([]), work.job.prompt, context)
        syntax = plan.options.syntax and replace(plan.options.syntax, earlier_calls=work.earlier_calls)
        job = structs.replace(work.job, generated=[sample.token_id for sample in samples], recovered=bool(samples))
        if samples:
            job = structs.replace(job, weights=run.entries[-1].weights, adapter=run.entries[-1].adapter)
        options = replace(plan.options, syntax=syntax)
        plan = replace(plan, jobs=[job], options=options, affinity=work.affinity)
        plan = replace(plan, priority=work.priority, tenant_priority=work.tenant_priority)
        trace = app_state.recorder.begin(run.id)
        trace.response_id, trace.key = run.id, work.key
        request_state = RequestState(plan, app_state.dispatcher, app_state.metrics, trace, is_promised=True)
        trace.release()
        try:
            request_state.replay(samples, run.entries[-1].cached_tokens)
            await self._generate(run, request, request_state, len(samples))
        finally:
            request_state.close()

    @property
    def _can_take_more(self) -> bool:
        return self._app_state.started.is_set() and not self._app_state.is_draining

    async def tend(self) -> NoReturn:
        """Takes over the responses whose routers are gone."""
        problem = None
        try:
            for beat in count():
                try:
                    if beat % PURGE_BEATS == 0:
                        await self._store.purge()
                    while self._can_take_more and (claim := await self._store.claim(None, LEASE_SECONDS)):
                        work = decode(claim.work, BackgroundWork)
                        if run := await Run.claimed(self._store, claim):
                            self._spawn(run, self._take_over(run, work))
                    for task in self._tasks if self._app_state.is_draining else ():
                        task.cancel()
                    problem = None
                except ApiError as error:
                    if problem != (problem := error.message):
                        log.warning("%s", problem)
                await asyncio.sleep(BEAT_SECONDS)
        finally:
            for task in self._tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._store.close()
        raise AssertionError("the count never ends")


async def cancel(store: Store, id_: str) -> None:
    """Takes the response from its router, which learns of that when it next writes."""
    pause = 0.25
    while (claim := await store.claim(id_, LEASE_SECONDS)) and (run := await Run.claimed(store, claim)):
        run.writer.end("cancelled")
        if await run.next_write([], None, is_last=True)():
            return
        await asyncio.sleep(random.uniform(0, pause := 2 * pause))  # two cancels must not keep fencing each other out
