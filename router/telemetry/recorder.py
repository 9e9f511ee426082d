"""Lists the requests that are running, and logs, stores and exports the timeline of each that has finished."""

import logging
from collections import deque
from heapq import nlargest
from operator import attrgetter
from typing import TYPE_CHECKING
from weakref import WeakSet

from baton.protocol.messages import StoreTimeline
from baton.protocol.stats import Timeline, TimelineBuffer, TimelineQuery
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.cluster.worker_registry import REPLY_SECONDS, WorkerRegistry
from baton.router.settings import TelemetrySettings
from baton.router.telemetry.labels import CustomLabels
from baton.router.telemetry.request_trace import MAX_ID_LENGTH, RequestTrace
from baton.runtime.logs import REQUEST_LOG

if TYPE_CHECKING:
    from baton.router.telemetry.tracing import Tracing

log = logging.getLogger(REQUEST_LOG)

RECENT_REFUSALS = 200
_LOGGED = (
    *("request_id", "response_id", "model", "key", "status", "error", "seconds", "first_token", "longest_gap"),
    *("prompt_tokens", "cached_tokens", "completion_tokens"),
)


class TimelineRecorder:
    """A timeline is kept on this router and on one worker, so every router can find it and it outlives either."""

    def __init__(self, settings: TelemetrySettings, worker_registry: WorkerRegistry) -> None:
        self.labels = CustomLabels(settings.metric_labels)
        self._worker_registry = worker_registry
        self._timelines = TimelineBuffer()
        self._refusals: deque[Timeline] = deque(maxlen=RECENT_REFUSALS)
        """Requests that were refused before their model was known. They cost their sender so little that a flood of
        them would push all other timelines out, so they are kept apart, and only here."""
        self._running: WeakSet[RequestTrace] = WeakSet()
        self._tracing: Tracing | None = None
        if settings.otlp_traces_endpoint:
            from baton.router.telemetry import tracing  # slow and large to import, and most routers never need it

            self._tracing = tracing.Tracing(settings.otlp_traces_endpoint)

    def begin(self, request_id: str, is_listed: bool = True) -> RequestTrace:
        trace = RequestTrace(request_id, self.labels.unset, self._finished)
        if is_listed:
            self._running.add(trace)
        return trace

    def _finished(self, trace: RequestTrace) -> None:
        self._running.discard(trace)
        timeline = trace.timeline()
        if log.isEnabledFor(logging.INFO):
            fields = {field: getattr(timeline, field) for field in _LOGGED}
            log.info("request ended with %d after %.3f s", timeline.status, timeline.seconds, extra={"fields": fields})
        if not trace.model:
            if trace.key:
                self._refusals.append(timeline)
            return
        self._timelines.add(timeline)
        if worker := self._language_worker(trace.last_worker):
            worker.send(StoreTimeline(timeline))
        if self._tracing:
            self._tracing.export(timeline, trace.trace_headers)

    def _language_worker(self, preferred: WorkerHandle | None = None) -> WorkerHandle | None:
        workers = (preferred, *self._worker_registry.workers.values())
        return next((each for each in workers if each and each.takes_jobs and each.info.kind != "media"), None)

    def running(self, query: TimelineQuery) -> list[Timeline]:
        """Finds requests that this router is serving. There may be thousands, so only those found get a timeline."""
        named = (trace for trace in self._running if query.names(trace.request_id, trace.response_id[:MAX_ID_LENGTH]))
        found = nlargest(query.limit, named, key=attrgetter("longest_wait" if query.slowest else "arrival"))
        return [trace.timeline() for trace in found]

    async def search(self, query: TimelineQuery) -> list[Timeline]:
        """Finds timelines, whichever router has served their requests."""
        if query.state == "running":
            worker = self._language_worker()
            reply = await worker.call(query, REPLY_SECONDS) if worker else None
            return reply.timelines if reply else self.running(query)
        replies = await self._worker_registry.call_all(query)
        on_workers = (each for _, reply in replies for each in reply.timelines)
        return query.among([*self._timelines, *self._refusals, *on_workers])

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()
