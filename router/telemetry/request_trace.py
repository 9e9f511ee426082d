"""Gathers what happens to one request, here and on its workers, into its timeline."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator

from baton.protocol.stats import RequestStats, Span, Timeline
from baton.router.cluster.worker_handle import WorkerHandle

MOST_STINTS = 32
LONGEST_ID = 200
_TIMES = ("accepted", "ended", "first_scheduled", "first_token", "last_token", "first_sent", "arrived")


class RequestTrace:
    """Times are by this router's steady clock, and 0 for what has not happened.

    It is finished once all who hold it have let go: whoever made it, the answer, and each worker that took a job.
    """

    def __init__(self, request_id: str, labels: tuple[str, ...], finished: Callable[["RequestTrace"], None]) -> None:
        self.request_id = request_id[:LONGEST_ID]
        self.labels = labels
        self.arrival = time.monotonic()
        self.response_id = self.model = self.key = ""
        self.trace_headers: dict[str, str] = {}
        self.status = 200
        self.submitted = self.admitted = self.first_token = self.last_token = self.ended = self.longest_gap = 0.0
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.last_worker: WorkerHandle | None = None
        self._stints: list[tuple[str, RequestStats]] = []
        self._seen_here: list[Span] = []
        self._holders = 1
        self._finished = finished

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._finished(self)

    def follow(self, worker: WorkerHandle, job_id: str) -> None:
        """The worker has accepted a job. It will say how that went, or be lost."""
        began = time.monotonic()

        def ended(stint: RequestStats | None) -> None:
            if stint is None:
                self._add_span("lost", worker, began)
            elif (stint.first_step or stint.arrived) and len(self._stints) < MOST_STINTS:
                origin = self.arrival + (worker.clock_offset or 0.0)
                for field in _TIMES:
                    if moment := getattr(stint, field):
                        setattr(stint, field, max(1e-6, moment - origin))
                self._stints.append((worker.info.id, stint))
                self.last_worker = worker
            self.release()

        self.hold()
        worker.watch(job_id, ended)

    def add_task(self, worker: WorkerHandle, began: float, is_lost: bool) -> None:
        """A media worker had it until now."""
        self.admitted = self.admitted or began
        self._add_span("lost" if is_lost else "media", worker, began)

    def _add_span(self, name: str, worker: WorkerHandle, began: float) -> None:
        self._seen_here.append(Span(name, began - self.arrival, time.monotonic() - self.arrival, worker.info.id))

    def timeline(self) -> Timeline:
        seconds = self.ended - self.arrival
        prepared, admitted = ((moment or self.ended) - self.arrival for moment in (self.submitted, self.admitted))
        here = [Span("prepare", 0.0, prepared), *[Span("queue", prepared, admitted)] * bool(self.submitted)]
        return Timeline(
            id=secrets.token_hex(8),
            request_id=self.request_id,
            response_id=self.response_id[:LONGEST_ID],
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
            spans=(*here, *sorted([*self._spans(), *self._seen_here[:MOST_STINTS]], key=lambda span: span.start)),
            work=_together([stint for _, stint in self._stints]) if self._stints else None,
        )

    def _spans(self) -> Iterator[Span]:
        arrivals = {stint.job_id: stint.arrived for _, stint in self._stints if stint.arrived}
        for worker, stint in self._stints:
            if stint.arrived:
                yield Span("decode", stint.arrived, stint.last_token or stint.arrived, worker)
                continue
            yield Span("wait", stint.accepted, stint.first_scheduled, worker)
            yield Span("prefill", stint.first_scheduled, stint.first_token or stint.ended, worker)
            if stint.first_sent:
                end = max(stint.first_sent, arrivals.get(stint.job_id, stint.ended))
                yield Span("transfer", stint.first_sent, end, worker)
            elif stint.last_token > stint.first_token:
                yield Span("decode", stint.first_token, stint.last_token, worker)


def _earliest(moments: Iterable[float]) -> float:
    return min(filter(None, moments), default=0.0)


def _together(request_stats: list[RequestStats]) -> RequestStats:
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
