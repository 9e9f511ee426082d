"""Logs, stores and exports the timeline of each finished request."""

import logging
from typing import TYPE_CHECKING

from baton.protocol.messages import StoreTimeline
from baton.protocol.stats import Timeline, TimelineBuffer, TimelineQuery
from baton.router.cluster.worker_registry import WorkerRegistry
from baton.router.settings import TelemetrySettings
from baton.router.telemetry.labels import CustomLabels
from baton.router.telemetry.request_trace import RequestTrace
from baton.runtime.logs import REQUEST_LOG

if TYPE_CHECKING:
    from baton.router.telemetry.tracing import Tracing

log = logging.getLogger(REQUEST_LOG)

_LOGGED = (
    *("request_id", "response_id", "model", "key", "status", "seconds", "first_token", "longest_gap"),
    *("prompt_tokens", "cached_tokens", "completion_tokens"),
)


class TimelineRecorder:
    """A timeline is kept on this router and on one worker, so every router can find it and it outlives either."""

    def __init__(self, settings: TelemetrySettings, worker_registry: WorkerRegistry) -> None:
        self.labels = CustomLabels(settings.metric_labels)
        self._worker_registry = worker_registry
        self._timelines = TimelineBuffer()
        self._tracing: Tracing | None = None
        if settings.otlp_traces_endpoint:
            from baton.router.telemetry import tracing  # slow and large to import, and most routers never need it

            self._tracing = tracing.Tracing(settings.otlp_traces_endpoint)

    def begin(self, request_id: str) -> RequestTrace:
        return RequestTrace(request_id, self.labels.unset, self._finished)

    def _finished(self, trace: RequestTrace) -> None:
        timeline = trace.timeline()
        if log.isEnabledFor(logging.INFO):
            fields = {field: getattr(timeline, field) for field in _LOGGED}
            log.info("request ended with %d after %.3f s", timeline.status, timeline.seconds, extra={"fields": fields})
        if not trace.model:  # the request was refused at once, perhaps for lack of an API key
            return
        self._timelines.add(timeline)
        for worker in (trace.last_worker, *self._worker_registry.workers.values()):
            if worker and worker.takes_jobs and worker.info.kind != "media":
                worker.send(StoreTimeline(timeline))
                break
        if self._tracing:
            self._tracing.export(timeline, trace.trace_headers)

    async def search(self, search: TimelineQuery) -> list[Timeline]:
        replies = await self._worker_registry.call_all(search)
        return search.among([*self._timelines, *(each for _, reply in replies for each in reply.timelines)])

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()
