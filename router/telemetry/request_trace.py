"""Gathers what happens to one request, on the router and on its workers, into its timeline."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator

from baton.protocol.stats import RequestStats, Span, Timeline
from baton.router.cluster.worker_handle import WorkerHandle

MAX_WORKER_RECORDS = 32
MAX_ID_LENGTH = 200
_TIMES = ("accepted", "ended", "first_scheduled", "first_token", "last_token", "first_sent", "arrived")


class RequestTrace:
    """The record of one request. Times are on this router's monotonic clock, and 0 for what has not happened.

    A trace is reference counted. It is finished once it has been released by its creator, by the `RequestState`, and
    for each worker that accepted one of its jobs.
    """

    def __init__(self, request_id: str, labels: tuple[str, ...], finished: Callable[["RequestTrace"], None]) -> None:
        self.request_id = request_id[:MAX_ID_LENGTH]
        self.labels = labels
        self.arrival = time.monotonic()
        self.response_id = self.model = self.key = ""
        self.trace_headers: dict[str, str] = {}
        self.status = 200
        self.submitted = self.admitted = self.first_token = self.last_token = self.ended = self.longest_gap = 0.0
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.last_worker: WorkerHandle | None = None
        self._worker_stats: list[tuple[str, RequestStats]] = []
        self._router_spans: list[Span] = []
        self._holders = 1
        self._finished = finished

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._finished(self)

    def follow(self, worker: WorkerHandle, job_id: str) -> None:
        """Holds the trace until a worker that has accepted a job reports that job's statistics, or is lost."""
        began = time.monotonic()

        def ended(stats: RequestStats | None) -> None:
            if stats is None:
                self._add_span("lost", worker, began)
            elif (stats.first_step or stats.arrived) and len(self._worker_stats) < MAX_WORKER_RECORDS:
                origin = self.arrival + (worker.clock_offset or 0.0)
                for field in _TIMES:
                    if moment := getattr(stats, field):
                        setattr(stats, field, max(1e-6, moment - origin))
                self._worker_stats.append((worker.info.id, stats))
                self.last_worker = worker
            self.release()

        self.hold()
        worker.watch(job_id, ended)

    def add_task(self, worker: WorkerHandle, began: float, is_lost: bool) -> None:
        """Adds a span for an attempt at a media task, which has just ended."""
        self.admitted = self.admitted or began
        self._add_span("lost" if is_lost else "media", worker, began)

    def _add_span(self, name: str, worker: WorkerHandle, began: float) -> None:
        self._router_spans.append(Span(name, began - self.arrival, time.monotonic() - self.arrival, worker.info.id))

    def timeline(self) -> Timeline:
        seconds = self.ended - self.arrival
        prepared, admitted = ((moment or self.ended) - self.arrival for moment in (self.submitted, self.admitted))
        spans = [Span("prepare", 0.0, prepared)]
        if self.submitted:
            spans.append(Span("queue", prepared, admitted))
        on_workers = [*self._worker_spans(), *self._router_spans[:MAX_WORKER_RECORDS]]
        spans += sorted(on_workers, key=lambda span: span.start)
        return Timeline(
            id=secrets.token_hex(8),
            request_id=self.request_id,
            response_id=self.response_id[:MAX_ID_LENGTH],
            model=self.model,
            key=self.key,
            status=self.status,
            arrival=time.time() - (time.monotonic() - self.arrival),
            seconds=seconds,
            first_token=self.first_token - self.arrival if self.first_token else None,
            longest_gap=self.longest_gap,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            block_size=self.last_worker.info.fingerprint.block_size if self.last_worker else 0,
            spans=tuple(spans),
            work=_merge([stats for _, stats in self._worker_stats]) if self._worker_stats else None,
        )

    def _worker_spans(self) -> Iterator[Span]:
        arrivals = {stats.job_id: stats.arrived for _, stats in self._worker_stats if stats.arrived}
        for worker, stats in self._worker_stats:
            if stats.arrived:
                yield Span("decode", stats.arrived, stats.last_token or stats.arrived, worker)
                continue
            yield Span("wait", stats.accepted, stats.first_scheduled, worker)
            yield Span("prefill", stats.first_scheduled, stats.first_token or stats.ended, worker)
            if stats.first_sent:
                end = max(stats.first_sent, arrivals.get(stats.job_id, stats.ended))
                yield Span("transfer", stats.first_sent, end, worker)
            elif stats.last_token > stats.first_token:
                yield Span("decode", stats.first_token, stats.last_token, worker)


def _earliest(moments: Iterable[float]) -> float:
    return min(filter(None, moments), default=0.0)


def _merge(request_stats: list[RequestStats]) -> RequestStats:
    """Merges the statistics of all of a request's jobs and attempts into one record."""
    stepped = (
        sorted((each for each in request_stats if each.first_step), key=lambda each: each.first_scheduled)
        or request_stats
    )
    return RequestStats(
        job_id="",
        accepted=_earliest(each.accepted for each in request_stats),
        ended=max(each.ended for each in request_stats),
        first_scheduled=stepped[0].first_scheduled,
        first_token=_earliest(each.first_token for each in request_stats),
        last_token=max(each.last_token for each in request_stats),
        first_sent=_earliest(each.first_sent for each in request_stats),
        arrived=max(each.arrived for each in request_stats),
        kv_bytes=sum(each.kv_bytes for each in request_stats),
        first_step=stepped[0].first_step,
        last_step=stepped[-1].last_step,
        blocks=max(each.blocks for each in request_stats),
        draft_tokens=sum(each.draft_tokens for each in request_stats),
        draft_tokens_accepted=sum(each.draft_tokens_accepted for each in request_stats),
    )
