"""Does with each finished request's timeline all that is done with one."""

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
    """A timeline is kept here and on one worker. So every router can find it, and it outlives either."""

    def __init__(self, settings: TelemetrySettings, worker_registry: WorkerRegistry) -> None:
        self.labels = CustomLabels(settings.metric_labels)
        self._worker_registry = worker_registry
        self._timelines = TimelineBuffer()
        self._tracing: Tracing | None = None
        if settings.otlp_traces_endpoint:
            from baton.router.telemetry import tracing  # it costs time and memory that most routers need not spend

            self._tracing = tracing.Tracing(settings.otlp_traces_endpoint)

    def begin(self, request_id: str) -> RequestTrace:
        return RequestTrace(request_id, self.labels.unset, self._finished)

    def _finished(self, trace: RequestTrace) -> None:
        timeline = trace.timeline()
        if log.isEnabledFor(logging.INFO):
            fields = {field: getattr(timeline, field) for field in _LOGGED}
            log.info("request ended with %d after %.3f s", timeline.status, timeline.seconds, extra={"fields": fields})
        if not trace.model:  # it was refused at once, perhaps for lack of a key
            return
        self._timelines.add(timeline)
        keepers = (trace.last_worker, *self._worker_registry.workers.values())
        if keeper := next(
            (worker for worker in keepers if worker and worker.takes_jobs and worker.info.kind != "media"), None
        ):
            keeper.send(StoreTimeline(timeline))
        if self._tracing:
            self._tracing.export(timeline, trace.trace_headers)

    async def search(self, search: TimelineQuery) -> list[Timeline]:
        replies = await self._worker_registry.call_all(search)
        return search.among([*self._timelines, *(each for _, reply in replies for each in reply.timelines)])

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()
